// Package state is what a server must know of a task to take it over: the stored
// form, and the state machine. It does no I/O.
package state

import (
	"path/filepath"
	"time"

	"golang.org/x/sys/unix"

	"github.com/sandboxshim/sandboxshim/internal/node/bundle"
	"github.com/sandboxshim/sandboxshim/internal/protocol/refusal"
	"github.com/sandboxshim/sandboxshim/internal/sys/proc"
	"github.com/sandboxshim/sandboxshim/internal/sys/uptime"
	"github.com/sandboxshim/sandboxshim/ledger"
	"github.com/sandboxshim/sandboxshim/runtime"
)

// unknownCode is containerd's number for an exit status that nobody knows.
const unknownCode = 255

// Task is a container.
type Task struct {
	Namespace string     `json:"namespace"`
	ID        string     `json:"id"`
	RunID     string     `json:"run_id"`
	Name      string     `json:"name,omitempty"`
	Bundle    bundle.Dir `json:"bundle"`
	BootID    string     `json:"boot_id"`
	CreatedAt time.Time  `json:"created_at"`
	// CreatedUptime is the same moment by a clock that is never set.
	CreatedUptime uptime.Instant `json:"created_uptime,omitempty"`
	// ContainerCreatedAt tells the task's container from others that have had its ID. It is zero if containerd did not say.
	ContainerCreatedAt time.Time `json:"container_created_at,omitzero"`
	// BundleID and WorkDirID tell this run's directories from later ones at the same paths.
	BundleID  bundle.DirID `json:"bundle_id,omitempty"`
	WorkDirID bundle.DirID `json:"work_dir_id,omitempty"`
	// ContainerdRoot is empty if the bundle did not reveal it.
	ContainerdRoot string `json:"containerd_root,omitempty"`
	// SpecTime is when config.json was written. Tasks that earlier releases stored have it in place of BundleID.
	SpecTime time.Time `json:"spec_time,omitzero"`

	Identity ledger.Identity `json:"identity,omitzero"`
	Signals  Signals         `json:"signals,omitzero"`
	// PauseBundle is that of the pod's pause container, for the other containers of a CRI pod.
	PauseBundle bundle.Dir `json:"pause_bundle,omitempty"`
	// FollowsStop says that a client stopped the container's previous attempt in the pod.
	FollowsStop bool `json:"follows_stop,omitempty"`
	// StartError is why the latest Start failed.
	StartError string `json:"start_error,omitempty"`

	Keeper       proc.Identity `json:"keeper"`
	KeeperSocket string        `json:"keeper_socket"`
	// LockFile keeps the disk work of successive servers in order.
	LockFile string `json:"lock_file,omitempty"`

	Runtime     runtime.OCI `json:"runtime"`
	IoUID       uint32      `json:"io_uid,omitempty"`
	IoGID       uint32      `json:"io_gid,omitempty"`
	SpoolLimit  int64       `json:"spool_limit"`
	LedgerDir   string      `json:"ledger_dir"`
	SharesPids  bool        `json:"shares_pids,omitempty"`
	CgroupsPath string      `json:"cgroups_path,omitempty"`
	// LedgerWait, if set, is how long a client is kept waiting for a write to the ledger.
	LedgerWait time.Duration `json:"ledger_wait,omitempty"`
	// SpoolTotal and SpoolMinFree are the limits that all spools of the node share.
	SpoolTotal   int64 `json:"spool_total,omitempty"`
	SpoolMinFree int64 `json:"spool_min_free,omitempty"`
	// RuntimeFixed says that the runtime was named by its path, and is not to be looked for elsewhere.
	RuntimeFixed bool `json:"runtime_fixed,omitempty"`
	// Checkpoint, if set, is restored at Start.
	Checkpoint       string `json:"checkpoint,omitempty"`
	ParentCheckpoint string `json:"parent_checkpoint,omitempty"`

	// HasRootfs says that the shim mounts the root file system.
	HasRootfs bool `json:"has_rootfs,omitempty"`
	// Failure is why Create is being undone.
	Failure *Failure `json:"failure,omitempty"`

	Cgroup    runtime.Cgroup `json:"cgroup,omitzero"`
	OwnCgroup bool           `json:"own_cgroup,omitempty"`
	OOM       OOM            `json:"oom,omitzero"`

	Init         Process       `json:"init"`
	InitIdentity proc.Identity `json:"init_identity,omitzero"`
	// Unreserved says that the ledger could not take the run at Create, and has yet to.
	Unreserved bool `json:"unreserved,omitempty"`
	// Recorded says that the exit is in the ledger.
	Recorded bool `json:"recorded,omitempty"`
	// Salvaged, in a manifest, says that the task was cleaned up without its keeper.
	Salvaged bool `json:"salvaged,omitempty"`
	// Recovery says why the task was made from its record, and is empty if it was not. It outlasts the status Recovered.
	Recovery Recovery `json:"recovery,omitempty"`
	// FormerStdout is the FIFO that such a task had in this boot. It only tells whose task it is.
	FormerStdout string `json:"former_stdout,omitempty"`
}

