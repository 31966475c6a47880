package task

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"sync/atomic"
	"time"

	"github.com/containerd/errdefs"
	"github.com/containerd/errdefs/pkg/errgrpc"
	"github.com/containerd/ttrpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/emptypb"

	"github.com/sandboxshim/sandboxshim/internal/wire"
)

const (
	// abandonGrace is how long a change may go on after containerd has gone away.
	// Most finish, and containerd finds the result when it returns.
	abandonGrace = 10 * time.Second
	// maxCrashes is the number of servers that a change may see die before it
	// is taken for the cause.
	maxCrashes = 16
	// maxMessage bounds an error's text, far below ttrpc's limit.
	maxMessage = 64 << 10
)

var errPoisoned = fmt.Errorf("the server crashed %d times during this call: %w", maxCrashes, errdefs.ErrAborted)

// call is a request from containerd.
type call struct {
	id      uint64
	method  string
	address address
	// ctx ends when nobody waits for the answer any more.
	ctx    context.Context
	cancel context.CancelFunc
	// turn is closed when earlier changes to the process are done.
	turn <-chan struct{}

	replayed  bool // an earlier server may have begun it
	poisoned  bool
	abandoned atomic.Bool
}

// A method's mode says how its calls are scheduled.
type mode int

const (
	// instant calls run as they arrive, and must not wait.
	instant mode = iota
	// reading calls run aside.
	reading
	// ordered calls wait for their turn with the process.
	ordered
	// urgent calls have a turn too, but decide themselves how long to wait for it.
	urgent
)

type request interface {
	proto.Message
	GetID() string
}

// A method's handler returns the answer, or nil and nil if it has arranged for it.
type method struct {
	mode       mode
	newRequest func() request
	handle     func(*pod, *call, request) (proto.Message, error)
}

func handler[T any, R interface {
	*T
	request
}](mode mode, handle func(*pod, *call, R) (proto.Message, error)) method {
	return method{
		mode:       mode,
		newRequest: func() request { return R(new(T)) },
		handle:     func(p *pod, c *call, r request) (proto.Message, error) { return handle(p, c, r.(R)) },
	}
}

// methodFor returns a method of the Task service, whose versions 2 and 3 are
// alike on the wire. The keeper answers Shutdown.
func methodFor(service, name string) (method, bool) {
	if service != "containerd.task.v2.Task" && service != "containerd.task.v3.Task" {
		return method{}, false
	}
	m, ok := methods[name]
	return m, ok
}

var methods = map[string]method{
	"Connect":        handler(instant, (*pod).connect),
	wire.MethodProbe: handler(instant, (*pod).probe),
	"Wait":           handler(instant, (*pod).wait),
	"CloseIO":        handler(instant, (*pod).closeIO),
	"State":          handler(reading, (*pod).state),
	"Pids":           handler(reading, (*pod).pids),
	"Stats":          handler(reading, (*pod).stats),
	"ResizePty":      handler(reading, (*pod).resize),
	"Create":         handler(ordered, (*pod).create),
	"Start":          handler(ordered, (*pod).start),
	"Exec":           handler(ordered, (*pod).exec),
	"Pause":          handler(ordered, (*pod).pause),
	"Resume":         handler(ordered, (*pod).resume),
	"Update":         handler(ordered, (*pod).update),
	"Checkpoint":     handler(ordered, (*pod).checkpoint),
	"Kill":           handler(urgent, (*pod).kill),
	"Delete":         handler(urgent, (*pod).delete),
}

var empty = new(emptypb.Empty)

