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

// The move changes nothing, so it shows only as a write to the cgroup's list of processes.
func TestWarmUpMovesToWhereItIs(t *testing.T) {
	if cgroups.Mode() == cgroups.Unified {
		ForLaunch()
		require.False(t, migrating(), "cgroup v2 needs no move")
		return
	}
	original, err := runtime.CgroupOf(os.Getpid())
	require.NoError(t, err)
	dir, err := os.MkdirTemp(filepath.Join("/sys/fs/cgroup/freezer", original.Controllers["freezer"]), "sandbox-test-")
	require.NoError(t, err, "this test needs root")
	freezer := func(path string) runtime.Cgroup {
		return runtime.Cgroup{Controllers: map[string]string{"freezer": path}}
	}
	t.Cleanup(func() {
		require.NoError(t, freezer(original.Controllers["freezer"]).Add(os.Getpid()))
		require.NoError(t, os.Remove(dir))
	})
	require.NoError(t, freezer(filepath.Join(original.Controllers["freezer"], filepath.Base(dir))).Add(os.Getpid()))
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
	awaitMove(ForLaunch)
	awaitEnd()

	keepWarm(time.Hour)
	ForLaunch() // does not cut that short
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
