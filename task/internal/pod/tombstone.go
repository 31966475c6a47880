package pod

import (
	"github.com/sandboxshim/sandboxshim/internal/server/timeouts"
	"github.com/sandboxshim/sandboxshim/task/internal/disk"
	"github.com/sandboxshim/sandboxshim/task/internal/replay"
	"github.com/sandboxshim/sandboxshim/task/internal/state"
)

// The reply to Delete may reach nobody: its caller's deadline can pass, or containerd
// can die, just then. containerd asks again in either case, and CRI reports 255 if the
// task is not found. The evidence that containerd has the reply is that it removes the
// bundle. Until then a deleted task stays as a tombstone, which holds no resources
// and answers the probe, State, Wait and Delete with its exit.

// mayBeAskedAgain reports whether the task is deleted, and is one that containerd could load again.
func (t *task) mayBeAskedAgain() bool {
	return t.Init.Status.IsDeleted() && t.Bundle.MadeByContainerd()
}

// findEvenDeleted is find for the requests that a deleted task still answers. It
// looks at the bundle first, since the ID may already stand for another run.
func (p *Pod) findEvenDeleted(r *replay.Request) (*process, error) {
	if pr := p.lookUp(r.Address); pr != nil && pr.isInit() && pr.task.mayBeAskedAgain() && !pr.task.bundleIsGone(r.Job) && pr.task.isCurrent() {
		return pr, nil
	}
	return p.find(r.Address)
}

// bundleIsGone reports false if the disk does not answer.
func (t *task) bundleIsGone(j *replay.Job) bool {
	gone, _ := replay.OnDisk(j, &t.Task, disk.BundleIsGone{}, disk.UntilStalled)
	return gone
}

// keepLoadable restores the keeper's replies to a starting containerd, which save has
// withdrawn. State goes to a server, which can tell whether the bundle is still this run's.
func (t *task) keepLoadable(c *replay.Commit) {
	for _, a := range t.init.answers(true) {
		if t.mayBeAskedAgain() && a.Method != "State" {
			c.Answers = append(c.Answers, a)
		}
	}
}

// bury makes a deleted task a tombstone, unless it is one, and returns the items that store that.
func (t *task) bury() []replay.Item {
	if t.Init.Apply(state.Bury) != nil {
		return nil
	}
	t.discardExecs()
	t.cleanUp()
	t.Init.Call = 0
	t.forgetWithBundle(false)
	return []replay.Item{t.init.save, t.keepLoadable}
}

// forgetWithBundle forgets a tombstone when its bundle has gone, which lets the keeper leave.
// mayBeGone says that this may have happened already, while nobody was watching.
func (t *task) forgetWithBundle(mayBeGone bool) {
	t.afterWaiting("tombstone", func(j *replay.Job) { t.awaitBundleRemoval(j, mayBeGone) }, func() {
		if t.isCurrent() {
			t.commit("forgotten", t.init.forget())
		}
	})
}

// awaitBundleRemoval also returns if another run takes the task's place.
func (t *task) awaitBundleRemoval(j *replay.Job, mayBeGone bool) {
	if !t.isCurrent() {
		return
	}
	var gone bool
	stop, err := t.pod.ports.WatchBundle(t.Bundle, func(certainly bool) {
		t.pod.session.Post(func() {
			gone, mayBeGone = gone || certainly, true
			t.changed.Signal()
		})
	})
	if mayBeGone = mayBeGone || err != nil; err == nil {
		t.cleanups = append(t.cleanups, stop)
	}
	for {
		j.Await(timeouts.BundleCheck, &t.changed, func() bool { return mayBeGone || !t.isCurrent() })
		if mayBeGone = false; gone || !t.isCurrent() || t.bundleIsGone(j) {
			return
		}
	}
}
