package host

import (
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sandboxshim/sandboxshim/runtime"
	"github.com/sandboxshim/sandboxshim/task/internal/state"
)

func TestSiblingsOOMKillIsNotTakenForTheContainers(t *testing.T) {
	parent := t.TempDir()
	own := filepath.Join(parent, "container")
	countKill := func(dir string) {
		require.NoError(t, os.WriteFile(filepath.Join(dir, "memory.events"), []byte("oom 1\noom_kill 1\n"), 0o600))
	}
	require.NoError(t, os.Mkdir(own, 0o700))
	require.NoError(t, os.WriteFile(filepath.Join(own, "memory.events"), nil, 0o600))
	cgroup := runtime.Cgroup{Unified: "../../.." + own} // The path starts at /sys/fs/cgroup.
	task := &state.Task{RunID: "run", Cgroup: cgroup, Init: state.Process{Status: state.Creating}}
	notified := make(chan struct{}, 8)
	stop, err := Kernel{}.WatchMemory(task, func() { notified <- struct{}{} })
	require.NoError(t, err)
	defer stop()

	countKill(parent)
	assert.False(t, oomIsLikely(task), "only the parent has counted a kill")
	unwatched := *task
	unwatched.RunID = "of an earlier server"
	assert.True(t, oomIsLikely(&unwatched), "the parent's count is all that there is to go by")

	countKill(own)
	<-notified
	assert.True(t, oomIsLikely(task))
}
