package host

import (
	"fmt"
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/sandboxshim/sandboxshim/internal/server/timeouts"
	"github.com/sandboxshim/sandboxshim/runtime"
	"github.com/sandboxshim/sandboxshim/task/internal/state"
)

// scope plays the kernel and systemd for a container's cgroup and its parent.
type scope struct {
	*testing.T
	task        *state.Task
	own         string
	parentKills int
	notified    chan struct{}
}

func newScope(t *testing.T) *scope {
	s := &scope{T: t, own: filepath.Join(t.TempDir(), "container"), notified: make(chan struct{}, 8)}
	require.NoError(t, os.Mkdir(s.own, 0o700))
	s.write(s.own, 0)
	cgroup := runtime.Cgroup{Unified: "../../.." + s.own} // The path starts at /sys/fs/cgroup.
	s.task = &state.Task{RunID: t.Name(), Cgroup: cgroup, OwnCgroup: true, Init: state.Process{Status: state.Creating}}
	return s
}

// write makes one event, since it does not truncate.
func (s *scope) write(dir string, kills int) {
	f, err := os.OpenFile(filepath.Join(dir, "memory.events"), unix.O_WRONLY|unix.O_CREAT, 0o600)
	require.NoError(s, err)
	_, err = fmt.Fprintf(f, "oom_kill %d\n", kills)
	require.NoError(s, err)
	require.NoError(s, f.Close())
}

func (s *scope) watch() {
	stop, err := Kernel{}.WatchMemory(s.task, func() { s.notified <- struct{}{} })
	require.NoError(s, err)
	s.Cleanup(stop)
}

func (s *scope) reachLimit() {
	s.write(s.own, 0)
	<-s.notified
}

// countKill leaves the container's own count alone. That is so for a sibling's kill, and for one that is never read.
func (s *scope) countKill() {
	s.parentKills++
	s.write(filepath.Dir(s.own), s.parentKills)
}

func (s *scope) read() { Kernel{}.OOMKills(s.task) }

// readLater is the last reading of those that follow a memory event.
func (s *scope) readLater() {
	watch, _ := memoryWatches.Load(s.task.RunID)
	watch.(*memoryWatch).lastEvent = watch.(*memoryWatch).lastEvent.Add(-2 * timeouts.Settling)
	s.read()
}

func TestSIGKILLIsAnOOMKillOnlyOnEvidence(t *testing.T) {
	type steps []func(*scope)
	watch, limit, kill, read, readLater := (*scope).watch, (*scope).reachLimit, (*scope).countKill, (*scope).read, (*scope).readLater
	running := func(s *scope) { s.task.Init.Status = state.Running }
	for name, c := range map[string]struct {
		steps steps
		oom   bool
	}{
		"its own":                       {steps{watch, limit, kill}, true},
		"its own, just after a reading": {steps{watch, limit, read, kill}, true},
		"its own, at its second time at the limit": {steps{watch, limit, readLater, limit, kill}, true},
		"its own, after a sibling's":               {steps{watch, kill, limit, read, kill}, true},
		"its own, under a later server":            {steps{running, watch, read, limit, kill}, true},
		"at its limit, with no kill":               {steps{watch, limit}, false},
		"a sibling's":                              {steps{watch, kill}, false},
		"a sibling's, before it reached its limit": {steps{watch, kill, limit, read}, false},
		"a sibling's, after it reached its limit":  {steps{watch, limit, readLater, kill}, false},
		"a sibling's, under a later server":        {steps{running, watch, read, kill}, false},
		"a sibling's, and no server was watching":  {steps{kill}, false},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			s := newScope(t)
			for _, step := range c.steps {
				step(s)
			}
			// Recent kernels tell the watchers of a cgroup's files about its removal, as this file system does.
			require.NoError(t, os.RemoveAll(s.own))
			assert.Equal(t, c.oom, oomIsLikely(s.task))
		})
	}
}
