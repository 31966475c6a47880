package recovery

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"sync"

	"golang.org/x/sync/errgroup"

	"github.com/sandboxshim/sandboxshim/internal/ledger/ledgerfile"
	"github.com/sandboxshim/sandboxshim/internal/ledger/ledgerstore"
	"github.com/sandboxshim/sandboxshim/internal/node/bundle"
	"github.com/sandboxshim/sandboxshim/internal/settings"
	"github.com/sandboxshim/sandboxshim/internal/sys/proc"
	"github.com/sandboxshim/sandboxshim/internal/sys/uptime"
	"github.com/sandboxshim/sandboxshim/task/internal/callers"
	"github.com/sandboxshim/sandboxshim/task/internal/disk"
	"github.com/sandboxshim/sandboxshim/task/internal/state"
)

// searchAtOnce keeps a cold disk busy. It also bounds the requests that wait in a keeper, and so the memory that it keeps afterwards.
const searchAtOnce = 32

// A search looks for orphans: stopped tasks that their client has yet to hear of, and that no keeper of their own holds.
type search struct {
	root    string
	found   func(orphan)
	problem func(error)

	boot ledgerfile.Boot
	// initStarted is later than the boot if containerd runs in a container that has been restarted.
	initStarted uptime.Instant
	runs        *runIndex
	cri         criStatuses
	tidied      sync.Map

	mu sync.Mutex
	// deferred is the work that kills or writes to the ledger. It waits until every known exit is back.
	deferred []func()
}

// run reports each orphan and each problem, from several goroutines. It may wait for a disk without end.
func (s *search) run(ctx context.Context) error {
	containers, err := readContainers(s.root)
	if err != nil {
		return err
	}
	if s.boot, err = ledgerfile.ThisBoot(); err != nil {
		return err
	}
	init, _ := proc.Identify(1) // If /proc hides it, no run seems older.
	s.initStarted = uptime.OfTicks(init.StartTicks)
	if s.runs, err = newRunIndex(s.root, s.problem); err != nil {
		return fmt.Errorf("read the ledger: %w", err)
	}
	if s.cri, err = readCRIStatuses(s.root); err != nil {
		s.problem(err)
	}

	forEach(ctx, containers, func(c container) {
		if err := s.examine(ctx, c); err != nil {
			s.problem(fmt.Errorf("%s/%s: %w", c.namespace, c.id, err))
		}
	})
	for len(s.deferred) > 0 {
		work := s.deferred
		s.deferred = nil
		forEach(ctx, work, func(do func()) { do() })
	}
	return ctx.Err()
}

func forEach[T any](ctx context.Context, all []T, do func(T)) {
	var group errgroup.Group
	group.SetLimit(searchAtOnce)
	for _, one := range all {
		group.Go(func() error {
			if ctx.Err() == nil {
				do(one)
			}
			return nil
		})
	}
	_ = group.Wait()
}

func (s *search) later(work func()) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.deferred = append(s.deferred, work)
}

// examine reports a container's task, if it is an orphan.
func (s *search) examine(ctx context.Context, c container) error {
	workDir := filepath.Join(s.root, bundle.TaskPlugin, c.namespace, c.id)
	r, err := s.runs.lastTask(c, workDir, s.cri.isOpen(c))
	if r == nil || ctx.Err() != nil {
		return err
	}
	bundles := filepath.Dir(filepath.Dir(r.Bundle))
	if !filepath.IsAbs(r.Bundle) || r.Bundle != filepath.Join(filepath.Dir(bundles), bundle.TaskPlugin, r.Namespace, r.ID) {
		return fmt.Errorf("its bundle %q is not in a state directory of containerd", r.Bundle)
	}
	if root := bundle.IDOf(bundle.Dir(r.Bundle).ContainerdRoot()); root != "" && root != bundle.IDOf(s.root) {
		return nil // The bundle is another containerd's, and one of the two roots is a copy.
	}
	s.finishRemovals(bundles)

	t, err := s.lastKnown(*r.Record)
	if t == nil {
		return err
	}
	t.LedgerDir = string(r.ledger)
	// With a bundle, containerd runs the delete command, which ends and releases a run that is not put back.
	forgotten := r.BootID == s.boot.ID && !exists(r.Bundle)
	// Without a reboot, no power cut can have taken the work directory. containerd has given the task up.
	givenUp := forgotten && !exists(workDir) && !s.cri.lacks(t.Record())
	offer := func() {
		if s.isWanted(t) && !givenUp {
			s.found(newOrphan(t, workDir))
		} else if forgotten && r.held {
			s.later(func() { _ = ledgerstore.New(t.LedgerDir).Release(t.Record()) }) // The next boot does it otherwise.
		}
	}
	if t.Init.Exit != nil {
		offer()
		return nil
	}
	onceKilled := *t
	if onceKilled.Init.Exit = lostEnding(); forgotten || s.isWanted(&onceKilled) {
		s.later(func() {
			s.endRun(ctx, t)
			offer()
		})
	}
	return nil
}

