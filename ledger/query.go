package ledger

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/sandboxshim/sandboxshim/internal/ledgerfile"
)

// What can be wrong with a record. A Problem matches these with errors.Is.
var (
	// ErrDamaged means that the record fails its checks. Nothing in it is believed.
	ErrDamaged = ledgerfile.ErrDamaged
	// ErrNewerFormat means that a later version of the shim wrote the record.
	ErrNewerFormat = ledgerfile.ErrNewerFormat
	// ErrTorn means that the last write to the record was cut short. The run is
	// still listed, as it was before that write.
	ErrTorn = ledgerfile.ErrTorn
)

// Query selects runs. A run must match every field that is set.
type Query struct {
	// Namespace is empty for all namespaces.
	Namespace string
	ID        string
	IDPrefix  string
	Name      string
	// Since leaves out runs that ended before it.
	Since time.Time
	// Failed keeps only runs that ended, other than with an authoritative 0.
	Failed bool
	// StartFailures adds the containers that could not be created, with SourceStartFailed.
	StartFailures bool
}

// Listing is the answer to a Query.
type Listing struct {
	// Records are in order of creation. A run that an earlier boot left unfinished
	// has SourceReboot, whether or not the shim has run since.
	Records []Record
	// Problems name the records that may match but could not be read in full.
	Problems []Problem
}

// Problem is a fault in one record. It leaves the others readable.
type Problem struct {
	Namespace string
	ID        string
	RunID     string
	// Path is where the file is now.
	Path string
	Err  error
}

func (p Problem) Error() string { return p.Path + ": " + p.Err.Error() }

// Unwrap returns p.Err.
func (p Problem) Unwrap() error { return p.Err }

// List returns the runs that match q, finished or not. With an ID, an IDPrefix or
// a Name it reads only those runs' records.
func (l *Ledger) List(q Query) (Listing, error) {
	listing, err := l.list(q)
	if err != nil {
		return Listing{}, fmt.Errorf("read ledger: %w", err)
	}
	slices.SortFunc(listing.Records, func(a, b Record) int {
		return cmp.Or(a.CreatedAt.Compare(b.CreatedAt), strings.Compare(a.RunID, b.RunID))
	})
	slices.SortFunc(listing.Problems, func(a, b Problem) int { return strings.Compare(a.Path, b.Path) })
	return listing, nil
}

func (l *Ledger) list(q Query) (listing Listing, err error) {
	if q.Namespace != "" {
		if err := ledgerfile.ValidateNamespace(q.Namespace); err != nil {
			return listing, err
		}
	}
	q.Name = ledgerfile.ClipName(q.Name)
	boot, err := ledgerfile.ThisBoot()
	if err != nil {
		return listing, err
	}
	places, err := l.dir.Places()
	if err != nil {
		return listing, err
	}
	if q.StartFailures {
		for _, dir := range slices.Clone(places) {
			places = append(places, dir.StartFailures())
		}
	}
	for _, dir := range places {
		keys, err := q.keys(dir)
		if err != nil {
			return listing, err
		}
		listing.read(dir, keys, q, boot)
		// Second, so that a record that is being set aside shows in one place or the other.
		if err := listing.addSetAside(dir, keys, q); err != nil {
			return listing, err
		}
	}
	return listing, nil
}

func (l *Listing) read(dir ledgerfile.Dir, keys []ledgerfile.Key, q Query, boot ledgerfile.Boot) {
	l.Records = slices.Grow(l.Records, len(keys))
	var mu sync.Mutex
	dir.ReadEach(keys, func(i int, f ledgerfile.File, err error) {
		mu.Lock()
		defer mu.Unlock()
		if pathErr, ok := errors.AsType[*fs.PathError](err); ok {
			// Retention may have taken the run since its name was read.
			if !errors.Is(err, fs.ErrNotExist) {
				l.addProblem(keys[i], pathErr.Path, pathErr.Err)
			}
		} else if r := Record(dir.Complete(f.Record, boot)); q.matches(r) {
			l.Records = append(l.Records, r)
			if f.Torn {
				l.addProblem(keys[i], dir.Record(keys[i]), ErrTorn)
			}
		}
	})
}

// addSetAside names the damaged records that the shim has not been able to write again.
func (l *Listing) addSetAside(dir ledgerfile.Dir, candidates []ledgerfile.Key, q Query) error {
	names, err := ledgerfile.Entries(dir.Damaged())
	for _, name := range names {
		k, ok := ledgerfile.ParseKey(name)
		if !ok || !q.matchesKey(k) || (q.Name != "" && !slices.Contains(candidates, k)) {
			continue
		}
		if _, err := os.Lstat(dir.Record(k)); err != nil {
			l.addProblem(k, filepath.Join(dir.Damaged(), name), fmt.Errorf("%w, set aside", ErrDamaged))
		}
	}
	return err
}

func (l *Listing) addProblem(k ledgerfile.Key, path string, err error) {
	l.Problems = append(l.Problems, Problem{Namespace: k.Namespace, ID: k.ID, RunID: k.RunID, Path: path, Err: err})
}

// keys returns the runs that may match, going by file names alone.
func (q Query) keys(dir ledgerfile.Dir) (keys []ledgerfile.Key, err error) {
	namespaces := []string{q.Namespace}
	if q.Namespace == "" {
		if namespaces, err = dir.Namespaces(); err != nil {
			return nil, err
		}
	}
	for _, namespace := range namespaces {
		var found []ledgerfile.Key
		switch {
		case q.ID != "":
			found, err = dir.RunsOf(namespace, q.ID)
		case q.Name != "":
			found, err = dir.RunsNamed(namespace, q.Name)
		default:
			found, err = dir.RunsWithPrefix(namespace, q.IDPrefix)
		}
		if err != nil {
			return nil, err
		}
		keys = append(keys, found...)
	}
	return slices.DeleteFunc(keys, func(k ledgerfile.Key) bool { return !q.matchesKey(k) }), nil
}

func (q Query) matchesKey(k ledgerfile.Key) bool {
	return (q.Namespace == "" || k.Namespace == q.Namespace) &&
		(q.ID == "" || k.ID == q.ID) &&
		strings.HasPrefix(k.ID, q.IDPrefix)
}

func (q Query) matches(r Record) bool {
	switch {
	case q.Name != "" && r.Name != q.Name:
		return false
	case r.Source == SourceStartFailed && r.Pid != 0:
		return false // The run has a record of its own, which this one only explains.
	case !r.Ended():
		return !q.Failed
	case q.Failed && r.Authoritative() && *r.ExitCode == 0:
		return false
	default:
		return !r.ExitedAt.Before(q.Since)
	}
}
