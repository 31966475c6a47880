package sim

import (
	"slices"
	"time"

	"github.com/containerd/containerd/api/events"
	"github.com/containerd/containerd/api/types"

	"github.com/sandboxshim/sandboxshim/internal/server/timeouts"
	"github.com/sandboxshim/sandboxshim/task/internal/taskapi"
)

// eventLog has the events of a task ID in the order of their commits, and how many have had their turn.
type eventLog struct {
	committed []*event
	passed    int
	// awaitedUntil is when the latest Delete stops waiting for them.
	awaitedUntil time.Duration
}

// event is what a server has committed, and what has become of it.
type event struct {
	topic       string
	run         *run
	index       int // in its log
	committedAt time.Duration
	arrivals    []time.Duration
	// applied says that the keeper has taken its commit, and so no longer gives the replies from before it.
	applied bool
	// dockerExit is the process, if this is the exit of one that dockerd has started.
	dockerExit *process
	// explains is the exit, if this is the OOM event that comes with its repeats. That has no turn of its own.
	explains *event
}

// eventKey tells events apart, since no two turns have the same time.
type eventKey struct {
	topic, value string
	at           time.Time
}

func keyOf(envelope *types.Envelope) eventKey {
	return eventKey{envelope.GetTopic(), string(envelope.GetEvent().GetValue()), envelope.GetTimestamp().AsTime()}
}

func (w *world) noteEvent(r *run, envelope *types.Envelope) {
	log, key := w.containerd.events[r.id], keyOf(envelope)
	e := &event{topic: key.topic, run: r, index: len(log.committed), committedAt: w.now}
	log.committed, w.events[key] = append(log.committed, e), e
	if e.topic != "/tasks/exit" {
		return
	}
	p := r.process(decode[events.TaskExit](w, envelope.GetEvent().GetValue()).GetID())
	if p.exitEvent = e; r.readByDocker() && p.startTold {
		e.dockerExit = p
		oom := eventKey{"/tasks/oom", string(taskapi.Marshal(&events.TaskOOM{ContainerID: r.id})), key.at}
		if w.events[oom] == nil && r.oomKills > 0 {
			w.events[oom] = &event{topic: oom.topic, run: r, committedAt: w.now, explains: e}
		}
	}
}

// findEvent allows only an exact copy of what was committed.
func (w *world) findEvent(envelope *types.Envelope) *event {
	e := w.events[keyOf(envelope)]
	if e == nil {
		w.failf("an event %s is sent that was never committed", envelope.GetTopic())
		return &event{run: w.runs[0]}
	}
	return e
}

// checkSending is for an event from before containerd's start, which must wait until its clients are ready.
func (w *world) checkSending(e *event) {
	c := &w.containerd
	if !e.applied && e.explains == nil {
		w.failf("the event %s of %s is sent while State may still deny it", e.topic, e.run.runID)
	}
	if e.committedAt > c.startedAt || c.unidentified {
		return
	}
	const scheduling = 10 * time.Millisecond
	if w.now < c.downUntil+timeouts.Subscribers && w.now > c.events[e.run.id].awaitedUntil+scheduling {
		w.failf("the event %s of %s is sent before containerd's subscribers are back", e.topic, e.run.runID)
	}
	if e.dockerExit != nil && !w.dockerdHasRestored("") {
		w.failf("the exit of %v is sent to a dockerd that is starting", e.dockerExit)
	}
	if e.dockerExit != nil && e.run.init.deleteTold {
		w.failf("the exit of %v is sent to a dockerd that has found it by itself", e.dockerExit)
	}
}

// mayBeLeftOut reports whether dockerd learns of an exit in another way: it has come to delete the process, or has restarted.
func (w *world) mayBeLeftOut(e *event) bool {
	p := e.dockerExit
	return p != nil && (p.mayBeDeleted() || p.diedAt.Sub(epoch) < w.containerd.dockerdRestoredAt)
}

// checkArrival allows the next event of a task, or an earlier one again.
func (w *world) checkArrival(e *event) {
	w.tracef("containerd: gets %s of %s", e.topic, e.run.runID)
	log := w.containerd.events[e.run.id]
	e.arrivals = append(e.arrivals, w.now)
	if e.explains == nil && e.index >= log.passed {
		w.checkNoneIsMissing(log.committed[log.passed:e.index])
		log.passed = e.index + 1
	}
	deleted := func(other *event) bool { return other.run == e.run && other.topic == "/tasks/delete" }
	if (e.dockerExit != nil || e.explains != nil) && slices.ContainsFunc(log.committed[:log.passed], deleted) {
		w.failf("the event %s of %s is repeated after its deletion", e.topic, e.run.runID)
	}
}

func (w *world) checkNoneIsMissing(skipped []*event) {
	for _, e := range skipped {
		if !w.mayBeLeftOut(e) && !w.script.outboxOverflows {
			w.failf("the event %s of %s never arrives, or comes out of order", e.topic, e.run.runID)
		}
	}
}
