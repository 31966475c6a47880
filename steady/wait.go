package steady

import (
	"context"
	"strings"
	"time"

	"github.com/containerd/containerd/api/services/containers/v1"
	"github.com/containerd/containerd/api/services/tasks/v1"
	"github.com/containerd/containerd/api/types/task"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/connectivity"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"
)

const (
	// confirmAfter is when a retried Wait is taken to have reached containerd.
	confirmAfter = 50 * time.Millisecond
	// maxUnexplainedFailures is how many attempts in a row may fail for another
	// reason than an outage. A containerd that is stopping can give any error once.
	maxUnexplainedFailures = 10
)

// A wait is one Wait call of the program's. Only the goroutine in run changes it.
type wait struct {
	conn        *grpc.ClientConn
	invoke      grpc.UnaryInvoker
	options     []grpc.CallOption
	request     *tasks.WaitRequest
	reconnector *reconnector

	// handle and traits tell the process from later ones. traits is nil until it has been seen.
	handle *handle
	traits *traits
	// exit is set once the process has been seen stopped.
	exit *tasks.WaitResponse
}

// traits are what a later process is unlikely to share even if it has the same
// pid, as all processes of one sandbox have under some runtimes.
type traits struct {
	containerCreatedAt    int64
	stdin, stdout, stderr string
}

// A sighting is whichever process had the name at one moment.
type sighting struct {
	pid    uint32
	traits traits
	// exit is nil unless the process has stopped.
	exit *tasks.WaitResponse
}

func (w *wait) run(ctx context.Context, reply *tasks.WaitResponse) error {
	// A call that is made without a connection could be held until containerd is
	// back, and then reach a later process. It needs the checks of a retry.
	if w.conn.GetState() == connectivity.Ready {
		if err := w.firstAttempt(ctx, reply); err == nil || w.isFinal(err) {
			return err
		}
	}
	for unexplained := 0; ; {
		exit, err := w.retry(ctx)
		if err != nil && w.exit != nil {
			exit, err = w.exit, nil
		}
		if err == nil {
			proto.Reset(reply)
			proto.Merge(reply, exit)
			return nil
		}
		if unexplained++; isOutage(err) {
			unexplained = 0
		}
		if ctx.Err() != nil {
			return status.FromContextError(ctx.Err()).Err()
		}
		if w.isFinal(err) || unexplained == maxUnexplainedFailures {
			return err
		}
		w.reconnector.pause(ctx, w.conn)
	}
}

// firstAttempt sends the program's call as it is, and notes meanwhile which
// process it reaches. Looking first would give others time to delete the process.
func (w *wait) firstAttempt(ctx context.Context, reply *tasks.WaitResponse) error {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	seen := make(chan *sighting, 1)
	go func() {
		s, _ := w.look(ctx)
		seen <- s
	}()
	err := w.invoke(ctx, waitMethod, w.request, reply, w.conn, w.options...)
	// A look that is still under way could see what has come since.
	cancel()
	if s := <-seen; s != nil {
		if s.pid != 0 && !w.handle.accepts(s.pid) {
			// The program waits with the handle of an earlier process, which containerd allows.
			w.handle = &handle{}
		}
		w.recognise(s)
	}
	return err
}

// retry calls Wait between two checks that the name is still the process's. It
// does so for a stopped process too, since a shim may hold the reply until the
// output has been read.
func (w *wait) retry(ctx context.Context) (*tasks.WaitResponse, error) {
	if _, err := w.check(ctx); err != nil {
		return nil, err
	}
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	reply, done := &tasks.WaitResponse{}, make(chan error, 1)
	go func() { done <- w.invoke(ctx, waitMethod, w.request, reply, w.conn, w.options...) }()

	var err error
	confirmed := false
	select {
	case err = <-done:
	case <-time.After(confirmAfter):
		if _, err := w.check(ctx); err != nil {
			// The call may still write to what the program's call options point to.
			cancel()
			<-done //nolint:errcheck // It was cancelled just now.
			return nil, err
		}
		confirmed = true
		err = <-done
	}
	if err != nil {
		return nil, err
	}
	// Another client may have deleted the process since it exited, or even reused
	// its ID. The reply still counts if the check above found the process while the
	// call was pending, unless it equals the exit of the later process.
	now, err := w.check(ctx)
	if err != nil && (!confirmed || (now != nil && proto.Equal(now.exit, reply))) {
		return nil, err
	}
	return reply, nil
}

