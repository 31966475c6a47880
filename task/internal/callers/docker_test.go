package callers

import (
	"net"
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestDockerdHasRestored(t *testing.T) {
	t.Chdir(t.TempDir()) // a socket's path must be short
	const stdout = "containerd/id/id-stdout"
	assert.False(t, DockerdHasRestored(stdout), "after a reboot")

	require.NoError(t, os.MkdirAll(filepath.Dir(stdout), 0o700))
	require.NoError(t, os.WriteFile(stdout, nil, 0o600))
	assert.True(t, DockerdHasRestored(stdout), "another client with such a path")

	require.NoError(t, os.Mkdir("libnetwork", 0o700))
	assert.False(t, DockerdHasRestored(stdout), "stopped")

	killed, err := net.ListenUnix("unix", &net.UnixAddr{Name: "libnetwork/a.sock"})
	require.NoError(t, err)
	killed.SetUnlinkOnClose(false)
	require.NoError(t, killed.Close())
	assert.False(t, DockerdHasRestored(stdout), "killed")

	running, err := net.Listen("unix", "libnetwork/b.sock")
	require.NoError(t, err)
	defer running.Close()
	assert.True(t, DockerdHasRestored(stdout), "running")
}
