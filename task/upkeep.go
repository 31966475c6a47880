package task

import (
	"context"
	"time"

	"github.com/containerd/log"

	"github.com/sandboxshim/sandboxshim/internal/server/timeouts"
	"github.com/sandboxshim/sandboxshim/internal/sys/mountpin"
	"github.com/sandboxshim/sandboxshim/task/internal/disk"
	"github.com/sandboxshim/sandboxshim/task/internal/state"
)

// track offers a task's log FIFO while the task exists, and has its ledger looked
// after when it is first used and after each deletion.
func (s *Service) track(t *state.Task, env disk.Env, keeperProtocol uint32) (forget func()) {
	withdraw, dir := s.logs.Offer(t.Bundle.Log()), t.LedgerDir
	if t.IsRecovered() {
		s.withdrawSalvagedExit(t.RunID) // the task announces its exit itself
		// containerd did not start this keeper, whose environment may not lead to the settings for retention.
		return withdraw
	}
	if dir == "" {
		return withdraw
	}
	s.openLedger(&state.Task{LedgerDir: dir}, env)
	unpin := func() {}
	if keeperProtocol < 5 { // Later keepers keep the ledger's file system busy themselves.
		unpin = mountpin.Hold(dir)
		s.disk.Do(disk.Request{Op: disk.NoteMount{}, Task: *t}, func(disk.Reply) {})
	}
	return func() {
		withdraw()
		unpin()
		s.askForUpkeep(dir)
	}
}

// openLedger begins to look after a ledger, unless that has been done.
func (s *Service) openLedger(ledger *state.Task, env disk.Env) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.upkeepDue[ledger.LedgerDir] != nil {
		return
	}
	due := make(chan struct{}, 1)
	due <- struct{}{}
	s.upkeepDue[ledger.LedgerDir] = due
	s.ledgerWork.Add(2)
	go s.keepUp(ledger, env, due)
	go func() {
		defer s.ledgerWork.Add(-1)
		s.salvageLost(ledger)
	}()
}

// askForUpkeep does nothing for a ledger that has not been opened.
func (s *Service) askForUpkeep(dir string) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if due := s.upkeepDue[dir]; due != nil && len(due) == 0 {
		s.ledgerWork.Add(1)
		due <- struct{}{}
	}
}

// keepUp applies retention to a ledger whenever that is due. Each value in due counts as ledgerWork.
func (s *Service) keepUp(ledger *state.Task, env disk.Env, due <-chan struct{}) {
	for range due {
		time.Sleep(timeouts.Upkeep)
		select {
		case <-due: // This round also serves the deletions that came meanwhile.
			s.ledgerWork.Add(-1)
		default:
		}
		problems, _ := disk.Await(context.Background(), &s.disk, ledger, env, disk.Upkeep{}, disk.UntilDone)
		for _, problem := range problems {
			log.L.WithField("error", problem).Warn("ledger upkeep")
		}
		s.ledgerWork.Add(-1)
	}
}

// releaseRun hands the run of a deleted task to the ledger, and so to its upkeep.
func (s *Service) releaseRun(t *state.Task) error {
	_, err := disk.Await(context.Background(), &s.disk, t, disk.Env{}, disk.Release{}, disk.UntilDone)
	if err == nil {
		s.askForUpkeep(t.LedgerDir)
	}
	return err
}
