package reattach

import (
	"context"
	"fmt"
	"path/filepath"
	"sync/atomic"
	"time"

	"github.com/containerd/containerd/api/services/tasks/v1"
	tasktypes "github.com/containerd/containerd/api/types/task"
	containerd "github.com/containerd/containerd/v2/client"
	"github.com/containerd/containerd/v2/core/containers"
	"github.com/containerd/errdefs"
	"github.com/containerd/errdefs/pkg/errgrpc"

	"github.com/sandboxshim/sandboxshim/internal/daemon"
	"github.com/sandboxshim/sandboxshim/internal/version"
	"github.com/sandboxshim/sandboxshim/ledger"
)

// A node is containerd and its ledger. Its errors are those of package errdefs.
type node interface {
	container(ctx context.Context, id string) (containers.Container, error)
	containers(ctx context.Context) ([]containerd.Container, error)
	process(ctx context.Context, id, execID string) (*tasktypes.Process, error)
	wait(ctx context.Context, id, execID string) (Exit, error)
	deleteTask(ctx context.Context, id string) error
	deleteContainer(ctx context.Context, id string) error

	// locateLedger must have succeeded before runs is called.
	locateLedger(ctx context.Context) error
	runs(namespace, id string) (ledger.Listing, error)

	// permanent returns nil if another try may cure err, or else the error to give up with.
	permanent(err error) error
	redial()
}

type liveNode struct {
	client *containerd.Client
	// root is the caller's choice, and found is the one in use.
	root  string
	found atomic.Pointer[string]
}

func (n *liveNode) container(ctx context.Context, id string) (containers.Container, error) {
	return n.client.ContainerService().Get(ctx, id)
}

func (n *liveNode) containers(ctx context.Context) ([]containerd.Container, error) {
	return n.client.Containers(ctx)
}

func (n *liveNode) process(ctx context.Context, id, execID string) (*tasktypes.Process, error) {
	response, err := n.client.TaskService().Get(ctx, &tasks.GetRequest{ContainerID: id, ExecID: execID})
	return response.GetProcess(), errgrpc.ToNative(err)
}

func (n *liveNode) wait(ctx context.Context, id, execID string) (Exit, error) {
	response, err := n.client.TaskService().Wait(ctx, &tasks.WaitRequest{ContainerID: id, ExecID: execID})
	return Exit{Code: response.GetExitStatus(), At: response.GetExitedAt().AsTime()}, errgrpc.ToNative(err)
}

// deleteTask avoids Task.Delete, which closes the output and waits on it with no bound.
func (n *liveNode) deleteTask(ctx context.Context, id string) error {
	_, err := n.client.TaskService().Delete(ctx, &tasks.DeleteTaskRequest{ContainerID: id})
	return errgrpc.ToNative(err)
}

func (n *liveNode) deleteContainer(ctx context.Context, id string) error {
	container, err := n.client.LoadContainer(ctx, id)
	if err != nil {
		return err
	}
	return container.Delete(ctx, containerd.WithSnapshotCleanup)
}

func (n *liveNode) locateLedger(ctx context.Context) (err error) {
	if n.found.Load() != nil {
		return nil
	}
	root := n.root
	if root == "" {
		if root, err = daemon.Root(ctx, n.client); err != nil {
			return err
		}
	}
	n.found.Store(&root)
	return nil
}

func (n *liveNode) runs(namespace, id string) (ledger.Listing, error) {
	root := n.found.Load()
	if root == nil {
		return ledger.Listing{}, fmt.Errorf("containerd's root is not known: %w", errdefs.ErrFailedPrecondition)
	}
	l, err := ledger.OpenRoot(*root)
	if err != nil {
		return ledger.Listing{}, err
	}
	return l.List(ledger.Query{Namespace: namespace, ID: id})
}

func (n *liveNode) permanent(err error) error { return daemon.Permanent(n.client, err) }

func (n *liveNode) redial() { daemon.Redial(n.client) }

// keepsLedger reports whether a runtime is sure to record its runs. The shim may
// also be installed under another name, so the ledger is consulted either way.
func keepsLedger(runtime string) bool {
	return runtime == version.RuntimeName || filepath.Base(runtime) == version.ShimBinary
}

// persist calls try until it succeeds, fails for good, or ctx ends.
func persist(ctx context.Context, n node, try func() error) error {
	var pause backoff
	var last error
	for ctx.Err() == nil {
		err := try()
		if err == nil {
			return nil
		} else if ctx.Err() != nil {
			break
		} else if err := n.permanent(err); err != nil {
			return err
		}
		last = err
		pause.sleep(ctx)
		n.redial()
	}
	if last != nil {
		// Not wrapped: it may pass for the end of a context too.
		return fmt.Errorf("%w (containerd's last answer: %s)", ctx.Err(), last.Error())
	}
	return ctx.Err()
}

type backoff struct{ last time.Duration }

func (b *backoff) sleep(ctx context.Context) {
	b.last = min(max(2*b.last, 10*time.Millisecond), 500*time.Millisecond)
	select {
	case <-time.After(b.last):
	case <-ctx.Done():
	}
}
