// Package ledgerscan reads the ledger, for package ledger and for sandboxctl.
// Package ledgerfile describes its files.
//
// A Reader picks records by their file names or by the indexes, and opens only
// those. It takes no lock, and is safe while the shim writes.
package ledgerscan

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"sync"
	"syscall"

	"github.com/sandboxshim/sandboxshim/internal/ledger/ledgerfile"
)

// A Reader reads the runs of one query. It remembers what it has learned from the
// indexes, so a second pass reads only what is new. It is not safe for concurrent use.
type Reader struct {
	dir    ledgerfile.Dir
	query  Query
	boot   ledgerfile.Boot
	shards map[ledgerfile.Shard]*shard
	report Report

	restarts restarts
	// unread are the runs that were passed because their read failed, and that the next Exits tries again.
	unread []ref
}

// A Report is told of each record that cannot be read in full, one at a time.
// That is no error of the Reader's, since the other records stay readable.
type Report func(k ledgerfile.Key, path string, err error)

// New returns a reader of the ledger in dir, and of those that it points to.
func New(dir ledgerfile.Dir, query Query, report Report) (*Reader, error) {
	if query.Namespace != "" {
		if err := ledgerfile.ValidateNamespace(query.Namespace); err != nil {
			return nil, err
		}
	}
	query.Name = ledgerfile.ClipName(query.Name)
	boot, err := ledgerfile.ThisBoot()
	if err != nil {
		return nil, err
	}
	var mu sync.Mutex
	inTurn := func(k ledgerfile.Key, path string, err error) {
		mu.Lock()
		defer mu.Unlock()
		report(k, path, err)
	}
	return &Reader{dir: dir, query: query, boot: boot, shards: map[ledgerfile.Shard]*shard{}, report: inTurn}, nil
}

// All returns the runs that match, finished or not, in order of creation. It holds
// them all in memory, so Exits suits a whole ledger better.
func (r *Reader) All(filter Filter) (runs []*ledgerfile.Record, _ error) {
	dirs, err := r.dirs(r.query.StartFailures)
	if err != nil {
		return nil, readError(err)
	}
	for _, dir := range dirs {
		keys, err := r.query.keys(dir)
		if err != nil {
			return nil, readError(err)
		}
		found, _ := r.readMatching(filter, len(keys), func(i int) (ledgerfile.Dir, ledgerfile.Key) { return dir, keys[i] })
		if r.query.ID != "" && len(found) < len(keys) {
			// A sweep may have taken a run after its read, and then a later one before its read. The first would pass for the latest.
			found = slices.DeleteFunc(found, func(run *ledgerfile.Record) bool {
				_, err := os.Lstat(dir.Record(ledgerfile.KeyOf(*run)))
				return errors.Is(err, fs.ErrNotExist)
			})
		}
		runs = append(runs, found...)
		// Second, so that a record that is being set aside shows in one place or the other.
		if err := r.reportSetAside(dir, func(k ledgerfile.Key) bool { return r.query.Name == "" || slices.Contains(keys, k) }); err != nil {
			return nil, readError(err)
		}
	}
	if err := r.markRestarts(runs); err != nil {
		return nil, err
	}
	runs = filter.keep(runs)
	ledgerfile.Sort(runs, func(run *ledgerfile.Record) ledgerfile.Creation { return ledgerfile.CreationOf(*run) })
	return runs, nil
}

func readError(err error) error { return fmt.Errorf("read ledger: %w", err) }

// dirs returns the directories that have records.
func (r *Reader) dirs(withStartFailures bool) ([]ledgerfile.Dir, error) {
	dirs, err := r.dir.Places()
	if withStartFailures {
		for _, place := range slices.Clone(dirs) {
			dirs = append(dirs, place.StartFailures())
		}
	}
	return dirs, err
}

// readMatching reads n records in parallel, and returns those that may match, and the error of each.
func (r *Reader) readMatching(filter Filter, n int, locate func(i int) (ledgerfile.Dir, ledgerfile.Key)) ([]*ledgerfile.Record, []error) {
	runs, errs := make([]*ledgerfile.Record, n), make([]error, n)
	ledgerfile.InParallel(n, func(i int) {
		dir, k := locate(i)
		f, err := r.read(dir, k)
		if errs[i] = err; err == nil && r.query.matches(&f.Record) && filter.mayMatch(&f.Record) {
			runs[i] = &f.Record
			r.reportTorn(dir, f)
		}
	})
	return slices.DeleteFunc(runs, func(run *ledgerfile.Record) bool { return run == nil }), errs
}

// worthRetrying reports whether a read failed in the system, and not for what the record holds or because it is gone.
func worthRetrying(err error) bool {
	errno, ok := errors.AsType[syscall.Errno](err)
	return ok && errno != syscall.ENOENT
}

// read returns a completed record, or reports why it cannot.
func (r *Reader) read(dir ledgerfile.Dir, k ledgerfile.Key) (ledgerfile.File, error) {
	f, err := dir.Read(k)
	if err == nil {
		f.Record = dir.Complete(f.Record, r.boot)
	} else if !errors.Is(err, fs.ErrNotExist) { // Retention may have taken the run since its name was read.
		r.report(k, dir.Record(k), errors.Unwrap(err))
	}
	return f, err
}

func (r *Reader) reportTorn(dir ledgerfile.Dir, f ledgerfile.File) {
	if k := ledgerfile.KeyOf(f.Record); f.Torn {
		r.report(k, dir.Record(k), ledgerfile.ErrTorn)
	}
}

// ReportSetAside reports the damaged records of the query that were set aside.
// All does that by itself, but Exits and Tail leave it out of their every pass.
func (r *Reader) ReportSetAside() {
	places, _ := r.dirs(false) // A pass fails with the same error.
	for _, dir := range places {
		_ = r.reportSetAside(dir, func(ledgerfile.Key) bool { return true })
	}
}

// reportSetAside names the damaged records that the shim has not been able to
// write again. They cannot say what name they had, so mayHaveName does.
func (r *Reader) reportSetAside(dir ledgerfile.Dir, mayHaveName func(ledgerfile.Key) bool) error {
	names, err := ledgerfile.Entries(dir.Damaged())
	for _, name := range names {
		k, ok := ledgerfile.ParseKey(name)
		if !ok || !r.query.matchesKey(k) || !mayHaveName(k) {
			continue
		}
		if _, err := os.Lstat(dir.Record(k)); err != nil {
			r.report(k, filepath.Join(dir.Damaged(), name), fmt.Errorf("%w, set aside", ledgerfile.ErrDamaged))
		}
	}
	return err
}
