package state

import (
	"cmp"

	"golang.org/x/sys/unix"

	"github.com/sandboxshim/sandboxshim/ledger"
)

// Signals is the set of signals that clients have sent init.
type Signals struct {
	// Complete is false if some may be missing, as for a task that an earlier version created.
	Complete bool `json:"complete,omitempty"`
	// Sent has bit n-1 set for signal n.
	Sent uint64 `json:"sent,omitempty"`
	// Stop is the container's stop signal, or 0 if that is not known.
	Stop unix.Signal `json:"stop,omitempty"`
}

// Add notes a signal, and reports whether it is the first of its kind.
func (s *Signals) Add(signal unix.Signal) bool {
	before := s.Sent
	s.Sent |= bit(signal)
	return s.Sent != before
}

func (s Signals) has(signal unix.Signal) bool { return s.Sent&bit(signal) != 0 }

// AskedToStop reports whether a client has asked for the end of a process that exited 0.
func (s Signals) AskedToStop() bool {
	stop, _ := s.explain(0, 0)
	return stop == ledger.StopRequested
}

// bit is 0 for a number that is no signal.
func bit(signal unix.Signal) uint64 { return 1 << uint64(signal-1) }

// request returns the signal with which a client asked for the end of a process that
// ended with a code, or 0. Any other signal may have asked for a reload or a thread dump.
func (s Signals) request(died unix.Signal, code uint32) unix.Signal {
	switch stop, diedOf := cmp.Or(s.Stop, unix.SIGQUIT), unix.Signal(code)-128; {
	case stop != unix.SIGKILL && s.has(stop):
		return stop
	case s.has(unix.SIGTERM):
		return unix.SIGTERM
	case s.has(unix.SIGINT) && (died != 0 || code == 0): // A shell or a prompt survives it, and may fail later.
		return unix.SIGINT
	case died == 0 && diedOf != unix.SIGKILL && s.has(diedOf): // A wrapper passes on its child's death in this way.
		return diedOf
	}
	return 0
}

// explain says what clients did to end a process that died of a signal, or that exited if that is 0.
func (s Signals) explain(died unix.Signal, code uint32) (stop ledger.Stop, stopSignal int) {
	asked := s.request(died, code)
	switch {
	case died == unix.SIGKILL && s.has(died) && asked != 0:
		return ledger.StopEscalated, int(asked)
	case died == unix.SIGKILL && s.has(died):
		return ledger.StopKilled, int(died)
	case s.has(died):
		return ledger.StopRequested, int(died)
	case died == 0 && asked != 0:
		return ledger.StopRequested, int(asked)
	case s.Complete:
		return ledger.StopNone, 0
	default:
		return "", 0
	}
}
