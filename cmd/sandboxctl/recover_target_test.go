package main

import (
	"fmt"
	"os"
	"path/filepath"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sandboxshim/sandboxshim/internal/node/discovery"
	"github.com/sandboxshim/sandboxshim/internal/sys/uptime"
)

func TestRecoverFindsDockersOwnContainerd(t *testing.T) {
	data := t.TempDir()
	places := func(content string) (discovery.Places, error) {
		config := filepath.Join(t.TempDir(), "daemon.json")
		require.NoError(t, os.WriteFile(config, []byte(content), 0o644))
		return recoverTarget{config: config, docker: true}.places()
	}
	// With this feature, the result does not depend on whether the machine has a containerd.
	own := fmt.Sprintf(`"features": {"embedded-containerd": true}, "exec-root": "/exec", "data-root": %q`, data)
	const socket = "/exec/containerd/containerd.sock"
	require.NoError(t, os.MkdirAll(data+"/1000.2000/containerd/daemon", 0o700))
	remapped := `{"userns-remap": "default", ` + own + "}"
	for content, root := range map[string]string{"{" + own + "}": data, "\ufeff{\r\n" + own + "\r\n}\r\n": data, remapped: data + "/1000.2000"} {
		at, err := places(content)
		require.NoError(t, err)
		assert.Equal(t, discovery.Places{Address: socket, TTRPCAddress: socket + ".ttrpc", Root: root + "/containerd/daemon"}, at)
	}

	require.NoError(t, os.MkdirAll(data+"/3000.4000/containerd/daemon", 0o700))
	for content, want := range map[string]string{
		remapped:                      "several values of userns-remap; give --address and --root",
		`{"containerd": "/the.sock"}`: "no containerd of its own, and uses the one at /the.sock",
		`{"data-root": }`:             "daemon.json: invalid character",
	} {
		_, err := places(content)
		assert.ErrorContains(t, err, want)
	}
}

func TestDoctorKnowsWhichContainerdRecoverIsFor(t *testing.T) {
	root, other := t.TempDir(), t.TempDir()
	socket := filepath.Join(root, "c.sock")
	require.NoError(t, os.WriteFile(socket, nil, 0o600))

	var unit recoverUnit
	unit.read(fmt.Sprintf("ExecStart={ path=sandboxctl ; argv[]=sandboxctl --address %s --root %s recover ; ignore_errors=no }", socket, root))
	assert.True(t, unit.serves(socket, root))
	assert.False(t, unit.serves(socket, other))

	followed := func(root string, ago time.Duration) bool {
		_, ran := daemonView{Process: discovery.Process{Started: uptime.Now().Add(-ago)}, root: root}.followedRecover(socket)
		return ran
	}
	assert.False(t, followed(root, 0))
	require.NoError(t, leaveRecoverNote(discovery.Places{Address: socket, Root: root}, nil))
	assert.True(t, followed(root, 0))
	assert.False(t, followed(other, 0))
	assert.False(t, followed(root, -time.Hour), "containerd has restarted since")
}
