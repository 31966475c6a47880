package host

import (
	"cmp"
	"sync"
	"time"

	"github.com/sandboxshim/sandboxshim/internal/server/timeouts"
	"github.com/sandboxshim/sandboxshim/internal/sys/uptime"
	"github.com/sandboxshim/sandboxshim/runtime"
	"github.com/sandboxshim/sandboxshim/task/internal/state"
)

// firstMemoryEvents has a channel for each run whose cgroup has been watched since its creation. The first event closes it.
var firstMemoryEvents sync.Map

// WatchMemory calls notify whenever the container may have had an OOM kill.
func (Kernel) WatchMemory(t *state.Task, notify func()) (stop func(), err error) {
	run, first := t.RunID, make(chan struct{})
	noteFirst := sync.OnceFunc(func() { close(first) })
	stopWatch, err := t.Cgroup.WatchMemory(func() {
		noteFirst()
		notify()
	})
	if err != nil || t.Init.Status != state.Creating {
		return stopWatch, err
	}
	firstMemoryEvents.Store(run, first)
	return func() {
		stopWatch()
		firstMemoryEvents.CompareAndDelete(run, first)
	}, nil
}

// diedOfOOM judges init's death by SIGKILL when its cgroup was removed before anybody could read it.
func diedOfOOM(t *state.Task) bool {
	age := uptime.Now().Sub(cmp.Or(t.CreatedUptime, uptime.OfTicks(t.InitIdentity.StartTicks)))
	if logged, err := runtime.LoggedOOMKill(int(t.Init.Pid), time.Now().Add(-age)); err == nil {
		return logged
	}
	return oomIsLikely(t)
}

// oomIsLikely does without the kernel's log. The parent cgroup counts the siblings'
// kills too, but those cause no memory event in the container's own cgroup.
func oomIsLikely(t *state.Task) bool {
	if t.OOM.KillSent || t.Cgroup.ParentOOMKills() <= t.OOM.ParentBefore {
		return false
	}
	first, watched := firstMemoryEvents.Load(t.RunID)
	if !watched {
		return true
	}
	select {
	case <-first.(chan struct{}):
		return true
	case <-time.After(timeouts.Settling): // The kernel sends events from a work queue.
		return false
	}
}
