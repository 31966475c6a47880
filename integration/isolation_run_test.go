package integration

import (
	"os"
	"path/filepath"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sandboxshim/sandboxshim/integration/internal/harness"
)

// The keeper makes its socket again.
func TestIsolationOfARemovedKeeperSocket(t *testing.T) {
	t.Parallel()
	// loseSocket removes the socket of the pod "pod", and returns its path and its one task's end.
	loseSocket := func(f *harness.Fixture) (socket string, finish func()) {
		task := f.Run(harness.Container{ID: "first", Pod: "pod", Steps: "await go exit 42"}, nil)
		socket, err := f.ShimSocket("first")
		f.Must(err)
		f.Must(os.Remove(f.HostPath(socket)))
		return socket, func() {
			requireRunning(f, task)
			f.Must(f.Trigger("go"))
			awaitRecorded(f, requireToldExit(f, task, 42))
		}
	}
	t.Run("it comes back for a restart of containerd", func(t *testing.T) {
		f := parallelNode(t, harness.Options{})
		socket, finish := loseSocket(f)
		f.Eventually("the socket is back", func() bool {
			conn, err := f.DialUnix(socket)
			return err == nil && conn.Close() == nil
		})
		f.Restart(syscall.SIGKILL)
		finish()
	})
	t.Run("a new member joins the same keeper", func(t *testing.T) {
		f := parallelNode(t, harness.Options{})
		socket, finish := loseSocket(f)
		f.Eventually("the socket is back", func() bool { return errorOf(os.Stat(f.HostPath(socket))) == nil })
		member := f.Run(harness.Container{ID: "member", Pod: "pod", Steps: "pause"}, nil)
		init, exists := f.Process(int(member.Pid()))
		require.True(t, exists)
		require.Len(t, f.Keepers(), 1)
		assert.Equal(t, keeperPid(f, "pod"), init.Parent)
		finish()
	})
}

// The shim's directory in a bundle is made again when it is next needed.
func TestIsolationOfARemovedStateDirectory(t *testing.T) {
	t.Parallel()
	for name, crash := range map[string]bool{"alone": false, "and a server crash": true} {
		t.Run(name, func(t *testing.T) {
			f := parallelNode(t, harness.Options{})
			task := f.Run(harness.Container{ID: "bare", Steps: "await go exit 42"}, nil)
			dir := f.HostPath(filepath.Join(f.Bundle("bare"), "sandbox-shim"))
			if hasLedger() {
				require.DirExists(t, dir)
			}
			// The server may still be writing there.
			f.Eventually("the directory is removed", func() bool { return os.RemoveAll(dir) == nil })
			if crash {
				crashServer(f)
			}

			requireExecExit(f, task, f.Exec(task, "exec", "exit 3", nil), 3)
			ended := endNow(f, "go", task)
			exit := requireStopped(f, task, 42)
			if hasLedger() {
				ended.check(t, exit.At)
			}
			if crash {
				crashServer(f)
				f.AwaitEvent(topicExit, "bare", "")
				f.Restart(syscall.SIGKILL)
			}
			awaitRecorded(f, requireToldExit(f, task, 42))
			awaitNoHolds(f)
		})
	}
}
