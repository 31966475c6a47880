package replay

import (
	"fmt"

	"github.com/containerd/errdefs"
	"google.golang.org/protobuf/proto"

	"github.com/sandboxshim/sandboxshim/internal/build/failpoint"
	"github.com/sandboxshim/sandboxshim/internal/protocol/wire"
	"github.com/sandboxshim/sandboxshim/internal/server/timeouts"
	"github.com/sandboxshim/sandboxshim/task/internal/loop"
	"github.com/sandboxshim/sandboxshim/task/internal/taskapi"
)

// Request is a call from containerd that has not been answered.
type Request struct {
	*Job
	// ID is the keeper's number for the call, which is the same under every server.
	ID      uint64
	Address taskapi.Address

	name      string
	method    Method
	queue     queue
	replayed  bool
	crashes   crashes
	abandoned bool
	// last is the commit that goes with the reply.
	last *change
}

// Method is how the requests of one name are served.
type Method struct {
	// Undo, if set, runs in place of the handler for a request that has begun and keeps
	// crashing the server. Otherwise the handler runs, and finds each of its steps interrupted.
	Undo func(r *Request, cause error) error
	// Enlist marks a method that is never refused. It lets other jobs answer the request while its handler is held back.
	Enlist func(*Request)
	// StepsOutlast says that a step may go on after its request has failed.
	StepsOutlast bool

	schedule   Schedule
	newMessage func() taskapi.Request
	handle     func(*Request, taskapi.Request) (proto.Message, error)
}

// Handler returns the method for a handler, which checks, takes steps and returns its reply.
func Handler[T any, M interface {
	*T
	taskapi.Request
}](schedule Schedule, handle func(*Request, M) (proto.Message, error)) Method {
	return Method{
		schedule:   schedule,
		newMessage: func() taskapi.Request { return M(new(T)) },
		handle:     func(r *Request, m taskapi.Request) (proto.Message, error) { return handle(r, m.(M)) },
	}
}

// receive starts the job for a call.
func (s *Session) receive(call *wire.Call) {
	r := &Request{Job: &Job{session: s}, ID: call.ID, name: call.Method, method: s.service.Method(call.Method), replayed: s.replaying}
	if call.Timeout > 0 {
		r.deadline = r.Now().Add(call.Timeout)
	}
	s.requests[r.ID] = r
	if call.Abandoned {
		r.abandon()
	}
	s.start(fmt.Sprintf("request %d (%.32s)", r.ID, r.name), func(c crashes) {
		r.crashes = c
		reply, err := r.serve(call)
		s.replying = nil
		// An earlier server may have left a command running, which could reach the next container of this ID.
		if r.replayed && r.last == nil && !r.method.StepsOutlast {
			r.Interrupt()
		}
		r.Answer(reply, err)
		r.leaveQueue()
	})
}

func (r *Request) serve(call *wire.Call) (proto.Message, error) {
	m := r.method
	if m.handle == nil || !taskapi.Serves(call) {
		return nil, fmt.Errorf("method %s of service %s: %w", call.Method, call.Service, errdefs.ErrNotImplemented)
	}
	message := m.newMessage()
	var err error
	if r.Address, err = taskapi.Decode(call, message); err != nil {
		return nil, err
	}
	if m.schedule != AtOnce {
		r.joinQueue(queue{Address: r.Address})
	}
	if m.Enlist != nil && r.crashes > 0 {
		m.Enlist(r)
	}
	if r.crashes.backOff(r.Job); !r.crashes.blamed() {
		failpoint.ReachFor(r.Address.ID, "request."+r.name)
	}
	switch begun := r.session.service.HasBegun(r); {
	case begun && r.crashes.blamed() && m.Undo != nil:
		return nil, m.Undo(r, errCrashes)
	case begun || m.Enlist != nil:
	case r.crashes.blamed():
		return nil, errCrashes
	case m.schedule != AtOnce && call.Crashes == 0 && r.Err() != nil: // No server has seen it, so it has taken no step.
		return nil, r.Err()
	case m.schedule == InOrder && !r.AwaitTurn(Forever):
		return nil, fmt.Errorf("an earlier request is still changing the process: %w", r.Err())
	}
	return m.handle(r, message)
}

// Answer answers a request and ends its waits, unless it has been answered. A handler's own reply needs no such call.
func (r *Request) Answer(reply proto.Message, err error) {
	s := r.session
	if s.requests[r.ID] != r {
		return
	}
	delete(s.requests, r.ID)
	r.cancel()
	if answer := (wire.Commit{Call: r.ID, Response: taskapi.Encode(reply, err)}); r.last != nil {
		s.commit(*r.last, answer)
	} else {
		s.Send(&answer)
	}
}

// Abandoned reports whether the caller's connection has closed.
func (r *Request) Abandoned() bool { return r.abandoned }

// AwaitWhileHeard is Await that also ends when the request is abandoned.
func (r *Request) AwaitWhileHeard(cond *loop.Cond, done func() bool) {
	r.Await(Forever, cond, func() bool { return done() || r.abandoned })
}

// abandon lets a change go on for a while, and ends any other request.
func (r *Request) abandon() {
	r.abandoned = true
	r.changed.Signal()
	if r.method.schedule == AtOnce {
		r.cancel()
	} else {
		r.session.loop.After(timeouts.Abandoned, r.cancel)
	}
}
