package reattach

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"path/filepath"
	"slices"
	"sync/atomic"
	"time"

	"github.com/containerd/containerd/api/services/tasks/v1"
	tasktypes "github.com/containerd/containerd/api/types/task"
	containerd "github.com/containerd/containerd/v2/client"
	"github.com/containerd/containerd/v2/core/containers"
	"github.com/containerd/containerd/v2/pkg/cio"
	"github.com/containerd/containerd/v2/plugins"
	"github.com/containerd/errdefs"
	"github.com/containerd/errdefs/pkg/errgrpc"
	"golang.org/x/sys/unix"

	"github.com/sandboxshim/sandboxshim/internal/build/version"
	"github.com/sandboxshim/sandboxshim/internal/ledger/ledgerfile"
	"github.com/sandboxshim/sandboxshim/internal/ledger/ledgerscan"
	"github.com/sandboxshim/sandboxshim/internal/node/daemon"
	"github.com/sandboxshim/sandboxshim/internal/sys/backoff"
	"github.com/sandboxshim/sandboxshim/ledger"
)

// A node is containerd and its ledger. Its errors are those of package errdefs.
type node interface {
	container(ctx context.Context, id string) (containers.Container, error)
	containers(ctx context.Context) ([]containerd.Container, error)
	process(ctx context.Context, id, execID string) (*tasktypes.Process, error)
	wait(ctx context.Context, id, execID string) (Exit, error)
	deleteTask(ctx context.Context, id string, withFIFOs bool) error
	deleteContainer(ctx context.Context, id string) error

	// locateLedger must have succeeded before runs or gap is called.
	locateLedger(ctx context.Context) error
	runs(ledgerscan.Query) (ledger.Listing, error)
	// gap returns why the ledger may lack a run of a container, or nil if it cannot.
	gap(namespace, id string, containerCreatedAt time.Time, containerdUUID string) error
	// uuid tells this containerd from others. It is empty if containerd cannot say.
	uuid(ctx context.Context) (string, error)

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
func (n *liveNode) deleteTask(ctx context.Context, id string, withFIFOs bool) (err error) {
	var fifos cio.IO
	if withFIFOs {
		if fifos, err = n.loadFIFOs(ctx, id); err != nil {
			return err
		}
	}
	_, err = n.client.TaskService().Delete(ctx, &tasks.DeleteTaskRequest{ContainerID: id})
	if err == nil && fifos != nil {
		_ = fifos.Close() // The client that made the FIFOs may have removed them.
	}
	return errgrpc.ToNative(err)
}

// loadFIFOs does not open a task's FIFOs, but closing its result removes them. That is nil if the task's status is unknown.
func (n *liveNode) loadFIFOs(ctx context.Context, id string) (cio.IO, error) {
	container, err := n.client.LoadContainer(ctx, id)
	if err != nil {
		return nil, err
	}
	task, err := container.Task(ctx, cio.Load)
	if err != nil {
		return nil, err
	}
	return task.IO(), nil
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

func (n *liveNode) runs(query ledgerscan.Query) (listing ledger.Listing, _ error) {
	root := n.found.Load()
	if root == nil {
		return ledger.Listing{}, fmt.Errorf("containerd's root is not known: %w", errdefs.ErrFailedPrecondition)
	}
	dir, err := ledgerfile.Under(*root)
	if err != nil {
		return ledger.Listing{}, err
	}
	reader, err := ledgerscan.New(dir, query, func(k ledgerfile.Key, path string, err error) {
		listing.Problems = append(listing.Problems, ledger.Problem{Namespace: k.Namespace, ID: k.ID, RunID: k.RunID, Path: path, Err: err})
	})
	if err != nil {
		return ledger.Listing{}, err
	}
	records, err := reader.All(ledgerscan.Filter{})
	for _, record := range records {
		listing.Records = append(listing.Records, *record)
	}
	return listing, err
}

func (n *liveNode) uuid(ctx context.Context) (string, error) {
	server, err := n.client.IntrospectionService().Server(ctx)
	if errdefs.IsUnavailable(err) || ctx.Err() != nil {
		return "", cmp.Or(ctx.Err(), err)
	}
	return server.GetUUID(), nil // containerd stores it at the first call, which fails on a full disk.
}

func (n *liveNode) gap(namespace, id string, containerCreatedAt time.Time, containerdUUID string) error {
	root := *n.found.Load()
	dir, err := ledgerfile.Under(root)
	if err == nil && containerdUUID != "" {
		err = dir.CheckOwner(containerdUUID)
	}
	if err == nil {
		err = dir.Gap(namespace, id, containerCreatedAt)
	}
	places, _ := dir.Places()
	if len(places) == 0 {
		places = append(places, ledgerfile.Dir(root)) // There may have been no room to make the ledger.
	}
	// containerd may have had no room for the shim's label either.
	if err == nil && slices.ContainsFunc(places, func(dir ledgerfile.Dir) bool { return isFull(string(dir)) }) {
		return errors.New("the ledger has no room for the record of one")
	}
	return err
}

// isFull reports whether a file system is out of blocks or inodes. One that has no limit reports a total of 0.
func isFull(path string) bool {
	var disk unix.Statfs_t
	return unix.Statfs(path, &disk) == nil && (disk.Blocks > 0 && disk.Bavail == 0 || disk.Files > 0 && disk.Ffree == 0)
}

func (n *liveNode) permanent(err error) error { return daemon.Permanent(n.client, err) }

func (n *liveNode) redial() { daemon.Redial(n.client) }

// keepsLedger reports whether a runtime is sure to record its runs. The shim may
// also be installed under another name, so the ledger is consulted either way.
func keepsLedger(runtime string) bool {
	return version.IsRuntimeName(runtime) || filepath.Base(runtime) == version.ShimBinary
}

// podOf returns the ID of the sandbox, for a container of CRI's with runc's runtime name.
// A handler's runtime_path leaves no trace in the container, but a pod's tasks share their shim.
func podOf(container containers.Container) string {
	if container.Runtime.Name != plugins.RuntimeRuncV2 || container.Spec == nil {
		return ""
	}
	var spec struct{ Annotations map[string]string }
	_ = json.Unmarshal(container.Spec.GetValue(), &spec) // What is not an OCI spec names no pod.
	return spec.Annotations["io.kubernetes.cri.sandbox-id"]
}

// persist calls try until it succeeds, fails for good, or ctx ends.
func persist(ctx context.Context, n node, try func() error) error {
	pauses := newPauses()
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
		sleep(ctx, pauses.Next())
		n.redial()
	}
	if last != nil {
		// Not wrapped: it may pass for the end of a context too.
		return fmt.Errorf("%w (containerd's last answer: %s)", ctx.Err(), last.Error())
	}
	return ctx.Err()
}

func newPauses() backoff.Pauses { return backoff.New(10*time.Millisecond, 500*time.Millisecond) }

func sleep(ctx context.Context, d time.Duration) {
	select {
	case <-time.After(d):
	case <-ctx.Done():
	}
}
