package pod

import (
	"github.com/sandboxshim/sandboxshim/internal/timeouts"
	"github.com/sandboxshim/sandboxshim/task/internal/disk"
	"github.com/sandboxshim/sandboxshim/task/internal/state"
)

// The reply to Delete may reach nobody: its caller's deadline can pass, or containerd
// can die, just then. containerd asks again in either case, and CRI reports 255 if the
// task is not found. The evidence that containerd has the reply is that it removes the
// bundle. Until then a deleted task stays as a tombstone, which holds no resources
// and answers the probe, State, Wait and Delete with its exit.

// mayBeAskedAgain reports whether the task is deleted, and is one that containerd could load again.
func (t *task) mayBeAskedAgain() bool {
	return t.Init.Status == state.Deleted && t.Bundle.MadeByContainerd()
}

// isTombstone reports whether the request that deleted the task has been answered.
func (t *task) isTombstone() bool { return t.Init.Status == state.Deleted && t.Init.Call == 0 }

// findEvenDeleted is find for the requests that a deleted task still answers. It
// looks at the bundle first, since the ID may already stand for another run.
func (r *request) findEvenDeleted() (*process, error) {
	t := r.tasks[r.address.ID]
	if t != nil && r.address.ExecID == "" && t.mayBeAskedAgain() && !r.bundleIsGone(t) && r.tasks[t.ID] == t {
		return t.init, nil
	}
	return r.find(r.address)
}

// bundleIsGone reports false if the disk does not answer.
func (j *job) bundleIsGone(t *task) bool {
	found, _ := j.startDisk(&t.Task, disk.Op{Verb: disk.CheckBundle}).result(j, disk.UntilStalled)
	return found.Disowned
}

// keepLoadable restores the keeper's replies to a starting containerd, which save has
// withdrawn. State goes to a server, which can tell whether the bundle is still this run's.
func keepLoadable(t *task) commitItem {
	return func(c *commit) {
		for _, a := range c.pod.answers(t.init, true) {
			if t.mayBeAskedAgain() && a.Method != "State" {
				c.Answers = append(c.Answers, a)
			}
		}
	}
}

// finishDelete commits the answer to a Delete, and forgets the process or leaves its tombstone.
func (p *Pod) finishDelete(pr *process, answer commitItem) {
	switch t := pr.task; {
	case !pr.isInit() || !t.mayBeAskedAgain() || p.tasks[t.ID] != t:
		p.remove("removed", pr, answer)
	case t.isTombstone():
		p.commit("deleted-again", t, answer)
	default:
		p.discardExecs(t)
		t.cleanUp()
		t.Init.Call = 0
		p.commit("removed", t, save(pr), keepLoadable(t), answer)
		p.forgetWithBundle(t, false)
	}
}

// forgetWithBundle forgets a tombstone when its bundle has gone, which lets the keeper leave.
func (p *Pod) forgetWithBundle(t *task, replayed bool) {
	p.afterWaiting("tombstone", t, replayed, func(j *job) { j.awaitBundleRemoval(t) }, func() {
		if p.tasks[t.ID] == t {
			p.remove("forgotten", t.init, nil)
		}
	})
}

// awaitBundleRemoval also returns if another run takes the task's place.
func (j *job) awaitBundleRemoval(t *task) {
	replaced := func() bool { return j.tasks[t.ID] != t }
	if replaced() {
		return
	}
	moved := false
	stop, err := j.ports.WatchBundle(t.Bundle, func() {
		j.loop.Post(func() {
			moved = true
			t.changed.Signal()
		})
	})
	if err == nil {
		t.cleanups = append(t.cleanups, stop)
	}
	for ; !replaced() && !j.bundleIsGone(t); moved = false {
		j.await(timeouts.BundleCheck, &t.changed, func() bool { return moved || replaced() })
	}
}

// afterWaiting calls wait and then finish, in the background. If that crashes the server, only the wait is left out.
func (p *Pod) afterWaiting(name string, t *task, replayed bool, wait func(*job), finish func()) {
	j := &job{Pod: p, replayed: replayed}
	j.run(name+" of run "+t.RunID, func() {
		if j.backOff(); !j.causesCrashes() {
			wait(j)
		}
		finish()
	})
}
