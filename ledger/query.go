package ledger

import (
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/sandboxshim/sandboxshim/internal/ledger/ledgerfile"
	"github.com/sandboxshim/sandboxshim/internal/ledger/ledgerscan"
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
	// Failed keeps only runs that ended, other than with an authoritative 0 or by a
	// client's stop or kill. An ignored stop is a failure, and so is one that Restarted marks.
	Failed bool
	// StartFailures adds the containers that could not be created, with SourceStartFailed.
	StartFailures bool
}

// Listing is the answer to a Query.
type Listing struct {
	// Records are in order of creation, even if the clock has been set. A run that an
	// earlier boot left unfinished has SourceReboot, whether or not the shim has run since.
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
	var listing Listing
	whose := ledgerscan.Query{Namespace: q.Namespace, ID: q.ID, IDPrefix: q.IDPrefix, Name: q.Name, StartFailures: q.StartFailures, Restarts: q.Failed}
	reader, err := ledgerscan.New(l.dir, whose, func(k ledgerfile.Key, path string, err error) {
		listing.Problems = append(listing.Problems, Problem{Namespace: k.Namespace, ID: k.ID, RunID: k.RunID, Path: path, Err: err})
	})
	if err != nil {
		return Listing{}, fmt.Errorf("read ledger: %w", err)
	}
	runs, err := reader.All(ledgerscan.Filter{Since: q.Since, Failed: q.Failed})
	if err != nil {
		return Listing{}, err
	}
	listing.Records = slices.Grow(listing.Records, len(runs))
	for _, run := range runs {
		listing.Records = append(listing.Records, *run)
	}
	slices.SortFunc(listing.Problems, func(a, b Problem) int { return strings.Compare(a.Path, b.Path) })
	return listing, nil
}
