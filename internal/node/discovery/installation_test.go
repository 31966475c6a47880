package discovery

import (
	"os"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// Every later version must read this text.
func TestReadInstallation(t *testing.T) {
	const first = `{"shim":"/opt/bin/shim","default":true,"containerd":"/bin/containerd","config":"/etc/c.toml","drop_in":"/etc/d/ours.toml","generated":true}`
	root := t.TempDir()
	installed, err := ReadInstallation(root)
	require.NoError(t, err)
	assert.Nil(t, installed)

	require.NoError(t, os.WriteFile(root+"/io.containerd.sandbox.v2.handler.json", []byte(first), 0o600))
	installed, err = ReadInstallation(root)
	require.NoError(t, err)
	assert.Equal(t, &Installation{Shim: "/opt/bin/shim", Default: true, Containerd: "/bin/containerd", Config: "/etc/c.toml", DropIn: "/etc/d/ours.toml", Generated: true}, installed)

	require.NoError(t, os.WriteFile(InstallationPath(root), []byte(first[:20]), 0o600))
	_, err = ReadInstallation(root)
	assert.ErrorContains(t, err, InstallationPath(root))
}
