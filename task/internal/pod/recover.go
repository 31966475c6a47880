package pod

import (
	"errors"
	"fmt"
	"io/fs"

	api "github.com/containerd/containerd/api/runtime/task/v3"
	"github.com/containerd/errdefs"
	"google.golang.org/protobuf/proto"

	"github.com/sandboxshim/sandboxshim/task/internal/disk"
	"github.com/sandboxshim/sandboxshim/task/internal/state"
	"github.com/sandboxshim/sandboxshim/task/internal/taskapi"
)

// recover adds a stopped task whose bundle sandboxctl recover has made. It succeeds for a run that is there already.
func (r *request) recover(m *api.CreateTaskRequest) (proto.Message, error) {
	s, err := taskapi.RecoveredTask(m, r.hello.Namespace)
	if err != nil {
		return nil, err
	}
	if t := r.tasks[s.ID]; t != nil {
		if t.RunID == s.RunID {
			return empty, nil
		}
		if t.isTombstone() {
			r.remove("forgotten", t.init, nil)
		} else if r.forgetIfDisowned(t); r.tasks[s.ID] != nil {
			return nil, fmt.Errorf("task %s: %w", s.ID, errdefs.ErrAlreadyExists)
		}
	}
	s.Keeper, s.KeeperSocket = r.keeper, r.hello.Socket
	t := r.addTask(s)
	// A client that outlasted the keeper may be waiting for the events. After a
	// reboot none is, and dockerd would restart a container twice if they met its start.
	var oom, exit commitItem
	if t.Recovery == state.AfterLostKeeper {
		oom, exit = t.reportRecoveredOOM(), publishPast(taskapi.ExitEvent(&t.Task, &t.Init), t.Init.Exit.At)
	}
	r.commit("recovered", t, save(t.init), oom, exit, r.answer(empty, nil))
	r.watchRecovered(t, false)
	return nil, nil
}

// reportRecoveredOOM returns the event for a recovered task that died of OOM, once.
// CRI and dockerd learn that cause in no other way. Each deletes a stopped task as
// it starts, so Delete is the one moment at which it is known to be subscribed.
func (t *task) reportRecoveredOOM() commitItem {
	if !t.IsRecovered() || !t.Init.Exit.OOMKilled {
		return nil
	}
	return t.reportOOM(1, t.Init.Exit.At)
}

// watchRecovered drops the task when containerd removes its bundle, which it does
// without a call if the container is gone. It also writes down the end of a run
// that was lost in the reboot, so that the next boot gives it the same time.
func (p *Pod) watchRecovered(t *task, replayed bool) {
	check := func(replayed bool) {
		p.background("check of the bundle", &t.Task, replayed, func(j *job) {
			// No request will come to look again, so a look that stalls is waited for.
			for t.isVisible() {
				if found, _ := j.doDisk(&t.Task, disk.Op{Verb: disk.CheckBundle}, disk.UntilDone); !found.Disowned {
					return
				}
				j.forgetIfDisowned(t)
			}
		})
	}
	stop, err := p.ports.WatchBundle(t.Bundle, func() { p.loop.Post(func() { check(false) }) })
	if err == nil {
		t.cleanups = append(t.cleanups, stop)
	} else if !errors.Is(err, fs.ErrNotExist) {
		t.log.WithError(err).Warn("if the container has been deleted, its recovered task stays in the keeper")
	}
	check(replayed)
	if !t.Recorded {
		p.background("first record", &t.Task, replayed, func(j *job) {
			if _, err := j.doDisk(&t.Task, disk.Op{Verb: disk.Finish}, disk.UntilDone); err != nil {
				t.logLedgerFault(disk.Finish, err)
				j.retryExitRecord(t, replayed)
			} else if t.isVisible() {
				t.Recorded = true
				j.commit("recorded", t, save(t.init))
			}
		})
	}
}
