package state

import (
	"golang.org/x/sys/unix"

	"github.com/sandboxshim/sandboxshim/ledger"
)

// Signals is the set of signals that clients have sent init.
type Signals struct {
	// Complete is false if some may be missing, as for a task that an earlier version created.
	Complete bool `json:"complete,omitempty"`
	// Sent has bit n-1 set for signal n.
	Sent uint64 `json:"sent,omitempty"`
}

// Add notes a signal, and reports whether it is the first of its kind.
func (s *Signals) Add(signal unix.Signal) bool {
	before := s.Sent
	s.Sent |= bit(signal)
	return s.Sent != before
}

func (s Signals) has(signal unix.Signal) bool { return s.Sent&bit(signal) != 0 }

// bit is 0 for a number that is no signal.
func bit(signal unix.Signal) uint64 { return 1 << uint64(signal-1) }

// explain says what clients did to end a process that died of a signal, or that
// exited if that is 0. Other signals than the usual three may ask for a reload.
func (s Signals) explain(died unix.Signal) (stop ledger.Stop, stopSignal int) {
	var asked unix.Signal
	for _, signal := range []unix.Signal{unix.SIGINT, unix.SIGQUIT, unix.SIGTERM} {
		if s.has(signal) {
			asked = signal
		}
	}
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
