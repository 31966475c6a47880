package chaos

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"time"

	"github.com/containerd/containerd/api/types"
	containerd "github.com/containerd/containerd/v2/client"
	"github.com/containerd/containerd/v2/core/mount"
	"github.com/containerd/containerd/v2/core/runtime"

	"github.com/sandboxshim/sandboxshim/integration/internal/harness"
)

var errHung = errors.New("the lifecycle hung")

// A lifecycle takes one container from nothing to nothing.
type lifecycle struct {
	taskHistory
	arena *arena
	plan  taskPlan
	init  *process
	execs []*process

	// ctx has no deadline, which would reach the shim and shape what it does.
	ctx       context.Context
	cancel    context.CancelCauseFunc
	waiters   sync.WaitGroup
	container containerd.Container
}

func newLifecycle(ctx context.Context, a *arena, plan taskPlan) *lifecycle {
	l := &lifecycle{arena: a, plan: plan, init: newProcess(a, plan.Init)}
	l.ctx, l.cancel = context.WithCancelCause(ctx)
	l.SettledEpoch, l.Processes = unsettled, []*processHistory{l.init.processHistory}
	for _, execPlan := range plan.Execs {
		exec := newProcess(a, execPlan)
		l.execs, l.Processes = append(l.execs, exec), append(l.Processes, exec.processHistory)
	}
	return l
}

// begin starts the task.
func (l *lifecycle) begin() { l.perform(l.makeTask) }

// complete does the rest of the plan.
func (l *lifecycle) complete() {
	l.perform(l.runExecs, l.pause, l.endTask, l.awaitLastEvent, l.removeContainer)
	l.cancel(nil)
	l.waiters.Wait()
}

func (l *lifecycle) perform(phases ...func() error) {
	watchdog := time.AfterFunc(2*harness.Patience(), func() { l.cancel(errHung) })
	defer watchdog.Stop()
	for _, phase := range phases {
		if l.Failure != nil {
			return
		}
		if err := phase(); err != nil {
			l.Failure = errors.Join(err, context.Cause(l.ctx))
		}
	}
}

func (l *lifecycle) makeTask() error {
	var rootfs []*types.Mount
	if err := l.arena.undisturbed(func() (err error) {
		l.container, err = l.arena.NewContainer(l.ctx, harness.Container{ID: l.init.ID, Steps: l.init.steps(), Pod: l.plan.Pod})
		if err != nil {
			return err
		}
		mounts, err := l.arena.Client.SnapshotService("").Mounts(l.ctx, l.init.ID)
		rootfs = mount.ToProto(mounts)
		return err
	}); err != nil {
		return err
	}
	return l.init.launch(l.ctx, &l.waiters, rootfs)
}

func (l *lifecycle) runExecs() error {
	failures := make([]error, len(l.execs))
	var running sync.WaitGroup
	for i, exec := range l.execs {
		running.Go(func() {
			if failures[i] = exec.launch(l.ctx, &l.waiters, nil); failures[i] != nil || exec.Ending == withInit {
				return
			}
			if failures[i] = exec.end(l.ctx); failures[i] == nil {
				failures[i] = exec.collect(l.ctx)
			}
		})
	}
	running.Wait()
	return errors.Join(failures...)
}

func (l *lifecycle) pause() error {
	if !l.plan.Pause {
		return nil
	}
	return l.init.pauseAndResume(l.ctx)
}

func (l *lifecycle) endTask() error {
	if err := l.init.end(l.ctx); err != nil {
		return err
	}
	for _, exec := range l.execs {
		if exec.Ending != withInit {
			continue
		}
		if err := exec.collect(l.ctx); err != nil {
			return err
		}
	}
	return l.init.collect(l.ctx)
}

// awaitLastEvent finds out whether containerd lived to pass on the task's last event, and so all before it.
func (l *lifecycle) awaitLastEvent() error {
	deletion, _ := l.init.first(opDelete)
	return harness.Until(l.ctx, func() error {
		events := l.arena.Events.Of(l.init.ID)
		if l.arena.killedSince(deletion.Epoch) {
			return nil
		}
		for _, e := range events {
			if e.Topic == runtime.TaskDeleteEventTopic && reduce(e).Pid == deletion.Pid {
				l.SettledEpoch = deletion.Epoch
				return nil
			}
		}
		return fmt.Errorf("no event %s", runtime.TaskDeleteEventTopic)
	})
}

func (l *lifecycle) removeContainer() error {
	return l.arena.undisturbed(func() error { return l.container.Delete(l.ctx, containerd.WithSnapshotCleanup) })
}
