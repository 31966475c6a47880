package callers

import (
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/sandboxshim/sandboxshim/task/internal/state"
)

func TestReadersAreKnownByTheirFIFOs(t *testing.T) {
	type reader struct{ docker, drainsFirst bool }
	for stdout, want := range map[string]reader{
		"/var/run/docker/containerd/id/id-stdout":                                {docker: true, drainsFirst: true},
		"/run/user/1000/docker/containerd/id/init-stdout":                        {docker: true, drainsFirst: true},
		"/run/containerd/io.containerd.grpc.v1.cri/containers/id/io/1/id-stdout": {drainsFirst: true},
		"/var/run/docker/containerd/other/id-stdout":                             {},
		"/run/containerd/fifo/123/id-stdout":                                     {},
		"file:///var/log/containerd/id/log":                                      {},
		"":                                                                       {},
	} {
		task := state.Task{ID: "id", Init: state.Process{Stdio: state.Stdio{Stdout: stdout}}}
		assert.Equal(t, want, reader{Of(&task).HearsOnlyEvents, Of(&task).DrainsFirst}, stdout)
	}
}
