// Package warmup saves a new process the 10 to 20 ms that its move into a cgroup takes on cgroup v1.
//
// The first move after a pause waits for an RCU grace period, and moves that follow it closely
// do not. So the server moves to where it already is, and the period passes while the runtime starts.
package warmup

import (
	"maps"
	"os"
	"sync"
	"time"

	"github.com/containerd/cgroups/v3"

	"github.com/sandboxshim/sandboxshim/runtime"
)

const (
	// migrationInterval is less than the shortest RCU grace period.
	migrationInterval = 3 * time.Millisecond
	// startToCgroup is how long after the shim's start command the runtime usually has the container in its cgroup.
	startToCgroup = 25 * time.Millisecond
	// lookupLasts is how long the server takes its cgroup to stay the same. Looking it up costs more than the move.
	lookupLasts = time.Second
)

var migration struct {
	sync.Mutex
	running bool
	until   time.Time
}

// lookup belongs to the one goroutine that runs migrate.
var lookup struct {
	freezer runtime.Cgroup
	at      time.Time
}

// Helps reports false on cgroup v2. There a runtime can clone into a cgroup
// without the wait, and would only queue behind a move of ours.
func Helps() bool { return cgroups.Mode() != cgroups.Unified }

// ForLaunch says that the runtime is about to start a process.
func ForLaunch() { keepWarm(0) }

// ForNewTask says that containerd has run the shim's start command, and is about to call Create.
func ForNewTask() { keepWarm(startToCgroup) }

// keepWarm moves at least once, and again until the time is up.
func keepWarm(d time.Duration) {
	if !Helps() {
		return
	}
	migration.Lock()
	defer migration.Unlock()
	if until := time.Now().Add(d); until.After(migration.until) {
		migration.until = until
	}
	if !migration.running {
		migration.running = true
		go migrate()
	}
}

func migrate() {
	for {
		_ = ourFreezer().Add(os.Getpid())
		migration.Lock()
		again := time.Now().Before(migration.until)
		migration.running = again
		migration.Unlock()
		if !again {
			return
		}
		time.Sleep(migrationInterval)
	}
}

// ourFreezer returns the server's cgroup in the freezer's hierarchy alone. If somebody
// has just moved the server, the warm-up undoes that there, which changes no limit.
func ourFreezer() runtime.Cgroup {
	if time.Since(lookup.at) > lookupLasts {
		ours, _ := runtime.CgroupOf(os.Getpid())
		maps.DeleteFunc(ours.Controllers, func(controller, _ string) bool { return controller != "freezer" })
		lookup.freezer, lookup.at = ours, time.Now()
	}
	return lookup.freezer
}
