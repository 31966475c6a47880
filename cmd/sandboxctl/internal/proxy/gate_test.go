package proxy

import (
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// A connection to the proxy outlives containerd, and so can outlive its user's right.
func TestLastPermissionsApplyToCallsWhileContainerdIsAway(t *testing.T) {
	dir := socketDir(t)
	require.NoError(t, os.Chmod(dir, 0o711))
	path := filepath.Join(dir, "proxy")
	listener, err := Listen(t.Context(), path)
	require.NoError(t, err)
	defer listener.Close()
	g, err := newGate(path, filepath.Join(dir, "gone"))
	require.NoError(t, err)
	defer g.close()
	// A temporary directory may be closed to other users.
	t.Chdir(dir)
	g.containerd = "gone"
	check := g.reachContainerd
	if os.Geteuid() == 0 {
		check = func() error { return user{uid: 4000, gid: 4000}.do(g.reachContainerd) }
	}

	require.NoError(t, os.Chmod(path, 0o666))
	assert.NoError(t, check())
	require.NoError(t, os.Chmod(path, 0o444))
	assert.ErrorIs(t, check(), os.ErrPermission)
}
