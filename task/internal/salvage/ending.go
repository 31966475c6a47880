package salvage

import (
	"bufio"
	"os"
	"time"

	"golang.org/x/sys/unix"

	"github.com/sandboxshim/sandboxshim/internal/timeouts"
	"github.com/sandboxshim/sandboxshim/internal/wire"
	"github.com/sandboxshim/sandboxshim/ledger"
	"github.com/sandboxshim/sandboxshim/task/internal/disk"
	"github.com/sandboxshim/sandboxshim/task/internal/host"
	"github.com/sandboxshim/sandboxshim/task/internal/state"
)

var kernel host.Kernel

// findEnding sets init's exit if anyone has observed it. If not, it kills init,
// and the function that it returns sets the exit from how that went.
func (s *salvager) findEnding() (setExit func()) {
	if s.Init.Exit == nil && s.Init.Pid == 0 {
		s.Init.Exit = state.Unknown(time.Now())
	}
	if s.Init.Exit != nil || s.readLedger() || s.readJournal() {
		return func() {}
	}

	ending := state.Unknown(time.Now())
	ending.Source = ledger.SourceShimLost
	kernel.Account(s.Task, ending, nil)
	init, _ := s.InitIdentity.Open()
	killed := false
	if init != nil && !init.Ends(0) {
		s.OOM.KillSent = true
		killed = init.Kill() == nil
		// While init lives its cgroup is still this run's. The runtime may have lost track of both.
		if s.SharesPids {
			kernel.SignalOthers(s.Task, unix.SIGKILL)
		}
		kernel.Thaw(s.Task)
	}
	return func() {
		dead := true
		if init != nil {
			defer init.Close()
			dead = init.Ends(timeouts.InitDeath)
			if status, known := init.Status(); known {
				ending.SetStatus(status)
			} else if killed {
				ending.SetStatus(unix.WaitStatus(unix.SIGKILL))
			}
		}
		// A keeper that is alive after all sees the exit, if it gets to run.
		for deadline := time.Now().Add(timeouts.Journal); !s.readJournal(); {
			if !dead || time.Now().After(deadline) || s.Keeper.Ends(10*time.Millisecond) {
				s.Init.Exit = ending
				return
			}
		}
	}
}

// readLedger sets init's exit from the run's record, if that has one.
func (s *salvager) readLedger() bool {
	record := s.do(disk.Get).Record
	if record == nil {
		return false
	}
	if s.Init.StartedAt.IsZero() {
		s.Init.StartedAt = record.StartedAt
	}
	if record.Ended() {
		s.Init.Exit = state.EndingOf(*record)
	}
	return record.Ended()
}

// readJournal sets init's exit from the keeper's journal, if it is there.
func (s *salvager) readJournal() bool {
	f, err := os.Open(s.Journal())
	if err != nil {
		return false
	}
	defer f.Close()
	frame, err := wire.ReadFrame(bufio.NewReader(f))
	exited, ok := frame.Message.(*wire.Exited)
	if err != nil || !ok || exited.Pid != s.Init.Pid {
		return false
	}
	s.Init.Exit = state.Observed(exited)
	s.Signals.Complete = false // The manifest is older than the signals.
	kernel.Account(s.Task, s.Init.Exit, exited.Samples)
	return true
}
