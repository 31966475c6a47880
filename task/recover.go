package task

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"sync"
	"sync/atomic"

	api "github.com/containerd/containerd/api/runtime/task/v3"
	"github.com/containerd/ttrpc"
	"golang.org/x/sys/unix"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/types/known/emptypb"

	"github.com/sandboxshim/sandboxshim/internal/bundle"
	"github.com/sandboxshim/sandboxshim/internal/inotify"
	"github.com/sandboxshim/sandboxshim/internal/proc"
	"github.com/sandboxshim/sandboxshim/task/internal/salvage"
	"github.com/sandboxshim/sandboxshim/task/internal/taskapi"
)

// recoverAtOnce bounds the requests that wait in a keeper, and so the memory that it keeps afterwards.
const recoverAtOnce = 32

// Keepers is what Recover needs of the shim command.
type Keepers interface {
	// Open starts or joins the keeper for a namespace's recovered tasks.
	Open(ctx context.Context, namespace string) (socket string, client *ttrpc.Client, err error)
	// Vacate removes a keeper's socket if nobody listens on it.
	Vacate(socket string)
}

// Recover puts a stopped task back for each task of a containerd that has no
// keeper any more, and returns their number. containerd must not be running.
//
// It returns when ctx ends, even if a read of root is stuck, and what it has done
// by then stays. It calls keepers only from its own goroutine, and problem from any.
func Recover(ctx context.Context, root string, keepers Keepers, problem func(error)) (int, error) {
	orphans, searched := make(chan salvage.Orphan), make(chan error, 1)
	go func() {
		searched <- salvage.FindOrphans(ctx, root, func(o salvage.Orphan) {
			select {
			case orphans <- o:
			case <-ctx.Done():
			}
		}, problem)
	}()

	r := recovery{keepers: keepers, problem: problem, homes: map[string]*home{}, slots: make(chan struct{}, recoverAtOnce)}
	for {
		select {
		case o := <-orphans:
			r.putBack(ctx, o)
		case err := <-searched:
			return r.finish(), cmp.Or(err, ctx.Err())
		case <-ctx.Done():
			return r.finish(), ctx.Err()
		}
	}
}

// watchBundle notices containerd's removal of a bundle, which begins with a rename.
func watchBundle(dir bundle.Dir, notify func()) (stop func(), err error) {
	return inotify.Watch(string(dir), unix.IN_MOVE_SELF|unix.IN_DELETE_SELF, notify)
}

type recovery struct {
	keepers Keepers
	problem func(error)
	homes   map[string]*home // by namespace; nil if the keeper failed
	slots   chan struct{}
	calls   sync.WaitGroup
	count   atomic.Int64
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
func (r *recovery) putBack(ctx context.Context, o salvage.Orphan) {
	h, tried := r.homes[o.Namespace]
	if !tried {
		var err error
		if h, err = r.open(ctx, o.Namespace); err != nil {
			r.problem(fmt.Errorf("start a keeper for the namespace %s: %w", o.Namespace, err))
		}
		r.homes[o.Namespace] = h
	}
	if h == nil || ctx.Err() != nil {
		return
	}
	o.Keeper, o.KeeperSocket = h.keeper, h.socket
	oldSocket, err := o.WriteBundle()
	if err != nil {
		r.problem(fmt.Errorf("%s/%s: make its bundle: %w", o.Namespace, o.ID, err))
		return
	}
	if oldSocket != "" && oldSocket != h.socket {
		r.keepers.Vacate(oldSocket)
	}
	r.slots <- struct{}{}
	r.calls.Go(func() {
		defer func() { <-r.slots }()
		err := h.client.Call(ctx, "containerd.task.v3.Task", taskapi.MethodRecover, taskapi.RecoverRequest(o.Task), new(emptypb.Empty))
		switch {
		case err == nil:
			r.count.Add(1)
		case status.Code(err) == codes.Unimplemented:
			h.refused.Do(func() {
				r.problem(errors.New("the running server is too old to take tasks back: run sandboxctl upgrade"))
			})
		case ctx.Err() == nil:
			r.problem(fmt.Errorf("%s/%s: %w", o.Namespace, o.ID, err))
		}
	})
}

func (r *recovery) open(ctx context.Context, namespace string) (*home, error) {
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

func (r *recovery) finish() int {
	r.calls.Wait()
	for _, h := range r.homes {
		if h != nil {
			_ = h.client.Close()
		}
	}
	return int(r.count.Load())
}