// Owner is the part of a stored Task that says whose its bundle is. It is quicker to decode than the whole.
type Owner struct {
	RunID    string        `json:"run_id"`
	Keeper   proc.Identity `json:"keeper"`
	Salvaged bool          `json:"salvaged"`
	Recovery Recovery      `json:"recovery"`
}

// Failure is an error as the caller will get it.
type Failure struct {
	Code    uint32 `json:"code"`
	Message string `json:"message"`
	// Refusal is set where it is known what a Create that fails with this counts as.
	Refusal refusal.Cause `json:"refusal,omitempty"`
}

// RefusalCause is for refusal.CauseOf.
func (f *Failure) RefusalCause() refusal.Cause { return f.Refusal }

func (f *Failure) Error() string { return f.Message }

// OOM holds readings of the cgroup's count of OOM kills.
type OOM struct {
	Before   uint64 `json:"before,omitempty"`   // when the container got the cgroup
	Reported uint64 `json:"reported,omitempty"` // at the last event
	Survived uint64 `json:"survived,omitempty"` // the latest that init was seen to outlive
	// InChildren is the most kills that child cgroups have shown, on cgroup v1. The counts above include it.
	InChildren uint64 `json:"in_children,omitempty"`
	// ParentBefore is the parent cgroup's count when the container got its own.
	ParentBefore uint64 `json:"parent_before,omitempty"`
	// KillSent says that a client has sent init SIGKILL. That explains its death, and the server sees to it that it dies.
	KillSent bool `json:"kill_sent,omitempty"`
}

// Process is a task's init, or an exec.
type Process struct {
	ExecID string `json:"exec_id,omitempty"`
	Status Status `json:"status"`
	// Call is the request that owns a pending status, or that deleted the process.
	Call uint64 `json:"call,omitempty"`
	// Name is the keeper's name for the process.
	Name string `json:"name,omitempty"`
	// SpecFile is where the runtime reads an exec's process spec. Spec has the content, unless
	// it is in the file already. Both are empty once the exec has been started.
	SpecFile    string    `json:"spec_file,omitempty"`
	Spec        string    `json:"spec,omitempty"`
	Stdio       Stdio     `json:"stdio,omitzero"`
	StdinClosed bool      `json:"stdin_closed,omitempty"`
	Pid         uint32    `json:"pid,omitempty"`
	StartedAt   time.Time `json:"started_at,omitzero"`
	Exit        *Ending   `json:"exit,omitempty"`
	// StartUptime is when its Start began. ExitUptime is when it ended or, if that was withheld, when clients were told.
	StartUptime uptime.Instant `json:"start_uptime,omitempty"`
	ExitUptime  uptime.Instant `json:"exit_uptime,omitempty"`
}

// Stdio is a process's streams as the client named them.
type Stdio struct {
	Stdin    string `json:"stdin,omitempty"`
	Stdout   string `json:"stdout,omitempty"`
	Stderr   string `json:"stderr,omitempty"`
	Terminal bool   `json:"terminal,omitempty"`
}

