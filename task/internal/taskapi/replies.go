package taskapi

import (
	"cmp"
	"time"

	"github.com/containerd/containerd/api/events"
	api "github.com/containerd/containerd/api/runtime/task/v3"
	"github.com/containerd/containerd/api/types"
	tasktypes "github.com/containerd/containerd/api/types/task"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protoreflect"
	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/sandboxshim/sandboxshim/task/internal/state"
)

var statuses = map[state.Status]tasktypes.Status{
	state.Created:  tasktypes.Status_CREATED,
	state.Starting: tasktypes.Status_CREATED,
	state.Aborted:  tasktypes.Status_CREATED, // containerd's tests require it
	state.Running:  tasktypes.Status_RUNNING,
	state.Pausing:  tasktypes.Status_PAUSING,
	state.Paused:   tasktypes.Status_PAUSED,
}

// State returns the reply to State. An exec is paused when its task is.
func State(t *state.Task, p *state.Process) *api.StateResponse {
	r := &api.StateResponse{
		ID: cmp.Or(p.ExecID, t.ID), ExecID: p.ExecID, Bundle: string(t.Bundle), Pid: p.Pid, Status: statuses[p.Shown()],
		Stdin: p.Stdio.Stdin, Stdout: p.Stdio.Stdout, Stderr: p.Stdio.Stderr, Terminal: p.Stdio.Terminal,
	}
	switch {
	case p.Status.IsWithheld():
		r.Status = tasktypes.Status_RUNNING
	case p.Status.Ended():
		r.Status, r.ExitStatus, r.ExitedAt = tasktypes.Status_STOPPED, p.Exit.ExitStatus(), timestamppb.New(p.Exit.At)
	case t.Init.Status.Frozen():
		r.Status = statuses[t.Init.Status]
	}
	return r
}

// Probe returns the reply to the Pids call of a starting containerd. It names init
// even after its exit, because containerd deletes a task that has no pids. That
// is how the runc shim's exits are lost.
func Probe(pid uint32) *api.PidsResponse {
	return &api.PidsResponse{Processes: []*tasktypes.ProcessInfo{{Pid: pid}}}
}

// Wait returns the reply to Wait.
func Wait(p *state.Process) *api.WaitResponse {
	return &api.WaitResponse{ExitStatus: p.Exit.ExitStatus(), ExitedAt: timestamppb.New(p.Exit.At)}
}

// Delete returns the reply to Delete, and what the delete command prints.
func Delete(p *state.Process) *api.DeleteResponse {
	return &api.DeleteResponse{Pid: p.Pid, ExitStatus: p.Exit.ExitStatus(), ExitedAt: timestamppb.New(p.Exit.At)}
}

// ExitEvent returns the event that tells of a process's exit.
func ExitEvent(t *state.Task, p *state.Process) *events.TaskExit {
	return &events.TaskExit{
		ContainerID: t.ID, ID: cmp.Or(p.ExecID, t.ID), Pid: p.Pid, ExitStatus: p.Exit.ExitStatus(), ExitedAt: timestamppb.New(p.Exit.At),
	}
}

var topics = map[protoreflect.Name]string{
	"TaskCreate": "/tasks/create", "TaskStart": "/tasks/start", "TaskExit": "/tasks/exit", "TaskDelete": "/tasks/delete",
	"TaskExecAdded": "/tasks/exec-added", "TaskExecStarted": "/tasks/exec-started",
	"TaskPaused": "/tasks/paused", "TaskResumed": "/tasks/resumed", "TaskOOM": "/tasks/oom",
}

// Envelope wraps an event of a task for containerd.
func Envelope(t *state.Task, event proto.Message, now time.Time) *types.Envelope {
	return &types.Envelope{
		Timestamp: timestamppb.New(now), Namespace: t.Namespace, Topic: topics[proto.MessageName(event).Name()], Event: Any(event),
	}
}

// Holds reports whether an envelope has an event of event's type, and if so fills that in.
func Holds(envelope *types.Envelope, event proto.Message) bool {
	return envelope.GetEvent().UnmarshalTo(event) == nil
}
