package pod

import (
	"fmt"
	"time"

	api "github.com/containerd/containerd/api/runtime/task/v3"
	"github.com/containerd/containerd/api/types"
	"github.com/containerd/errdefs"
	"google.golang.org/protobuf/proto"

	"github.com/sandboxshim/sandboxshim/internal/failpoint"
	"github.com/sandboxshim/sandboxshim/internal/wire"
	"github.com/sandboxshim/sandboxshim/task/internal/outbox"
	"github.com/sandboxshim/sandboxshim/task/internal/state"
	"github.com/sandboxshim/sandboxshim/task/internal/taskapi"
)

// maxRecord bounds the stored form of one process. A commit holds one such record
// and a few copies of its strings, so it always fits into wire.MaxBody.
const maxRecord = 2 << 20

// checkSize refuses a process whose paths and names are too long to store.
func checkSize(record []byte) error {
	if len(record) > maxRecord {
		return fmt.Errorf("the process's stdio and names take %d bytes, and the limit is %d: %w", len(record), maxRecord, errdefs.ErrResourceExhausted)
	}
	return nil
}

// commit is a message that the keeper applies whole, with the events that follow from it.
type commit struct {
	wire.Commit
	pod    *Pod
	task   *task
	events []outbox.Event
}

// A commitItem is one thing that a commit does.
type commitItem func(*commit)

// commit sends a change of a task to the keeper. There is no acknowledgement to
// wait for: the keeper applies all that is in its socket, in order, before it
// talks to another server.
func (p *Pod) commit(name string, t *task, parts ...commitItem) {
	c := commit{pod: p, task: t}
	for _, add := range parts {
		if add != nil {
			add(&c)
		}
	}
	failpoint.ReachFor(t.ID, "commit."+name+".before")
	p.send(&c.Commit)
	failpoint.ReachFor(t.ID, "commit."+name+".after")
	for _, e := range c.events {
		p.ports.Events.Add(e)
	}
}

// save stores a process, and for init the task with it.
func save(pr *process) commitItem {
	return func(c *commit) {
		record := wire.Record{Key: pr.recordKey()}
		if pr.isInit() {
			record.Value = state.Encode(&pr.task.Task)
		} else {
			record.Value = state.Encode(pr.Process)
		}
		c.Records, c.Answers = append(c.Records, record), append(c.Answers, c.pod.answers(pr, pr.Status.Visible())...)
	}
}

// erase removes the record of a process.
func erase(pr *process) commitItem {
	return func(c *commit) {
		c.Records, c.Answers = append(c.Records, wire.Record{Key: pr.recordKey()}), append(c.Answers, c.pod.answers(pr, false)...)
	}
}

// answers returns the replies that the keeper gives by itself for a process, or
// else withdraws them. With these, containerd keeps its tasks even if it restarts
// while no server runs.
func (p *Pod) answers(pr *process, give bool) []wire.Answer {
	answer := func(method string, request proto.Message, reply func() proto.Message) wire.Answer {
		a := wire.Answer{Method: method, Payload: taskapi.Marshal(request)}
		if give {
			a.Response = taskapi.Encode(reply(), nil)
		}
		return a
	}
	t := pr.task
	answers := []wire.Answer{
		answer("State", &api.StateRequest{ID: t.ID, ExecID: pr.ExecID}, func() proto.Message { return taskapi.State(&t.Task, pr.Process) }),
	}
	if !pr.ended() {
		answers[0].While = pr.Name
	}
	if pr.isInit() {
		answers = append(answers,
			answer("Connect", &api.ConnectRequest{ID: t.ID}, func() proto.Message { return p.connectReply(pr.Pid) }),
			answer(wire.MethodProbe, &api.PidsRequest{ID: t.ID}, func() proto.Message { return taskapi.Probe(pr.Pid) }))
	}
	return answers
}

// commitFreeze commits a change of init that also shows in its execs' State. A
// task may have more execs than a commit can hold. So their stored replies are
// withdrawn first and given again afterwards, and a crash leaves none that is wrong.
func (p *Pod) commitFreeze(name string, t *task, parts ...commitItem) {
	execs := t.sortedExecs()
	setAnswers := func(give bool) {
		for _, pr := range execs {
			if !pr.ended() {
				p.send(&wire.Commit{Answers: p.answers(pr, give)})
			}
		}
	}
	setAnswers(false)
	p.commit(name, t, parts...)
	setAnswers(true)
}

// publish adds an event that tells of the present.
func publish(event proto.Message) commitItem { return publishPast(event, time.Time{}) }

// publishPast adds an event for something that may have occurred long ago.
func publishPast(event proto.Message, occurred time.Time) commitItem {
	return func(c *commit) {
		p, t := c.pod, c.task
		p.lastEvent++
		key, envelope := eventKey(p.lastEvent, t.ID), taskapi.Envelope(&t.Task, event, p.ports.Clock.Now())
		c.Records = append(c.Records, wire.Record{Key: key, Value: taskapi.Marshal(envelope)})
		c.events = append(c.events, p.event(key, t.ID, envelope, occurred))
	}
}

// event prepares a stored event for the outbox.
func (p *Pod) event(key, id string, envelope *types.Envelope, occurred time.Time) outbox.Event {
	delivered := new(future[struct{}])
	p.newestEvent[id] = delivered
	e := outbox.Event{Key: fmt.Sprint(p.keeper, key), TaskID: id, Envelope: envelope, Occurred: occurred}
	p.markForDocker(key, &e)
	e.Delivered = func() {
		p.loop.Do(func() {
			if e.Docker == nil {
				p.eraseEvent(key)
			}
			if delivered.resolve(struct{}{}); p.newestEvent[id] == delivered {
				delete(p.newestEvent, id)
			}
		})
	}
	return e
}

func (p *Pod) eraseEvent(key string) { p.send(&wire.Commit{Records: []wire.Record{{Key: key}}}) }

// answer adds the answer to the request.
func (r *request) answer(reply proto.Message, err error) commitItem {
	return func(c *commit) {
		delete(r.requests, r.call)
		c.Call, c.Response = r.call, taskapi.Encode(reply, err)
	}
}
