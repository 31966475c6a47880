package ledger

import "github.com/sandboxshim/sandboxshim/internal/ledger/ledgerfile"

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
	// SourceShutdown means that the process exited 0 while the machine shut down, and that no client saw it.
	// The code and time are the kernel's, but the shutdown's SIGTERM may have cut the work short.
	SourceShutdown Source = ledgerfile.SourceShutdown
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
	// SIGKILL, or exited after a client had asked it to stop. That takes SIGTERM or the
	// container's own stop signal, or SIGINT if no error follows.
	StopRequested Stop = ledgerfile.StopRequested
	// StopKilled means that the process died of a client's SIGKILL, without having been asked to stop.
	StopKilled Stop = ledgerfile.StopKilled
	// StopEscalated means that the process outlived such a request, and died of a client's SIGKILL.
	StopEscalated Stop = ledgerfile.StopEscalated
)

// Identity says whose container a run was: PodNamespace, PodName, PodUID, the pod's Owner,
// ContainerName, Attempt, Image, and whether it is a pod's Pause container.
// Attempt is nil, and a name is empty, if it is not known.
type Identity = ledgerfile.Identity

// Record describes one run: the life of one task, from its creation to its exit.
//
// Its method Ended reports whether the run is over. Its method Authoritative reports
// whether the exit code is the run's result: the kernel's, taken when the process ended.
//
// These fields say which run it is:
//
//	Namespace  string
//	ID         string
//	RunID      string  32 lower-case hex digits that tell runs of one ID apart
//	Name       string  the name that nerdctl or Docker gave the container, if any
//	Bundle     string  the task's bundle directory
//	BootID     string  the kernel's boot ID at the time of the run
//	Pid        uint32  the main process's pid, or 0 if it is not known
//	Identity           embedded
//
// These say how it went:
//
//	CreatedAt     time.Time
//	StartedAt     time.Time      zero if the task is not known to have started
//	ExitedAt      time.Time      never zero once the run has ended; unless the record
//	                             is authoritative, only a time by which the run was over
//	ExitCode      *uint32        128+n after death by signal n, and nil if it is not known
//	Signal        int            the signal that killed the main process, or 0
//	OOMKilled     bool           the main process itself was killed for lack of memory
//	OOMKills      uint64         how many of the container's processes were
//	CPUTime       time.Duration
//	PeakMemory    uint64         in bytes
//	Source        Source
//	Stop          Stop
//	StopSignal    int            the signal with which a client asked for the end, or 0
//	DuringOutage  bool           containerd was down when the process ended
//	StartError    string         why the container could not be created or started
//	Restarted     bool           a client stopped the run, and its pod then had another attempt
//	                             at the container; set only for a Query with Failed
//	FollowsStop   bool           this run is known to be such an attempt
//
// The times above are the wall clock's, which can be set. These fields place a run
// without it. They are zero if they are not known, as in records of earlier versions:
//
//	BootNumber          uint64         higher in each later boot, but not a count of boots
//	CreatedUptime       time.Duration  how long after the boot the run was created
//	ContainerCreatedAt  time.Time      containerd's CreatedAt of the run's container; test it for
//	                                   equality, to tell that container from others of its ID
//	WorkDirID           string         tells the task's directory under containerd's root
//	                                   from others that have had its path
type Record = ledgerfile.Record
