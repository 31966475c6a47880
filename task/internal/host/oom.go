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

// memoryWatches has a *memoryWatch for each run whose cgroup this server watches.
var memoryWatches sync.Map

// A memoryWatch knows whether a cgroup may have had an OOM kill that nobody has read.
//
// Every kill comes with a memory event in the victim's cgroup. The kernel delays an event that follows
// another closely, and drops it if the cgroup is removed meanwhile. So only a later reading rules a kill out.
type memoryWatch struct {
	mu        sync.Mutex
	lastEvent time.Time
	// suspected is closed by an event, and replaced by a reading that rules a kill out.
	suspected chan struct{}
	// parentKills is the parent cgroup's count at the last reading.
	parentKills uint64
}

func (w *memoryWatch) noteEvent() {
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.lastEvent.IsZero() {
		close(w.suspected)
	}
	w.lastEvent = time.Now()
}

func (w *memoryWatch) noteReading(began time.Time, parentKills uint64) {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.parentKills = max(w.parentKills, parentKills)
	if !w.lastEvent.IsZero() && began.Sub(w.lastEvent) > timeouts.Settling {
		w.lastEvent, w.suspected = time.Time{}, make(chan struct{})
	}
}

// WatchMemory calls notify whenever the container may have had an OOM kill.
func (Kernel) WatchMemory(t *state.Task, notify func()) (stop func(), err error) {
	run, watch := t.RunID, &memoryWatch{suspected: make(chan struct{}), parentKills: t.OOM.ParentBefore}
	stopWatch, err := t.Cgroup.WatchMemory(func() {
		watch.noteEvent()
		notify()
	})
	if err != nil {
		return nil, err
	}
	memoryWatches.Store(run, watch)
	return func() {
		stopWatch()
		memoryWatches.CompareAndDelete(run, watch)
	}, nil
}

// OOMKills returns the cgroup's count of OOM kills, and whether init has outlived
// them so far. It updates the task's OOM.InChildren.
func (Kernel) OOMKills(t *state.Task) (kills uint64, initLives bool) {
	// The parent is read first. Any kill of this cgroup's that it has counted then shows in the cgroup's own count too.
	began, parentKills := time.Now(), t.Cgroup.ParentOOMKills()
	own, exists := t.Cgroup.OOMKills()
	kills = own + childOOMKills(t)
	if watch, ok := memoryWatches.Load(t.RunID); ok && exists && kills <= t.OOM.Reported {
		watch.(*memoryWatch).noteReading(began, parentKills)
	}
	// One reading is enough. The kernel counts a kill and sends SIGKILL under the victim's lock, and Doomed's read of /proc waits for that lock.
	return kills, kills > t.OOM.Before && !t.InitIdentity.Doomed()
}

// childOOMKills never falls, although child cgroups come and go. A fall would hide init's own OOM kill.
func childOOMKills(t *state.Task) uint64 {
	t.OOM.InChildren = max(t.OOM.InChildren, t.Cgroup.ChildOOMKills())
	return t.OOM.InChildren
}

// diedOfOOM judges init's death by SIGKILL when its cgroup was removed before anybody could read it.
func diedOfOOM(t *state.Task) bool {
	age := uptime.Now().Sub(cmp.Or(t.CreatedUptime, uptime.OfTicks(t.InitIdentity.StartTicks)))
	if logged, err := runtime.LoggedOOMKill(int(t.Init.Pid), time.Now().Add(-age)); err == nil {
		return logged
	}
	return oomIsLikely(t)
}

// oomIsLikely does without the kernel's log. The parent cgroup counts the siblings' kills too,
// so it takes both a rise in that count and a memory event in the container's own cgroup.
func oomIsLikely(t *state.Task) bool {
	found, watched := memoryWatches.Load(t.RunID)
	if !watched || t.OOM.KillSent {
		return false
	}
	watch := found.(*memoryWatch)
	watch.mu.Lock()
	before, suspected := watch.parentKills, watch.suspected
	watch.mu.Unlock()
	if t.Cgroup.ParentOOMKills() <= before {
		return false
	}
	select {
	case <-suspected:
		return true
	case <-time.After(timeouts.Settling): // The kernel sends events from a work queue.
		return false
	}
}
