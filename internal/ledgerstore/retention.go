package ledgerstore

import (
	"bytes"
	"cmp"
	"encoding/binary"
	"hash/maphash"
	"slices"
	"time"

	"github.com/sandboxshim/sandboxshim/internal/ledgerfile"
)

// Retention bounds the runs that are not held. A zero field sets no bound.
type Retention struct {
	// MaxAge counts from the end of a run.
	MaxAge time.Duration
	// MaxRuns is kept by taking the oldest runs of the workloads that have most.
	MaxRuns int
	// Spare, if set, keeps a run that has no hold, but whose task has been put back in its bundle.
	Spare func(bundle, runID string) bool
}

// A candidate is a run that retention may take. A sweep holds one for every run, so it has only 16 bytes.
type candidate struct {
	endedAt int64
	// group is a hash of the run's workload. rank replaces it by the number of the workload's later runs.
	group [5]byte
	// name is a hash of the record's file name.
	name [3]byte
}

var workloadSeed = maphash.MakeSeed()

func newCandidate(name []byte, r ledgerfile.Record) candidate {
	end := r.ExitedAt
	if !r.Ended() {
		end = r.CreatedAt
	}
	return candidate{endedAt: end.UnixNano(), group: low40(maphash.Comparable(workloadSeed, r.Workload())), name: shortName(name)}
}

func shortName(name []byte) [3]byte {
	hash := low40(ledgerfile.HashName(name))
	return [3]byte(hash[2:])
}

func low40(n uint64) [5]byte {
	var b [8]byte
	binary.BigEndian.PutUint64(b[:], n)
	return [5]byte(b[3:])
}

func byEnd(a, b candidate) int  { return cmp.Compare(a.endedAt, b.endedAt) }
func byName(a, b candidate) int { return bytes.Compare(a.name[:], b.name[:]) }

func byGroupThenNewest(a, b candidate) int {
	return cmp.Or(bytes.Compare(a.group[:], b.group[:]), byEnd(b, a))
}

func (keep Retention) expired(t, now time.Time) bool {
	return keep.MaxAge > 0 && now.Sub(t) > keep.MaxAge
}

// divide reorders runs, and splits them into those that stay and those that go.
func (keep Retention) divide(runs []candidate, now time.Time) (kept, evicted []candidate) {
	n := 0
	for i, run := range runs {
		if !keep.expired(time.Unix(0, run.endedAt), now) {
			runs[i], runs[n] = runs[n], run
			n++
		}
	}
	if limit := keep.MaxRuns; limit > 0 && n > limit {
		rank(runs[:n])
		// A little room saves a full ledger from a sweep for every new run.
		n = limit - limit/100
	}
	return runs[:n], runs[n:]
}

// rank puts every workload's latest run first, then every workload's second latest, and so on.
func rank(runs []candidate) {
	slices.SortFunc(runs, byGroupThenNewest)
	var workload [5]byte
	var later uint64
	for i := range runs {
		if runs[i].group != workload {
			workload, later = runs[i].group, 0
		}
		runs[i].group = low40(later)
		later++
	}
	slices.SortFunc(runs, byGroupThenNewest)
}
