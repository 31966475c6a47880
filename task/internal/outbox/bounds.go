package outbox

import (
	"slices"

	"github.com/containerd/log"

	"github.com/sandboxshim/sandboxshim/internal/server/timeouts"
)

// While containerd is down, few events arise. But one that runs and takes no events, as when
// its ttrpc socket has been removed, makes new ones without end. The runc shim drops each
// after a few tries. The outbox drops the oldest once it has this many.
const (
	// maxQueued is the number of events of one task. Init's exit is among the
	// last events of its task, so dropping the oldest does not drop that.
	maxQueued = 10_000
	// maxDeleted is the number of deleted tasks whose events wait, each of which holds on to a keeper.
	maxDeleted = 100
)

// bound applies the limits to a queue that has just grown. The caller holds mu.
func (o *Outbox) bound(key taskKey, q *queue) {
	if len(q.events) > maxQueued {
		// The first one may be on its way.
		dropped := q.events[1]
		q.events = slices.Delete(q.events, 1, 2)
		q.forgetKey(dropped)
		if !q.overflowed {
			q.overflowed = true
			log.G(o.ctx).Errorf("containerd has not taken %d events of task %s, so its oldest are dropped", maxQueued, key.id)
		}
		o.ports.Clock.Go(dropped.Delivered) // The caller may be its pod.
	}
	if q.isOfDeletedTask() {
		q.stopReview()
		q.stopReview = o.ports.Clock.AfterFunc(timeouts.DeletedEvents, func() { o.dropIfTooManyDeleted(key, q) })
	}
}

func (q *queue) isOfDeletedTask() bool {
	return q.events[len(q.events)-1].Envelope.GetTopic() == "/tasks/delete"
}

func (o *Outbox) dropIfTooManyDeleted(key taskKey, q *queue) {
	o.mu.Lock()
	defer o.mu.Unlock()
	deleted := 0
	for _, other := range o.queues {
		if other.isOfDeletedTask() {
			deleted++
		}
	}
	if deleted > maxDeleted && o.queues[key] == q && q.isOfDeletedTask() {
		log.G(o.ctx).Errorf("containerd has not taken the events of %d deleted tasks, so those of task %s are dropped", deleted, key.id)
		o.remove(key, q)
	}
}
