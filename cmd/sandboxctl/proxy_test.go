package main

import (
	"net"
	"os"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestProxyRefusesBadInput(t *testing.T) {
	o := newOffline(t)
	t.Chdir(o.root)
	require.NoError(t, os.WriteFile("file", []byte("precious"), 0o600))
	require.NoError(t, os.Symlink("new", "link"))
	live, err := net.Listen("unix", "live")
	require.NoError(t, err)
	defer live.Close()

	for args, want := range map[string]string{
		"":                                     "needs --listen SOCKET",
		"--listen new extra":                   `unexpected argument "extra"`,
		"--listen new --hold 0s":               "must be positive",
		"--listen file":                        "is not a socket",
		"--listen live":                        "another program is listening",
		"--listen no/directory":                "no such file or directory",
		"--listen " + strings.Repeat("x", 108): "too long for a socket",
		"--listen new --address file":          "is not a socket",
		"--listen new --address new":           "the proxy's own socket",
		"--listen new --address link":          "the proxy's own socket",
	} {
		code, _, stderr := o.run(strings.Fields("proxy " + args)...)
		assert.Equal(t, 1, code, args)
		assert.Contains(t, stderr, want, args)
	}
	assert.FileExists(t, "file")
	assert.FileExists(t, "live")
	assert.NoFileExists(t, "new")
}
