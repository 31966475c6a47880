package pod

import (
	"context"
	"fmt"
	"slices"

	"github.com/containerd/containerd/api/events"
	"github.com/containerd/containerd/api/types"
	"google.golang.org/protobuf/proto"

	"github.com/sandboxshim/sandboxshim/internal/server/timeouts"
	"github.com/sandboxshim/sandboxshim/internal/sys/uptime"
	"github.com/sandboxshim/sandboxshim/task/internal/callers"
	"github.com/sandboxshim/sandboxshim/task/internal/outbox"
	"github.com/sandboxshim/sandboxshim/task/internal/replay"
	"github.com/sandboxshim/sandboxshim/task/internal/taskapi"
)

// publish adds an event that tells of the present.
func (t *task) publish(event proto.Message) replay.Item {
	return t.publishPast(event, t.pod.ports.Clock.Uptime())
}

// publishPast adds an event for something that may have occurred long ago. The keeper stores it until it is delivered.
//
// It goes out only when the keeper has applied its commit. Until then the keeper's reply to State
// could deny the event, and Docker 29 ignores the exit of a task that it finds running.
func (t *task) publishPast(event proto.Message, occurred uptime.Instant) replay.Item {
	return func(c *replay.Commit) {
		p := t.pod
		p.lastEvent++
		key, envelope := eventKey(p.lastEvent, t.ID), taskapi.Envelope(&t.Task, event, p.ports.Clock.Now())
		replay.Put(key, taskapi.Marshal(envelope))(c)
		p.unapplied = append(p.unapplied, p.event(key, t.ID, envelope, occurred))
		c.OnceApplied(func() {
			p.ports.Events.Add(p.unapplied[0])
			p.unapplied = slices.Delete(p.unapplied, 0, 1)
		})
	}
}

// event prepares a stored event for the outbox.
func (p *Pod) event(key, id string, envelope *types.Envelope, occurred uptime.Instant) outbox.Event {
	delivered := new(replay.Future[struct{}])
	p.newestEvent[id] = delivered
	p.undelivered++
	e := outbox.Event{Key: fmt.Sprint(p.keeper, key), TaskID: id, Envelope: envelope, Occurred: occurred}
	if t := p.tasks[id]; t != nil && callers.Of(&t.Task).HearsOnlyEvents {
		t.remindIfExit(key, &e)
	}
	e.Delivered = func() {
		p.session.Do(func() {
			if e.Docker == nil {
				p.session.Erase(key)
			}
			p.undelivered, p.lastDelivery = p.undelivered-1, p.ports.Clock.Uptime()
			if delivered.Resolve(struct{}{}); p.newestEvent[id] == delivered {
				delete(p.newestEvent, id)
			}
		})
	}
	return e
}

// flushEvents waits a while for containerd to take the task's events.
func (t *task) flushEvents(j *replay.Job) {
	if len(t.pod.unapplied) > 0 {
		j.AwaitKeeper()
	}
	if delivered := t.pod.newestEvent[t.ID]; delivered != nil {
		t.pod.ports.Events.Expedite(t.Namespace, t.ID)
		delivered.Await(j, timeouts.EventFlush)
	}
}

// maxEventsAhead is a tenth of what the outbox keeps for a task.
const maxEventsAhead = 1000

// keepPaceWithEvents slows a caller that makes events faster than containerd takes them. It does not wait
// for a containerd that takes none, until the outbox begins to drop events. It fails if the caller's time runs out.
func (p *Pod) keepPaceWithEvents(j *replay.Job) error {
	if p.undelivered <= maxEventsAhead || p.ports.Clock.Uptime() >= p.lastDelivery.Add(timeouts.Stuck) {
		return nil
	}
	j.Sleep(timeouts.Poll)
	return j.Err()
}

// A reminder is an exit event that stays in the keeper until its client has collected the exit.
type reminder struct {
	key      string
	withdraw context.CancelCauseFunc
}

// remindIfExit has the outbox repeat a stored event, if it is the exit of a process that was started.
func (t *task) remindIfExit(key string, e *outbox.Event) {
	exit := new(events.TaskExit)
	if !taskapi.Holds(e.Envelope, exit) {
		return
	}
	pr := t.execs[exit.GetID()]
	if exit.GetID() == t.ID {
		pr = t.init
	}
	// A stored event may be that of an earlier process with the same ID.
	if pr == nil || pr.Exit == nil || pr.StartedAt.IsZero() || !proto.Equal(exit, taskapi.ExitEvent(&t.Task, pr.Process)) {
		return
	}
	var repeat []*types.Envelope
	if pr.Exit.OOMKilled {
		repeat = append(repeat, taskapi.Envelope(&t.Task, &events.TaskOOM{ContainerID: t.ID}, e.Envelope.GetTimestamp().AsTime()))
	}
	wanted, withdraw := context.WithCancelCause(context.Background())
	pr.reminder = &reminder{key, withdraw}
	e.Occurred, e.Docker = pr.ExitUptime, &outbox.DockerExit{
		Task: new(t.Task), ExecID: pr.ExecID, Started: pr.StartUptime, Inherited: e.Occurred == 0,
		Repeat: append(repeat, e.Envelope), Wanted: wanted, Over: func() { pr.session().Do(pr.endReminder) },
	}
}

// endReminder makes sure that neither this server nor a later one repeats the process's exit.
func (pr *process) endReminder() {
	if pr.reminder != nil {
		pr.reminder.withdraw(outbox.ErrCollected)
		pr.session().Erase(pr.reminder.key)
		pr.reminder = nil
	}
}

// collected notes that a client has come to delete the process, and for init its task.
func (pr *process) collected() {
	if pr.endReminder(); pr.isInit() {
		for _, exec := range pr.task.sortedExecs() {
			exec.endReminder()
		}
	}
}

// withdrawReminders ends this server's repeats for the task. What is still stored is left to the next one.
func (t *task) withdrawReminders() {
	for _, pr := range t.processes() {
		if pr.reminder != nil {
			pr.reminder.withdraw(nil)
		}
	}
}
