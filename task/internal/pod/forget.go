package pod

import (
	"cmp"

	"github.com/sandboxshim/sandboxshim/task/internal/replay"
	"github.com/sandboxshim/sandboxshim/task/internal/state"
)

// forget drops the process, and for init its task, and returns the item that erases it.
// Its waiters are answered before that, since afterwards they would find no process.
func (pr *process) forget() replay.Item {
	t, p := pr.task, pr.task.pod
	if !t.isCurrent() || t.process(pr.ExecID) != pr {
		return nil // it has gone with its task, whose ID may be in use again
	}
	if pr.isInit() {
		t.discardExecs()
		delete(p.tasks, t.ID)
		t.cleanUp()
	} else {
		delete(t.execs, pr.ExecID)
	}
	delete(p.launched, pr.Name)
	pr.endReminder()
	if pr.Exit == nil && pr.report != nil {
		pr.Exit = state.Observed(pr.report)
	}
	pr.Exit = cmp.Or(pr.Exit, state.Unknown(p.ports.Clock.Now()))
	pr.must(state.Discard)
	pr.answerWaiters()
	return pr.erase
}

// discardExecs gives each exec a commit of its own, since a task may have any number.
func (t *task) discardExecs() {
	for _, exec := range t.sortedExecs() {
		t.pod.session.CancelChanges(exec.address())
		exec.release() // its launch may have ended after the task's output was drained
		t.commit("exec-discarded", exec.forget())
	}
}

// forgetIfDisowned drops a stopped task that containerd will never delete,
// because it has cleaned up without the keeper. That happens when a keeper was
// too slow for a starting containerd.
func (t *task) forgetIfDisowned(j *replay.Job) {
	stopped := func() bool { return t.init.ended() && t.isVisible() }
	if !stopped() || !t.inspect(j).Disowned || !stopped() {
		return
	}
	if t.releaseRecord(j); stopped() {
		for _, pr := range t.processes() {
			pr.release()
		}
		t.commit("disowned", t.init.forget())
	}
}
