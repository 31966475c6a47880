package pod

import "github.com/sandboxshim/sandboxshim/internal/wire"

// A starting CRI gives a stopped task 10 s to be drained and deleted, serves nobody
// meanwhile, and then calls the container unknown, which the kubelet runs again. A
// running task it drains at its own pace. So while CRI has much of a container's
// output still to read, State says running and Wait waits, as they would under the
// runc shim, where the container would be blocked. The ledger and the event are not held.

// smallBacklog is the output that CRI can take in time from each container of a full node.
const smallBacklog = 16 << 10

// mustWithhold reports whether the exit of a task's init has to wait for its reader.
// A keeper that is too old to count gives zero.
func (j *job) mustWithhold(t *task) bool {
	if !t.Init.Stdio.ReadByCRI() {
		return false
	}
	counted := j.order(&wire.CountUnread{Process: t.Init.Name})
	return counted.await(j, forever) && counted.value.Unread > smallBacklog && !t.OOM.KillSent
}

// discloseOnceRead discloses a withheld exit when the reader has all the output.
func (p *Pod) discloseOnceRead(t *task, replayed bool) {
	p.afterWaiting("withheld exit", t, replayed, func(j *job) {
		j.order(&wire.AwaitOutput{Process: t.Init.Name}).await(j, forever)
	}, func() { p.disclose(t.init) })
}

// disclose lets State and Wait tell of an exit, if it was withheld.
func (p *Pod) disclose(pr *process) {
	if pr.Withheld {
		pr.Withheld = false
		p.commit("disclosed", pr.task, save(pr))
		p.answerWaiters(pr)
	}
}
