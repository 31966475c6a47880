package task

import (
	"context"
	"sync"
	"time"

	"github.com/containerd/log"

	"github.com/sandboxshim/sandboxshim/internal/bundle"
	"github.com/sandboxshim/sandboxshim/internal/ledgerstore"
	"github.com/sandboxshim/sandboxshim/internal/settings"
	"github.com/sandboxshim/sandboxshim/internal/wire"
	"github.com/sandboxshim/sandboxshim/task/internal/recorder"
	"github.com/sandboxshim/sandboxshim/task/internal/state"
)

// upkeepDelay keeps upkeep off the path of the call that prompts it, and lets
// many deletions share one.
const upkeepDelay = time.Second

func (s *Service) newRecorder(t *state.Task) *recorder.Recorder {
	return &recorder.Recorder{Log: log.L.WithFields(log.Fields{"namespace": t.Namespace, "id": t.ID}), Pending: &s.ledgerWork}
}

// recordProgress puts init's pid and start time in the ledger. A failure costs
// nothing that the exit's record will not make up for.
func (t *task) recordProgress(pid uint32, startedAt time.Time) {
	s := t.init.view().owner
	s.Init.Pid, s.Init.StartedAt = pid, startedAt
	t.recorder.Await(t.recorder.Do("update", func() error { return t.ledger.store.Update(s.Record()) }))
}

// recordExit puts the exit in s on disk. It returns the ending to report, which
// is an earlier one if the run has been given up for lost, and whether it is on
// disk. If not, the write goes on in the background.
func (t *task) recordExit(s state.Task) (ending *state.Ending, recorded bool) {
	stored := make(chan *state.Ending, 1)
	if t.recorder.Await(t.recorder.Insist("finish", func() error {
		record, err := t.ledger.store.Finish(s.Record())
		if err == nil {
			stored <- state.EndingOf(record)
		}
		return err
	})) {
		return <-stored, true
	}
	return s.Init.Exit, false
}

// releaseRecord hands a deleted task's run over to retention. If the disk is in
// trouble, the keeper holds the run until a server has succeeded.
func (t *task) releaseRecord(s state.Task) error {
	release := func() error { return t.ledger.release(&s) }
	if (s.Recorded || s.Init.Pid == 0) && t.recorder.Await(t.recorder.Do("release", release)) {
		return nil
	}
	err := t.pod.commit("unreleased", func(ch *change) error {
		ch.commit.Records = append(ch.commit.Records, wire.Record{Key: unreleasedKey(&s), Value: state.Encode(&s)})
		return nil
	})
	t.pod.insistOnRelease(t.recorder, &s)
	return err
}

func (p *pod) insistOnRelease(r *recorder.Recorder, s *state.Task) {
	place := p.service.ledgerAt(s.LedgerDir, p)
	r.Insist("release", func() error {
		err := place.release(s)
		if err == nil {
			p.keeper.Send(&wire.Commit{Records: []wire.Record{{Key: unreleasedKey(s)}}})
		}
		return err
	})
}

func (l *ledgerPlace) release(s *state.Task) error {
	err := releaseRun(l.store, s)
	if err == nil {
		l.scheduleUpkeep()
	}
	return err
}

// releaseRun releases a run, or discards one that never had a process.
func releaseRun(store *ledgerstore.Store, s *state.Task) error {
	if s.Init.Pid == 0 {
		return store.Discard(s.Record())
	}
	if !s.Recorded {
		if _, err := store.Finish(s.Record()); err != nil {
			return err
		}
	}
	return store.Release(s.Record())
}

// ledgerPlace is a ledger directory that this server writes to.
type ledgerPlace struct {
	service      *Service
	store        *ledgerstore.Store
	settingsPath string

	mu        sync.Mutex
	scheduled bool
	upkeeping sync.Mutex
	swept     sync.Once
}

func (s *Service) ledgerAt(dir string, p *pod) *ledgerPlace {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.ledgers[dir] == nil {
		s.ledgers[dir] = &ledgerPlace{service: s, store: ledgerstore.New(dir), settingsPath: p.getenv(settings.EnvPath)}
		s.ledgers[dir].scheduleUpkeep()
	}
	return s.ledgers[dir]
}

func (l *ledgerPlace) scheduleUpkeep() {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.scheduled {
		return
	}
	l.scheduled = true
	l.service.ledgerWork.Add(1)
	time.AfterFunc(upkeepDelay, func() {
		defer l.service.ledgerWork.Add(-1)
		l.upkeeping.Lock()
		defer l.upkeeping.Unlock()
		l.mu.Lock()
		l.scheduled = false
		l.mu.Unlock()
		l.upkeep()
	})
}

func (l *ledgerPlace) upkeep() {
	// Settings that cannot be read may ask to keep more than the defaults do.
	var retention ledgerstore.Retention
	if node, err := settings.Load(l.settingsPath); err == nil {
		retention = ledgerstore.Retention{MaxAge: node.LedgerMaxAge, MaxRuns: node.LedgerMaxRuns}
	}
	for _, problem := range l.store.Maintain(retention) {
		log.L.WithError(problem).Warn("ledger upkeep")
	}
	l.swept.Do(l.sweep)
}

// sweep cleans up after keepers that died while no server was running.
func (l *ledgerPlace) sweep() {
	held, _ := l.store.Held()
	served := l.service.runIDs()
	for _, record := range held {
		if served[record.RunID] {
			continue
		}
		s, err := state.ReadManifest(bundle.Dir(record.Bundle))
		if err != nil || s.RunID != record.RunID || !s.Keeper.Ends(0) {
			continue
		}
		l.service.salvage(context.Background(), s, l.service.newRecorder(s))
	}
}
