package task

import (
	"bufio"
	"context"
	"os"
	"time"

	"golang.org/x/sys/unix"

	"github.com/sandboxshim/sandboxshim/internal/ledgerstore"
	"github.com/sandboxshim/sandboxshim/internal/proc"
	"github.com/sandboxshim/sandboxshim/internal/wire"
	"github.com/sandboxshim/sandboxshim/ledger"
	"github.com/sandboxshim/sandboxshim/task/internal/state"
)

// findEnding sets init's exit if anyone has observed it. If not, it kills init
// and returns what is needed to conclude how that went.
func findEnding(ctx context.Context, s *state.Task, store *ledgerstore.Store) *lostInit {
	if s.Init.Exit != nil {
		return nil
	}
	if s.Init.Pid == 0 {
		s.Init.Exit = state.Unknown()
		return nil
	}
	key := s.Record()
	if record, err := fromDisk(ctx, func() (ledger.Record, error) { return store.Get(key) }); err == nil {
		if s.Init.StartedAt.IsZero() {
			s.Init.StartedAt = record.StartedAt
		}
		if record.Ended() {
			s.Init.Exit = state.EndingOf(record)
			return nil
		}
	}
	if readJournal(s) {
		return nil
	}

	lost := &lostInit{ending: state.Unknown()}
	lost.ending.Source = ledger.SourceShimLost
	s.Account(lost.ending, nil)
	if lost.handle, _ = s.InitIdentity.Open(); lost.handle != nil && !lost.handle.Ends(0) {
		s.OOM.KillSent = true
		lost.killed = lost.handle.Kill() == nil
	}
	return lost
}

// readJournal sets init's exit from the keeper's journal, if it is there.
func readJournal(s *state.Task) bool {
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
	s.Account(s.Init.Exit, exited.Samples)
	return true
}

// lostInit is an init whose exit nobody has observed.
type lostInit struct {
	ending *state.Ending
	handle *proc.Handle // nil if it was gone
	killed bool
}

// conclude sets init's exit, once the runtime has had the chance to thaw it.
func (l *lostInit) conclude(s *state.Task) {
	dead := true
	if l.handle != nil {
		defer l.handle.Close()
		dead = l.handle.Ends(deathWait)
		if status, known := l.handle.Status(); known {
			l.ending.SetStatus(status)
		} else if l.killed {
			l.ending.SetStatus(unix.WaitStatus(unix.SIGKILL))
		}
	}
	// A keeper that is alive after all sees the exit, if it gets to run.
	for deadline := time.Now().Add(journalWait); !readJournal(s); {
		if !dead || time.Now().After(deadline) || s.Keeper.Ends(10*time.Millisecond) {
			s.Init.Exit = l.ending
			return
		}
	}
}
