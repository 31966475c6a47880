package pod

import (
	"time"

	"github.com/containerd/errdefs"
	"golang.org/x/sys/unix"

	"github.com/sandboxshim/sandboxshim/internal/protocol/wire"
	"github.com/sandboxshim/sandboxshim/internal/server/timeouts"
	"github.com/sandboxshim/sandboxshim/internal/sys/uptime"
	"github.com/sandboxshim/sandboxshim/ledger"
	"github.com/sandboxshim/sandboxshim/runtime"
	"github.com/sandboxshim/sandboxshim/task/internal/replay"
	"github.com/sandboxshim/sandboxshim/task/internal/state"
	"github.com/sandboxshim/sandboxshim/task/internal/taskapi"
)

// noteExit takes the keeper's report of an exit, and starts the job that settles it.
func (p *Pod) noteExit(report *wire.Exited) {
	pr := p.launched[report.Process]
	if pr == nil || pr.Exit != nil {
		p.session.Send(&wire.Commit{Settled: []string{report.Process}})
		// The process was launched for a task that is gone. If the server crashed just then, nobody has released it.
		if pr == nil {
			p.session.Send(&wire.Release{Process: report.Process})
		}
		return
	}
	if pr.report != nil {
		return
	}
	pr.report, pr.reportUptime = report, p.uptimeOf(report)
	pr.signalChange()
	p.session.GoOrElse("exit of process "+report.Process, func(j *replay.Job) { pr.settle(j, report) }, func(j *replay.Job) {
		// Clients must hear of the exit in any case, and afterExit sees to its record.
		if _, ok := pr.beginSettling(j, report); ok {
			pr.announceExit(j, "exited-unrecorded", state.Observed(report), state.Succeed, nil)
		}
	})
}

// uptimeOf returns when an exit happened. Keepers before version 5 give only the wall
// clock's time, so that has to say how long ago it was.
func (p *Pod) uptimeOf(report *wire.Exited) uptime.Instant {
	if report.Uptime != 0 {
		return uptime.Instant(report.Uptime)
	}
	return p.ports.Clock.Uptime().Add(-max(p.ports.Clock.Now().Sub(time.Unix(0, report.UnixNano)), 0))
}

// beginSettling lets an exit follow the event that announces its process. It reports false if that is undone instead.
func (pr *process) beginSettling(j *replay.Job, report *wire.Exited) (before state.Status, ok bool) {
	j.Await(replay.Forever, &pr.changed, func() bool { return pr.Status != state.Creating && pr.Status != state.Starting })
	before = pr.Status
	return before, pr.report == report && pr.Apply(state.Exit) == nil
}

// settle records an exit, and then tells of it.
func (pr *process) settle(j *replay.Job, report *wire.Exited) {
	before, ok := pr.beginSettling(j, report)
	if !ok {
		return
	}
	t, ending := pr.task, state.Observed(report)
	if !pr.isInit() {
		if ending.ExitStatus() != 0 {
			t.checkOOM(j)
		}
		pr.announceExit(j, "exited", ending, state.Succeed, nil)
		return
	}
	t.killRemaining(j, before.Frozen())
	t.askKernel(j, func(k Kernel, t *state.Task) { k.Account(t, ending, report.Samples) })
	ending.DuringOutage = t.pod.ports.Events.WasDown(pr.reportUptime)
	if t.endedByShutdown(j, report, ending.DuringOutage) {
		ending.Source = ledger.SourceShutdown
	}
	ending = t.recordExit(j, ending)
	outcome := state.Succeed
	if t.mustWithhold(j) || t.isRemovedAhead(ending) {
		outcome = state.Withhold
	}
	pr.announceExit(j, "exited", ending, outcome, t.reportOOM(t.OOM.Before+ending.OOMKills, pr.reportUptime))
}

// announceExit commits an exit, and answers its waiters once the readers have had their time.
// oom, if set, is the event that must come before the exit's.
func (pr *process) announceExit(j *replay.Job, commit string, ending *state.Ending, outcome state.Event, oom replay.Item) {
	t := pr.task
	if pr.Apply(outcome) != nil {
		return // an exec whose task was deleted meanwhile
	}
	pr.Exit, pr.ExitUptime = ending, pr.reportUptime
	pr.signalChange()
	// Clients wait for the end of init's output before they delete it, so a
	// descriptor that leaked must not put that off. An exec's children may write
	// until it is deleted, unless they lose their terminal.
	if pr.isInit() || pr.Stdio.Terminal {
		pr.seal()
	}
	var unpauseExecs replay.Item
	if pr.isInit() {
		unpauseExecs = t.refreshExecs
	}
	t.commit(commit, pr.save, func(c *replay.Commit) { c.Settled = []string{pr.Name} }, unpauseExecs, oom, pr.exitEvent())

	if pr.Stdio.Stdout != "" || pr.Stdio.Stderr != "" {
		pr.session().Order(&wire.Flush{Process: pr.Name, Stall: timeouts.ReaderStall, Limit: timeouts.ReaderFlush}).Await(j, replay.Forever)
	}
	if pr.Apply(state.Succeed) != nil {
		return
	}
	if pr.answerWaiters(); pr.isInit() {
		t.background("check of the bundle", func(j *replay.Job) {
			j.Sleep(timeouts.Upkeep) // Most tasks are deleted at once, and the check must not delay that.
			t.forgetIfDisowned(j)
		})
		t.afterExit()
	}
}

// exitEvent returns the event of the process's exit, or nil while that is withheld.
func (pr *process) exitEvent() replay.Item {
	if pr.Status.IsWithheld() {
		return nil
	}
	return pr.task.publishPast(taskapi.ExitEvent(&pr.task.Task, pr.Process), pr.ExitUptime)
}

// killRemaining makes init the last process of its container to exit.
func (t *task) killRemaining(j *replay.Job, wasFrozen bool) {
	if wasFrozen {
		// The runtime has usually thawed the cgroup to kill init, and then refuses.
		_, _ = t.runUnasked(j, runtime.Resume(t.ID))
	}
	// In a pid namespace of its own, the kernel has killed the rest.
	if t.SharesPids && !t.inspect(j).Disowned {
		_, err := t.runUnasked(j, runtime.Kill(t.ID, unix.SIGKILL, true))
		if err != nil && !errdefs.IsNotFound(err) {
			t.log.WithError(err).Warn("kill what init left behind")
		}
		t.askKernel(j, func(k Kernel, t *state.Task) {
			if err != nil {
				k.SignalOthers(t, unix.SIGKILL)
			}
			k.Thaw(t)
		})
	}
	j.Await(timeouts.CleanUp, &t.changed, func() bool {
		for _, exec := range t.execs {
			if exec.Status == state.Starting || exec.Status == state.Running || exec.Status == state.Settling {
				return false
			}
		}
		return true
	})
}

// afterExit finishes what the settling of init's exit has had to leave open.
func (t *task) afterExit() {
	if t.Init.Status == state.Withheld {
		t.discloseOnceRead()
	}
	if !t.Recorded {
		t.retryExitRecord()
	}
}
