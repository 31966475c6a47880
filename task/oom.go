package task

import (
	"time"

	"github.com/containerd/containerd/api/events"

	"github.com/sandboxshim/sandboxshim/task/internal/state"
)

// After a memory event the count of kills is read this many times, at this
// interval: cgroup v1 gives notice before it kills, and whether init was the
// victim shows only a moment after.
const (
	oomChecks   = 20
	oomInterval = 50 * time.Millisecond
)

func (t *task) watchMemory() {
	s := t.init.view().owner
	if !s.OwnCgroup {
		return
	}
	stop, err := s.Cgroup.WatchMemory(t.investigateOOM)
	t.pod.mu.Lock()
	defer t.pod.mu.Unlock()
	switch {
	case err == nil && t.pod.tasks[t.ID] == t:
		t.cleanups = append(t.cleanups, stop)
	case err == nil:
		stop()
	case t.init.exited == nil:
		t.log.WithError(err).Warn("OOM kills will be reported only when a process exits")
	}
}

// catchUpOnOOM looks for kills at a time when they could not be reported.
func (t *task) catchUpOnOOM() {
	if t.checkOOM() {
		t.investigateOOM()
	}
}

// investigateOOM starts the checks, or prolongs them.
func (t *task) investigateOOM() {
	if t.oomChecks.Swap(oomChecks) > 0 {
		return
	}
	go func() {
		for t.checkOOM(); t.oomChecks.Add(-1) > 0; t.checkOOM() {
			time.Sleep(oomInterval)
		}
	}()
}

// checkOOM reports new kills, and notes those that init has outlived. It returns
// whether there is a kill whose victim is not yet known.
func (t *task) checkOOM() (open bool) {
	v := t.init.view()
	if !v.owner.OwnCgroup || v.now.Pid == 0 || v.now.Status.Ended() {
		return false
	}
	kills := v.owner.Cgroup.OOMKills()
	if kills <= max(v.owner.OOM.Survived, v.owner.OOM.Before) {
		return false
	}
	// The kernel counts a kill just before it sends the signal, so only kills that
	// an earlier check saw are judged.
	survived := !v.owner.InitIdentity.Doomed()
	_ = t.pod.commit("oom", func(ch *change) error {
		// An OOM kill is told after the start, which checks again.
		if t.Init.Status.Ended() || t.Init.Status == state.Starting {
			return nil
		}
		if exited := t.init.exited; exited != nil {
			ch.occurred = time.Unix(0, exited.UnixNano)
		}
		before := t.OOM
		if survived {
			t.OOM.Survived = max(t.OOM.Survived, v.owner.OOM.Reported)
		}
		if ch.reportOOM(t, kills); t.OOM != before {
			ch.save(t.init)
		}
		return nil
	})
	return true
}

// reportOOM publishes an event if the count of kills has risen.
func (ch *change) reportOOM(t *task, kills uint64) {
	if kills > t.OOM.Reported {
		t.OOM.Reported = kills
		ch.publish(t, topicOOM, &events.TaskOOM{ContainerID: t.ID})
	}
}
