package shim

import (
	"net"
	"os"
	"path/filepath"
	"testing"

	bootapi "github.com/containerd/containerd/api/runtime/bootstrap/v1"
	"github.com/containerd/containerd/api/types/runc/options"
	"github.com/containerd/containerd/v2/pkg/namespaces"
	upstream "github.com/containerd/containerd/v2/pkg/shim"
	"github.com/containerd/ttrpc"
	"github.com/containerd/typeurl/v2"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/protobuf/proto"
)

var web = invocation{namespace: "ns", id: "web", address: "/run/c.sock"}

func TestSocketIsWhereContainerdsToolsLook(t *testing.T) {
	want, err := upstream.CreateSocketAddress(namespaces.WithNamespace(t.Context(), web.namespace), "/run/s", web.address, web.id, false)
	require.NoError(t, err)
	assert.Equal(t, want, "unix://"+socketPath("/run/s", web))
}

func TestBothHandshakesCarryOptions(t *testing.T) {
	given, err := typeurl.MarshalAnyToProto(&options.Options{BinaryName: "crun"})
	require.NoError(t, err)
	params := &bootapi.BootstrapParams{InstanceID: web.id, Namespace: web.namespace, ContainerdTtrpcAddress: "/new", SocketDir: new("/s")}
	require.NoError(t, params.AddExtension(given))
	t.Setenv("TTRPC_ADDRESS", "/old")

	for message, want := range map[proto.Message]handshake{
		params: {bootstrap: true, ttrpcAddress: "/new", socketDir: "/s"},
		given:  {ttrpcAddress: "/old", socketDir: "/run/containerd/s"},
	} {
		input, err := proto.Marshal(message)
		require.NoError(t, err)
		got, err := parseHandshake(input, web)
		require.NoError(t, err)
		assert.True(t, proto.Equal(given, got.options))
		got.options = nil
		assert.Equal(t, want, got)
	}
	_, err = parseHandshake([]byte("\xff\xff"), web)
	assert.ErrorContains(t, err, "stdin does not hold runtime options")
}

func TestAnotherRuntimesShimIsNotJoined(t *testing.T) {
	// A test's own directory leaves no room for the hash in a socket's path.
	dir, err := os.MkdirTemp("/tmp", "s")
	require.NoError(t, err)
	defer os.RemoveAll(dir)
	taken := filepath.Join(dir, "pod")
	l, err := net.Listen("unix", taken)
	require.NoError(t, err)
	other, err := ttrpc.NewServer()
	require.NoError(t, err)
	defer other.Close()
	go func() { _ = other.Serve(t.Context(), l) }()

	var started string
	path, err := joinOrStart(t.Context(), taken, func(path string, _, _ *os.File) error {
		started = path
		return nil
	})
	require.NoError(t, err)
	assert.Equal(t, path, started)
	assert.NotEqual(t, taken, path)
}
