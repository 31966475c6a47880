// Package steady makes the plain Wait of containerd's Go client truthful.
//
// That client reports any failed Wait call as status 255 at the zero time. The
// call fails when containerd restarts, and when its context ends. With this line,
// task.Wait and process.Wait outlast both, and deliver the real exit:
//
//	client, err := containerd.New(address, containerd.WithDialOpts(steady.DialOptions(steady.IgnoreCancel())))
//
// A Wait that is retried stays with its process, and never reports the exit of a
// later one with the same ID. If the process is gone, and its exit with it, the
// Wait fails, so callers must still check ExitStatus.Error. No other call is
// changed or repeated.
//
// The package works with any runtime, and with containerd's clients 1.7 and 2.
package steady

import (
	"context"

	"github.com/containerd/containerd/api/services/tasks/v1"
	"google.golang.org/grpc"
)

const (
	waitMethod         = "/containerd.services.tasks.v1.Tasks/Wait"
	getProcessMethod   = "/containerd.services.tasks.v1.Tasks/Get"
	getContainerMethod = "/containerd.services.containers.v1.Containers/Get"
)

// An Option adjusts DialOptions or Interceptor.
type Option func(*interceptor)

// IgnoreCancel makes a Wait outlive the cancellation and the deadline of its
// context. It then ends with the process, or when the client is closed.
//
// It is an option because some callers rely on cancellation: they put a time
// limit on Wait, or cancel it to stop watching. containerd's own WithProcessKill
// does the former, and with this option waits for as long as the kill takes.
func IgnoreCancel() Option {
	return func(i *interceptor) { i.ignoreCancel = true }
}

// Interceptor returns the interceptor that DialOptions installs, for a program
// that has dial options of its own. Pass it to grpc.WithChainUnaryInterceptor,
// after any interceptor that sets the namespace of some calls only.
func Interceptor(options ...Option) grpc.UnaryClientInterceptor {
	i := &interceptor{}
	for _, option := range options {
		option(i)
	}
	return i.intercept
}

type interceptor struct {
	ignoreCancel bool
	handles      handles
	reconnector  reconnector
}

func (i *interceptor) intercept(ctx context.Context, method string, request, reply any, conn *grpc.ClientConn, invoke grpc.UnaryInvoker, options ...grpc.CallOption) error {
	waitRequest, isWaitRequest := request.(*tasks.WaitRequest)
	waitReply, isWaitReply := reply.(*tasks.WaitResponse)
	if !isWaitRequest || !isWaitReply {
		err := invoke(ctx, method, request, reply, conn, options...)
		if err == nil {
			i.handles.observe(ctx, conn, request, reply)
		}
		return err
	}
	if i.ignoreCancel {
		ctx = context.WithoutCancel(ctx)
	}
	w := wait{
		conn: conn, invoke: invoke, options: options, request: waitRequest,
		reconnector: &i.reconnector,
		handle:      i.handles.find(nameOf(ctx, conn, waitRequest.ContainerID, waitRequest.ExecID)),
	}
	return w.run(ctx, waitReply)
}
