package ledgerstore

import (
	"bytes"
	"cmp"
	"encoding/binary"
	"hash/maphash"
	"math"
	"slices"
	"time"

	"github.com/sandboxshim/sandboxshim/internal/ledger/ledgerfile"
)

// Retention bounds the runs that are not held. A zero field sets no bound.
type Retention struct {
	// MaxAge counts from the end of a run.
	MaxAge time.Duration
	// MaxRuns is kept by taking the oldest runs of the workloads that have most, apart from their latest failures.
	MaxRuns int
	// Spare, if set, keeps a run that has no hold, but whose task has been put back in its bundle.
	Spare func(bundle, runID string) bool
}

// A candidate is a run that retention may take. A sweep holds one for every run, so it has only 32 bytes.
type candidate struct {
	// endedAt is what the run's age counts from.
	endedAt int64
	// created and boot place the run among others. Both are 0 if only the wall clock does.
	created time.Duration
	boot    uint32
	// group is a hash of the run's workload. rank replaces it by the run's place in its workload.
	group [5]byte
	// name is a hash of the record's file name.
	name [3]byte
	// container is a hash that tells the workload's series apart. Its first byte has podBit if the run is a pod's.
	container [3]byte
	outcome   outcome
}

// A series is the runs of one ID, or the attempts of one pod's container.
type series struct {
	workload  [5]byte
	container [3]byte
}

func (c candidate) series() series { return series{c.group, c.container} }

const podBit = 1

// sequence is shared by runs that follow each other. A workload's runs do, unless it has pods, which run side by side.
func (c candidate) sequence() series {
	if c.container[0]&podBit != 0 {
		return c.series()
	}
	return series{workload: c.group}
}

func (s series) compare(other series) int {
	return cmp.Or(bytes.Compare(s.workload[:], other.workload[:]), bytes.Compare(s.container[:], other.container[:]))
}

var workloadSeed = maphash.MakeSeed()

func newCandidate(name []byte, r ledgerfile.Record) candidate {
	end := r.ExitedAt
	if !r.Ended() {
		end = r.CreatedAt
	}
	c := candidate{endedAt: end.UnixNano(), group: low40(maphash.Comparable(workloadSeed, ledgerfile.WorkloadOf(r))), name: shortName(name)}
	container, kind := [...]string{r.ID, "", ""}, byte(0)
	if r.PodName != "" {
		container, kind = [...]string{r.PodName, r.PodUID, r.BootID}, podBit
	}
	hash := low40(maphash.Comparable(workloadSeed, container))
	c.container, c.outcome = [3]byte{hash[0]&^podBit | kind, hash[1], hash[2]}, outcomeOf(r)
	if r.BootNumber != 0 {
		c.boot, c.created = uint32(min(r.BootNumber, math.MaxUint32)), r.CreatedUptime
	}
	return c
}

// is reports whether two candidates of one short name are the same run. A sweep may have corrected the end of a numbered one.
func (c candidate) is(other candidate) bool {
	return c.boot == other.boot && c.created == other.created && (c.boot != 0 || c.endedAt == other.endedAt)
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

// divide reorders runs, and splits them into those that stay and those that go. running has the series of the held runs.
func (keep Retention) divide(runs []candidate, running map[series]bool, now time.Time) (kept, evicted []candidate) {
	keepInOrder(runs)
	n := 0
	for i, run := range runs {
		if !keep.expired(time.Unix(0, run.endedAt), now) {
			runs[i], runs[n] = runs[n], run
			n++
		}
	}
	if limit := keep.MaxRuns; limit > 0 && n > limit {
		rank(runs[:n], limit, running)
		// A little room saves a full ledger from a sweep for every new run.
		n = limit - limit/100
	}
	return runs[:n], runs[n:]
}

// keepInOrder makes each run count as younger than the earlier ones of its sequence,
// whatever the clock said. If it went before them, they would pass for the latest.
func keepInOrder(runs []candidate) {
	slices.SortFunc(runs, func(a, b candidate) int {
		return cmp.Or(a.sequence().compare(b.sequence()), cmp.Compare(a.boot, b.boot), cmp.Compare(a.created, b.created))
	})
	for i := 1; i < len(runs); i++ {
		if earlier := runs[i-1]; earlier.sequence() == runs[i].sequence() && earlier.boot != 0 {
			runs[i].endedAt = max(runs[i].endedAt, earlier.endedAt+1)
		}
	}
}
