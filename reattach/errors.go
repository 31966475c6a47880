package reattach

import (
	"errors"
	"fmt"
	"strings"
	"time"

	"github.com/sandboxshim/sandboxshim/ledger"
)

// Why a run has no result. A *NoResultError matches one of these with errors.Is.
var (
	// ErrLost means that the task is gone, and that no observed exit can be found.
	ErrLost = errors.New("the result is lost")
	// ErrNotStarted means that the process certainly never ran. In doubt, the error is ErrLost.
	ErrNotStarted = errors.New("never started")
	// ErrOverdue means that the run was reported to have ended, and that no result
	// came in time. The process may still be running, and a later Wait may succeed.
	ErrOverdue = errors.New("reported to have ended, but no result came in time")
)

// ErrNotDrained means that WaitAndRemove went ahead before the output had ended.
var ErrNotDrained = errors.New("the output did not end in time, and may be incomplete")

// NoResultError says what is known of a run that has no authoritative result.
type NoResultError struct {
	Namespace string
	ID        string
	// ExecID is empty for a container's main process.
	ExecID string
	// Reason matches ErrLost, ErrNotStarted or ErrOverdue. If the caller's deadline
	// cut the wait short, it matches context.DeadlineExceeded too.
	Reason error
	// Diagnostic is the first report that the run had ended, if there was one.
	Diagnostic error
	// Record is what the ledger has on the run, if anything.
	Record *ledger.Record
}

func (e *NoResultError) Error() string {
	var b strings.Builder
	fmt.Fprintf(&b, "container %s", e.ID)
	if e.ExecID != "" {
		fmt.Fprintf(&b, ", exec %s", e.ExecID)
	}
	fmt.Fprintf(&b, ": %v", e.Reason)
	if e.Diagnostic != nil {
		fmt.Fprintf(&b, " (first report: %v)", e.Diagnostic)
	}
	return b.String()
}

// Unwrap returns the reason and the diagnostic.
func (e *NoResultError) Unwrap() []error {
	if e.Diagnostic == nil {
		return []error{e.Reason}
	}
	return []error{e.Reason, e.Diagnostic}
}

// lostAs explains a record that has ended but is not authoritative.
func lostAs(r *ledger.Record) error {
	how := fmt.Sprintf("its end was recorded as %q", r.Source)
	switch r.Source {
	case ledger.SourceShimLost:
		how = "its shim was lost"
	case ledger.SourceShutdown:
		how = "the machine's shutdown ended it, and may have cut it short"
	case ledger.SourceReboot:
		how = "the machine rebooted"
	}
	status := "unknown"
	if r.ExitCode != nil {
		status = fmt.Sprint(*r.ExitCode)
	}
	return fmt.Errorf("%w: %s; it was over by %s, with status %s", ErrLost, how, r.ExitedAt.Format(time.RFC3339), status)
}
