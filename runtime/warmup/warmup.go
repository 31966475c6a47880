// Package warmup saves a new process the 10 to 20 ms that its move into a cgroup takes.
//
// The first move after a pause waits for an RCU grace period, and moves that follow it closely
// do not. So the server moves to where it already is, and the period passes while the runtime starts.
package warmup

import (
	"maps"
	"os"
	"path/filepath"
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
	// freezerLookupLasts is how long the server takes its freezer to stay the same. Looking that up costs more than the move.
	freezerLookupLasts = time.Second
)

var migration struct {
	sync.Mutex
	running bool
	until   time.Time
}

// HelpsCreate reports whether the runtime of this name or path, by default runc, is known to move a new container
// into its cgroup. On cgroup v2 crun can clone it there without the wait, and would only queue behind a move of ours.
func HelpsCreate(binary string) bool {
	return cgroups.Mode() != cgroups.Unified || binary == "" || filepath.Base(binary) == "runc"
}

// ForNewTask says that containerd has run the shim's start command, and is about to call Create.
func ForNewTask() { keepWarm(startToCgroup) }

// ForCreate says that a runtime is about to create a container.
func ForCreate(binary string) {
	if HelpsCreate(binary) {
		keepWarm(0)
	}
}

// ForExec says that a runtime is about to start an exec. On cgroup v2, runc too clones that into its cgroup.
func ForExec() {
	if cgroups.Mode() != cgroups.Unified {
		keepWarm(0)
	}
}

// keepWarm moves at least once, and again until the time is up.
func keepWarm(d time.Duration) {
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
		_ = destination().Add(os.Getpid())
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

// freezer belongs to the one goroutine that runs migrate.
var freezer struct {
	cgroup   runtime.Cgroup
	lookedUp time.Time
}

// destination returns where the server is, or the zero value if that is not certain.
//
// If somebody moves the server after the lookup, our move undoes that. So cgroup v2 gets a lookup right
// before each move. On cgroup v1 the move is in the freezer's hierarchy alone, where it changes no limit.
func destination() runtime.Cgroup {
	if cgroups.Mode() == cgroups.Unified {
		// A container may have mounted another part of the hierarchy than its cgroup namespace shows.
		if ours, err := runtime.CgroupOf(os.Getpid()); err == nil && ours.Holds(os.Getpid()) {
			return ours
		}
		return runtime.Cgroup{}
	}
	if time.Since(freezer.lookedUp) > freezerLookupLasts {
		ours, _ := runtime.CgroupOf(os.Getpid())
		maps.DeleteFunc(ours.Controllers, func(controller, _ string) bool { return controller != "freezer" })
		freezer.cgroup, freezer.lookedUp = ours, time.Now()
	}
	return freezer.cgroup
}
