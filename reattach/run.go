package reattach

import (
	"context"
	"errors"
	"fmt"
	"os"
	"slices"
	"sync"
	"time"

	tasktypes "github.com/containerd/containerd/api/types/task"
	containerd "github.com/containerd/containerd/v2/client"
	"github.com/containerd/errdefs"

	"github.com/sandboxshim/sandboxshim/ledger"
)

// Run is the life of one task. It stays with that task: another task or another
// container of the same ID is never taken for it. It is safe for concurrent use.
type Run struct {
	client             *Client
	namespace          string
	id, execID         string
	containerCreatedAt time.Time
	// recorded says that the container's runtime is sure to write the ledger.
	recorded bool
	task     containerd.Task

	mu       sync.Mutex
	identity identity
	result   *Exit
	// reported is closed once report is set.
	reported chan struct{}
	report   report
}

// identity is what tells a run from others of its container. containerd has no
// name for a run, so each part is learned when it first shows.
type identity struct {
	known bool
	// pid is 0 until an exec or a restored task has started.
	pid   uint32
	runID string
	// before is when a later container took the ID, if one has.
	before time.Time
}

// Task returns the handle that was given to Track or made by Recover, or else nil.
func (r *Run) Task() containerd.Task { return r.task }

func (r *Run) pinned() bool {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.identity.known
}

// A sighting is what containerd and the ledger have on a run at one moment.
type sighting struct {
	// process is nil if containerd has none that is this run's.
	process *tasktypes.Process
	// containerGone also holds if another container has the ID.
	containerGone bool
	// superseded says that the container has had a later run.
	superseded bool
	record     *ledger.Record
	// unreadable says why there may be a record although record is nil.
	unreadable error
}

// look makes one attempt at a sighting.
func (r *Run) look(ctx context.Context) (sighting, error) {
	n := r.client.node
	// In this order, whatever replaced the process shows in the answers that follow.
	process, err := n.process(ctx, r.id, r.execID)
	if err != nil && !errdefs.IsNotFound(err) {
		return sighting{}, err
	}
	container, err := n.container(ctx, r.id)
	if err != nil && !errdefs.IsNotFound(err) {
		return sighting{}, err
	}
	s := sighting{process: process}
	if err != nil || !container.CreatedAt.Equal(r.containerCreatedAt) {
		s.process, s.containerGone = nil, true
	}
	var runs ledger.Listing
	if r.execID == "" {
		if s.unreadable = n.locateLedger(ctx); s.unreadable == nil {
			runs, s.unreadable = n.runs(r.namespace, r.id)
		} else if n.permanent(s.unreadable) == nil {
			return sighting{}, s.unreadable
		}
	}

	r.mu.Lock()
	defer r.mu.Unlock()
	if s.containerGone && r.identity.before.IsZero() {
		r.identity.before = container.CreatedAt
	}
	r.identify(&s, runs)
	return s, nil
}

// identify keeps in s what is this run's, and learns from it. The caller holds r.mu.
func (r *Run) identify(s *sighting, runs ledger.Listing) {
	id := &r.identity
	if !id.known && s.process != nil {
		id.known, id.pid = true, s.process.Pid
	}
	records := slices.DeleteFunc(runs.Records, func(record ledger.Record) bool {
		// The ledger keeps the runs of every container that has had the ID.
		return record.CreatedAt.Before(r.containerCreatedAt) || (!id.before.IsZero() && !record.CreatedAt.Before(id.before))
	})
	for i, record := range slices.Backward(records) {
		if id.matches(record) {
			s.record, s.superseded = &record, i < len(records)-1
			break
		}
	}
	if problem := r.hidingProblem(runs.Problems, s.record); problem != nil {
		s.record, s.superseded, s.unreadable = nil, false, problem
	}
	if s.record != nil {
		id.known, id.runID = true, s.record.RunID
		if id.pid == 0 {
			id.pid = s.record.Pid
		}
	}
	if s.process == nil {
		return
	}
	if s.process.Status == tasktypes.Status_UNKNOWN && !s.superseded {
		return // It comes without a pid.
	}
	if id.pid == 0 && !s.superseded {
		id.pid = s.process.Pid
	}
	// A restored task may be seen just before it starts, and its record just after.
	if s.superseded || (s.process.Pid != id.pid && s.process.Pid != 0) {
		s.process, s.superseded = nil, true
	}
}

func (id identity) matches(record ledger.Record) bool {
	switch {
	case id.runID != "":
		return record.RunID == id.runID
	case !id.known:
		return true
	case id.pid == 0:
		return !record.Ended()
	default:
		return record.Pid == id.pid
	}
}

// hidingProblem returns an unreadable record that may be this run's, in which case
// best is not. Only the file's time tells whether it is from an earlier run.
func (r *Run) hidingProblem(problems []ledger.Problem, best *ledger.Record) error {
	since := r.containerCreatedAt
	if best != nil {
		if r.identity.runID != "" || r.identity.pid != 0 {
			return nil
		}
		since = best.CreatedAt
	}
	for _, p := range problems {
		if errors.Is(p, ledger.ErrTorn) || (r.identity.runID != "" && p.RunID != r.identity.runID) {
			continue
		}
		if info, err := os.Stat(p.Path); err != nil || !info.ModTime().Before(since) {
			return p
		}
	}
	return nil
}

// vanished explains a run that has neither a process nor a record.
func (r *Run) vanished(s sighting) error {
	switch {
	case r.execID != "":
		return r.noResult(s, fmt.Errorf("%w: the process is gone, and the ledger keeps no execs", ErrLost))
	case s.unreadable != nil:
		if _, ok := errors.AsType[ledger.Problem](s.unreadable); !ok && r.recorded {
			// The result is not lost; this program cannot get at it.
			return fmt.Errorf("container %s has no task, and its result cannot be looked up: %w", r.id, s.unreadable)
		}
		return r.noResult(s, fmt.Errorf("%w: it has no task, and %w", ErrLost, s.unreadable))
	case !r.recorded:
		return r.noResult(s, fmt.Errorf("%w: it has no task, and its runtime keeps no record of whether or how it ran", ErrLost))
	case r.pinned():
		return r.noResult(s, fmt.Errorf("%w: its task is gone, and so is its record", ErrLost))
	default:
		return r.noResult(s, ErrNotStarted)
	}
}

func (r *Run) noResult(s sighting, reason error) *NoResultError {
	r.mu.Lock()
	defer r.mu.Unlock()
	return &NoResultError{
		Namespace: r.namespace, ID: r.id, ExecID: r.execID,
		Reason: reason, Diagnostic: r.report.diagnostic, Record: s.record,
	}
}