// dispatch starts a call.
func (p *pod) dispatch(m *wire.Call) {
	c := &call{id: m.ID, method: m.Method, replayed: m.Crashes > 0, poisoned: m.Crashes >= maxCrashes}
	if m.Timeout > 0 {
		c.ctx, c.cancel = context.WithTimeout(p.ctx, m.Timeout)
	} else {
		c.ctx, c.cancel = context.WithCancel(p.ctx)
	}
	method, known := methodFor(m.Service, m.Method)
	var req request
	err := fmt.Errorf("method %s of service %s: %w", m.Method, m.Service, errdefs.ErrNotImplemented)
	if known {
		req = method.newRequest()
		if err = proto.Unmarshal(m.Payload, req); err != nil {
			err = fmt.Errorf("%s request: %w: %w", m.Method, err, errdefs.ErrInvalidArgument)
		}
		c.address.id = req.GetID()
		if exec, ok := req.(interface{ GetExecID() string }); ok {
			c.address.execID = exec.GetExecID()
		}
	}
	leave := func() {}
	if err == nil && method.mode >= ordered {
		c.turn, leave = p.lanes.Join(c.address)
	}
	p.mu.Lock()
	p.calls[c.id] = c
	p.mu.Unlock()
	if m.Abandoned {
		p.abandon(c.id)
	}

	run := func() {
		defer leave()
		var response proto.Message
		if err == nil && method.mode >= ordered {
			err = p.admit(c, method.mode)
		}
		if err == nil {
			response, err = method.handle(p, c, req)
		}
		if response != nil || err != nil {
			p.mu.Lock()
			defer p.mu.Unlock()
			p.reply(c, response, err)
		}
	}
	if method.mode == instant {
		run()
	} else {
		p.work.Go(run)
	}
}

// admit decides whether a change goes ahead. One that an earlier server began
// always does, to be completed or undone.
func (p *pod) admit(c *call, mode mode) error {
	if p.hasBegun(c) {
		return nil
	}
	if c.poisoned {
		return errPoisoned
	}
	if !c.replayed && c.ctx.Err() != nil {
		return c.ctx.Err()
	}
	if mode == ordered {
		return c.awaitTurn(c.ctx)
	}
	return nil
}

func (p *pod) hasBegun(c *call) bool {
	p.mu.Lock()
	defer p.mu.Unlock()
	t := p.tasks[c.address.id]
	if t == nil {
		return false
	}
	exec := t.execs[c.address.execID]
	return t.Init.Call == c.id || exec != nil && exec.Call == c.id
}

// awaitTurn waits until the call has its turn, and succeeds if it has although ctx has ended.
func (c *call) awaitTurn(ctx context.Context) error {
	select {
	case <-c.turn:
	case <-ctx.Done():
	}
	select {
	case <-c.turn:
		return nil
	default:
		return fmt.Errorf("an earlier call is still changing the process: %w", ctx.Err())
	}
}

// abandon winds up a call whose connection has closed.
func (p *pod) abandon(id uint64) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if c := p.calls[id]; c != nil {
		c.abandoned.Store(true)
		if c.turn == nil {
			c.cancel()
		} else {
			time.AfterFunc(abandonGrace, c.cancel)
		}
	}
}

// interrupt cancels the calls on a process, but for its deletion.
func (p *pod) interrupt(a address) {
	p.mu.Lock()
	defer p.mu.Unlock()
	for _, c := range p.calls {
		if c.address == a && c.turn != nil && c.method != "Delete" {
			c.cancel()
		}
	}
}

// retire marks a call as answered, and reports false if it already was. The caller holds mu.
func (p *pod) retire(c *call) bool {
	if p.calls[c.id] != c {
		return false
	}
	delete(p.calls, c.id)
	c.cancel()
	return true
}

// reply answers a call that changes nothing more. The caller holds mu.
func (p *pod) reply(c *call, response proto.Message, err error) {
	if p.retire(c) {
		p.keeper.Send(&wire.Commit{Call: c.id, Response: encodeResponse(response, err)})
	}
}

func encodeResponse(response proto.Message, err error) []byte {
	if err != nil {
		return marshal(&ttrpc.Response{Status: statusOf(err).Proto()})
	}
	return marshal(&ttrpc.Response{Status: status.New(codes.OK, "").Proto(), Payload: marshal(response)})
}

// statusOf is the one place where an error gets its code.
func statusOf(err error) *status.Status {
	code := status.Code(errgrpc.ToGRPC(err))
	if errors.Is(err, context.DeadlineExceeded) {
		code = codes.DeadlineExceeded
	}
	message := err.Error()
	if s, ok := err.(interface{ GRPCStatus() *status.Status }); ok {
		message = s.GRPCStatus().Message()
	}
	return status.New(code, strings.ToValidUTF8(message[:min(len(message), maxMessage)], "\uFFFD"))
}
