package harness

import (
	"context"
	"errors"
	"fmt"
	"syscall"
	"time"

	containerd "github.com/containerd/containerd/v2/client"
	"google.golang.org/grpc"

	"github.com/sandboxshim/sandboxshim/internal/testnode"
)

// shimLimits are containerd's default time limits for a shim.
var shimLimits = map[string]time.Duration{
	"shim.load": 5 * time.Second, "shim.cleanup": 5 * time.Second, "shim.shutdown": 3 * time.Second, "task.state": 2 * time.Second,
}

// timeouts stretches containerd's limits on a slow machine. Past them, it leaves any shim's bundle behind.
func timeouts(lenient bool) string {
	table := "[timeouts]\n"
	for name, standard := range shimLimits {
		limit := Scaled(standard)
		if lenient {
			limit = Patience()
		}
		if limit != standard {
			table += fmt.Sprintf("'io.containerd.timeout.%s' = '%v'\n", name, limit)
		}
	}
	return table + "\n"
}

// NewClient returns another client, which connects on first use and reconnects promptly.
func (n *Node) NewClient() (*containerd.Client, error) {
	conn, err := n.Dial()
	if err != nil {
		return nil, err
	}
	return containerd.NewWithConn(conn, containerd.WithDefaultNamespace(n.Namespace))
}

// Dial returns a gRPC connection to containerd, for CRI's clients for instance.
func (n *Node) Dial() (*grpc.ClientConn, error) { return testnode.Dial(n.Address(), n.Namespace) }

// Context gives ctx the node's default namespace, unless it has one.
func (n *Node) Context(ctx context.Context) context.Context {
	return testnode.WithDefaultNamespace(ctx, n.Namespace)
}

// SetContainerd chooses the daemon's binary for later starts.
func (n *Node) SetContainerd(path string) { n.Containerd[0] = path }

// StartContainerd returns once containerd serves and its events are being recorded.
func (n *Node) StartContainerd(ctx context.Context) error {
	if n.ContainerdRunning() {
		return errors.New("containerd is running already")
	}
	ctx, cancel := context.WithTimeout(ctx, Patience())
	defer cancel()
	// The subscription comes first, since a shim sends what it has kept as soon as containerd listens.
	stop := n.Events.record(n.Client)
	if err := n.Node.StartContainerd(ctx); err != nil {
		stop()
		return err
	}
	err := n.SyncEvents(ctx)
	n.stopRecording.Store(&stop)
	return err
}

// StopContainerd sends containerd the signal, normally SIGTERM or SIGKILL, and waits until it is gone.
// containerd loses an event that it has taken from a shim and not yet passed on,
// so a test first awaits each earlier event that it will check.
func (n *Node) StopContainerd(signal syscall.Signal) error {
	if stop := n.stopRecording.Swap(nil); stop != nil {
		defer (*stop)()
	}
	ctx, cancel := context.WithTimeout(context.Background(), Patience())
	defer cancel()
	return n.Node.StopContainerd(ctx, signal)
}

// RestartContainerd stops containerd with the signal and starts it again.
func (n *Node) RestartContainerd(ctx context.Context, signal syscall.Signal) error {
	if err := n.StopContainerd(signal); err != nil {
		return err
	}
	return n.StartContainerd(ctx)
}

// ContainerdRunning reports whether containerd was started and not stopped since.
func (n *Node) ContainerdRunning() bool { return n.stopRecording.Load() != nil }
