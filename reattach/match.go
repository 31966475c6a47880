package reattach

import (
	"errors"
	"slices"
	"time"

	tasktypes "github.com/containerd/containerd/api/types/task"

	"github.com/sandboxshim/sandboxshim/internal/ledger/ledgerscan"
	"github.com/sandboxshim/sandboxshim/ledger"
)

// The ledger keeps the runs of every container that has had an ID. This file finds a Run's record among them.

var errUnknownContainer = errors.New("the latest run of its ID may be an earlier container's")

// An owner says which container a record is of.
type owner int

const (
	thisContainer owner = iota
	otherContainer
	unknownContainer
)

// listRuns reads the records that pick needs. A crash loop leaves thousands, so those are
// the latest and the run's own. Only an earlier run that is known by its pid alone takes a search of all.
func (r *Run) listRuns() (ledger.Listing, error) {
	r.mu.Lock()
	id := r.identity
	r.mu.Unlock()
	query := ledgerscan.Query{Namespace: r.namespace, ID: r.id, Latest: true, AlsoRun: id.runID}
	runs, err := r.client.node.runs(query)
	mayBeOurs := func(record ledger.Record) bool {
		return record.Pid == id.pid && (record.ContainerCreatedAt.IsZero() || record.ContainerCreatedAt.Equal(r.containerCreatedAt))
	}
	if err != nil || id.runID != "" || id.pid == 0 || slices.ContainsFunc(runs.Records, mayBeOurs) {
		return runs, err
	}
	query.Latest = false
	return r.client.node.runs(query)
}

// pick returns the run's record, and whether the container has had a later run. If
// it cannot be sure, it returns the reason instead. The caller holds r.mu.
func (r *Run) pick(runs ledger.Listing, process *tasktypes.Process) (_ *ledger.Record, superseded bool, doubt error) {
	id := r.identity
	// Without a name or a pid, the run is only known to be the latest.
	named := id.runID != "" || id.pid != 0
	problem := id.hidingProblem(runs.Problems)
	if problem != nil && !named {
		return nil, false, problem
	}
	firstNumbered := slices.IndexFunc(runs.Records, isNumbered)
	for i, record := range slices.Backward(runs.Records) {
		owner := r.ownerOf(record)
		if !isNumbered(record) && firstNumbered >= 0 && firstNumbered < i {
			// Either an earlier version was installed again, or the record is older than its time says.
			owner = unknownContainer
		}
		switch {
		case owner == otherContainer && record.RunID != id.runID:
		case !id.matches(record, process):
			superseded = superseded || owner == thisContainer || isNumbered(record)
		case owner == unknownContainer && !id.known:
			return nil, false, errUnknownContainer
		default:
			return &record, superseded, nil
		}
	}
	return nil, false, problem
}

// isNumbered reports whether a record has its place in the order without the wall clock. Those of earlier versions do not.
func isNumbered(record ledger.Record) bool { return record.BootNumber != 0 }

func (r *Run) ownerOf(record ledger.Record) owner {
	switch {
	case record.ContainerCreatedAt.Equal(r.containerCreatedAt):
		return thisContainer
	case !record.ContainerCreatedAt.IsZero():
		return otherContainer
	case isNumbered(record):
		return unknownContainer // containerd did not answer the shim.
	default:
		return r.ownerByTime(record.CreatedAt)
	}
}

// ownerByTime is for the records of earlier versions, which have nothing else to go by.
func (r *Run) ownerByTime(created time.Time) owner {
	switch now, before := time.Now(), r.identity.before; {
	case created.After(now), r.containerCreatedAt.After(now):
		return unknownContainer // The clock has been set back.
	case created.Before(r.containerCreatedAt), !before.IsZero() && !created.Before(before):
		return otherContainer
	default:
		return thisContainer
	}
}

// matches reports whether a record of the run's container may be the run's.
func (id identity) matches(record ledger.Record, process *tasktypes.Process) bool {
	switch {
	case id.runID != "":
		return record.RunID == id.runID
	case !id.known:
		return true
	case id.pid == 0:
		return !record.Ended()
	case record.Pid != id.pid:
		return false
	// The run's own record may be late, and an earlier run may have had the pid.
	case process.GetPid() != id.pid:
		return true
	case process.GetStatus() != tasktypes.Status_STOPPED:
		return !record.Ended()
	default:
		return !record.Authoritative() || record.ExitedAt.Equal(process.GetExitedAt().AsTime())
	}
}

// hidingProblem returns an unreadable record that may be the run's. Nothing tells how old such a record is.
func (id identity) hidingProblem(problems []ledger.Problem) error {
	for _, p := range problems {
		if !errors.Is(p, ledger.ErrTorn) && (id.runID == "" || p.RunID == id.runID) {
			return p
		}
	}
	return nil
}
