package pod

import (
	"errors"
	"io/fs"
	"slices"

	api "github.com/containerd/containerd/api/runtime/task/v3"
	"google.golang.org/protobuf/proto"

	"github.com/sandboxshim/sandboxshim/internal/server/timeouts"
	"github.com/sandboxshim/sandboxshim/task/internal/callers"
	"github.com/sandboxshim/sandboxshim/task/internal/disk"
	"github.com/sandboxshim/sandboxshim/task/internal/replay"
	"github.com/sandboxshim/sandboxshim/task/internal/state"
	"github.com/sandboxshim/sandboxshim/task/internal/taskapi"
)

// recover adds a stopped task whose bundle package recovery has made. It succeeds for a run that
// is there already, and replaces its tombstone.
func (p *Pod) recover(r *replay.Request, m *api.CreateTaskRequest) (proto.Message, error) {
	s, err := taskapi.RecoveredTask(m, p.hello.Namespace)
	if err != nil {
		return nil, err
	}
	if t := p.tasks[s.ID]; t != nil && t.RunID == s.RunID && t.Init.Status != state.Tombstone {
		return empty, nil
	}
	if err := p.freeID(r.Job, s.ID); err != nil {
		return nil, err
	}
	s.Keeper, s.KeeperSocket = p.keeper, p.hello.Socket
	t := p.addTask(s)
	// A client that outlasted the keeper may be waiting for the events. After a
	// reboot none is, and dockerd would restart a container twice if they met its start.
	var oom, exit replay.Item
	if t.Recovery == state.AfterLostKeeper {
		oom, exit = t.reportRecoveredOOM(), t.init.exitEvent()
	}
	t.watchRecovered()
	r.CommitWithReply("recovered", t.init.save, oom, exit)
	return empty, nil
}

// reportRecoveredOOM returns the event for a recovered task that had an OOM kill, once.
// CRI and dockerd learn that cause in no other way. Each deletes a stopped task as
// it starts, so Delete is the one moment at which it is known to be subscribed.
func (t *task) reportRecoveredOOM() replay.Item {
	if !t.IsRecovered() || !t.Init.Exit.HadOOMKill() {
		return nil
	}
	return t.reportOOM(1, 0)
}

// removeLeftContainer removes the container that a recovered task's run may have left, so that its ID can be used
// again. It waits for half of the job's time, since Delete must give the exit even if this fails or is slow.
func (t *task) removeLeftContainer(j *replay.Job) {
	if !t.HasContainer() || !t.isVisible() {
		return
	}
	limit := timeouts.Salvage
	if deadline, ok := j.Deadline(); ok {
		limit = deadline.Sub(j.Now()) / 2
	}
	if _, err := replay.OnDisk(j.DetachedFor(limit), &t.Task, disk.ForceDelete{}, disk.UntilDone); err != nil {
		t.log.WithError(err).Warn("remove the container of a lost shim")
	}
}

// removeLeftContainerAhead takes that work off a starting CRI, which deletes all stopped tasks at once.
func (t *task) removeLeftContainerAhead() {
	if !t.HasContainer() {
		return
	}
	t.background("removal", func(j *replay.Job) {
		var done func()
		j.Outside(func() { done = t.pod.ports.AwaitRemovalTurn() })
		defer done()
		t.removeLeftContainer(j)
	})
}

// limitUnread answers the Kill that comes before a Delete. The client has just begun to open the files of
// unread output, and gives up those that are not open after its Kill. It then reads them to their end.
func (t *task) limitUnread(j *replay.Job) {
	files := slices.DeleteFunc([]string{t.Init.Stdio.Stdout, t.Init.Stdio.Stderr}, func(path string) bool { return path == "" })
	if len(files) == 0 {
		return
	}
	if callers.LimitsReading(&t.Task) {
		// If containerd stops, the next one begins again, and gets its full time.
		t.readings++
		reading := t.readings
		t.background("limit on reading", func(j *replay.Job) {
			if j.Await(timeouts.CRIDrain, &t.changed, func() bool { return !t.isVisible() || t.readings != reading }) {
				return
			}
			if dropped, _ := replay.OnDisk(j, &t.Task, disk.Truncate{Paths: files}, disk.UntilStalled); dropped {
				t.log.Warn("dropped the rest of the output, which its reader would not finish in time")
			}
		})
	}
	j.Sleep(timeouts.Poll)
}

// watchRecovered drops the task when containerd removes its bundle, which it does
// without a call if it fails to load the task. It also writes down the end of a run
// that was lost in the reboot, so that the next boot gives it the same time, and
// removes what the run has left.
func (t *task) watchRecovered() {
	check := func() {
		t.background("check of the bundle", func(j *replay.Job) {
			// No request will come to look again, so a look that stalls is waited for.
			for t.isVisible() {
				if gone, _ := replay.OnDisk(j, &t.Task, disk.BundleIsGone{}, disk.UntilDone); !gone {
					return
				}
				t.forgetIfDisowned(j)
			}
		})
	}
	stop, err := t.pod.ports.WatchBundle(t.Bundle, func(bool) { t.pod.session.Post(check) })
	if err == nil {
		t.cleanups = append(t.cleanups, stop)
	} else if !errors.Is(err, fs.ErrNotExist) {
		t.log.WithError(err).Warn("if containerd does not load the recovered task, that stays in the keeper")
	}
	t.removeLeftContainerAhead()
	if check(); !t.Recorded {
		t.background("first record", func(j *replay.Job) {
			if _, err := replay.OnDisk(j, &t.Task, disk.Finish{}, disk.UntilDone); err != nil {
				t.logLedgerFault(disk.Finish{}, err)
				t.retryExitRecord()
			} else {
				t.markRecorded()
			}
		})
	}
}
