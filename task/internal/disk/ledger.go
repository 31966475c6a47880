package disk

import (
	"cmp"
	"errors"
	"time"

	"github.com/sandboxshim/sandboxshim/internal/ledger/ledgerfile"
	"github.com/sandboxshim/sandboxshim/internal/ledger/ledgerstore"
	"github.com/sandboxshim/sandboxshim/internal/node/bundle"
	"github.com/sandboxshim/sandboxshim/internal/settings"
	"github.com/sandboxshim/sandboxshim/ledger"
	"github.com/sandboxshim/sandboxshim/task/internal/state"
)

// LedgerDir returns where a task's record goes. It is empty, and the task has no
// record, if the settings name no place and containerd's root is not known.
func LedgerDir(node settings.Settings, containerdRoot string) string {
	if node.LedgerDir != "" || containerdRoot == "" {
		return node.LedgerDir
	}
	return string(ledgerfile.DefaultDir(containerdRoot))
}

// store returns the task's ledger. It is nil for a task without one, whose operations on it succeed and do nothing.
func (w *work) store() *ledgerstore.Store {
	if w.LedgerDir == "" {
		return nil
	}
	return ledgerstore.NewUnder(w.homeLedger(), cmp.Or(w.detachedLedger, w.LedgerDir))
}

// homeLedger returns the ledger's default place, from which readers start, or nothing if that is not known.
func (w *work) homeLedger() string { return LedgerDir(settings.Settings{}, w.ContainerdRoot) }

// redirect tells readers, who start from containerd's root, where the task's record is.
func (w *work) redirect() error {
	home := w.homeLedger()
	if home == "" || home == w.LedgerDir {
		return nil
	}
	// A shutdown unmounts a root that does not hold the ledger. The reservation has left its pointer there.
	if err := w.noteMount(home); errors.Is(err, errUnmounted) && !w.Unreserved {
		return nil
	} else if err != nil {
		return err
	}
	return ledgerstore.Redirect(home, w.LedgerDir)
}

// Reserve records a new run durably, with all the space that it will need.
type Reserve struct{}

func (Reserve) run(w *work) (Done, error) {
	store := w.store()
	if store == nil {
		return Done{}, nil
	}
	_ = w.noteMount(w.LedgerDir) // It has just been checked.
	if err := store.Reserve(w.Record()); err != nil {
		return Done{}, err
	}
	return Done{}, w.redirect()
}

// Update puts init's pid and start time in the run's record.
type Update struct{}

func (Update) run(w *work) (Done, error) {
	if store := w.store(); store != nil {
		return Done{}, store.Update(w.Record())
	}
	return Done{}, nil
}

// noteStartFailure is worth no retry: the client has the error, and a ledger that
// cannot be written may be the very cause.
func (w *work) noteStartFailure(store *ledgerstore.Store) {
	r := w.Record()
	if r.StartError = w.StartError; w.Failure != nil {
		r.StartError = w.Failure.Message
	}
	if r.StartError != "" && r.StartedAt.IsZero() && store.NoteStartFailure(r, time.Now()) == nil {
		_ = w.redirect()
	}
}

// Finish records init's exit durably. It gives the record as stored, in which an earlier exit wins.
type Finish struct{}

func (Finish) run(w *work) (*ledger.Record, error) {
	store := w.store()
	if store == nil {
		return nil, nil
	}
	w.noteStartFailure(store)
	w.noteStop(w.Record())
	stored, err := store.Finish(w.Record())
	if err != nil {
		return nil, err
	}
	return &stored, w.redirect() // The reservation may have failed.
}

// Release hands the run to retention. If the exit is not recorded yet, it does Finish first and gives that record.
// A run that never had a process is discarded, and only the reason for that is kept.
type Release struct{}

func (Release) run(w *work) (stored *ledger.Record, err error) {
	switch store := w.store(); {
	case store == nil:
	case !w.Ran():
		w.noteStartFailure(store)
		err = store.Discard(w.Record())
	default:
		if !w.Recorded {
			stored, err = Finish{}.run(w)
		}
		if err == nil {
			err = store.Release(w.Record())
		}
	}
	return stored, err
}

// Get gives the run's record.
type Get struct{}

func (Get) run(w *work) (*ledger.Record, error) {
	store := w.store()
	if store == nil {
		return nil, nil
	}
	stored, err := store.Get(w.Record())
	if err != nil {
		return nil, err
	}
	return &stored, nil
}

// Held gives the records that can be read of the runs whose tasks exist.
type Held struct{}

func (Held) run(w *work) ([]ledger.Record, error) {
	if store := w.store(); store != nil {
		return store.Held()
	}
	return nil, nil
}

// Lost gives the tasks whose keepers are dead.
type Lost struct{}

func (Lost) run(w *work) (lost []*state.Task, _ error) {
	records, err := Held{}.run(w)
	for _, record := range records {
		if t, err := ReadManifest(bundle.Dir(record.Bundle)); err == nil && t.RunID == record.RunID && t.Keeper.Ends(0) {
			lost = append(lost, t)
		}
	}
	return lost, err
}

// Upkeep applies retention to a ledger, and gives the problems that it met.
type Upkeep struct{}

func (Upkeep) run(w *work) (problems []string, _ error) {
	// Settings that cannot be read may ask to keep more than the defaults do.
	var retention ledgerstore.Retention
	if node, err := settings.Load(w.env.Settings); err == nil {
		retention = ledgerstore.Retention{MaxAge: node.LedgerMaxAge, MaxRuns: node.LedgerMaxRuns}
	}
	retention.Spare = func(dir, runID string) bool {
		t, err := ReadManifest(bundle.Dir(dir))
		return err == nil && t.RunID == runID && t.Init.Status == state.Recovered
	}
	for _, problem := range w.store().Maintain(retention) {
		problems = append(problems, problem.Error())
	}
	return problems, nil
}
