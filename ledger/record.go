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
	// SourceStartFailed means that the container could not be created, and never had
	// a process. Such a record is listed only for a Query with StartFailures.
	SourceStartFailed Source = ledgerfile.SourceStartFailed
)

// Stop is a string that says what containerd's clients did to end a run. It is
// empty if that is not known. Later versions may add values.
type Stop = ledgerfile.Stop

const (
	// StopNone means that no client asked for this end. A signal came from somewhere else.
	StopNone Stop = ledgerfile.StopNone
	// StopRequested means that the process died of a client's signal other than
	// SIGKILL, or exited after a client's SIGTERM, SIGINT or SIGQUIT.
	StopRequested Stop = ledgerfile.StopRequested
	// StopKilled means that the process died of a client's SIGKILL, without having been asked to stop.
	StopKilled Stop = ledgerfile.StopKilled
	// StopEscalated means that the process outlived a client's SIGTERM, SIGINT or
	// SIGQUIT, and died of a client's SIGKILL.
	StopEscalated Stop = ledgerfile.StopEscalated
)

// Identity says whose container a run was: PodNamespace, PodName, PodUID,
// ContainerName, Attempt, Image, and whether it is a pod's Pause container.
// Attempt is nil, and a name is empty, if it is not known.
type Identity = ledgerfile.Identity

// Record describes one run: the life of one task, from its creation to its exit.
type Record struct {
	Namespace string
	ID        string
	// RunID tells runs of one ID apart. It is 32 lower-case hex digits.
	RunID string
	// Name is the name that nerdctl or Docker gave the container, if any.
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
	Identity
	Stop Stop
	// StopSignal is the signal with which a client asked for the end, or 0.
	StopSignal int
	// DuringOutage says that containerd was down when the process ended.
	DuringOutage bool
	// StartError says why the container could not be created or started.
	StartError string
}

// Ended reports whether the run is over.
func (r Record) Ended() bool { return r.Source != "" }

// Authoritative reports whether the exit code and time are the kernel's, taken when the process ended.
func (r Record) Authoritative() bool { return r.Source == SourceWait }
