package runtime

import (
	"os"
	"sync/atomic"

	"github.com/containerd/cgroups/v3"
)

var migrating atomic.Bool

// ExpectMigration says that the runtime is about to move a process into a cgroup.
//
// The first such move after a pause waits for an RCU grace period, 10 to 20 ms,
// and those that follow it closely do not. So this process moves to where it
// already is, and the period passes while the runtime starts.
//
// On cgroup v2 a runtime can clone into a cgroup without that wait, and would
// only queue behind this move.
func ExpectMigration() {
	if cgroups.Mode() == cgroups.Unified || !migrating.CompareAndSwap(false, true) {
		return
	}
	go func() {
		defer migrating.Store(false)
		// The freezer, because undoing another's move of us there changes no limit.
		if ours, err := CgroupOf(os.Getpid()); err == nil {
			if path, ok := ours.Controllers["freezer"]; ok {
				_ = Cgroup{Controllers: map[string]string{"freezer": path}}.Add(os.Getpid())
			}
		}
	}()
}