// lastKnown returns what is known of a run that no keeper holds, or nil if one does. The exit is nil if nobody has seen it.
func (s *search) lastKnown(r ledgerfile.Record) (*state.Task, error) {
	thisBoot := r.BootID == s.boot.ID
	olderThanInit := r.CreatedUptime != 0 && uptime.Instant(r.CreatedUptime) < s.initStarted
	t := state.FromRecord(s.boot.Settle(r), state.AfterReboot)
	t.Recorded = r.Ended()

	manifest, err := disk.ReadManifest(t.Bundle)
	switch {
	case !exists(r.Bundle):
		if thisBoot && !r.Ended() {
			// The state directory has been lost without a reboot, as when containerd's own container is restarted.
			if t.Init.Exit = nil; !olderThanInit && (r.Pid == 0 || exists(proc.Path(int(r.Pid), ""))) {
				return nil, nil
			}
		}
	case err != nil && !thisBoot: // The state directory is on a disk, and a power cut has taken the manifest.
		node, _ := settings.Load(os.Getenv(settings.EnvPath))
		t.Runtime, _ = likelyRuntime(node, t) // The exit is worth having even if the container cannot be removed.
	case errors.Is(err, fs.ErrNotExist), err == nil && manifest.RunID != r.RunID:
		return nil, nil // The bundle is another run's, or another shim's.
	case err != nil:
		return nil, err
	case thisBoot && !manifest.IsRecovered() && !keeperIsGone(manifest):
		return nil, disk.RestoreFIFOs(manifest)
	case manifest.Init.Status.IsDeleted() && !manifest.Salvaged:
		// The tombstone may have gone with its keeper. If it is a recovered task's, the task replaces it.
		if !s.cri.lacks(r) {
			return nil, nil
		}
	case !thisBoot: // The state directory is on a disk. The manifest's pids mean nothing now.
		t.InheritContainer(manifest)
	case manifest.IsRecovered(): // An earlier recover may have been stopped before the keeper had the task.
		return manifest, nil
	case manifest.Init.Pid == 0:
		return nil, nil
	default:
		lost := &salvager{Task: manifest}
		if !lost.takeRecord(&r) && lost.Init.Exit == nil {
			lost.readJournal()
		}
		lost.removeConsoleSockets()
		lost.Recorded, lost.Recovery = t.Recorded, t.Recovery
		if !olderThanInit {
			lost.Recovery, lost.FormerStdout = state.AfterLostKeeper, lost.ClientStdout()
		}
		return lost.Task, nil
	}
	return t, nil
}

// endRun kills a container that has outlived its keeper, if it has, and records the end.
func (s *search) endRun(ctx context.Context, t *state.Task) {
	(&salvager{Task: t}).forceEnding()
	if ctx.Err() != nil {
		return
	}
	// A server may be doing the same, and the first record stands. After a failure, the task's new keeper tries again.
	if stored, err := ledgerstore.New(t.LedgerDir).Finish(t.Record()); err == nil {
		t.Init.Exit, t.Recorded = state.EndingOf(stored), true
	}
}

// isWanted reports whether a stopped task would tell its client more than the lack of one does.
func (s *search) isWanted(t *state.Task) bool {
	r := t.Record()
	if s.cri.has(r) || r.Pause {
		return s.cri.lacks(r)
	}
	// A client that has outlasted the keeper may hear of the end only from this task's event.
	if callers.Of(t).HearsOnlyEvents && t.Recovery == state.AfterLostKeeper {
		return true
	}
	return r.Authoritative() || wasKilledWithKeeper(r) || !callers.JudgesForItself(t)
}

func exists(path string) bool {
	_, err := os.Lstat(path)
	return !errors.Is(err, fs.ErrNotExist)
}
