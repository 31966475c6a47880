package pod

import (
	"fmt"
	"slices"
	"time"

	"github.com/containerd/errdefs"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/emptypb"

	"github.com/sandboxshim/sandboxshim/internal/failpoint"
	"github.com/sandboxshim/sandboxshim/internal/timeouts"
	"github.com/sandboxshim/sandboxshim/internal/wire"
	"github.com/sandboxshim/sandboxshim/task/internal/taskapi"
)

// request is a call from containerd that has not been answered.
type request struct {
	job
	name    string
	method  method
	address taskapi.Address
	queue   queue
	// abandoned says that the caller's connection has closed.
	abandoned bool
}

// queue names requests that take turns: those that change a process, or those that read a task's cgroup.
type queue struct {
	taskapi.Address
	reads bool
}

// A schedule says when a method's requests run.
type schedule int

const (
	// atOnce requests wait for no other.
	atOnce schedule = iota
	// inOrder requests wait for the earlier ones that change the same process.
	inOrder
	// urgent requests join that queue, but decide themselves how long to wait in it.
	urgent
)

// A method's handler returns the answer, or nil and nil if it has arranged for that.
type method struct {
	schedule   schedule
	newMessage func() taskapi.Request
	handle     func(*request, taskapi.Request) (proto.Message, error)
}

func handler[T any, M interface {
	*T
	taskapi.Request
}](schedule schedule, handle func(*request, M) (proto.Message, error)) method {
	return method{
		schedule:   schedule,
		newMessage: func() taskapi.Request { return M(new(T)) },
		handle:     func(r *request, m taskapi.Request) (proto.Message, error) { return handle(r, m.(M)) },
	}
}

// methods lacks Shutdown, which the keeper answers.
var methods = map[string]method{
	"Connect":        handler(atOnce, (*request).connect),
	wire.MethodProbe: handler(atOnce, (*request).probe),
	"Wait":           handler(atOnce, (*request).wait),
	"State":          handler(atOnce, (*request).state),
	"Pids":           handler(atOnce, (*request).pids),
	"Stats":          handler(atOnce, (*request).stats),
	"CloseIO":        handler(atOnce, (*request).closeIO),
	"ResizePty":      handler(atOnce, (*request).resize),
	"Create":         handler(inOrder, (*request).create),
	"Start":          handler(inOrder, (*request).start),
	"Exec":           handler(inOrder, (*request).exec),
	"Pause":          handler(inOrder, (*request).pause),
	"Resume":         handler(inOrder, (*request).resume),
	"Update":         handler(inOrder, (*request).update),
	"Checkpoint":     handler(inOrder, (*request).checkpoint),
	"Kill":           handler(urgent, (*request).kill),
	"Delete":         handler(urgent, (*request).delete),

	taskapi.MethodRecover: handler(inOrder, (*request).recover),
}

var empty = new(emptypb.Empty)

// receive starts the job for a call. Calls that are replayed come in their first
// order, so the one that was under way is first in its queue again.
func (p *Pod) receive(call *wire.Call, replayed bool) {
	r := &request{job: job{Pod: p, call: call.ID, replayed: replayed}, name: call.Method, method: methods[call.Method]}
	if call.Timeout > 0 {
		r.deadline = r.now().Add(call.Timeout)
	}
	p.requests[r.call] = r
	if call.Abandoned {
		r.abandon()
	}
	r.run(fmt.Sprintf("request %d (%.32s)", r.call, r.name), func() {
		if reply, err := r.serve(call); reply != nil || err != nil {
			// An earlier server may have left a command running, which could reach the
			// next container of this ID. Only Delete's is meant to outlast its request.
			if replayed && r.name != "Delete" {
				r.send(&wire.Interrupt{Call: r.call})
			}
			r.reply(reply, err)
		}
		r.leaveQueue()
	})
}

func (r *request) serve(call *wire.Call) (proto.Message, error) {
	if r.method.handle == nil || !taskapi.Serves(call) {
		return nil, fmt.Errorf("method %s of service %s: %w", call.Method, call.Service, errdefs.ErrNotImplemented)
	}
	message := r.method.newMessage()
	var err error
	if r.address, err = taskapi.Decode(call, message); err != nil {
		return nil, err
	}
	if r.method.schedule != atOnce {
		r.joinQueue(queue{Address: r.address})
	}
	// containerd takes a failed Wait for an exit, so a Wait neither fails nor lets a Delete overtake it.
	isWait := r.name == "Wait"
	if t := r.tasks[r.address.ID]; isWait && r.crashes > 0 && t != nil {
		if pr := t.process(r.address.ExecID); pr != nil {
			pr.waiters = append(pr.waiters, r)
		}
	}
	r.backOff()
	if !r.causesCrashes() {
		failpoint.ReachFor(r.address.ID, "request."+r.name)
	}
	switch {
	case isWait || r.begunProcess() != nil: // what has begun must be completed or undone
	case r.causesCrashes():
		return nil, errCrashes
	case r.method.schedule != atOnce && call.Crashes == 0 && r.err() != nil:
		return nil, r.err()
	case r.method.schedule == inOrder && !r.awaitTurn(forever):
		return nil, fmt.Errorf("an earlier request is still changing the process: %w", r.err())
	}
	return r.method.handle(r, message)
}

// begunProcess returns the process whose status this request has changed under an earlier server, or nil.
func (r *request) begunProcess() *process {
	switch t := r.tasks[r.address.ID]; {
	case t == nil:
		return nil
	case t.Init.Call == r.call:
		return t.init
	case t.execs[r.address.ExecID] != nil && t.execs[r.address.ExecID].Call == r.call:
		return t.execs[r.address.ExecID]
	}
	return nil
}

func (r *request) joinQueue(q queue) { r.queue, r.queues[q] = q, append(r.queues[q], r) }

// awaitTurn reports whether the earlier requests in the queue are done within the limit.
func (r *request) awaitTurn(limit time.Duration) bool {
	return r.await(limit, &r.changed, func() bool { return r.queues[r.queue][0] == r })
}

func (r *request) leaveQueue() {
	if rest := slices.DeleteFunc(r.queues[r.queue], func(other *request) bool { return other == r }); len(rest) == 0 {
		delete(r.queues, r.queue)
	} else {
		r.queues[r.queue] = rest
		rest[0].changed.Signal()
	}
}

// cancelChanges cancels the requests that change a process, apart from Kill and Delete.
func (p *Pod) cancelChanges(a taskapi.Address) {
	for _, r := range p.queues[queue{Address: a}] {
		if r.method.schedule == inOrder {
			r.cancel()
		}
	}
}

// abandon winds up a request whose connection has closed.
func (r *request) abandon() {
	r.abandoned = true
	r.changed.Signal()
	if r.method.schedule == atOnce {
		r.cancel()
	} else {
		r.loop.After(timeouts.Abandoned, r.cancel)
	}
}

// reply answers a request that changes nothing more.
func (r *request) reply(message proto.Message, err error) {
	if r.requests[r.call] == r {
		delete(r.requests, r.call)
		r.send(&wire.Commit{Call: r.call, Response: taskapi.Encode(message, err)})
	}
}