// Ending is how a process ended. It never changes once a client may have seen it.
type Ending struct {
	Code       *uint32       `json:"code"`
	Signal     int           `json:"signal,omitempty"`
	At         time.Time     `json:"at"`
	Source     ledger.Source `json:"source,omitempty"`
	OOMKilled  bool          `json:"oom_killed,omitempty"`
	OOMKills   uint64        `json:"oom_kills,omitempty"`
	CPUTime    time.Duration `json:"cpu_time,omitempty"`
	PeakMemory uint64        `json:"peak_memory,omitempty"`
	// DuringOutage says that containerd was down.
	DuringOutage bool `json:"during_outage,omitempty"`
}

// ExitStatus returns the code as containerd takes it. Work that a shutdown may have cut short is no success.
func (e *Ending) ExitStatus() uint32 {
	if e.Code == nil || e.Source == ledger.SourceShutdown {
		return unknownCode
	}
	return *e.Code
}

// Apply moves the process through the state machine.
func (p *Process) Apply(e Event) (err error) {
	p.Status, err = p.Status.After(e)
	return err
}

// Shown returns the status to give clients. Nobody may hear of an exit before it
// is on disk, and a process that was never started must not seem to run meanwhile.
func (p *Process) Shown() Status {
	switch {
	case p.Status != Settling:
		return p.Status
	case p.StartedAt.IsZero():
		return Created
	}
	return Running
}

// Journal returns the file in which the keeper notes init's exit.
func (t *Task) Journal() string { return t.Bundle.Private("exit") }

// PidFile returns the file to which the runtime writes a process's pid. Init's is
// where the runc shim has it, since node agents look there.
func (t *Task) PidFile(p *Process) string {
	if p.ExecID == "" {
		return t.Bundle.Join("init.pid")
	}
	return t.Bundle.Private(p.Name + ".pid")
}

// ConsoleSocket returns the socket on which the keeper receives the terminal of the
// process with this name. It is beside the keeper's, since a bundle's path is too long for one.
func (t *Task) ConsoleSocket(name string) string {
	return filepath.Join(filepath.Dir(t.KeeperSocket), "tty-"+t.RunID+"-"+name)
}

// Record returns the task as the ledger has it.
func (t *Task) Record() ledger.Record {
	r := ledger.Record{
		Namespace: t.Namespace, ID: t.ID, RunID: t.RunID, Name: t.Name, Bundle: string(t.Bundle),
		BootID: t.BootID, Pid: t.Init.Pid, CreatedAt: t.CreatedAt, StartedAt: t.Init.StartedAt, Identity: t.Identity,
		CreatedUptime: time.Duration(t.CreatedUptime), ContainerCreatedAt: t.ContainerCreatedAt, WorkDirID: string(t.WorkDirID),
		FollowsStop: t.FollowsStop,
	}
	if e := t.Init.Exit; e != nil {
		r.ExitedAt, r.ExitCode, r.Signal, r.Source = e.At, e.Code, e.Signal, e.Source
		r.OOMKilled, r.OOMKills, r.CPUTime, r.PeakMemory = e.OOMKilled, e.OOMKills, e.CPUTime, e.PeakMemory
		if r.DuringOutage = e.DuringOutage; e.Source == ledger.SourceWait {
			r.Stop, r.StopSignal = t.Signals.explain(unix.Signal(e.Signal), e.ExitStatus())
		}
	}
	return r
}

// EndingOf returns the ending in a finished record.
func EndingOf(r ledger.Record) *Ending {
	return &Ending{
		Code: r.ExitCode, Signal: r.Signal, At: r.ExitedAt, Source: r.Source,
		OOMKilled: r.OOMKilled, OOMKills: r.OOMKills, CPUTime: r.CPUTime, PeakMemory: r.PeakMemory, DuringOutage: r.DuringOutage,
	}
}
