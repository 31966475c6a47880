package sim

import (
	"slices"
	"time"

	"github.com/containerd/containerd/api/events"
	"github.com/containerd/containerd/api/types"
	"google.golang.org/protobuf/proto"

	"github.com/sandboxshim/sandboxshim/internal/timeouts"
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
	// dockerExits has the process of each exit event of Docker's.
	dockerExits map[*types.Envelope]*process
}

func (l *eventLog) noteDockerExit(w *world, r *run, envelope *types.Envelope) {
	if envelope.GetTopic() != "/tasks/exit" || !outbox.IsDockers(r.id, r.init.stdout()) {
		return
	}
	if l.dockerExits == nil {
		l.dockerExits = map[*types.Envelope]*process{}
	}
	l.dockerExits[envelope] = r.init
	if id := decode[events.TaskExit](w, envelope.GetEvent().GetValue()).GetID(); id != r.id {
		l.dockerExits[envelope] = r.process(id)
	}
}

// nextMayBeLeftOut reports whether the next event is an exit that dockerd has come to collect.
func (l *eventLog) nextMayBeLeftOut() bool {
	p := l.dockerExits[l.committed[l.arrived]]
	return p != nil && (p.deleteAsked || p.run.init.deleteAsked)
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
				if e.Delivered(); e.Docker != nil {
					w.remind(s, e, w.now+w.between(time.Millisecond, timeouts.DockerReconnect))
				}
				q.events = q.events[1:]
			}
		}
		if len(q.events) > 0 {
			w.forward(s, q)
		}
	})
}

// remind keeps an exit of Docker's until its time is up, and checks that a repeat could not follow the task's deletion.
func (w *world) remind(s *server, e outbox.Event, until time.Duration) {
	w.after(w.between(time.Millisecond, timeouts.DockerRepeat), func() {
		if s.dead {
			return
		}
		if e.Docker.Wanted.Err() != nil || w.now > until {
			e.Docker.Over()
			return
		}
		for _, later := range slices.Backward(w.containerd.events[e.TaskID].committed) {
			if proto.Equal(later, e.Envelope) {
				break
			}
			if later.GetTopic() == "/tasks/delete" {
				w.failf("an exit of %s is repeated after its deletion", e.TaskID)
			}
		}
		w.remind(s, e, until)
	})
}

// checkArrival allows the next event of a task, or an exact copy of an earlier one.
func (w *world) checkArrival(e outbox.Event) {
	log := w.containerd.events[e.TaskID]
	same := func(other *types.Envelope) bool {
		return other.GetTopic() == e.Envelope.GetTopic() && other.GetTimestamp().AsTime().Equal(e.Envelope.GetTimestamp().AsTime()) &&
			slices.Equal(other.GetEvent().GetValue(), e.Envelope.GetEvent().GetValue())
	}
	for !slices.ContainsFunc(log.committed[:log.arrived], same) && log.arrived < len(log.committed) && !same(log.committed[log.arrived]) && log.nextMayBeLeftOut() {
		log.arrived++
	}
	if log.arrived < len(log.committed) && same(log.committed[log.arrived]) {
		log.arrived++
	} else if !slices.ContainsFunc(log.committed[:log.arrived], same) {
		w.failf("the event %s of %s arrives out of order, or was never committed", e.Envelope.GetTopic(), e.TaskID)
	}
}
