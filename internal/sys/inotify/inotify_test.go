package inotify

import (
	"net"
	"os"
	"path/filepath"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
)

func counting(t *testing.T, path string, mask uint32) (calls *atomic.Int32, stop func()) {
	t.Helper()
	calls = new(atomic.Int32)
	stop, err := Watch(path, mask, func() { calls.Add(1) })
	require.NoError(t, err)
	t.Cleanup(stop)
	return calls, stop
}

func awaitCalls(t *testing.T, calls *atomic.Int32, n int32) {
	t.Helper()
	require.Eventually(t, func() bool { return calls.Load() >= n }, time.Minute, time.Millisecond)
}

func TestWatchersOfOneFileAreIndependent(t *testing.T) {
	dir := t.TempDir()
	created, stopCreated := counting(t, dir, unix.IN_CREATE)
	deleted, _ := counting(t, dir, unix.IN_DELETE)
	// Names of several lengths give events of several sizes.
	names := []string{"a", "a-name-that-is-longer-than-an-event", "b"}
	createAndDelete := func() {
		for _, name := range names {
			require.NoError(t, os.Mkdir(filepath.Join(dir, name), 0o700))
			require.NoError(t, os.Remove(filepath.Join(dir, name)))
		}
	}

	createAndDelete()
	awaitCalls(t, deleted, 3)
	stopCreated()
	createAndDelete()
	awaitCalls(t, deleted, 6)
	assert.EqualValues(t, 3, created.Load())
	assert.EqualValues(t, 6, deleted.Load())
}

func TestUnlinkOfABoundSocketIsReported(t *testing.T) {
	t.Chdir(t.TempDir())
	listener, err := net.Listen("unix", "socket")
	require.NoError(t, err)
	defer listener.Close()
	calls, _ := counting(t, "socket", unix.IN_ATTRIB)
	require.NoError(t, os.Remove("socket"))
	awaitCalls(t, calls, 1)
}

func TestMissingFileIsAnError(t *testing.T) {
	_, err := Watch(filepath.Join(t.TempDir(), "absent"), unix.IN_MODIFY, func() {})
	assert.ErrorIs(t, err, os.ErrNotExist)
}

func TestOneInstanceServesSharedAndSeparateFiles(t *testing.T) {
	watch := func(path string) (chan struct{}, func()) {
		f, err := os.OpenFile(path, os.O_CREATE, 0o600)
		require.NoError(t, err)
		require.NoError(t, f.Close())
		changed := make(chan struct{}, 16)
		stop, err := Watch(path, unix.IN_MODIFY, func() { changed <- struct{}{} })
		require.NoError(t, err)
		t.Cleanup(stop)
		return changed, stop
	}
	shared := filepath.Join(t.TempDir(), "shared")
	stopped, stop := watch(shared)
	sharing, _ := watch(shared)
	apart, _ := watch(filepath.Join(t.TempDir(), "apart"))

	stop()
	require.NoError(t, os.WriteFile(shared, []byte("oom_kill 1"), 0o600))
	<-sharing
	assert.Empty(t, stopped)
	assert.Empty(t, apart)
}
