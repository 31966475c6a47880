package pod

import (
	"context"

	"github.com/containerd/containerd/api/events"
	"github.com/containerd/containerd/api/types"
	"google.golang.org/protobuf/proto"

	"github.com/sandboxshim/sandboxshim/task/internal/outbox"
	"github.com/sandboxshim/sandboxshim/task/internal/taskapi"
)

// dockerExit is an exit event that stays in the keeper until dockerd has collected the exit.
type dockerExit struct {
	key      string
	withdraw context.CancelFunc
}

// markForDocker marks a stored event if it is the exit of a process that dockerd has started.
func (p *Pod) markForDocker(key string, e *outbox.Event) {
	t, exit := p.tasks[e.TaskID], new(events.TaskExit)
	if t == nil || !outbox.IsDockers(t.ID, t.ClientStdout()) || !taskapi.Holds(e.Envelope, exit) {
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
	wanted, withdraw := context.WithCancel(context.Background())
	pr.dockerExit = &dockerExit{key, withdraw}
	e.Occurred, e.Docker = pr.Exit.At, &outbox.DockerExit{
		Stdout: t.ClientStdout(), Started: pr.StartedAt, Repeat: append(repeat, e.Envelope), Wanted: wanted,
		Over: func() { p.loop.Do(func() { p.endDockerExit(pr) }) },
	}
}

// endDockerExit makes sure that neither this server nor a later one repeats a process's exit.
func (p *Pod) endDockerExit(pr *process) {
	if pr.dockerExit != nil {
		pr.dockerExit.withdraw()
		p.eraseEvent(pr.dockerExit.key)
		pr.dockerExit = nil
	}
}

// collected notes that a client has come to delete a process, and for init its task.
func (p *Pod) collected(pr *process) {
	if p.endDockerExit(pr); pr.isInit() {
		for _, exec := range pr.task.sortedExecs() {
			p.endDockerExit(exec)
		}
	}
}

// withdrawDockerExits ends this server's repeats for a task. What is still stored is left to the next one.
func (t *task) withdrawDockerExits() {
	for _, pr := range append(t.sortedExecs(), t.init) {
		if pr.dockerExit != nil {
			pr.dockerExit.withdraw()
		}
	}
}
