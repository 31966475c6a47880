package pod

import (
	"errors"

	"github.com/sandboxshim/sandboxshim/internal/server/timeouts"
	"github.com/sandboxshim/sandboxshim/task/internal/disk"
	"github.com/sandboxshim/sandboxshim/task/internal/replay"
	"github.com/sandboxshim/sandboxshim/task/internal/state"
)

// recordStart puts init's pid and start time in the ledger. A failure costs
// nothing that the exit's record will not make up for.
func (t *task) recordStart(j *replay.Job, init state.Process) {
	started := t.Task
	started.Init = init
	_, _ = replay.OnDisk(j, &started, disk.Update{}, disk.UntilStalled)
}

// recordExit puts init's exit on disk, unless the disk fails or stalls. It returns
// the ending to report, which is an earlier one if the run has been given up for lost.
func (t *task) recordExit(j *replay.Job, ending *state.Ending) *state.Ending {
	ended := t.Task
	ended.Init.Exit = ending
	stored, err := replay.OnDisk(j, &ended, disk.Finish{}, disk.UntilStalled)
	if err != nil {
		t.logLedgerFault(disk.Finish{}, err)
		return ending
	}
	if t.Recorded = true; stored == nil { // The task has no ledger.
		return ending
	}
	return state.EndingOf(*stored)
}

func (t *task) logLedgerFault(op any, err error) {
	if errors.Is(err, disk.ErrStalled) {
		t.log.Errorf("%s: %v; going on, and the write continues", disk.NameOf(op), err)
	} else {
		t.log.WithError(err).Errorf("%s failed, and will be retried", disk.NameOf(op))
	}
}

// retryWrite repeats a write until it succeeds or is no longer wanted, and reports which.
func retryWrite[R any](p *Pod, j *replay.Job, t *state.Task, op disk.Op[R], wanted func() bool) bool {
	for pauses := timeouts.DiskRetries(); wanted(); j.Sleep(pauses.Next()) {
		if _, err := replay.OnDisk(j, t, op, disk.UntilDone); err == nil {
			p.ports.Log.WithField("id", t.ID).Infof("%s has now succeeded", disk.NameOf(op))
			return true
		}
	}
	return false
}

// retryReserve puts a run in the ledger that could not take it at Create. It goes on until
// releaseRecord takes over. first is the write that Create began, if this server has it.
func (t *task) retryReserve(first *replay.DiskOp[disk.Done]) {
	t.background("reservation", func(j *replay.Job) {
		wanted := func() bool { return t.Unreserved && t.isVisible() }
		written, labelled := false, false
		// The label is tried before each write too, since containerd may have been away, or an earlier server may have crashed first.
		labelIfWanted := func() bool {
			if !labelled && wanted() {
				labelled = t.labelUnrecorded(j)
			}
			return wanted()
		}
		if first != nil {
			// A disk that is only busy should not be given a label to write too.
			if _, err := first.Result(j.DetachedFor(timeouts.DiskStall), disk.UntilDone); err != nil {
				labelIfWanted()
			}
			_, err := first.Result(j, disk.UntilDone)
			written = err == nil
		}
		if (written || retryWrite(t.pod, j, &t.Task, disk.Reserve{}, labelIfWanted)) && wanted() {
			t.Unreserved = false
			t.commit("reserved", t.init.save)
		}
	})
}

// labelUnrecorded leaves word of the run with its container, where it outlasts the task and a reboot.
func (t *task) labelUnrecorded(j *replay.Job) (done bool) {
	var err error
	snapshot := t.Task
	if j.Outside(func() { err = t.pod.ports.LabelUnrecorded(&snapshot) }); err != nil {
		t.log.WithError(err).Warn("cannot label the container of a run that has no record")
	}
	return err == nil
}

// retryExitRecord goes on until the task is deleted, when releaseRecord takes over.
func (t *task) retryExitRecord() {
	t.background("record", func(j *replay.Job) {
		if t.Ran() && retryWrite(t.pod, j, &t.Task, disk.Finish{}, t.isVisible) {
			t.markRecorded()
		}
	})
}

func (t *task) markRecorded() {
	if t.isVisible() {
		t.Recorded = true
		t.commit("recorded", t.init.save)
	}
}

// releaseRecord hands the run of a task that is being removed over to retention.
// If the disk is in trouble, the keeper holds the run until a server has succeeded.
func (t *task) releaseRecord(j *replay.Job) {
	p := t.pod
	unreserved := t.Unreserved
	t.Unreserved = false // This ends retryReserve, whose late write would mark the run as in use for good.
	if p.unreleased[t.RunID] != nil {
		return
	}
	if _, err := replay.OnDisk(j, &t.Task, disk.Release{}, disk.UntilStalled); err != nil && p.unreleased[t.RunID] == nil {
		t.logLedgerFault(disk.Release{}, err)
		held := t.Task
		p.unreleased[t.RunID] = &held
		t.commit("unreleased", replay.Put(unreleasedKey(&held), state.Encode(&held)))
		p.retryRelease(&held)
		// A short task may be here before retryReserve has done this.
		if unreserved {
			t.labelUnrecorded(j)
		}
	}
}

func (p *Pod) retryRelease(t *state.Task) {
	p.session.Go(jobName("release", t), func(j *replay.Job) {
		if release := p.ports.HoldUnwritten(t); release != nil {
			defer release()
			retryWrite(p, j, t, disk.Release{}, func() bool { return true })
		}
		delete(p.unreleased, t.RunID)
		p.session.Erase(unreleasedKey(t))
	})
}
