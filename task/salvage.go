package task

import (
	"context"
	"slices"
	"sync"
	"time"

	"github.com/sandboxshim/sandboxshim/internal/server/timeouts"
	"github.com/sandboxshim/sandboxshim/internal/sys/uptime"
	"github.com/sandboxshim/sandboxshim/task/internal/callers"
	"github.com/sandboxshim/sandboxshim/task/internal/disk"
	"github.com/sandboxshim/sandboxshim/task/internal/outbox"
	"github.com/sandboxshim/sandboxshim/task/internal/recovery"
	"github.com/sandboxshim/sandboxshim/task/internal/state"
	"github.com/sandboxshim/sandboxshim/task/internal/taskapi"
)

// salvage cleans up after a keeper that has died. Unlike the delete command, the
// server can stay until a failing disk has taken the records.
func (s *Service) salvage(ctx context.Context, tasks, unreleased []*state.Task) {
	var salvaging sync.WaitGroup
	defer salvaging.Wait()
	for _, t := range unreleased {
		s.unwritten.takeOver(t)
	}
	for _, known := range tasks {
		salvaging.Go(func() {
			defer s.logs.Offer(known.Bundle.Log())()
			// A running containerd publishes the exit itself when it loses a shim. This is
			// asked first, since one that returns meanwhile cleans up the task without a word.
			lost := uptime.Now()
			mustPublish := known.Init.Pid != 0 && (known.Init.Exit == nil || known.Init.Status.IsWithheld()) && !s.outbox.Reachable()
			wanted, withdraw := context.WithCancel(ctx)
			s.mu.Lock()
			s.salvagedExits[known.RunID] = withdraw
			s.mu.Unlock()
			forget := func() { s.withdrawSalvagedExit(known.RunID) }
			t := recovery.Salvage(ctx, &s.disk, *known)
			s.unwritten.takeOver(t)
			if !mustPublish || t.IsRecovered() {
				forget()
				return
			}
			exit := outbox.Event{TaskID: t.ID, Envelope: taskapi.Envelope(t, taskapi.ExitEvent(t, &t.Init), time.Now()), Occurred: lost, Delivered: forget}
			if callers.Of(known).HearsOnlyEvents {
				// It has no repeats, since no Delete will come to end them.
				exit.Docker = &outbox.DockerExit{Task: known, Wanted: wanted}
			}
			s.outbox.Add(exit)
		})
	}
}

// withdrawSalvagedExit keeps dockerd from hearing of a run's exit from salvage, if it has yet to.
func (s *Service) withdrawSalvagedExit(runID string) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if withdraw := s.salvagedExits[runID]; withdraw != nil {
		withdraw()
		delete(s.salvagedExits, runID)
	}
}

// salvageLost cleans up after the keepers of a ledger's runs that died while no server was running.
func (s *Service) salvageLost(ledger *state.Task) {
	time.Sleep(timeouts.Upkeep)
	lost, _ := disk.Await(context.Background(), &s.disk, ledger, disk.Env{}, disk.Lost{}, disk.UntilDone)
	// A keeper that has just died under this server is being cleaned up already.
	s.salvage(context.Background(), slices.DeleteFunc(lost, func(t *state.Task) bool { return s.isServing(t.Keeper) }), nil)
}
