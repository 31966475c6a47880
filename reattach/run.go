package reattach

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"sync"
	"time"

	tasktypes "github.com/containerd/containerd/api/types/task"
	containerd "github.com/containerd/containerd/v2/client"
	"github.com/containerd/errdefs"

	"github.com/sandboxshim/sandboxshim/internal/ledger/ledgerfile"
	"github.com/sandboxshim/sandboxshim/internal/ledger/ledgerscan"
	"github.com/sandboxshim/sandboxshim/internal/node/containerinfo"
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
	// pod is set where the ledger's records of the pod tell instead.
	pod  string
	task containerd.Task
	// graceOver is closed at the deadline of the caller's report, if one is ever made.
	graceOver chan struct{}

	mu       sync.Mutex
	identity identity
	result   *Exit
	report   report
}

// identity is what tells a run from others of its container. containerd has no
// name for a run, so each part is learned when it first shows.
type identity struct {
	known bool
	// pid is 0 until an exec or a restored task has started.
	pid   uint32
	runID string
	// before is when a later container took the ID, if one has. It matters only for records of earlier versions.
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
	// unrecorded, if set, is when the container had a run that the ledger could not take at first.
	unrecorded time.Time
	// doubt says why the ledger cannot tell which record is this run's, if any is.
	doubt error
	// unreadable says why the ledger could not be read at all.
	unreadable error
	// gap says why the ledger may lack the run's record. It is set only if there is neither that nor a process.
	gap error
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
	} else {
		s.unrecorded, _ = time.Parse(time.RFC3339Nano, container.Labels[containerinfo.UnrecordedLabel])
	}
	var runs ledger.Listing
	if r.execID == "" {
		if s.unreadable = n.locateLedger(ctx); s.unreadable == nil {
			runs, s.unreadable = r.listRuns()
		} else if n.permanent(s.unreadable) == nil {
			return sighting{}, s.unreadable
		}
	}

	r.mu.Lock()
	if s.containerGone && r.identity.before.IsZero() {
		r.identity.before = container.CreatedAt
	}
	r.identify(&s, runs)
	r.mu.Unlock()

	if r.execID == "" && s.process == nil && s.record == nil && s.unreadable == nil {
		uuid, err := n.uuid(ctx)
		if err != nil {
			return sighting{}, err
		}
		if s.gap = n.gap(r.namespace, r.id, r.containerCreatedAt, uuid); errors.Is(s.gap, ledgerfile.ErrNoLedger) {
			s.unreadable = s.gap
		}
	}
	return s, nil
}

// identify keeps in s what is this run's, and learns from it. The caller holds r.mu.
func (r *Run) identify(s *sighting, runs ledger.Listing) {
	id := &r.identity
	if !id.known && s.process != nil {
		id.known, id.pid = true, s.process.Pid
	}
	s.record, s.superseded, s.doubt = r.pick(runs, s.process)
	if !id.known && s.doubt == nil && !s.unrecorded.IsZero() && (s.record == nil || s.record.CreatedAt.Before(s.unrecorded)) {
		s.record, s.doubt = nil, fmt.Errorf("the ledger could not be written for its run of %s", s.unrecorded.Format(time.RFC3339))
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

// vanished explains a run that has neither a process nor a record.
func (r *Run) vanished(s sighting) error {
	if r.execID != "" {
		return r.noResult(s, fmt.Errorf("%w: the process is gone, and the ledger keeps no execs", ErrLost))
	}
	switch {
	case s.unreadable != nil && (r.recorded || r.pod != ""):
		// The result is not lost; this program cannot get at it.
		return fmt.Errorf("container %s has no task, and its result cannot be looked up: %w", r.id, s.unreadable)
	case s.unreadable != nil || s.doubt != nil:
		return r.noResult(s, fmt.Errorf("%w: it has no task, and %w", ErrLost, cmp.Or(s.unreadable, s.doubt)))
	case !r.recorded && !r.podIsRecorded():
		return r.noResult(s, fmt.Errorf("%w: it has no task, and its runtime keeps no record of whether or how it ran", ErrLost))
	case r.pinned():
		return r.noResult(s, fmt.Errorf("%w: its task is gone, and so is its record", ErrLost))
	case s.gap != nil:
		return r.noResult(s, fmt.Errorf("%w: it has no task, and %w", ErrLost, s.gap))
	default:
		return r.noResult(s, ErrNotStarted)
	}
}

func (r *Run) podIsRecorded() bool {
	if r.pod == "" {
		return false
	}
	runs, _ := r.client.node.runs(ledgerscan.Query{Namespace: r.namespace, ID: r.pod, Latest: true}) // In doubt, the run counts as lost.
	return len(runs.Records) > 0
}

func (r *Run) noResult(s sighting, reason error) *NoResultError {
	r.mu.Lock()
	defer r.mu.Unlock()
	return &NoResultError{
		Namespace: r.namespace, ID: r.id, ExecID: r.execID,
		Reason: reason, Diagnostic: r.report.diagnostic, Record: s.record,
	}
}