// check fails unless the name still belongs to the process. If another has it, that one is returned too.
func (w *wait) check(ctx context.Context) (*sighting, error) {
	// This is read first: if Start returns during the look, the look may rightly see no pid yet.
	started := w.handle.pid.Load() != 0
	s, err := w.look(ctx)
	if err != nil {
		return nil, err
	}
	if (started && s.pid == 0) || !w.recognise(s) {
		return s, status.Errorf(codes.NotFound, "the exit of %s is unknown: it was deleted while this client was disconnected, and a later process has its ID", w.subject())
	}
	return s, nil
}

// recognise reports whether s is the process, and if so learns from it.
func (w *wait) recognise(s *sighting) bool {
	if (w.traits != nil && *w.traits != s.traits) || (s.pid != 0 && !w.handle.accepts(s.pid)) {
		return false
	}
	w.traits, w.exit = &s.traits, s.exit
	return true
}

// look asks containerd which process has the name now. It leaves out the call
// options of the Wait, since some of them, such as grpc.Header, collect its results.
func (w *wait) look(ctx context.Context) (*sighting, error) {
	var got tasks.GetResponse
	if err := w.invoke(ctx, getProcessMethod, &tasks.GetRequest{ContainerID: w.request.ContainerID, ExecID: w.request.ExecID}, &got, w.conn); err != nil {
		return nil, err
	}
	p := got.GetProcess()
	if p.GetStatus() == task.Status_UNKNOWN {
		// containerd 1.7 and 2.0 say this of a slow shim. A dead one gives NotFound.
		return nil, status.Errorf(codes.Unavailable, "containerd cannot get the state of %s from its shim", w.subject())
	}
	var owner containers.GetContainerResponse
	if err := w.invoke(ctx, getContainerMethod, &containers.GetContainerRequest{ID: w.request.ContainerID}, &owner, w.conn); err != nil {
		return nil, err
	}
	s := &sighting{pid: p.Pid, traits: traits{owner.GetContainer().GetCreatedAt().AsTime().UnixNano(), p.Stdin, p.Stdout, p.Stderr}}
	if p.Status == task.Status_STOPPED && p.ExitedAt.GetSeconds() > 0 {
		s.exit = &tasks.WaitResponse{ExitStatus: p.ExitStatus, ExitedAt: p.ExitedAt}
	}
	return s, nil
}

func (w *wait) subject() string {
	if w.request.ExecID != "" {
		return "exec " + w.request.ExecID + " in task " + w.request.ContainerID
	}
	return "task " + w.request.ContainerID
}

// isFinal reports whether another attempt would be of no use.
func (w *wait) isFinal(err error) bool {
	switch status.Code(err) {
	case codes.NotFound, codes.InvalidArgument, codes.FailedPrecondition, codes.PermissionDenied, codes.Unauthenticated, codes.Unimplemented:
		return true
	default:
		return w.conn.GetState() == connectivity.Shutdown
	}
}

// isOutage reports whether containerd or the shim is away or slow, which may last for any time.
func isOutage(err error) bool {
	switch status.Code(err) {
	case codes.DeadlineExceeded:
		return true
	case codes.Unavailable:
		// gRPC passes on only the text of a failed dial. A refusal is not final at
		// once, since containerd sets its socket's owner just after creating it.
		return !strings.Contains(err.Error(), "connect: permission denied")
	default:
		return false
	}
}
