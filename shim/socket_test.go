package shim

import (
	"os"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/sandboxshim/sandboxshim/internal/sys/filelock"
	"github.com/sandboxshim/sandboxshim/internal/sys/unixsock"
)

// Every start command of the node needs the lock of the sockets' directory.
func TestAKeeperThatIsSlowToStartHoldsUpNoOtherPod(t *testing.T) {
	t.Chdir(t.TempDir()) // A socket's path must be short.
	dir, err := os.Open(".")
	require.NoError(t, err)
	defer dir.Close()
	_, err = joinOrStart(t.Context(), "pod", func(string, *os.File, *os.File) error {
		defer filelock.Unlock(dir)
		return filelock.TryLock(dir, filelock.Exclusive)
	})
	assert.NoError(t, err)
}

func TestOnlyOneOfTwoKeepersGetsThePodsSocket(t *testing.T) {
	t.Chdir(t.TempDir())
	var first *os.File
	err := startIfVacant("pod", func(path string, _, _ *os.File) (err error) {
		first, err = unixsock.Listen(path)
		return err
	})
	defer first.Close()
	assert.ErrorIs(t, err, unix.EADDRINUSE)
}
