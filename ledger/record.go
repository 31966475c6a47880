package ledger

import (
	"time"

	"github.com/sandboxshim/sandboxshim/internal/ledgerfile"
)

// Source is a string that says how the end of a run was learned. It is empty
// while the run has not ended. Later versions may add values.
type Source = ledgerfile.Source

const (
	// SourceWait means that the shim reaped the process. No other source is authoritative.
	SourceWait Source = ledgerfile.SourceWait
	// SourceShimLost means that the run's keeper died before the run was seen to end.
	SourceShimLost Source = ledgerfile.SourceShimLost
	// SourceReboot means that the machine went down before the run was seen to end.
	SourceReboot Source = ledgerfile.SourceReboot
)

// Record describes one run: the life of one task, from its creation to its exit.
type Record struct {
	Namespace string
	ID        string
	// RunID tells runs of one ID apart. It is 32 lower-case hex digits.
	RunID string
	// Name is the name that nerdctl gave the container, if any.
	Name string
	// Bundle is the task's bundle directory.
	Bundle string
	// BootID is the kernel's boot ID at the time of the run.
	BootID string
	// Pid is the main process's pid, or 0 if it is not known.
	Pid       uint32
	CreatedAt time.Time
	// StartedAt is zero if the task is not known to have started.
	StartedAt time.Time
	// ExitedAt is never zero once the run has ended. Unless the record is
	// authoritative, it is only a time by which the run was over.
	ExitedAt time.Time
	// ExitCode is 128+n after death by signal n, and nil if it is not known.
	ExitCode *uint32
	// Signal is the signal that killed the main process, or 0.
	Signal int
	// OOMKilled says that the main process itself was killed for lack of memory.
	OOMKilled bool
	// OOMKills counts the container's processes that were killed for lack of memory.
	OOMKills uint64
	CPUTime  time.Duration
	// PeakMemory is in bytes.
	PeakMemory uint64
	Source     Source
}

// Ended reports whether the run is over.
func (r Record) Ended() bool { return r.Source != "" }

// Authoritative reports whether the exit code and time are the kernel's, taken when the process ended.
func (r Record) Authoritative() bool { return r.Source == SourceWait }
