// Package ledgerstore writes the ledger. Package ledgerfile describes its files.
//
// Any number of goroutines and processes may write at once, and any call may be
// repeated after a crash. Three rules make that safe:
//   - A file is complete and flushed before it is linked under a record's name,
//     and a link never replaces another.
//   - A record is changed, moved or removed only under its flock.
//   - A run's hold is made before its record, so retention never sees a new run unheld.
package ledgerstore

import (
	"crypto/sha256"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"sync"
	"time"

	"github.com/sandboxshim/sandboxshim/internal/build/failpoint"
	"github.com/sandboxshim/sandboxshim/internal/ledger/ledgerfile"
)

// Redirect leaves a pointer in defaultDir, by which readers find the records in
// configuredDir. Pointers add up, so records in earlier places are still found.
func Redirect(defaultDir, configuredDir string) error {
	target := filepath.Clean(configuredDir)
	if target == filepath.Clean(defaultDir) {
		return nil
	}
	if !filepath.IsAbs(target) {
		return fmt.Errorf("ledger directory %q is not an absolute path", configuredDir)
	}
	sum := sha256.Sum256([]byte(target))
	pointer := filepath.Join(ledgerfile.Dir(defaultDir).Elsewhere(), fmt.Sprintf("%x", sum[:8]))
	if _, err := os.Lstat(pointer); err == nil {
		return nil
	}
	if err := symlinkOnce(target, pointer); err != nil {
		return fmt.Errorf("point to ledger %s: %w", target, err)
	}
	return nil
}

// Store writes to one ledger directory.
type Store struct {
	dir ledgerfile.Dir
	// boots is the directory of boot numbers, which the start failures share with the runs.
	boots string
	// home, if set, is the directory from which readers find this ledger and its earlier places.
	home ledgerfile.Dir
}

// New returns the store for dir, which is made when it is first needed.
func New(dir string) *Store {
	return &Store{dir: ledgerfile.Dir(dir), boots: ledgerfile.Dir(dir).Boots()}
}

// NewUnder is New for a ledger whose runs are read together with those of home, and of the places that home points to.
func NewUnder(home, dir string) *Store {
	s := New(dir)
	s.home = ledgerfile.Dir(home)
	return s
}

// Reserve records a new run durably, with all the space that it will need, and
// holds it against retention. An empty BootID stands for this boot.
func (s *Store) Reserve(r ledgerfile.Record) error {
	return s.do("reserve", r, func(k ledgerfile.Key) error {
		err := s.create(r, true)
		if errors.Is(err, fs.ErrExist) {
			return s.flush(k)
		}
		return err
	})
}

// Update records the pid and the start time, without a flush. Each is kept as it
// was first given. An ended record stays as it is; a missing or damaged one is made again.
func (s *Store) Update(r ledgerfile.Record) error {
	r.Source = ""
	return s.do("update", r, func(ledgerfile.Key) error {
		_, err := s.advance(r)
		return err
	})
}

// Finish records the end of a run durably, and returns the record as stored: the
// first Finish of a run wins. A missing or damaged record is made again.
func (s *Store) Finish(r ledgerfile.Record) (ledgerfile.Record, error) {
	var stored ledgerfile.File
	err := s.do("finish", r, func(ledgerfile.Key) (err error) {
		if !r.Ended() {
			return errors.New("the exit has no source")
		}
		stored, err = s.advance(r)
		return err
	})
	return stored.Record, err
}

// Get returns the stored record of r's run, or an error that matches fs.ErrNotExist.
func (s *Store) Get(r ledgerfile.Record) (ledgerfile.Record, error) {
	var stored ledgerfile.File
	err := s.do("get", r, func(k ledgerfile.Key) (err error) {
		stored, err = s.dir.Read(k)
		return err
	})
	return stored.Record, err
}

// Release lets retention take the run, whose task has been deleted. It needs no
// flush: after a power cut, Maintain releases every run.
func (s *Store) Release(r ledgerfile.Record) error {
	return s.do("release", r, s.release)
}

// Discard removes every trace of a run whose task could not be created.
func (s *Store) Discard(r ledgerfile.Record) error {
	return s.do("discard", r, func(k ledgerfile.Key) error {
		// The record goes first, and durably, or it could return as a run that was lost.
		err := s.remove(k)
		if err == nil {
			err = syncPath(filepath.Dir(s.dir.Record(k)))
		}
		if err != nil && !absent(err) {
			return err
		}
		return errors.Join(unlink(s.dir.NameLink(k, r.Name)), unlink(s.dir.Hold(k)))
	})
}

