package callers

import (
	"context"
	"fmt"
	"net"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sandboxshim/sandboxshim/task/internal/state"
)

func TestDockerdSaysRunning(t *testing.T) {
	t.Chdir(t.TempDir()) // a socket's path must be short
	task := func(id string, pid uint32) *state.Task {
		return &state.Task{ID: id, Init: state.Process{Pid: pid, Stdio: state.Stdio{Stdout: "docker/containerd/" + id + "/init-stdout"}}}
	}
	assert.False(t, DockerdSaysRunning(t.Context(), task("job", 7), ""), "no socket")

	waiting, giveUp := context.WithCancel(t.Context())
	api := http.NewServeMux()
	api.HandleFunc("GET /containers/job/json", func(w http.ResponseWriter, _ *http.Request) {
		// HTTP/1.1 would send so long a reply in chunks.
		fmt.Fprintf(w, `{"Path": %q, "State": {"Running": true, "Pid": 7}}`, strings.Repeat("x", 100_000))
	})
	api.HandleFunc("GET /exec/{id}/json", func(w http.ResponseWriter, r *http.Request) {
		fmt.Fprintf(w, `{"Running": %t}`, r.PathValue("id") == "running")
	})
	api.HandleFunc("GET /containers/locked/json", func(_ http.ResponseWriter, r *http.Request) {
		giveUp()
		<-r.Context().Done()
	})
	listener, err := net.Listen("unix", "docker.sock")
	require.NoError(t, err)
	dockerd := &httptest.Server{Listener: listener, Config: &http.Server{Handler: api}}
	dockerd.Start()
	defer dockerd.Close()

	assert.True(t, DockerdSaysRunning(t.Context(), task("job", 7), ""))
	assert.False(t, DockerdSaysRunning(t.Context(), task("job", 6), ""), "an earlier run")
	assert.False(t, DockerdSaysRunning(t.Context(), task("unknown", 7), ""))
	assert.True(t, DockerdSaysRunning(t.Context(), task("job", 7), "running"))
	assert.False(t, DockerdSaysRunning(t.Context(), task("job", 7), "ended"))
	assert.False(t, DockerdSaysRunning(waiting, task("locked", 7), ""))
}
