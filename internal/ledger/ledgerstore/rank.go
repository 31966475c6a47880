package ledgerstore

import (
	"cmp"
	"iter"
	"slices"

	"github.com/sandboxshim/sandboxshim/internal/ledger/ledgerfile"
)

// minFailures is how many earlier failures a workload may keep in a small ledger. In a larger one that is
// 1% of the limit, which by default is a whole night of the kubelet's restarts.
const minFailures = 5

// An outcome says whether a run is kept as a failure.
type outcome uint8

const (
	ordinary outcome = iota
	// failedIfRestarted is a pod's container that a client stopped.
	failedIfRestarted
	failed
)

func outcomeOf(r ledgerfile.Record) outcome {
	if ledgerfile.ReasonOf(r).IsFailure() && !ledgerfile.IsRoutinePause(r) {
		return failed
	}
	if r.Restarted = true; r.PodName != "" && !r.Pause && ledgerfile.ReasonOf(r).IsFailure() {
		return failedIfRestarted
	}
	return ordinary
}

// rank sorts runs so that the last are the first to go. Every workload's latest run and
// its latest failures come first, then every workload's second latest run, and so on.
func rank(runs []candidate, limit int, running map[series]bool) {
	settleOutcomes(runs, running)
	slices.SortFunc(runs, byGroupThenNewest)
	share, leftover := failureShare(runs, limit)
	var firstBeyondShare []*candidate
	for workload := range stretches(runs, sameWorkload) {
		failures := 0
		for later := range workload {
			place := later
			if later > 0 && workload[later].outcome == failed {
				if failures++; failures <= share {
					place = 0
				} else if failures == share+1 {
					firstBeyondShare = append(firstBeyondShare, &workload[later])
				}
			}
			workload[later].group = low40(uint64(place))
		}
	}
	slices.SortFunc(firstBeyondShare, func(a, b *candidate) int { return byEnd(*b, *a) })
	for _, run := range firstBeyondShare[:leftover] {
		run.group = low40(0)
	}
	slices.SortFunc(runs, byGroupThenNewest)
}

// settleOutcomes finds the stopped runs that were restarted. It also keeps the last run of a series as long
// as any failure in it. Without that run, the failure would pass for the latest, or a restart for a mere stop.
func settleOutcomes(runs []candidate, running map[series]bool) {
	slices.SortFunc(runs, func(a, b candidate) int { return cmp.Or(a.series().compare(b.series()), byEnd(b, a)) })
	for attempts := range stretches(runs, func(a, b candidate) bool { return a.series() == b.series() }) {
		for i, run := range attempts {
			if run.outcome == failed || run.outcome == failedIfRestarted && (i > 0 || running[run.series()]) {
				attempts[i].outcome, attempts[0].outcome = failed, failed
			}
		}
	}
}

// failureShare returns how many failures each workload keeps besides its latest run, and how many workloads keep one more.
// However many crash loops there are, those take half of the limit at most.
func failureShare(runs []candidate, limit int) (share, leftover int) {
	// having[n] counts the workloads with more than n such failures.
	having := make([]int, max(minFailures, limit/100))
	for workload := range stretches(runs, sameWorkload) {
		n := 0
		for _, run := range workload[1:] {
			if run.outcome == failed && n < len(having) {
				having[n]++
				n++
			}
		}
	}
	room := limit / 2
	for n, workloads := range having {
		if workloads > room {
			return n, room
		}
		room -= workloads
	}
	return len(having), 0
}

func sameWorkload(a, b candidate) bool { return a.group == b.group }

// stretches yields each stretch of neighbours that belong together.
func stretches(runs []candidate, together func(a, b candidate) bool) iter.Seq[[]candidate] {
	return func(yield func([]candidate) bool) {
		for rest := runs; len(rest) > 0; {
			n := 1
			for n < len(rest) && together(rest[0], rest[n]) {
				n++
			}
			if !yield(rest[:n]) {
				return
			}
			rest = rest[n:]
		}
	}
}
