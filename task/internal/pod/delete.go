package pod

import (
	"cmp"
	"errors"
	"fmt"
	"slices"

	"github.com/containerd/containerd/api/events"
	api "github.com/containerd/containerd/api/runtime/task/v3"
	"github.com/containerd/errdefs"
	"google.golang.org/protobuf/proto"

	"github.com/sandboxshim/sandboxshim/internal/build/failpoint"
	"github.com/sandboxshim/sandboxshim/internal/protocol/wire"
	"github.com/sandboxshim/sandboxshim/internal/server/timeouts"
	"github.com/sandboxshim/sandboxshim/runtime"
	"github.com/sandboxshim/sandboxshim/task/internal/disk"
	"github.com/sandboxshim/sandboxshim/task/internal/replay"
	"github.com/sandboxshim/sandboxshim/task/internal/state"
	"github.com/sandboxshim/sandboxshim/task/internal/taskapi"
)

func (p *Pod) delete(r *replay.Request, _ *api.DeleteRequest) (proto.Message, error) {
	callersDeadline, hasDeadline := r.Deadline()
	if hasDeadline {
		r.EndSooner(min(timeouts.DeleteReply, callersDeadline.Sub(r.Now())/10))
	}
	pr, err := p.begin(r, func() (*process, error) { return p.admitDelete(r) })
	if err != nil {
		return nil, err
	}
	if pr.deleteIsLeftToSuccessor(r) {
		return nil, errCallerGone
	}
	t, again := pr.task, pr.Status == state.Tombstone
	pr.disclose()
	pr.collected()
	if !pr.isInit() {
		if pr.SpecFile != "" && pr.Spec == "" { // A spec that is still in the record has no file yet.
			t.removeFiles(r.Job, pr.SpecFile)
		}
		t.drain(r.Job, pr)
	} else if err := t.delete(r, func() bool { return r.Abandoned() || hasDeadline && !r.Now().Before(callersDeadline) }); err != nil {
		return nil, err
	}
	if !pr.isDeletedAtLoad() {
		t.flushEvents(r.Job)
	}

	deleted := *pr.Process
	if deleted.Exit == nil {
		// containerd's clients expect 0 for an exec that was never started. A waiter gets 255, so as not to see a success.
		deleted.Exit = &state.Ending{Code: new(uint32), At: r.Now().UTC()}
	}
	switch {
	case again && t.isCurrent():
		r.CommitWithReply("removed", t.repeatOOM())
	case pr.isInit() && t.mayBeAskedAgain() && t.isCurrent():
		r.CommitWithReply("removed", t.bury()...)
	default:
		r.CommitWithReply("removed", pr.forget())
	}
	return taskapi.Delete(&deleted), nil
}

// admitDelete returns the process once the request has its turn and may delete it.
// It commits nothing, since a Delete that fails leaves the process as it was.
func (p *Pod) admitDelete(r *replay.Request) (*process, error) {
	if pr := p.lookUp(r.Address); pr != nil && pr.isInit() {
		pr.task.forgetIfDisowned(r.Job)
	}
	for !r.AwaitTurn(timeouts.DeleteQueued) {
		if r.Err() != nil {
			return nil, fmt.Errorf("an earlier request is still changing the process: %w", r.Err())
		}
		// A request that is stuck must not keep the process from being deleted, if it
		// can be. A container that is starting may well be running, and is left alone.
		pr, err := p.find(r.Address)
		if err == nil && !pr.exited() && pr.Status != state.Starting && pr.Status.Allows(state.Delete) != nil {
			return nil, pr.Status.Allows(state.Delete)
		}
		if err != nil || pr.exited() || pr.Status != state.Starting || pr.Pid == 0 {
			r.CancelRivals()
		}
	}
	pr, err := p.findEvenDeleted(r)
	if err != nil || pr.Status.IsDeleted() {
		return pr, err
	}
	if pr.exited() && !pr.awaitEnd(r.Job, replay.Forever) {
		return nil, fmt.Errorf("the exit is still being recorded: %w", r.Err())
	}
	return pr, pr.Status.Allows(state.Delete)
}

// delete does what is left to do of deleting the task.
func (t *task) delete(r *replay.Request, callerIsGone func() bool) error {
	if !t.Init.Status.IsDeleted() {
		if err := t.destroy(r); err != nil {
			return err
		}
		t.drain(r.Job, t.processes()...)
		oomIsUnsaved := t.oomIsUnsaved(r.Job)
		// containerd has not got the exit. It will ask again, and may have reloaded the task already.
		if callerIsGone() {
			return errCallerGone
		}
		if err := t.markDeleted(r, oomIsUnsaved); err != nil {
			return err
		}
	}
	if t.Init.Status == state.Deleted {
		// containerd runs the shim's delete command next. With this manifest, that has nothing to do but report the exit.
		saving := replay.BeginOnDisk(r.Job, &t.Task, disk.SaveManifest{})
		t.releaseRecord(r.Job)
		if _, err := saving.Result(r.Job, disk.UntilStalled); err != nil {
			t.log.WithError(err).Debug("the delete command will clean up again")
		}
	}
	return nil
}

