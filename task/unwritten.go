package task

import (
	"os"
	"path/filepath"
	"sync"
	"time"

	"github.com/containerd/log"
	"golang.org/x/sys/unix"

	"github.com/sandboxshim/sandboxshim/internal/server/timeouts"
	"github.com/sandboxshim/sandboxshim/task/internal/state"
)

// Containers come and go while the ledger cannot be written, so what waits for it needs limits.
const (
	// maxUnwrittenInKeepers bounds the runs that keepers hold. Each may keep a keeper alive, which replaces a server that crashes.
	maxUnwrittenInKeepers = 64
	// maxUnwrittenInServer bounds the rest, at a few KiB each of memory and of the server's directory.
	maxUnwrittenInServer = 10_000
	// spareBlocks of the server's file system, or half if that is less, are left to containerd, which needs it to create tasks.
	spareBlocks = 16 << 10
)

// unwrittenRuns are the deleted tasks that the ledger has yet to take.
type unwrittenRuns struct {
	// write hands a run to the ledger.
	write func(*state.Task) error
	// dir has a file for each run in the queue, for the next server.
	dir string

	mu        sync.Mutex
	inKeepers int
	// queue has those that no keeper holds. While it has any, a goroutine writes the first.
	queue []unwrittenRun
	// failing says that a write has failed since the queue was last empty.
	failing bool
}

type unwrittenRun struct {
	*state.Task
	saved bool // in dir
}

// load takes over what earlier servers have left in dir.
func (u *unwrittenRuns) load(dir string) {
	u.mu.Lock()
	defer u.mu.Unlock()
	u.dir = dir
	files, _ := os.ReadDir(dir)
	for _, file := range files {
		path := filepath.Join(dir, file.Name())
		content, _ := os.ReadFile(path)
		if t, err := state.Decode[state.Task](content); err == nil {
			u.push(unwrittenRun{t, true})
		} else if len(content) == 0 { // The server died as it saved the run, which the keeper therefore still has.
			u.discard(path)
		} else {
			log.L.WithError(err).Errorf("cannot read the run in %s", path)
		}
	}
}

// save reports whether the run now has a file.
func (u *unwrittenRuns) save(t *state.Task) bool {
	var space unix.Statfs_t
	if u.dir == "" || unix.Statfs(filepath.Dir(u.dir), &space) != nil || space.Bavail < min(space.Blocks/2, spareBlocks) {
		return false
	}
	_ = os.Mkdir(u.dir, 0o700)
	return os.WriteFile(filepath.Join(u.dir, t.RunID), state.Encode(t), 0o600) == nil
}

// discard removes a run's file, and dir with the last one.
func (u *unwrittenRuns) discard(path string) {
	_ = os.Remove(path)
	_ = os.Remove(u.dir)
}

// hold is pod.Ports.HoldUnwritten.
func (u *unwrittenRuns) hold(t *state.Task) (release func()) {
	u.mu.Lock()
	defer u.mu.Unlock()
	if u.inKeepers >= maxUnwrittenInKeepers {
		u.enqueue(t)
		return nil
	}
	u.inKeepers++
	return func() {
		u.mu.Lock()
		defer u.mu.Unlock()
		u.inKeepers--
	}
}

// takeOver writes a run whose keeper has died.
func (u *unwrittenRuns) takeOver(t *state.Task) {
	u.mu.Lock()
	defer u.mu.Unlock()
	u.enqueue(t)
}

func (u *unwrittenRuns) count() int {
	u.mu.Lock()
	defer u.mu.Unlock()
	return u.inKeepers + len(u.queue)
}

// stuckInMemory returns the number of runs that the ledger refuses and that are stored nowhere.
func (u *unwrittenRuns) stuckInMemory() (runs int) {
	u.mu.Lock()
	defer u.mu.Unlock()
	for _, run := range u.queue {
		if u.failing && !run.saved {
			runs++
		}
	}
	return runs
}

// enqueue needs mu held.
func (u *unwrittenRuns) enqueue(t *state.Task) {
	if len(u.queue) >= maxUnwrittenInServer {
		log.L.WithField("id", t.ID).Errorf("the run gets no record, since %d others are waiting for the ledger %s", len(u.queue), t.LedgerDir)
	} else {
		u.push(unwrittenRun{t, u.save(t)})
	}
}

// push needs mu held.
func (u *unwrittenRuns) push(run unwrittenRun) {
	if u.queue = append(u.queue, run); len(u.queue) == 1 {
		go u.writeAll(run.Task)
	}
}

// writeAll puts a run that fails at the end of the queue, since the next may be for another ledger.
func (u *unwrittenRuns) writeAll(first *state.Task) {
	for pauses := timeouts.DiskRetries(); first != nil; {
		err := u.write(first)
		if err != nil {
			time.Sleep(pauses.Next())
		}
		first = u.advance(err != nil)
	}
}

// advance takes the first run off the queue, or puts it last, and returns the next or nil.
func (u *unwrittenRuns) advance(keep bool) *state.Task {
	u.mu.Lock()
	defer u.mu.Unlock()
	if keep {
		u.queue, u.failing = append(u.queue, u.queue[0]), true
	} else if u.dir != "" {
		u.discard(filepath.Join(u.dir, u.queue[0].RunID))
	}
	u.queue[0], u.queue = unwrittenRun{}, u.queue[1:]
	if len(u.queue) == 0 {
		u.failing = false
		return nil
	}
	return u.queue[0].Task
}
