package ledgerfile

import "syscall"

// Stop says what clients did to end a run. Package ledger documents the values.
type Stop string

// The values of Stop that format 1 is written with.
const (
	StopNone      Stop = "none"
	StopRequested Stop = "requested"
	StopKilled    Stop = "killed"
	StopEscalated Stop = "escalated"
)

// Reason is the class of a run's end. Indexes store the numbers, so they never change.
type Reason uint8

// The reasons. docs/sandboxctl.md describes them.
const (
	NotAnExit Reason = iota
	Completed
	Error
	Stopped
	Killed
	StopIgnored
	KilledFromOutside
	Signaled
	OutOfMemory
	NeverStarted
	StartFailed
	ShimLost
	Reboot
	UnknownSource
	Shutdown
	Restarted
	// ReasonCount is one more than the last reason.
	ReasonCount
)

func (r Reason) String() string {
	return [ReasonCount]string{
		Completed: "completed", Error: "error", Stopped: "stopped", Killed: "killed", StopIgnored: "stop_ignored",
		KilledFromOutside: "killed_from_outside", Signaled: "signal", OutOfMemory: "oom", NeverStarted: "never_started",
		StartFailed: "start_failed", ShimLost: "shim_lost", Reboot: "reboot", UnknownSource: "unknown", Shutdown: "shutdown",
		Restarted: "restarted",
	}[r]
}

// IsFailure is the one meaning of failure: any end but a success, or a stop that a client asked for and got.
func (r Reason) IsFailure() bool {
	return r != NotAnExit && r != Completed && r != Stopped && r != Killed
}

// IsRoutinePause reports whether a run is a pause container's, and its end adds nothing to those of
// the pod's other containers. Every pod has one, so listings, events and counters leave them out.
func IsRoutinePause(r Record) bool {
	reason := ReasonOf(r)
	return r.Pause && (!reason.IsFailure() || reason == Shutdown || reason == Reboot)
}

// ReasonOf classifies the end of a run.
func ReasonOf(r Record) Reason {
	switch r.Source {
	case "":
		return NotAnExit
	case SourceWait:
		return observedReason(r)
	case SourceShimLost:
		return ShimLost
	case SourceReboot:
		return Reboot
	case SourceShutdown:
		return Shutdown
	case SourceStartFailed:
		if r.Pid != 0 {
			return NotAnExit // It explains a run that has a record of its own.
		}
		return StartFailed
	default:
		return UnknownSource
	}
}

func observedReason(r Record) Reason {
	switch {
	case r.OOMKilled:
		return OutOfMemory
	case r.StartedAt.IsZero() && r.StartError != "":
		return StartFailed
	case r.StartedAt.IsZero():
		return NeverStarted
	case r.Restarted && (r.Stop == StopRequested || r.Stop == StopKilled):
		return Restarted
	case r.Stop == StopRequested:
		return Stopped
	case r.Stop == StopKilled:
		return Killed
	case r.Stop == StopEscalated:
		return StopIgnored
	case r.Stop == StopNone && sentByOthers(syscall.Signal(r.Signal)):
		return KilledFromOutside
	case r.Signal != 0:
		return Signaled
	case *r.ExitCode == 0:
		return Completed
	default:
		return Error
	}
}

// sentByOthers tells the signals that people and supervisors send from those of a crash.
func sentByOthers(signal syscall.Signal) bool {
	return signal == syscall.SIGKILL || signal == syscall.SIGTERM || signal == syscall.SIGINT || signal == syscall.SIGHUP
}
