// Package reattach waits for containerd tasks without ever making up an exit.
//
// containerd's client turns any failed Wait call into status 255 at the zero time,
// so a restart of containerd looks like the death of every container. Here a wait
// outlasts the restart, and ends with a real exit or an error. When the task is
// gone it answers from the sandbox shim's ledger, which it finds by itself.
// Containers of other runtimes work too, for as long as containerd has their task.
//
// The namespace is the context's, or else the containerd client's default. While
// containerd is unreachable every call blocks, until its context ends. Errors
// that waiting cannot cure, such as a missing container or a denied permission,
// return at once and match those of package errdefs.
package reattach

import (
	"cmp"
	"context"
	"fmt"
	"time"

	containerd "github.com/containerd/containerd/v2/client"
	"github.com/containerd/containerd/v2/core/containers"
	"github.com/containerd/containerd/v2/pkg/namespaces"
	"github.com/containerd/errdefs"

	"github.com/sandboxshim/sandboxshim/ledger"
)

// Options adjust a Client. The zero value suits most programs.
type Options struct {
	// Root is containerd's root directory, or the ledger's own, as this program sees
	// it. That matters if it runs in a container. By default containerd is asked.
	Root string
	// Grace is how long a result may take after the first report that a run has
	// ended. The default is 5 s.
	Grace time.Duration
	// DrainTimeout is how long WaitAndRemove waits for output. The default is 10 s.
	DrainTimeout time.Duration
}

// Exit is how a process ended, as its parent saw it.
type Exit struct {
	// Code is 128+n after death by signal n.
	Code uint32
	// At is never zero.
	At time.Time
	// Record tells more, such as an OOM kill. It is nil if the ledger lacks this exit.
	Record *ledger.Record
}

// Client waits for the tasks of one containerd. It is safe for concurrent use,
// and holds nothing that needs closing.
type Client struct {
	node             node
	defaultNamespace string
	grace            time.Duration
	drainTimeout     time.Duration
}

// New returns a Client that uses client, which the caller keeps open.
func New(client *containerd.Client, options Options) *Client {
	return newClient(&liveNode{client: client, root: options.Root}, client.DefaultNamespace(), options)
}

func newClient(n node, defaultNamespace string, options Options) *Client {
	return &Client{
		node:             n,
		defaultNamespace: defaultNamespace,
		grace:            cmp.Or(options.Grace, 5*time.Second),
		drainTimeout:     cmp.Or(options.DrainTimeout, 10*time.Second),
	}
}

// Wait is Find followed by Run.Wait.
func (c *Client) Wait(ctx context.Context, id string) (Exit, error) {
	run, err := c.Find(ctx, id)
	if err != nil {
		return Exit{}, err
	}
	return run.Wait(ctx)
}

// WaitExec waits for an exec process. The ledger does not keep their exits, so
// one that has been deleted cannot be waited for.
func (c *Client) WaitExec(ctx context.Context, id, execID string) (Exit, error) {
	run, err := c.FindExec(ctx, id, execID)
	if err != nil {
		return Exit{}, err
	}
	return run.Wait(ctx)
}

// Find returns the latest run of the container that has this ID now, whether or
// not its task still exists. If it has none to show, the error is a *NoResultError.
func (c *Client) Find(ctx context.Context, id string) (*Run, error) { return c.find(ctx, id, "") }

// FindExec returns the exec process that has this ID now. The Run is for Wait and
// ReportEnded: WaitAndRemove refuses it.
func (c *Client) FindExec(ctx context.Context, id, execID string) (*Run, error) {
	if execID == "" {
		return nil, fmt.Errorf("wait in %s: empty exec ID: %w", id, errdefs.ErrInvalidArgument)
	}
	return c.find(ctx, id, execID)
}

func (c *Client) find(ctx context.Context, id, execID string) (*Run, error) {
	ctx, namespace, err := c.scope(ctx)
	if err != nil {
		return nil, err
	}
	var run *Run
	var first sighting
	if err := persist(ctx, c.node, func() error {
		container, err := c.node.container(ctx, id)
		if err != nil {
			return err
		}
		run = c.newRun(namespace, container)
		run.execID = execID
		first, err = run.look(ctx)
		return err
	}); err != nil {
		return nil, fmt.Errorf("find container %s: %w", id, err)
	}
	switch {
	case run.pinned():
		return run, nil
	case execID != "":
		return nil, fmt.Errorf("find exec %s in container %s: %w", execID, id, errdefs.ErrNotFound)
	default:
		return nil, run.vanished(first)
	}
}

// Track returns the run of a task that the caller has a handle on, even if the
// task or the container has been deleted since. WaitAndRemove drains task.IO.
func (c *Client) Track(ctx context.Context, container containerd.Container, task containerd.Task) (*Run, error) {
	ctx, namespace, err := c.scope(ctx)
	if err != nil {
		return nil, err
	}
	if task.ID() != container.ID() {
		return nil, fmt.Errorf("task %s is not of container %s: %w", task.ID(), container.ID(), errdefs.ErrInvalidArgument)
	}
	info, err := container.Info(ctx, containerd.WithoutRefreshedMetadata)
	if err == nil {
		run := c.newRun(namespace, info)
		run.task, run.identity = task, identity{known: true, pid: task.Pid()}
		if err = persist(ctx, c.node, func() error {
			_, err := run.look(ctx)
			return err
		}); err == nil {
			return run, nil
		}
	}
	return nil, fmt.Errorf("track container %s: %w", container.ID(), err)
}

func (c *Client) newRun(namespace string, container containers.Container) *Run {
	return &Run{
		client: c, namespace: namespace, id: container.ID,
		containerCreatedAt: container.CreatedAt, recorded: keepsLedger(container.Runtime.Name), pod: podOf(container),
		graceOver: make(chan struct{}),
	}
}

// scope returns ctx with its namespace made explicit.
func (c *Client) scope(ctx context.Context) (context.Context, string, error) {
	if _, ok := namespaces.Namespace(ctx); !ok && c.defaultNamespace != "" {
		ctx = namespaces.WithNamespace(ctx, c.defaultNamespace)
	}
	namespace, err := namespaces.NamespaceRequired(ctx)
	return ctx, namespace, err
}
