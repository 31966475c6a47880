package pod

import (
	"slices"

	api "github.com/containerd/containerd/api/runtime/task/v3"
	"google.golang.org/protobuf/proto"

	"github.com/sandboxshim/sandboxshim/task/internal/replay"
	"github.com/sandboxshim/sandboxshim/task/internal/state"
	"github.com/sandboxshim/sandboxshim/task/internal/taskapi"
)

// wait leaves the request with the process, whose exit or removal answers it.
func (p *Pod) wait(r *replay.Request, _ *api.WaitRequest) (proto.Message, error) {
	pr, err := p.findEvenDeleted(r)
	// Execs outlast the commit that deletes their task.
	if exec := p.lookUp(r.Address); err != nil && exec != nil && !exec.isInit() {
		pr, err = exec, nil
	}
	if err != nil {
		return nil, err
	}
	pr.waiters = append(pr.waiters, r)
	pr.answerWaiters()
	r.Sleep(replay.Forever)
	pr.waiters = slices.DeleteFunc(pr.waiters, func(other *replay.Request) bool { return other == r })
	return nil, r.Err()
}

// enlistWaiter keeps a Delete from overtaking a Wait that is held back.
func (p *Pod) enlistWaiter(r *replay.Request) {
	if pr := p.lookUp(r.Address); pr != nil {
		pr.waiters = append(pr.waiters, r)
	}
}

// answerWaiters answers the Wait requests of a process that has an exit to give.
func (pr *process) answerWaiters() {
	if pr.Exit == nil || pr.Status == state.Flushing || pr.Status.IsWithheld() {
		return
	}
	for _, r := range pr.waiters {
		r.Answer(taskapi.Wait(pr.Process), nil)
	}
	pr.waiters = nil
}
