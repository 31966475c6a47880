package pod

import (
	"cmp"

	"github.com/containerd/containerd/api/events"

	"github.com/sandboxshim/sandboxshim/internal/server/timeouts"
	"github.com/sandboxshim/sandboxshim/internal/sys/uptime"
	"github.com/sandboxshim/sandboxshim/task/internal/callers"
	"github.com/sandboxshim/sandboxshim/task/internal/disk"
	"github.com/sandboxshim/sandboxshim/task/internal/replay"
	"github.com/sandboxshim/sandboxshim/task/internal/state"
)

// oomPolls is the number of readings after a memory event, since cgroup v1 gives notice before it kills.
const oomPolls = 20

func (t *task) watchMemory() {
	if !t.OwnCgroup || !t.isCurrent() {
		return
	}
	stop, err := t.pod.ports.Kernel.WatchMemory(&t.Task, func() { t.pod.session.Post(t.pollForOOM) })
	if err == nil {
		t.cleanups = append(t.cleanups, stop)
	} else if !t.init.exited() {
		t.log.WithError(err).Warn("OOM kills will be reported only when a process exits")
	}
}

// pollForOOM reads the count of kills for a while, or prolongs that.
func (t *task) pollForOOM() {
	polling := t.oomPolls > 0
	if t.oomPolls = oomPolls; polling {
		return
	}
	t.background("OOM polling", func(j *replay.Job) {
		for t.checkOOM(j); t.oomPolls > 1; t.checkOOM(j) {
			t.oomPolls--
			j.Sleep(timeouts.OOMPoll)
		}
		t.oomPolls = 0
	})
}

// checkOOM reports new kills, and notes those that init has outlived.
func (t *task) checkOOM(j *replay.Job) {
	if !t.OwnCgroup || t.Init.Pid == 0 || t.init.ended() {
		return
	}
	var kills, inChildren uint64
	var initLives bool
	before := t.OOM
	t.askKernel(j, func(k Kernel, t *state.Task) {
		kills, initLives = k.OOMKills(t)
		inChildren = t.OOM.InChildren
	})
	t.OOM.InChildren = max(t.OOM.InChildren, inChildren)
	if kills <= max(t.OOM.Survived, t.OOM.Before) {
		return
	}
	// An OOM kill is told after the start, which checks again.
	if t.init.ended() || t.Init.Status == state.Starting {
		return
	}
	if initLives {
		t.OOM.Survived = max(t.OOM.Survived, kills)
	}
	if event := t.reportOOM(kills, cmp.Or(t.init.reportUptime, t.pod.ports.Clock.Uptime())); t.OOM != before {
		t.commit("oom", t.init.save, event)
	}
}

// oomAtDelete returns the OOM event that goes before the event of the task's deletion, or nil.
func (t *task) oomAtDelete(unsaved bool) replay.Item {
	if first := t.reportRecoveredOOM(); first != nil {
		return first
	}
	if unsaved {
		return t.publish(&events.TaskOOM{ContainerID: t.ID})
	}
	return t.repeatOOM()
}

// oomIsUnsaved reports whether dockerd's record lacks an OOM kill, as it does if dockerd was down at the time.
func (t *task) oomIsUnsaved(j *replay.Job) bool {
	if t.Init.Exit == nil || !t.Init.Exit.HadOOMKill() || !callers.Of(&t.Task).HearsOnlyEvents {
		return false
	}
	view, _ := replay.OnDisk(j, &t.Task, disk.ViewDockerd{}, disk.UntilStalled) // In doubt, a second event does no harm.
	return !view.SaysOOMKilled
}

// repeatOOM returns the OOM event again, if an earlier containerd may have taken it and died before its
// client had saved it. It is for Delete, the one moment at which that client is known to be subscribed.
func (t *task) repeatOOM() replay.Item {
	if !t.Init.Exit.HadOOMKill() {
		return nil
	}
	// The client of a task from before a reboot is known only by its namespace.
	forgets := callers.Of(&t.Task).ForgetsOOM || t.IsRecovered() && callers.JudgesForItself(&t.Task)
	if !forgets || !t.pod.ports.Events.WasDown(t.Init.StartUptime) {
		return nil
	}
	return t.publish(&events.TaskOOM{ContainerID: t.ID})
}

// reportOOM returns an event if the count of kills has risen, and else nil.
func (t *task) reportOOM(kills uint64, occurred uptime.Instant) replay.Item {
	if kills <= t.OOM.Reported {
		return nil
	}
	t.OOM.Reported = kills
	return t.publishPast(&events.TaskOOM{ContainerID: t.ID}, occurred)
}
