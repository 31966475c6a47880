package callers

import (
	"bytes"
	"context"
	"encoding/json"
	"fmt"
	"io"
	"net/url"
	"path/filepath"

	"github.com/sandboxshim/sandboxshim/internal/sys/unixsock"
	"github.com/sandboxshim/sandboxshim/task/internal/state"
)

// maxInspection is far more than dockerd says of a container.
const maxInspection = 4 << 20

// DockerdSaysRunning asks dockerd whether a task's init runs, or one of its execs. dockerd answers
// under the lock that it also needs to handle the exit, so this waits for as long as that would.
//
// It reports false if dockerd's socket is not beside its exec root, as it is by default for
// both /var/run/docker and a rootless daemon's.
func DockerdSaysRunning(ctx context.Context, t *state.Task, execID string) bool {
	socket := filepath.Join(t.ClientStdout(), "../../..") + ".sock"
	var reply struct {
		Running bool                 // of an exec
		State   struct{ Pid uint32 } // of a container
	}
	if execID != "" {
		return inspect(ctx, socket, "exec", execID, &reply) && reply.Running
	}
	return inspect(ctx, socket, "containers", t.ID, &reply) && reply.State.Pid == t.Init.Pid
}

// inspect does without net/http, which would slow each start of the shim. In HTTP/1.0 the body is all that follows the header.
func inspect(ctx context.Context, socket, kind, id string, reply any) bool {
	conn, err := unixsock.Dial(socket)
	if err != nil {
		return false
	}
	defer conn.Close()
	defer context.AfterFunc(ctx, func() { _ = conn.Close() })()
	if _, err := fmt.Fprintf(conn, "GET /%s/%s/json HTTP/1.0\r\n\r\n", kind, url.PathEscape(id)); err != nil {
		return false
	}
	response, err := io.ReadAll(io.LimitReader(conn, maxInspection))
	_, body, _ := bytes.Cut(response, []byte("\r\n\r\n"))
	return err == nil && json.Unmarshal(body, reply) == nil
}
