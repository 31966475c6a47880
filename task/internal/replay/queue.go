package replay

import (
	"slices"
	"time"

	"github.com/sandboxshim/sandboxshim/task/internal/taskapi"
)

// A Schedule says when a method's requests run.
type Schedule int

const (
	// AtOnce requests wait for no other.
	AtOnce Schedule = iota
	// InOrder requests wait for the earlier ones that change the same process.
	InOrder
	// Urgent requests join that queue, but decide themselves how long to wait in it.
	Urgent
)

// queue names requests that take turns: those that change a process, or those that read something slow of it.
type queue struct {
	taskapi.Address
	reads bool
}

func (r *Request) joinQueue(q queue) {
	r.queue, r.session.queues[q] = q, append(r.session.queues[q], r)
}

// AwaitTurn reports whether the earlier requests in the queue are done within the limit.
func (r *Request) AwaitTurn(limit time.Duration) bool {
	return r.Await(limit, &r.changed, func() bool { return r.session.queues[r.queue][0] == r })
}

// AwaitTurnToRead has an AtOnce request wait for the earlier ones that have called this for its process.
func (r *Request) AwaitTurnToRead() bool {
	r.joinQueue(queue{Address: r.Address, reads: true})
	return r.AwaitTurn(Forever)
}

func (r *Request) leaveQueue() {
	queues := r.session.queues
	if rest := slices.DeleteFunc(queues[r.queue], func(other *Request) bool { return other == r }); len(rest) == 0 {
		delete(queues, r.queue)
	} else {
		queues[r.queue] = rest
		rest[0].changed.Signal()
	}
}

// CancelRivals cancels the requests of other methods in the request's queue.
func (r *Request) CancelRivals() {
	for _, other := range r.session.queues[r.queue] {
		if other.name != r.name {
			other.cancel()
		}
	}
}

// CancelChanges cancels the InOrder requests for a process.
func (s *Session) CancelChanges(a taskapi.Address) {
	for _, r := range s.queues[queue{Address: a}] {
		if r.method.schedule == InOrder {
			r.cancel()
		}
	}
}