// destroy removes the container and its mounts. If it fails, the task stays as
// it was, with its exit, for another try.
func (t *task) destroy(r *replay.Request) error {
	if t.Init.Status == state.Recovered {
		t.removeLeftContainer(r.Job)
		return nil
	}
	_, err := t.runWhereItWas(r, runtime.Delete(t.ID, false), func(name string, run *wire.Run) (*wire.Result, error) {
		return t.removeContainer(r, name, run)
	})
	if runtime.SaysStillPaused(err) { // Somebody has frozen its cgroup.
		_, err = t.runUnasked(r.Job, runtime.Delete(t.ID, true))
	}
	lostTrack := errdefs.IsNotFound(err)
	if err != nil && !lostTrack {
		return err
	}
	if t.Init.Pid != 0 && !t.init.ended() {
		// The runtime kills a container that never started, unless it has lost track of it.
		t.init.sendSIGKILL()
		t.enforceKill()
		if !t.init.awaitEnd(r.Job, replay.Forever) {
			return fmt.Errorf("the container's init has not ended: %w", r.Err())
		}
	}
	t.killSurvivingExecs(r.Job)
	if lostTrack && t.OwnCgroup {
		t.askKernel(r.Job, Kernel.RemoveCgroup)
	}
	_, err = replay.OnDisk(r.Job, &t.Task, disk.Unmount{}, disk.UntilDone)
	return err
}

// removeContainer runs the runtime's delete command, whose poststop hooks may be slow. The
// command outlasts a caller that runs out of time, and a retry joins it. So that a hung one is replaced,
// the keeper kills it after 1.5 times the time that its caller had. After such a kill, the next gets twice as long.
func (t *task) removeContainer(r *replay.Request, name string, run *wire.Run) (*wire.Result, error) {
	deadline, hasDeadline := r.Deadline()
	for ours := false; ; {
		if t.removal == nil {
			if hasDeadline {
				run.Timeout = max(deadline.Sub(r.Now())*3/2, timeouts.CleanUp, 2*t.removalKilledAt)
			}
			var err error
			if t.removal, err = r.BeginStep(name, run); err != nil {
				return nil, err
			}
			defer r.EndStep(name)
			ours, t.removalTimeout = true, run.Timeout
		}
		removal := t.removal
		if !removal.Await(r.Job, replay.Forever) {
			if ours && !hasDeadline {
				r.KillStep(removal)
			}
			return nil, fmt.Errorf("OCI runtime delete has not finished: %w", r.Err())
		}
		if err := t.removalError(removal); ours || err == nil {
			return removal.Value, err
		}
	}
}

// removalError returns why a run of the delete command has failed, and then makes way for another.
func (t *task) removalError(removal *replay.Order) error {
	err := t.runtimeError("delete", removal.Value)
	if err != nil && t.removal == removal {
		t.removal = nil
		if errors.Is(err, replay.ErrInterrupted) {
			t.removalKilledAt = max(t.removalKilledAt, t.removalTimeout)
		}
	}
	return err
}

// killSurvivingExecs ends the execs that have outlived init and the runtime's delete
// command. Releasing one would kill it too, but its waiters would not get its real exit.
func (t *task) killSurvivingExecs(j *replay.Job) {
	survivors := slices.DeleteFunc(t.sortedExecs(), func(exec *process) bool { return exec.Pid == 0 || exec.exited() })
	for _, exec := range survivors {
		exec.sendSIGKILL()
	}
	j.Await(timeouts.KillEffect, &t.changed, func() bool {
		survivors = slices.DeleteFunc(survivors, (*process).exited)
		return len(survivors) == 0
	})
}

// drain lets the output of processes reach their readers. When time runs out, the keeper goes on feeding them.
func (t *task) drain(j *replay.Job, processes ...*process) {
	failpoint.ReachFor(t.ID, "release.before")
	defer failpoint.ReachFor(t.ID, "release.after")
	limit := timeouts.Drain
	if deadline, ok := j.Deadline(); ok {
		limit = min(limit, deadline.Sub(j.Now())*3/4) // the rest is for the ledger and the events
	}
	until := j.Now().Add(limit)
	var releases []*replay.Order
	for _, pr := range processes {
		releases = append(releases, pr.release())
	}
	for _, o := range releases {
		if !o.Await(j, max(until.Sub(j.Now()), 1)) {
			t.log.Warn("deleting a process whose output has not all been read")
			return
		}
	}
}

// markDeleted commits the deletion of the task with its event. From here on the request cannot fail.
func (t *task) markDeleted(r *replay.Request, oomIsUnsaved bool) error {
	t.init.disclose() // a task that never started has exited since this request began
	if err := t.Init.Apply(state.Delete); err != nil {
		return err
	}
	t.Init.Call, t.Init.Exit = r.ID, cmp.Or(t.Init.Exit, state.Unknown(r.Now()))
	t.init.answerWaiters()
	t.init.collected()
	reply := taskapi.Delete(&t.Init)
	t.commit("deleted", t.init.save, t.keepLoadable, t.oomAtDelete(oomIsUnsaved), t.publish(&events.TaskDelete{
		ContainerID: t.ID, Pid: reply.GetPid(), ExitStatus: reply.GetExitStatus(), ExitedAt: reply.GetExitedAt(),
	}))
	return nil
}
