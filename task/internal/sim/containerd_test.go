package sim

import (
	"slices"
	"time"

	"github.com/containerd/containerd/api/types"

	"github.com/sandboxshim/sandboxshim/task/internal/outbox"
)

// containerd is the other end of the clients' connection, and of the outbox.
type containerd struct {
	downUntil time.Duration
	events    map[string]*eventLog // by task ID
}

// eventLog has a task's events in the order of their commits, and how many have arrived.
type eventLog struct {
	committed []*types.Envelope
	arrived   int
}

// eventQueue is a server's undelivered events for one task.
type eventQueue struct{ events []outbox.Event }

func (w *world) restartContainerd() {
	w.tracef("containerd: dies")
	w.containerd.downUntil = w.now + w.between(10*time.Millisecond, 30*time.Second)
	w.keeper.dropClient()
}

func (l *link) Expedite(_, _ string) { l.step() }

// Add follows package outbox.
func (l *link) Add(e outbox.Event) {
	if !l.step() {
		return
	}
	q := l.server.outbox[e.TaskID]
	if q == nil {
		q = new(eventQueue)
		l.server.outbox[e.TaskID] = q
	}
	if q.events = append(q.events, e); len(q.events) == 1 {
		l.w.forward(l.server, q)
	}
}

func (w *world) forward(s *server, q *eventQueue) {
	w.after(max(w.containerd.downUntil-w.now, 0)+w.between(50*time.Microsecond, 5*time.Millisecond), func() {
		if s.dead {
			return
		}
		if e := q.events[0]; w.now >= w.containerd.downUntil {
			if w.checkArrival(e); !w.strikes(lostReply) {
				e.Delivered()
				q.events = q.events[1:]
			}
		}
		if len(q.events) > 0 {
			w.forward(s, q)
		}
	})
}

// checkArrival allows the next event of a task, or an exact copy of an earlier one.
func (w *world) checkArrival(e outbox.Event) {
	log := w.containerd.events[e.TaskID]
	same := func(other *types.Envelope) bool {
		return other.GetTopic() == e.Envelope.GetTopic() && other.GetTimestamp().AsTime().Equal(e.Envelope.GetTimestamp().AsTime()) &&
			slices.Equal(other.GetEvent().GetValue(), e.Envelope.GetEvent().GetValue())
	}
	if log.arrived < len(log.committed) && same(log.committed[log.arrived]) {
		log.arrived++
	} else if !slices.ContainsFunc(log.committed[:log.arrived], same) {
		w.failf("the event %s of %s arrives out of order, or was never committed", e.Envelope.GetTopic(), e.TaskID)
	}
}
