package task

import (
	"context"
	"time"

	"github.com/containerd/containerd/api/events"
	"github.com/containerd/errdefs"
	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/sandboxshim/sandboxshim/internal/wire"
	"github.com/sandboxshim/sandboxshim/task/internal/state"
)

const (
	// startWait is how long an exit waits for the runtime to finish starting the
	// process, hooks and all, before that call is cancelled.
	startWait = 10 * time.Second
	// execWait is how long init's exit waits for those of its execs.
	execWait = 5 * time.Second
	// settleWait is how long a read waits for an exit that is being recorded.
	settleWait = 500 * time.Millisecond
	// An answer is held for a reader this long at most, and this long without progress.
	flushWait  = 2 * time.Second
	flushStall = time.Second
)

// noteExit attaches an exit to its process. It returns nil if there is nothing to settle.
func (p *pod) noteExit(exited *wire.Exited) *process {
	p.mu.Lock()
	defer p.mu.Unlock()
	matches := func(pr *process) bool { return pr.Name == exited.Process && pr.exited == nil && !pr.Status.Ended() }
	for _, t := range p.tasks {
		if matches(t.init) {
			t.init.exited = exited
			return t.init
		}
		for _, pr := range t.execs {
			if matches(pr) {
				pr.exited = exited
				return pr
			}
		}
	}
	p.keeper.Send(&wire.Commit{Settled: []string{exited.Process}})
	return nil
}

// awaitSettling gives an exit a moment to be recorded, so that a read does not
// call a dead process running.
func (pr *process) awaitSettling(ctx context.Context) {
	ctx, cancel := context.WithTimeout(ctx, settleWait)
	defer cancel()
	_ = pr.awaitEnd(ctx)
}

// settle records an exit, then tells of it.
func (pr *process) settle() {
	t, p := pr.task, pr.task.pod
	exited := pr.awaitAnnounced()
	if exited == nil {
		return
	}
	ending := state.Observed(exited)
	var recorded bool
	if pr.isInit() {
		t.endTheRest()
		s := pr.view().owner
		s.Account(ending, exited.Samples)
		s.Init.Exit = ending
		ending, recorded = t.recordExit(s)
	} else if ending.ExitStatus() != 0 {
		t.checkOOM()
	}

	err := p.commit("exited", func(ch *change) error {
		if err := pr.Apply(state.Exit); err != nil {
			return err
		}
		pr.Exit, pr.flushing = ending, pr.Stdio.Stdout != "" || pr.Stdio.Stderr != ""
		ch.commit.Settled, ch.occurred = []string{pr.Name}, ending.At
		// Clients wait for the end of init's output before they delete it, so a
		// descriptor that leaked must not put that off. An exec's children may
		// write until it is deleted, unless they lose their terminal.
		if pr.isInit() || pr.Stdio.Terminal {
			p.keeper.Send(&wire.Seal{Process: pr.Name})
		}
		if pr.isInit() {
			t.Recorded = t.Recorded || recorded
			ch.reportOOM(t, t.OOM.Before+ending.OOMKills)
			ch.saveAll(t)
		} else {
			ch.save(pr)
		}
		ch.publish(t, topicExit, exitEvent(t.ID, pr.Process))
		return nil
	})
	if err != nil && p.ctx.Err() == nil && !errdefs.IsNotFound(err) {
		t.log.WithError(err).Error("report an exit")
	}
	pr.flushOutput(exited.Process)
	if pr.isInit() {
		t.forgetIfDisowned()
	}
}

// flushOutput answers the waiters once readers have caught up, or after a short
// while. ctr and nerdctl close their FIFOs when Wait returns, read or not.
func (pr *process) flushOutput(name string) {
	p := pr.task.pod
	p.mu.Lock()
	defer p.mu.Unlock()
	if !pr.flushing {
		return
	}
	p.mu.Unlock()
	_, _ = p.keeper.Order(&wire.Flush{Process: name, Stall: flushStall, Limit: flushWait}).Await(p.ctx)
	p.mu.Lock()
	pr.flushing = false
	pr.answerWaiters()
}

func exitEvent(taskID string, pr *state.Process) *events.TaskExit {
	e := &events.TaskExit{
		ContainerID: taskID, ID: taskID, Pid: pr.Pid, ExitStatus: pr.Exit.ExitStatus(), ExitedAt: timestamppb.New(pr.Exit.At),
	}
	if pr.ExecID != "" {
		e.ID = pr.ExecID
	}
	return e
}

// awaitAnnounced waits until the call that makes or starts the process is
// answered, so that an exit follows its start. It returns nil if that call has
// been undone, and the exit with it.
func (pr *process) awaitAnnounced() (exited *wire.Exited) {
	p := pr.task.pod
	impatience := time.AfterFunc(startWait, func() { p.interrupt(pr.address()) })
	defer impatience.Stop()
	_ = p.await(p.ctx, func() bool {
		if pr.Status == state.Creating || pr.Status == state.Starting {
			return false
		}
		if !pr.Status.Ended() {
			exited = pr.exited
		}
		return true
	})
	return exited
}

// endTheRest makes init the last process of its container to exit.
func (t *task) endTheRest() {
	if status := t.init.view().now.Status; status == state.Paused || status == state.Pausing {
		// The runtime has usually thawed the cgroup to kill init, and then refuses.
		_ = t.chore("resume", t.ID)
	}
	// In a pid namespace of its own, the kernel has killed the rest.
	if t.SharesPids {
		if err := t.chore("kill", "--all", t.ID, "9"); err != nil && !errdefs.IsNotFound(err) {
			t.log.WithError(err).Warn("kill what init left behind")
		}
	}
	ctx, cancel := context.WithTimeout(t.pod.ctx, execWait)
	defer cancel()
	_ = t.pod.await(ctx, func() bool {
		for _, exec := range t.execs {
			if exec.Status == state.Starting || exec.Status == state.Running {
				return false
			}
		}
		return true
	})
}
