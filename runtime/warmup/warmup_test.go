package warmup

import (
	"context"
	"os"
	"path/filepath"
	"testing"
	"time"

	"github.com/containerd/cgroups/v3"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/sandboxshim/sandboxshim/internal/sys/inotify"
	"github.com/sandboxshim/sandboxshim/runtime"
)

func migrating() bool {
	migration.Lock()
	defer migration.Unlock()
	return migration.running
}

// joinNewCgroup moves the test's process into a cgroup that nothing else writes to, and returns its directory.
func joinNewCgroup(t *testing.T) string {
	original, err := runtime.CgroupOf(os.Getpid())
	require.NoError(t, err)
	// On cgroup v2 a cgroup that has processes may have no children with controllers.
	parent, back := "/sys/fs/cgroup", filepath.Join("/sys/fs/cgroup", original.Unified)
	if cgroups.Mode() != cgroups.Unified {
		parent = filepath.Join("/sys/fs/cgroup/freezer", original.Controllers["freezer"])
		back = parent
	}
	dir, err := os.MkdirTemp(parent, "sandbox-test-")
	require.NoError(t, err, "this test needs root")
	join := func(dir string) { require.NoError(t, os.WriteFile(filepath.Join(dir, "cgroup.procs"), []byte("0"), 0)) }
	t.Cleanup(func() {
		join(back)
		require.NoError(t, os.Remove(dir))
	})
	join(dir)
	freezer.lookedUp = time.Time{}
	return dir
}

// The move changes nothing, so it shows only as a write to the cgroup's list of processes.
func TestWarmUpMovesToWhereItIs(t *testing.T) {
	dir := joinNewCgroup(t)
	before, err := runtime.CgroupOf(os.Getpid())
	require.NoError(t, err)

	awaitMove := func(prompt func()) {
		written, notify := context.WithTimeout(t.Context(), time.Minute)
		stop, err := inotify.Watch(filepath.Join(dir, "cgroup.procs"), unix.IN_MODIFY, notify)
		require.NoError(t, err)
		defer stop()
		prompt()
		<-written.Done()
		require.ErrorIs(t, written.Err(), context.Canceled, "no move was made")
	}
	awaitEnd := func() { require.Eventually(t, func() bool { return !migrating() }, time.Minute, time.Millisecond) }
	awaitMove(func() { ForCreate("/usr/bin/runc") })
	awaitEnd()
	for _, clonesOnV2 := range []func(){ForExec, func() { ForCreate("/usr/bin/crun") }} {
		if cgroups.Mode() == cgroups.Unified {
			clonesOnV2()
			require.False(t, migrating())
		} else {
			awaitMove(clonesOnV2)
			awaitEnd()
		}
	}

	keepWarm(time.Hour)
	ForCreate("runc") // does not cut that short
	for range 3 {
		awaitMove(func() {})
	}
	migration.Lock()
	migration.until = time.Now()
	migration.Unlock()
	awaitEnd()

	after, err := runtime.CgroupOf(os.Getpid())
	require.NoError(t, err)
	require.Equal(t, before, after)
}
