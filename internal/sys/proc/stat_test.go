package proc

import (
	"os"
	"os/exec"
	"path/filepath"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
)

func TestAProcessIsFollowedToItsEndWhateverItsName(t *testing.T) {
	sleep, err := exec.LookPath("sleep")
	require.NoError(t, err)
	program := filepath.Join(t.TempDir(), "a) Z 1 (b")
	require.NoError(t, os.Symlink(sleep, program))
	cmd := &exec.Cmd{Path: program, Args: []string{"sleep", "1000"}}
	require.NoError(t, cmd.Start())
	defer func() { _ = cmd.Process.Kill() }()
	id, err := Identify(cmd.Process.Pid)
	require.NoError(t, err)
	assert.Positive(t, id.StartTicks)
	assert.False(t, id.Halted() || id.Doomed() || Dying(id.Pid))

	require.NoError(t, cmd.Process.Signal(unix.SIGSTOP))
	require.Eventually(t, func() bool { return Threads(id.Pid).Stopped() }, time.Minute, time.Millisecond)
	assert.True(t, id.Halted())

	handle, err := id.Open()
	require.NoError(t, err)
	defer handle.Close()
	require.NoError(t, handle.Kill())
	assert.True(t, id.Doomed())
	require.True(t, handle.Ends(time.Minute))
	assert.True(t, Dying(id.Pid))
	status, known := handle.Status()
	require.True(t, known)
	assert.Equal(t, unix.SIGKILL, status.Signal())

	require.Error(t, cmd.Wait())
	_, err = Identify(id.Pid)
	assert.ErrorIs(t, err, ErrGone)
	assert.Empty(t, Threads(id.Pid))
}
