package pod

import (
	"context"
	"fmt"

	api "github.com/containerd/containerd/api/runtime/task/v3"
	tasktypes "github.com/containerd/containerd/api/types/task"
	"golang.org/x/sys/unix"

	"github.com/sandboxshim/sandboxshim/internal/server/timeouts"
	"github.com/sandboxshim/sandboxshim/runtime"
	"github.com/sandboxshim/sandboxshim/task/internal/callers"
	"github.com/sandboxshim/sandboxshim/task/internal/disk"
	"github.com/sandboxshim/sandboxshim/task/internal/replay"
	"github.com/sandboxshim/sandboxshim/task/internal/state"
	"github.com/sandboxshim/sandboxshim/task/internal/taskapi"
)

// A client that takes over (see callers.Needs) stops with containerd, perhaps in the middle of starting a
// container. Its successor judges each task by one look. These rules make that look lead to the truth.

var errCallerGone = fmt.Errorf("the caller is gone: %w", context.Canceled)

func (pr *process) isTakenOver() bool { return pr.isInit() && callers.Of(&pr.task.Task).TakesOver }

// stateReply says that a task runs as soon as its Start has begun. The successor
// would kill one that is only created, and run again what may have run in part.
// A restore has no process yet, so if it failed there would be no exit to end the successor's wait.
func (pr *process) stateReply() *api.StateResponse {
	reply := taskapi.State(&pr.task.Task, pr.Process)
	if pr.Status == state.Starting && pr.Pid != 0 && pr.isTakenOver() {
		reply.Status = tasktypes.Status_RUNNING
	}
	return reply
}

// mayHaveQueuedStart reports whether a reply to State that the keeper gave by itself could overtake a Start.
func (pr *process) mayHaveQueuedStart() bool { return pr.Status == state.Created && pr.isTakenOver() }

// startIsUnwanted reports whether a Start's caller has gone. Its successor may have been told that the task is only created.
func (pr *process) startIsUnwanted(r *replay.Request) bool { return r.Abandoned() && pr.isTakenOver() }

// endAfterFailedStart gives an exit to a successor that has been told that the task runs. The keeper may tell
// it so before the server knows that the caller has gone. A caller that is still there kills the task anyway.
func (pr *process) endAfterFailedStart() {
	if pr.Pid != 0 && pr.isTakenOver() {
		pr.task.OOM.KillSent = true
		pr.task.enforceKill()
	}
}

// probeReply has a starting containerd delete a task that was killed before it started.
// The successor would take its 137 for the program's, and not try the container again.
func (pr *process) probeReply() *api.PidsResponse {
	if pr.wasKilledUnstarted() {
		return new(api.PidsResponse)
	}
	return taskapi.Probe(pr.Pid)
}

func (pr *process) wasKilledUnstarted() bool {
	return pr.isTakenOver() && pr.StartedAt.IsZero() && pr.Status != state.Starting && (pr.task.OOM.KillSent || pr.exited())
}

// isDeletedAtLoad reports whether a Delete follows from probeReply. containerd takes no events until it is answered.
func (pr *process) isDeletedAtLoad() bool {
	return pr.wasKilledUnstarted() && pr.task.pod.ports.Events.WasDown(pr.task.CreatedUptime)
}

// isLeftToSuccessor reports whether a Kill is only the clean-up of a client that is stopping.
//
// A containerd that gets SIGTERM closes its API socket and cancels the calls in flight. CRI takes that for a failed
// start: it kills all of the task, deletes it and saves a start error. So the Kill is held until containerd has exited.
// A request to stop a container never kills "all".
func (pr *process) isLeftToSuccessor(r *replay.Request, m *api.KillRequest) bool {
	return m.GetAll() && unix.Signal(m.GetSignal()) == unix.SIGKILL && pr.isTakenOver() && pr.outlastsCaller(r)
}

// deleteIsLeftToSuccessor is the same for the Delete that follows a canceled Create, and would kill init.
// If that goes ahead, the keeper's reply to the probe has changed before any successor can ask.
func (pr *process) deleteIsLeftToSuccessor(r *replay.Request) bool {
	if !pr.isTakenOver() || pr.Status != state.Created || pr.wasKilledUnstarted() {
		return false
	}
	if !pr.outlastsCaller(r) {
		pr.task.OOM.KillSent = true
		pr.task.commit("doomed", pr.save)
		r.AwaitKeeper()
	}
	return r.Abandoned()
}

// outlastsCaller holds the request of a containerd that is stopping, and reports whether that has gone.
func (pr *process) outlastsCaller(r *replay.Request) bool {
	// A containerd that is newer than the task may have yet to open its socket, but it kills no task that runs.
	// That test comes first, since a containerd that has only just exited counts as down too.
	runs := !pr.exited() && pr.Status != state.Created
	if ports := &pr.task.pod.ports; !r.Abandoned() && (runs || !ports.Events.WasDown(pr.task.CreatedUptime)) {
		var closed bool
		if r.Outside(func() { closed = ports.APIIsClosed() }); closed {
			r.Await(timeouts.CleanUp, &pr.changed, r.Abandoned)
		}
	}
	return r.Abandoned()
}

// isRemovedAhead reports whether the container is removed before its exit is disclosed.
//
// The successor deletes all stopped tasks at once, and allows too little time for removing a full node's
// containers. It would have removed this one already, were it up. So that work is done during the outage.
// Until then the task shows as running, and the successor waits for its exit without a deadline.
func (t *task) isRemovedAhead(e *state.Ending) bool {
	return e.DuringOutage && t.init.isTakenOver() && !t.Init.StartedAt.IsZero()
}

// removeAhead does the slow part of a Delete, which joins it or repeats what has failed.
func (t *task) removeAhead(j *replay.Job) {
	var done func()
	j.Outside(func() { done = t.pod.ports.AwaitRemovalTurn() })
	defer done()
	found := t.inspect(j)
	if !t.Init.Status.IsWithheld() || t.removal != nil || found.Disowned {
		return
	}
	run := t.runOf(found.Runtime, runtime.Delete(t.ID, false))
	run.Timeout = timeouts.Salvage
	removal := t.pod.session.Order(run)
	t.removal, t.removalTimeout = removal, run.Timeout
	if removal.Await(j, replay.Forever); t.removalError(removal) == nil && t.Init.Status.IsWithheld() {
		_, _ = replay.OnDisk(j, &t.Task, disk.Unmount{}, disk.UntilDone)
	}
}
