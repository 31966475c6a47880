package sim

import (
	"errors"
	"io/fs"
	"maps"
	"path/filepath"
	"slices"
	"time"

	"github.com/sandboxshim/sandboxshim/internal/server/timeouts"
	"github.com/sandboxshim/sandboxshim/ledger"
	"github.com/sandboxshim/sandboxshim/task/internal/disk"
	"github.com/sandboxshim/sandboxshim/task/internal/state"
)

// The node's settings.
const (
	spoolLimit, spoolTotal = 1 << 20, 1 << 30
	lockFile               = "/lock"
)

var (
	errDisowned     = errors.New("containerd has given up the task's bundle")
	errLedgerOutage = errors.New("the ledger's file system is read-only")
)

// diskQueue holds operations that are done one at a time, whichever server asked for them.
type diskQueue struct {
	name  string
	calls []*diskCall
	since time.Duration // when the first began
}

type diskCall struct {
	disk.Request
	run    *run
	server *server
	report func(disk.Reply)
	stall  *timer
	// withWorker says that it has left the server, and so outlasts that.
	withWorker bool
}

// Do follows disk.Client and its worker.
func (l *link) Do(request disk.Request, report func(disk.Reply)) {
	w := l.w
	if request.Op == (disk.Finish{}) && w.runOf(&request.Task).poisonedExit && !w.runOf(&request.Task).init.exitTold {
		l.poison()
	}
	if w.diskOps[disk.NameOf(request.Op)]++; disk.NameOf(request.Op) == w.script.poisonedOp {
		l.poison()
	}
	if !l.step() {
		return
	}
	if _, isPlan := request.Op.(disk.Plan); isPlan {
		request.Task.RunID = w.current[request.Task.ID].runID // the pod's own is random
	}
	c := &diskCall{Request: request, run: w.runOf(&request.Task), server: l.server, report: report}
	w.tracef("server: asks the disk for %s of %s", disk.NameOf(c.Op), c.run.runID)
	name := request.Queue()
	q := w.diskQueues[name]
	if q == nil {
		q = &diskQueue{name: name, since: w.now}
		w.diskQueues[name] = q
	}
	c.withWorker = !slices.ContainsFunc(q.calls, func(other *diskCall) bool { return other.server == c.server })
	patience := timeouts.DiskStall
	if !c.withWorker {
		patience = max(q.since+patience-w.now, 0)
	}
	c.stall = w.after(patience, func() { c.tell(disk.Reply{Stalled: true}) })
	if q.calls = append(q.calls, c); len(q.calls) == 1 {
		w.beginDisk(q)
	}
	l.step()
}

func (c *diskCall) tell(result disk.Reply) {
	if !c.server.dead {
		if result.Stalled || result.Failure != nil {
			c.run.excuseDisk(c.Op)
		}
		c.report(result)
	}
}

// lose notes that an operation has failed, or has died with its server.
func (c *diskCall) lose() {
	_, removes := c.Op.(disk.Remove)
	c.run.fileRemovalLost = c.run.fileRemovalLost || removes
}

func (w *world) beginDisk(q *diskQueue) {
	for len(q.calls) > 0 && q.calls[0].server.dead && (!q.calls[0].withWorker || q.calls[0].Builds()) {
		q.calls[0].lose()
		q.calls = q.calls[1:]
	}
	if len(q.calls) == 0 {
		delete(w.diskQueues, q.name)
		return
	}
	c := q.calls[0]
	q.since = w.now
	w.after(w.delay(5*time.Millisecond, diskStall)+w.script.diskLate, func() {
		var result any
		// A write that fails may have reached the disk all the same.
		fails, err := w.strikes(diskFailure), errInjected
		if !fails || w.chance(0.3) {
			result, err = w.perform(c.run, &c.Task, c.Op)
		}
		if fails {
			result, err = nil, errInjected
			c.lose()
		}
		w.tracef("disk: %s of %s: %v", disk.NameOf(c.Op), c.run.runID, err)
		c.stall.stop()
		c.tell(disk.NewReply(result, err))
		q.calls = q.calls[1:]
		w.beginDisk(q)
	})
}

func (w *world) perform(r *run, t *state.Task, op any) (any, error) {
	if w.now < w.ledgerFailsUntil && (&disk.Request{Op: op}).WritesLedger() {
		return nil, errLedgerOutage
	}
	switch op := op.(type) {
	case disk.Plan:
		t.Runtime.Path, t.Runtime.Native, t.SharesPids = w.runtimePath, r.native, r.sharesPids
		t.SpoolLimit, t.SpoolTotal = spoolLimit, spoolTotal
		if w.chance(0.1) {
			t.LedgerWait, r.exitWriteTroubled = 2*time.Millisecond, true
		}
		return t, nil
	case disk.Inspect:
		return disk.Inspection{Runtime: w.runtimePath, Disowned: r.bundleGone}, nil
	case disk.ViewDockerd:
		return w.viewDockerd(t), nil
	case disk.BundleIsGone:
		return r.bundleGone, nil
	case disk.WriteFile:
		r.files[op.Path] = true
	case disk.CopyFile:
		if !r.files[op.From] {
			return nil, fs.ErrNotExist
		}
		r.files[op.To] = true
	case disk.MakeFIFOs:
		for _, path := range op.Paths {
			r.files[path] = true
		}
	case disk.Remove:
		r.removeFiles(op.Paths)
	case disk.Prepare:
		if r.bundleGone {
			return nil, errDisowned
		}
		// It first unmounts what an earlier try has left.
		if r.mounts = min(len(op.Rootfs), 1); r.init.lives() {
			w.failf("the root of %s is mounted twice", r.runID)
		}
		return disk.Inspection{Runtime: t.Runtime.Path}, nil
	case disk.Unmount:
		if r.mounts = 0; r.init.createTold && r.init.lives() && !r.init.doomed {
			w.failf("the root of %s is unmounted while it runs", r.runID)
		}
	case disk.Reserve, disk.Update:
		record := t.Record()
		record.Source = ""
		r.advance(record)
	case disk.Finish:
		return w.finish(r, t.Record())
	case disk.Release:
		if t.Init.Pid == 0 {
			r.record = nil
		} else if !t.Recorded {
			if _, err := w.finish(r, t.Record()); err != nil {
				return nil, err
			}
		}
		r.held = false
	}
	return nil, nil
}

// removeFiles also removes what is below the paths.
func (r *run) removeFiles(paths []string) {
	maps.DeleteFunc(r.files, func(file string, _ bool) bool {
		return slices.Contains(paths, file) || slices.Contains(paths, filepath.Dir(file))
	})
}

// advance follows the ledger: a missing record is made, and the first ending wins.
func (r *run) advance(record ledger.Record) {
	if r.record == nil {
		r.held = record.Source == ""
	}
	if !r.recorded() {
		r.record = &record
	}
}

func (r *run) recorded() bool { return r.record != nil && r.record.Source != "" }

func (w *world) finish(r *run, record ledger.Record) (*ledger.Record, error) {
	if record.Source == "" || record.ExitCode == nil {
		w.failf("the ledger is given an exit of %s that nobody observed", r.runID)
		return nil, errors.New("the exit has no source")
	}
	w.checkTruth(r.init, "the ledger", *record.ExitCode, record.ExitedAt)
	if r.init.startTold == record.StartedAt.IsZero() || record.StartedAt.After(record.ExitedAt) {
		w.failf("the ledger is told that %s started at %v and exited at %v", r.runID, record.StartedAt, record.ExitedAt)
	}
	r.advance(record)
	return r.record, nil
}
