package pod

import (
	api "github.com/containerd/containerd/api/runtime/task/v3"
	"google.golang.org/protobuf/proto"

	"github.com/sandboxshim/sandboxshim/internal/protocol/wire"
	"github.com/sandboxshim/sandboxshim/task/internal/replay"
	"github.com/sandboxshim/sandboxshim/task/internal/taskapi"
)

// answers returns the replies that the keeper gives by itself for a process, or
// else withdraws them. With these, containerd keeps its tasks even if it restarts
// while no server runs.
func (pr *process) answers(give bool) []wire.Answer {
	answer := func(method string, request proto.Message, reply func() proto.Message) wire.Answer {
		a := wire.Answer{Method: method, Payload: taskapi.Marshal(request)}
		if give {
			a.Response = taskapi.Encode(reply(), nil)
		}
		return a
	}
	t := pr.task
	answers := []wire.Answer{
		answer("State", &api.StateRequest{ID: t.ID, ExecID: pr.ExecID}, func() proto.Message { return pr.stateReply() }),
	}
	if pr.mayHaveQueuedStart() {
		answers[0].Response = nil
	} else if !pr.ended() {
		answers[0].While = pr.Name
	}
	if pr.isInit() {
		answers = append(answers,
			answer("Connect", &api.ConnectRequest{ID: t.ID}, func() proto.Message { return t.pod.connectReply(pr.Pid) }),
			answer(wire.MethodProbe, &api.PidsRequest{ID: t.ID}, func() proto.Message { return pr.probeReply() }))
	}
	return answers
}

// refreshExecs is for a commit that may freeze or thaw the task, which also shows in its execs' State.
// A task may have more execs than a commit can hold. So their stored replies are withdrawn
// before it and given again afterwards, and a crash leaves none that is wrong.
func (t *task) refreshExecs(c *replay.Commit) {
	execs := t.sortedExecs()
	setAnswers := func(give bool) {
		for _, pr := range execs {
			if !pr.ended() {
				t.pod.session.Send(&wire.Commit{Answers: pr.answers(give)})
			}
		}
	}
	setAnswers(false)
	c.Then(func() { setAnswers(true) })
}
