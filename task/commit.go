package task

import (
	"time"

	taskapi "github.com/containerd/containerd/api/runtime/task/v3"
	"github.com/containerd/containerd/api/types"
	tasktypes "github.com/containerd/containerd/api/types/task"
	"github.com/containerd/typeurl/v2"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/anypb"
	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/sandboxshim/sandboxshim/internal/failpoint"
	"github.com/sandboxshim/sandboxshim/internal/wire"
	"github.com/sandboxshim/sandboxshim/task/internal/outbox"
	"github.com/sandboxshim/sandboxshim/task/internal/state"
)

// change collects what one commit holds.
type change struct {
	pod    *pod
	commit wire.Commit
	events []outbox.Event
	saved  []*process
	// occurred is set when the events tell of something that may be long past.
	occurred time.Time
}

// commit runs edit under the mutex and sends the result to the keeper as one
// message. An edit that fails must not have changed anything.
//
// There is no acknowledgement to wait for: the keeper applies all that is in its
// socket, in order, before it talks to another server.
func (p *pod) commit(name string, edit func(*change) error) error {
	p.mu.Lock()
	defer p.mu.Unlock()
	if err := p.ctx.Err(); err != nil {
		return err
	}
	ch := change{pod: p}
	if err := edit(&ch); err != nil || len(ch.commit.Records) == 0 && len(ch.commit.Settled) == 0 && ch.commit.Call == 0 {
		return err
	}
	failpoint.Reach("commit." + name + ".before")
	p.keeper.Send(&ch.commit)
	failpoint.Reach("commit." + name + ".after")

	for _, e := range ch.events {
		e.Occurred = ch.occurred
		p.service.outbox.Add(e)
	}
	for _, pr := range ch.saved {
		pr.answerWaiters()
	}
	close(p.changed)
	p.changed = make(chan struct{})
	return nil
}

// save stores a process, and for init the task with it.
func (ch *change) save(pr *process) {
	record := wire.Record{Key: pr.recordKey()}
	if pr.isInit() {
		record.Value = state.Encode(&pr.task.Task)
	} else {
		record.Value = state.Encode(pr.Process)
	}
	ch.store(pr, record)
}

// saveAll stores a task and its execs, whose State shows whether it is paused.
func (ch *change) saveAll(t *task) {
	ch.save(t.init)
	for _, pr := range t.execs {
		ch.save(pr)
	}
}

// remove deletes a process, and for init the task with it.
func (ch *change) remove(pr *process) {
	t := pr.task
	if pr.isInit() {
		for _, exec := range t.execs {
			ch.remove(exec)
		}
		delete(ch.pod.tasks, t.ID)
		t.cleanUp()
	} else {
		delete(t.execs, pr.ExecID)
	}
	pr.Status = state.Deleted
	if pr.Exit == nil {
		pr.Exit = state.Unknown()
	}
	ch.store(pr, wire.Record{Key: pr.recordKey()})
}

// store adds a record, and the answers that the keeper gives for the process.
// With these, containerd keeps its tasks even if it restarts while no server runs.
func (ch *change) store(pr *process, record wire.Record) {
	ch.commit.Records = append(ch.commit.Records, record)
	ch.saved = append(ch.saved, pr)

	leave := func(method string, request, response proto.Message, while string) {
		a := wire.Answer{Method: method, Payload: marshal(request)}
		if pr.Status != state.Creating && pr.Status != state.Deleted {
			a.Response, a.While = encodeResponse(response, nil), while
		}
		ch.commit.Answers = append(ch.commit.Answers, a)
	}
	id, while := pr.task.ID, pr.Name
	if pr.Status.Ended() {
		while = ""
	}
	leave("State", &taskapi.StateRequest{ID: id, ExecID: pr.ExecID}, pr.stateResponse(), while)
	if pr.isInit() {
		leave("Connect", &taskapi.ConnectRequest{ID: id}, ch.pod.connectResponse(pr.Pid), "")
		leave(wire.MethodProbe, &taskapi.PidsRequest{ID: id}, probeResponse(pr.Pid), "")
	}
}

// publish adds an event of a task.
func (ch *change) publish(t *task, topic string, event proto.Message) {
	p := ch.pod
	envelope := &types.Envelope{Timestamp: timestamppb.Now(), Namespace: t.Namespace, Topic: topic, Event: marshalAny(event)}
	p.lastEvent++
	key := eventKey(p.lastEvent, t.ID)
	ch.commit.Records = append(ch.commit.Records, wire.Record{Key: key, Value: marshal(envelope)})
	ch.events = append(ch.events, p.event(key, t.ID, envelope))
}

func (p *pod) event(key, id string, envelope *types.Envelope) outbox.Event {
	return outbox.Event{TaskID: id, Envelope: envelope, Delivered: func() {
		p.keeper.Send(&wire.Commit{Records: []wire.Record{{Key: key}}})
	}}
}

// answer adds the answer to a call.
func (ch *change) answer(c *call, response proto.Message, err error) {
	if ch.pod.retire(c) {
		ch.commit.Call, ch.commit.Response = c.id, encodeResponse(response, err)
	}
}

// The topics of containerd's task events.
const (
	topicCreate      = "/tasks/create"
	topicStart       = "/tasks/start"
	topicOOM         = "/tasks/oom"
	topicExit        = "/tasks/exit"
	topicDelete      = "/tasks/delete"
	topicExecAdded   = "/tasks/exec-added"
	topicExecStarted = "/tasks/exec-started"
	topicPaused      = "/tasks/paused"
	topicResumed     = "/tasks/resumed"
)

var apiStatus = map[state.Status]tasktypes.Status{
	state.Created:  tasktypes.Status_CREATED,
	state.Starting: tasktypes.Status_CREATED,
	state.Running:  tasktypes.Status_RUNNING,
	state.Pausing:  tasktypes.Status_PAUSING,
	state.Paused:   tasktypes.Status_PAUSED,
	state.Stopped:  tasktypes.Status_STOPPED,
}

// marshal encodes a message. That fails only for a string that is not UTF-8, and
// ours come from requests, which were checked, or have been cleaned.
func marshal(m proto.Message) []byte {
	b, _ := proto.Marshal(m)
	return b
}

func marshalAny(m proto.Message) *anypb.Any {
	a, _ := typeurl.MarshalAnyToProto(m)
	return a
}
