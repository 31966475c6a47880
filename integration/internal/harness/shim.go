package harness

import (
	"encoding/json"
	"fmt"
	"net"
	"os"
	"path/filepath"
	"strings"

	taskapi "github.com/containerd/containerd/api/runtime/task/v3"
	"github.com/containerd/ttrpc"
)

// ShimSocket returns the path, in the node, of the socket on which containerd reaches a task's shim.
func (n *Node) ShimSocket(id string) (string, error) {
	content, err := os.ReadFile(n.HostPath(filepath.Join(n.Bundle(id), "bootstrap.json")))
	if err != nil {
		return "", err
	}
	var bootstrap struct{ Address string }
	if err := json.Unmarshal(content, &bootstrap); err != nil {
		return "", fmt.Errorf("bootstrap.json of %s: %w", id, err)
	}
	return strings.TrimPrefix(bootstrap.Address, "unix://"), nil
}

// DialUnix connects to a socket in the node.
func (n *Node) DialUnix(path string) (conn net.Conn, err error) {
	err = n.Do(func() error {
		conn, err = net.Dial("unix", path)
		return err
	})
	return conn, err
}

// A Shim is a connection to a shim's Task service that bypasses containerd. Its errors are gRPC statuses.
type Shim struct {
	taskapi.TTRPCTaskService
	*ttrpc.Client
}

// DialShim connects to a task's shim. Calls need a context from Node.Context.
func (n *Node) DialShim(id string) (*Shim, error) {
	socket, err := n.ShimSocket(id)
	if err != nil {
		return nil, err
	}
	conn, err := n.DialUnix(socket)
	if err != nil {
		return nil, err
	}
	client := ttrpc.NewClient(conn)
	return &Shim{taskapi.NewTTRPCTaskClient(client), client}, nil
}

func (n *Node) failpointDir() string { return filepath.Join(n.Dir, "failpoints") }

// Arm makes the server "crash" or "stop" the next time that it reaches a failpoint, or "crash-always".
func (n *Node) Arm(point, action string) error {
	return os.WriteFile(filepath.Join(n.failpointDir(), point), []byte(action), 0o644)
}

// Armed reports whether a failpoint has yet to fire.
func (n *Node) Armed(point string) bool {
	_, err := os.Stat(filepath.Join(n.failpointDir(), point))
	return err == nil
}

// Disarm withdraws a failpoint, and reports whether it had yet to fire.
func (n *Node) Disarm(point string) bool {
	return os.Remove(filepath.Join(n.failpointDir(), point)) == nil
}

// Trace lists the failpoints that servers have reached, in order.
func (n *Node) Trace() []string {
	content, _ := os.ReadFile(filepath.Join(n.failpointDir(), "trace"))
	return strings.Fields(string(content))
}