// NoteStartFailure records r.StartError durably. The first note of a run stands.
func (s *Store) NoteStartFailure(r ledgerfile.Record, at time.Time) error {
	r.Source, r.ExitedAt, r.ExitCode, r.Signal, r.DuringOutage = ledgerfile.SourceStartFailed, at, nil, 0, false
	failures := s.startFailures()
	return s.do("note the failed", r, func(ledgerfile.Key) error {
		err := failures.create(r, false)
		if err == nil {
			failures.tallyRelease()
		} else if !errors.Is(err, fs.ErrExist) {
			return err
		}
		return nil
	})
}

func (s *Store) startFailures() *Store {
	return &Store{dir: s.dir.StartFailures(), boots: s.boots, home: s.home}
}

// Held returns the runs of this boot whose tasks exist. It leaves out those with
// an unreadable record, which Maintain names.
func (s *Store) Held() ([]ledgerfile.Record, error) {
	boot, err := ledgerfile.BootID()
	if err != nil {
		return nil, err
	}
	keys, err := s.dir.Holds()
	if err != nil {
		return nil, fmt.Errorf("ledger %s: %w", s.dir, err)
	}
	var held []ledgerfile.Record
	for _, k := range keys {
		if f, err := s.readHeld(k); err == nil && f.BootID == boot {
			held = append(held, f.Record)
		}
	}
	return held, nil
}

// do takes a step for a run whose key is valid, and says in its error what failed.
func (s *Store) do(verb string, r ledgerfile.Record, step func(ledgerfile.Key) error) error {
	k := ledgerfile.KeyOf(r)
	err := k.Validate()
	if err == nil {
		err = step(k)
	}
	if err != nil {
		return fmt.Errorf("ledger %s: %s run of %q: %w", s.dir, verb, r.ID, err)
	}
	return nil
}

// advance brings r's record as far as r has come, and flushes it if that is the end.
func (s *Store) advance(r ledgerfile.Record) (stored ledgerfile.File, err error) {
	// A further round means that another writer made or moved the record meanwhile.
	for range 8 {
		err = s.locked(ledgerfile.KeyOf(r), func(file *os.File) error {
			stored, err = s.patch(file, r)
			if errors.Is(err, ledgerfile.ErrDamaged) {
				if _, err := s.setAside(ledgerfile.KeyOf(r)); err != nil {
					return err
				}
				return fs.ErrNotExist
			}
			return err
		})
		if !errors.Is(err, fs.ErrNotExist) {
			return stored, err
		}
		if err := s.create(r, !r.Ended()); err != nil && !errors.Is(err, fs.ErrExist) {
			return ledgerfile.File{}, err
		}
	}
	return ledgerfile.File{}, err
}

func (s *Store) patch(file *os.File, r ledgerfile.Record) (ledgerfile.File, error) {
	stored, err := ledgerfile.ReadPath(ledgerfile.KeyOf(r), file.Name())
	if err != nil {
		return stored, err
	}
	patch, err := stored.Advance(r)
	if err != nil {
		return ledgerfile.File{}, err
	}
	if _, err := file.WriteAt(patch.Data, patch.Offset); err != nil {
		return ledgerfile.File{}, err
	}
	_, flushed := flushedExits.Load(file.Name())
	switch {
	case !r.Ended(), stored.Ended() && flushed:
		return stored, nil
	case stored.Ended():
		// The first Finish may have crashed before its flush, or failed in it.
		err = errors.Join(rewrite(file), s.flush(ledgerfile.KeyOf(r)))
	default:
		// A client is waiting, and a flush of one page delays others little.
		err = aheadOfQueue(func() error {
			return failpoint.Around("ledger.flush", func() error { return syncData(file) })
		})
	}
	if err != nil {
		return ledgerfile.File{}, err
	}
	flushedExits.Store(file.Name(), nil)
	time.AfterFunc(time.Minute, func() { flushedExits.Delete(file.Name()) })
	return ledgerfile.ReadPath(ledgerfile.KeyOf(r), file.Name())
}

// flushedExits has the paths of the records whose exit this process has flushed lately.
// Callers that give up on a slow Finish repeat it, and more flushes would slow the disk further.
var flushedExits sync.Map

func (s *Store) release(k ledgerfile.Key) error {
	err := os.Remove(s.dir.Hold(k))
	if absent(err) {
		return nil
	} else if err == nil {
		s.tallyRelease()
	}
	return err
}

// readHeld falls back on the hold, which is all there is if Reserve crashed halfway.
func (s *Store) readHeld(k ledgerfile.Key) (ledgerfile.File, error) {
	f, err := s.dir.Read(k)
	if errors.Is(err, fs.ErrNotExist) {
		return ledgerfile.ReadPath(k, s.dir.Hold(k))
	}
	return f, err
}
