package pod

import (
	"github.com/sandboxshim/sandboxshim/internal/protocol/wire"
	"github.com/sandboxshim/sandboxshim/internal/server/timeouts"
	"github.com/sandboxshim/sandboxshim/task/internal/callers"
	"github.com/sandboxshim/sandboxshim/task/internal/replay"
	"github.com/sandboxshim/sandboxshim/task/internal/state"
)

// While a client that drains first (see callers.Needs) has much of a container's output still to read, State
// says running, and Wait and the exit event wait. They would do the same under the runc shim, where
// the container would still be blocked in writing that output. The ledger gets the exit at once.

// smallBacklog is the output that a reader can take in time from each container of a full node.
const smallBacklog = 16 << 10

// mustWithhold reports whether the exit of init has to wait for its reader.
// A keeper that is too old to count gives zero.
func (t *task) mustWithhold(j *replay.Job) bool {
	if !callers.Of(&t.Task).DrainsFirst {
		return false
	}
	counted := t.pod.session.Order(&wire.CountUnread{Process: t.Init.Name})
	return counted.Await(j, replay.Forever) && counted.Value.Unread > smallBacklog && !t.OOM.KillSent
}

// discloseOnceRead discloses a withheld exit when the reader has all the output.
func (t *task) discloseOnceRead() {
	t.afterWaiting("withheld exit", func(j *replay.Job) {
		if t.isRemovedAhead(t.Init.Exit) {
			if t.removeAhead(j); !t.mustWithhold(j) {
				return
			}
		}
		t.pod.session.Order(&wire.AwaitOutput{Process: t.Init.Name}).Await(j, replay.Forever)
		if callers.Of(&t.Task).HearsOnlyEvents {
			t.awaitDockerd(j)
		}
	}, t.init.disclose)
}

// awaitDockerd waits until dockerd is past its start. It reads the output just before it asks for
// the task's state, and would restart a container twice if it learned of the exit both ways.
func (t *task) awaitDockerd(j *replay.Job) {
	stdout := t.ClientStdout()
	for end := j.Now().Add(timeouts.DockerReconnect); t.Init.Status.IsWithheld() && j.Now().Before(end); j.Sleep(timeouts.Poll) {
		var restored bool
		if j.Outside(func() { restored = t.pod.ports.Events.DockerdHasRestored(stdout) }); restored {
			return
		}
	}
}

// disclose tells clients of the exit, if it was withheld.
func (pr *process) disclose() {
	if pr.Status.IsWithheld() {
		pr.task.commit("disclosed", pr.disclosure()...)
	}
}

// disclosure ends the withholding of the exit, and returns the items that tell of it.
func (pr *process) disclosure() []replay.Item {
	pr.must(state.Disclose)
	pr.ExitUptime = pr.task.pod.ports.Clock.Uptime()
	pr.seal()
	return []replay.Item{pr.save, pr.exitEvent(), replay.Then(pr.answerWaiters)}
}

// seal ends the process's output after what has been written so far.
//
// For a client with a DrainLimit, the keeper drops what that client cannot read in time. Output is
// left to drop only if the client has sent SIGKILL, since the exit is otherwise withheld until all is read.
// Under the runc shim the container could not have written those lines, so they would be missing there too.
func (pr *process) seal() {
	seal := &wire.Seal{Process: pr.Name}
	if pr.isInit() && !pr.Status.IsWithheld() {
		seal.CutAfter = callers.Of(&pr.task.Task).DrainLimit
	}
	pr.session().Send(seal)
}
