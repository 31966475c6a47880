package proxy

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"time"

	"github.com/containerd/containerd/api/services/tasks/v1"
	tasktypes "github.com/containerd/containerd/api/types/task"
	containerd "github.com/containerd/containerd/v2/client"
	"github.com/containerd/errdefs"
	"github.com/containerd/errdefs/pkg/errgrpc"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/sandboxshim/sandboxshim/internal/node/daemon"
	"github.com/sandboxshim/sandboxshim/reattach"
)

// outputTimeout covers the 2 s for which the shim holds a reply to Wait while output is being read.
const outputTimeout = 3 * time.Second

// A waiter answers the Tasks service's Wait.
type waiter struct {
	client   *containerd.Client
	reattach *reattach.Client
}

// register claims that one method, and leaves the service's others to the
// forwarder. As a stream, it passes the same interceptor as they do.
func (w waiter) register(server *grpc.Server) {
	server.RegisterService(&grpc.ServiceDesc{
		ServiceName: tasks.Tasks_ServiceDesc.ServiceName,
		Streams: []grpc.StreamDesc{{StreamName: "Wait", Handler: func(_ any, call grpc.ServerStream) error {
			var request tasks.WaitRequest
			if err := call.RecvMsg(&request); err != nil {
				return err
			}
			reply, err := w.wait(withCallersHeaders(call.Context()), &request)
			if err != nil {
				return err
			}
			return call.SendMsg(reply)
		}}},
	}, nil)
}

// wait gives containerd's own reply if there is one, and otherwise that of package reattach.
func (w waiter) wait(ctx context.Context, request *tasks.WaitRequest) (*tasks.WaitResponse, error) {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	// The run must be identified before an outage, but that must not delay the call.
	find := sync.OnceValues(func() (*reattach.Run, error) {
		if request.ExecID != "" {
			return w.reattach.FindExec(ctx, request.ContainerID, request.ExecID)
		}
		return w.reattach.Find(ctx, request.ContainerID)
	})
	go find() //nolint:errcheck // The call below gets the same results.

	reply, refusal := w.client.TaskService().Wait(ctx, request)
	if refusal == nil {
		return reply, nil
	}
	notFound := status.Code(refusal) == codes.NotFound
	if !notFound && daemon.Permanent(w.client, errgrpc.ToNative(refusal)) != nil {
		return nil, refusal
	}
	run, err := find()
	if err != nil {
		if notFound {
			return nil, refusal
		}
		return nil, toStatus(err)
	}
	exit, err := run.Wait(ctx)
	if err != nil {
		return nil, toStatus(err)
	}
	w.awaitOutput(ctx, request, exit)
	return &tasks.WaitResponse{ExitStatus: exit.Code, ExitedAt: timestamppb.New(exit.At)}, nil
}

// awaitOutput waits for the shim's own reply, which comes once the output has
// been read. reattach can know the exit sooner, and ctr and nerdctl stop reading then.
func (w waiter) awaitOutput(ctx context.Context, request *tasks.WaitRequest, exit reattach.Exit) {
	ctx, cancel := context.WithTimeout(ctx, outputTimeout)
	defer cancel()
	service := w.client.TaskService()
	state, _ := service.Get(ctx, &tasks.GetRequest{ContainerID: request.ContainerID, ExecID: request.ExecID})
	if p := state.GetProcess(); p.GetStatus() == tasktypes.Status_STOPPED && p.ExitedAt.AsTime().Equal(exit.At) {
		_, _ = service.Wait(ctx, request)
	}
}

// toStatus gives a run without a result the code that containerd has for a task that is gone.
func toStatus(err error) error {
	if _, ok := errors.AsType[*reattach.NoResultError](err); ok {
		err = fmt.Errorf("%s: %w", err.Error(), errdefs.ErrNotFound)
	}
	return errgrpc.ToGRPC(err)
}
