package ledgerscan

import (
	"slices"
	"strings"
	"time"

	"github.com/sandboxshim/sandboxshim/internal/ledger/ledgerfile"
)

// A Query says whose runs to read. A run must match every field that is set.
type Query struct {
	Namespace, ID, IDPrefix, Name string
	// Namespaces are those that count, if there are any.
	Namespaces []string
	// StartFailures adds the containers that could not be created.
	StartFailures bool
	// Restarts sets Restarted in the runs. For a pod's stopped container, that means reading the namespace's later runs.
	Restarts bool
	// Latest lets All leave out the runs that a later one of their ID has followed, apart from ID's run AlsoRun.
	Latest  bool
	AlsoRun string
}

// keys returns the runs that may match, going by file names alone.
func (q Query) keys(dir ledgerfile.Dir) (keys []ledgerfile.Key, err error) {
	switch {
	case q.ID != "" && q.Latest:
		keys, err = dir.LatestRunsOf(q.Namespace, q.ID, q.AlsoRun)
	case q.ID != "":
		keys, err = dir.RunsOf(q.Namespace, q.ID)
	case q.Name != "":
		keys, err = dir.RunsNamed(q.Namespace, q.Name)
	default:
		keys, err = dir.RunsWithPrefix(q.Namespace, q.IDPrefix)
	}
	if q.ID == "" && q.Latest {
		keys = dir.LatestAmong(keys)
	}
	return slices.DeleteFunc(keys, func(k ledgerfile.Key) bool { return !q.matchesKey(k) }), err
}

func (q Query) hasNamespace(name string) bool {
	return (q.Namespace == "" || name == q.Namespace) && (q.Namespaces == nil || slices.Contains(q.Namespaces, name))
}

func (q Query) matchesKey(k ledgerfile.Key) bool {
	return q.hasNamespace(k.Namespace) &&
		(q.ID == "" || k.ID == q.ID) &&
		strings.HasPrefix(k.ID, q.IDPrefix)
}

func (q Query) matches(r *ledgerfile.Record) bool {
	// A start failure with a pid only explains a run that has a record of its own.
	if r.Source == ledgerfile.SourceStartFailed && (!q.StartFailures || r.Pid != 0) {
		return false
	}
	return q.matchesKey(ledgerfile.KeyOf(*r)) && (q.Name == "" || r.Name == q.Name)
}

// A Filter selects among the runs of a query. The zero value selects all.
type Filter struct {
	// Since and Until bound the time of a run's end, inclusively. A zero time sets no bound.
	Since, Until time.Time
	// Failed keeps only runs that ended in a failure. The query needs Restarts to find them all.
	Failed bool
	// Match, if set, is called from several goroutines.
	Match func(*ledgerfile.Record) bool
}

// Matches reports whether the filter selects a run.
func (f Filter) Matches(r *ledgerfile.Record) bool {
	switch {
	case f.Match != nil && !f.Match(r):
		return false
	case !r.Ended():
		return !f.Failed
	case f.Failed && !ledgerfile.ReasonOf(*r).IsFailure():
		return false
	default:
		return f.covers(r.ExitedAt)
	}
}

// mayMatch is Matches for a run whose restart has yet to be looked for.
func (f Filter) mayMatch(r *ledgerfile.Record) bool {
	if mayBeRestarted(r) {
		f.Failed = false
	}
	return f.Matches(r)
}

// keep removes the runs that do not match.
func (f Filter) keep(runs []*ledgerfile.Record) []*ledgerfile.Record {
	return slices.DeleteFunc(runs, func(r *ledgerfile.Record) bool { return !f.Matches(r) })
}

func (f Filter) covers(end time.Time) bool {
	return (f.Since.IsZero() || !end.Before(f.Since)) && (f.Until.IsZero() || !end.After(f.Until))
}
