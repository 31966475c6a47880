package pod

import (
	"time"

	"github.com/containerd/containerd/api/events"

	"github.com/sandboxshim/sandboxshim/internal/timeouts"
	"github.com/sandboxshim/sandboxshim/task/internal/state"
)

func (p *Pod) watchMemory(t *task) {
	if !t.OwnCgroup || p.tasks[t.ID] != t {
		return
	}
	stop, err := p.ports.Kernel.WatchMemory(&t.Task, func() { p.loop.Post(func() { p.pollForOOM(t, false) }) })
	if err == nil {
		t.cleanups = append(t.cleanups, stop)
	} else if !t.init.exited() {
		t.log.WithError(err).Warn("OOM kills will be reported only when a process exits")
	}
}

// catchUpOnOOM looks for kills from a time when they could not be reported.
func (j *job) catchUpOnOOM(t *task) {
	if j.checkOOM(t) {
		j.pollForOOM(t, j.replayed)
	}
}

// pollForOOM reads the count of kills for a while, or prolongs that. Whether init
// was the victim shows only a moment after the kill.
func (p *Pod) pollForOOM(t *task, replayed bool) {
	polling := t.oomPolls > 0
	if t.oomPolls = timeouts.OOMPolls; polling {
		return
	}
	p.background("OOM polling", &t.Task, replayed, func(j *job) {
		for j.checkOOM(t); t.oomPolls > 1; j.checkOOM(t) {
			t.oomPolls--
			j.sleep(timeouts.OOMPoll)
		}
		t.oomPolls = 0
	})
}

// checkOOM reports new kills, and notes those that init has outlived. It returns
// whether there is a kill whose victim is not yet known.
func (j *job) checkOOM(t *task) (open bool) {
	if !t.OwnCgroup || t.Init.Pid == 0 || t.init.ended() {
		return false
	}
	var kills, inChildren uint64
	var initLives bool
	before := t.OOM
	j.askKernel(t, func(k Kernel, t *state.Task) {
		kills, initLives = k.OOMKills(t)
		inChildren = t.OOM.InChildren
	})
	t.OOM.InChildren = max(t.OOM.InChildren, inChildren)
	if kills <= max(t.OOM.Survived, t.OOM.Before) {
		return false
	}
	// An OOM kill is told after the start, which checks again.
	if t.init.ended() || t.Init.Status == state.Starting {
		return true
	}
	// The kernel counts a kill just before it sends the signal, so only kills that an earlier check saw are judged.
	if initLives {
		t.OOM.Survived = max(t.OOM.Survived, before.Reported)
	}
	if event := t.reportOOM(kills, exitTime(t.init)); t.OOM != before {
		j.commit("oom", t, save(t.init), event)
	}
	return true
}

// reportOOM returns an event if the count of kills has risen, and else nil.
func (t *task) reportOOM(kills uint64, occurred time.Time) commitItem {
	if kills <= t.OOM.Reported {
		return nil
	}
	t.OOM.Reported = kills
	return publishPast(&events.TaskOOM{ContainerID: t.ID}, occurred)
}
