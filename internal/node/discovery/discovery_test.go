package discovery

import (
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestConfigPath(t *testing.T) {
	assert.Equal(t, "/a", configPath([]string{"containerd", "-c", "/a"}, "/k3s/agent/containerd"))
	assert.Equal(t, "/a", configPath([]string{"containerd", "--config=/a"}, ""))
	assert.Equal(t, "/etc/containerd/config.toml", configPath([]string{"containerd", "--log-level", "debug"}, "/var/lib/containerd"))
	assert.Equal(t, "/k3s/agent/etc/containerd/config.toml", configPath([]string{"containerd ", ""}, "/k3s/agent/containerd"))
}

func TestPlacesComeFromTheFilesOrTheDefaults(t *testing.T) {
	for config, want := range map[string]Places{
		``: {"/run/containerd/containerd.sock", "/run/containerd/containerd.sock.ttrpc", "/var/lib/containerd"},
		"version = 2\nroot = '/data'\n[grpc]\naddress = '/run/c.sock'":                      {"/run/c.sock", "/run/c.sock.ttrpc", "/data"},
		"root = '/data'\nimports = ['more.toml']\n[ttrpc]\naddress = '/run/t'":              {"/run/containerd/containerd.sock", "/run/t", "/more"},
		"version = 4\n[plugins.'io.containerd.server.v1.grpc']\naddress = 'unix:///run/c4'": {"/run/c4", "/run/c4.ttrpc", "/var/lib/containerd"},
	} {
		path := filepath.Join(t.TempDir(), "config.toml")
		require.NoError(t, os.WriteFile(path, []byte(config), 0o644))
		require.NoError(t, os.WriteFile(filepath.Join(filepath.Dir(path), "more.toml"), []byte("root = '/more'"), 0o644))
		files, err := ReadConfig(path)
		require.NoError(t, err)
		assert.Equal(t, want, files.Places(), config)
	}
}

func TestOnlyASystemServiceIsAUnit(t *testing.T) {
	for cgroups, want := range map[string]string{
		"0::/system.slice/containerd.service\n":                                         "containerd.service",
		"4:memory:/other.service\n1:name=systemd:/system.slice/k3s.service/sub\n":       "k3s.service",
		"0::/user.slice/user-1000.slice/user@1000.service/app.slice/containerd.service": "",
		"0::/system.slice/docker-1.scope/system.slice/containerd.service":               "",
		"0::/\n": "",
	} {
		assert.Equal(t, want, unitOf(cgroups), cgroups)
	}
}
