package recovery

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sandboxshim/sandboxshim/internal/sys/proc"
	"github.com/sandboxshim/sandboxshim/internal/sys/unixsock"
	"github.com/sandboxshim/sandboxshim/task/internal/state"
)

// Such are the keepers of an earlier life of containerd's own container.
func TestKeeperInAnotherPidNamespaceIsSparedOnlyIfItListens(t *testing.T) {
	t.Chdir(t.TempDir()) // A socket's path must be short.
	task := &state.Task{Keeper: proc.Identity{Pid: 1, Namespace: 1}, KeeperSocket: "socket"}
	callerIsGone := func() bool { return true }
	assert.False(t, isLeftToKeeper(task, callerIsGone))

	listener, err := unixsock.Listen(task.KeeperSocket)
	require.NoError(t, err)
	defer listener.Close()
	assert.True(t, isLeftToKeeper(task, callerIsGone))
}
