package recovery

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"sync"
	"sync/atomic"
	"time"

	api "github.com/containerd/containerd/api/runtime/task/v3"
	"github.com/containerd/ttrpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/types/known/emptypb"

	"github.com/sandboxshim/sandboxshim/internal/server/timeouts"
	"github.com/sandboxshim/sandboxshim/internal/sys/proc"
	"github.com/sandboxshim/sandboxshim/task/internal/taskapi"
)

// Keepers is what Recover needs of the shim command.
type Keepers interface {
	// Open starts or joins the keeper for a namespace's recovered tasks.
	Open(ctx context.Context, namespace string) (socket string, client *ttrpc.Client, err error)
	// Vacate removes a keeper's socket if nobody listens on it.
	Vacate(socket string)
}

// Recover puts a stopped task back for each task of a containerd that has no keeper any
// more, and returns their number. A containerd that starts meanwhile waits for it.
//
// It returns soon after ctx ends, even if it is stuck on a disk, and the process must then
// exit. What it has done by then stays. It calls keepers and problem from any goroutine.
func Recover(ctx context.Context, root string, keepers Keepers, problem func(error)) (int, error) {
	admit, err := keepContainerdOut(root)
	if errors.Is(err, fs.ErrNotExist) {
		return 0, nil // containerd has never run.
	} else if err != nil {
		return 0, err
	}
	defer admit()

	r := returner{keepers: keepers, problem: problem, homes: map[string]*home{}}
	s := search{root: root, problem: problem, found: func(o orphan) { r.putBack(ctx, o) }}
	searched := make(chan error, 1)
	go func() {
		err := s.run(ctx)
		r.close()
		searched <- err
	}()
	select {
	case err = <-searched:
	case <-ctx.Done():
		select {
		case err = <-searched:
		case <-time.After(timeouts.Settling):
			err = ctx.Err()
		}
	}
	return int(r.count.Load()), err
}

// returner hands orphans to keepers.
type returner struct {
	keepers Keepers
	problem func(error)
	count   atomic.Int64

	mu    sync.Mutex
	homes map[string]*home // by namespace; nil if the keeper failed
}

// home is the keeper of one namespace's recovered tasks.
type home struct {
	keeper proc.Identity
	socket string
	client *ttrpc.Client
	// refused reports the first of what may be a thousand equal failures.
	refused sync.Once
}

// putBack makes the bundle first. If the keeper then does not get the task, containerd cleans that up.
func (r *returner) putBack(ctx context.Context, o orphan) {
	h := r.homeOf(ctx, o.Namespace)
	if h == nil || ctx.Err() != nil {
		return
	}
	o.Keeper, o.KeeperSocket = h.keeper, h.socket
	oldSocket, err := o.writeBundle()
	if err != nil {
		r.problem(fmt.Errorf("%s/%s: make its bundle: %w", o.Namespace, o.ID, err))
		return
	}
	if oldSocket != "" && oldSocket != h.socket {
		r.keepers.Vacate(oldSocket)
	}
	switch err := h.client.Call(ctx, "containerd.task.v3.Task", taskapi.MethodRecover, taskapi.RecoverRequest(o.Task), new(emptypb.Empty)); {
	case err == nil:
		r.count.Add(1)
	case status.Code(err) == codes.Unimplemented:
		h.refused.Do(func() {
			r.problem(errors.New("the running server is too old to take tasks back: run sandboxctl upgrade"))
		})
	case ctx.Err() == nil:
		r.problem(fmt.Errorf("%s/%s: %w", o.Namespace, o.ID, err))
	}
}

func (r *returner) homeOf(ctx context.Context, namespace string) *home {
	r.mu.Lock()
	defer r.mu.Unlock()
	if _, tried := r.homes[namespace]; !tried && ctx.Err() == nil {
		var err error
		if r.homes[namespace], err = r.open(ctx, namespace); err != nil {
			r.problem(fmt.Errorf("start a keeper for the namespace %s: %w", namespace, err))
		}
	}
	return r.homes[namespace]
}

func (r *returner) open(ctx context.Context, namespace string) (*home, error) {
	socket, client, err := r.keepers.Open(ctx, namespace)
	if err != nil {
		return nil, err
	}
	h := &home{socket: socket, client: client}
	// The answer also shows that the keeper has a server.
	reply, err := api.NewTTRPCTaskClient(client).Connect(ctx, new(api.ConnectRequest))
	if err == nil {
		h.keeper, err = proc.Identify(int(reply.GetShimPid()))
	}
	if err != nil {
		_ = client.Close()
		return nil, err
	}
	return h, nil
}

func (r *returner) close() {
	for _, h := range r.homes {
		if h != nil {
			_ = h.client.Close()
		}
	}
}
