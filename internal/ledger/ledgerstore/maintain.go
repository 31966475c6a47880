package ledgerstore

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"github.com/sandboxshim/sandboxshim/internal/ledger/ledgerfile"
	"github.com/sandboxshim/sandboxshim/internal/sys/filelock"
)

// Maintain marks and releases the runs of earlier boots, sets damaged records
// aside, and applies retention. It reads a large ledger only when a sweep is due.
func (s *Store) Maintain(keep Retention) (problems []error) {
	for _, store := range []*Store{s, s.startFailures()} {
		m := maintenance{Store: store, keep: keep, now: time.Now()}
		m.note(m.run())
		problems = append(problems, m.problems...)
	}
	return problems
}

type maintenance struct {
	*Store
	keep Retention
	now  time.Time
	boot ledgerfile.Boot
	// unreadable names the holds whose records cannot say which boot they are of.
	unreadable []string

	problems []error
}

// note ignores a missing file: another writer got there first.
func (m *maintenance) note(err error) {
	if err == nil || errors.Is(err, fs.ErrNotExist) {
		return
	}
	m.problems = append(m.problems, err)
}

func (m *maintenance) run() error {
	dir, err := os.Open(string(m.dir))
	if err != nil {
		return err
	}
	defer dir.Close()
	if err := filelock.TryLock(dir, filelock.Exclusive); errors.Is(err, filelock.ErrLocked) {
		return nil // Another writer is at it.
	} else if err != nil {
		return err
	}
	defer filelock.Unlock(dir)
	if m.boot, err = ledgerfile.ThisBoot(); err != nil {
		return err
	}
	held, err := m.dir.Holds()
	if err != nil {
		return err
	}
	last := m.lastSweep()
	for _, k := range held {
		m.note(m.releaseIfStale(k, last))
	}
	if !last.due(m.boot, m.keep, m.now) {
		return nil
	}
	if err := m.mendForgotten(); err != nil {
		return err
	}
	m.removeAbandoned()
	m.expireDamaged()
	return m.sweep(last)
}

// releaseIfStale marks and releases a run of an earlier boot. If its record cannot
// say which boot that was, the run stays held until a boot after the one that found it so.
func (m *maintenance) releaseIfStale(k ledgerfile.Key, last sweepNotes) error {
	if f, err := m.readHeld(k); err == nil {
		if f.BootID == m.boot.ID {
			return nil
		}
		m.note(m.markLost(k))
	} else if last.BootID == m.boot.ID || !slices.Contains(last.UnreadableHolds, k.String()) {
		m.unreadable = append(m.unreadable, k.String())
		return nil
	}
	return m.release(k)
}

func (m *maintenance) markLost(k ledgerfile.Key) error {
	return m.locked(k, func(file *os.File) error {
		f, err := ledgerfile.ReadPath(k, file.Name())
		if err != nil || f.Ended() {
			return err
		}
		if f.Torn {
			m.note(fmt.Errorf("%s: a write was cut short; the run is marked as lost in a reboot", file.Name()))
		}
		_, err = m.patch(file, m.boot.Settle(f.Record))
		return err
	})
}

// isHeld errs on the side of keeping a run.
func (m *maintenance) isHeld(k ledgerfile.Key) bool {
	_, err := os.Lstat(m.dir.Hold(k))
	return !errors.Is(err, fs.ErrNotExist)
}

func (m *maintenance) setAsideIfDamaged(k ledgerfile.Key) error {
	return m.locked(k, func(file *os.File) error {
		_, damage := ledgerfile.ReadPath(k, file.Name())
		if !errors.Is(damage, ledgerfile.ErrDamaged) {
			return damage
		}
		// Somebody may delete the file from among the damaged ones.
		m.note(m.forget(func(f *ledgerfile.Forgotten) { f.Add(k.Namespace, k.ID, m.now) }))
		path, err := m.setAside(k)
		if err != nil {
			return fmt.Errorf("%w; it could not be set aside: %w", damage, err)
		}
		return fmt.Errorf("%w; set aside as %s", damage, path)
	})
}

// expireDamaged removes records that were set aside longer than MaxAge ago.
func (m *maintenance) expireDamaged() {
	names, err := ledgerfile.Entries(m.dir.Damaged())
	m.note(err)
	for _, name := range names {
		k, ok := ledgerfile.ParseKey(name)
		nanos, err := strconv.ParseInt(strings.TrimPrefix(name, k.String()+"@"), 10, 64)
		if !ok || err != nil || !m.keep.expired(time.Unix(0, nanos), m.now) || m.isHeld(k) {
			continue
		}
		if _, err := os.Lstat(m.dir.Record(k)); errors.Is(err, fs.ErrNotExist) {
			for _, path := range m.dir.NameLinksOf(k) {
				m.note(os.Remove(path))
			}
		}
		m.note(os.Remove(filepath.Join(m.dir.Damaged(), name)))
	}
}

// removeAbandoned removes the temporary files that no writer has locked.
func (m *maintenance) removeAbandoned() {
	names, err := ledgerfile.Entries(m.dir.Temp())
	m.note(err)
	for _, name := range names {
		m.note(removeUnlocked(filepath.Join(m.dir.Temp(), name)))
	}
}

func removeUnlocked(path string) error {
	file, err := os.OpenFile(path, os.O_RDONLY|unix.O_NOFOLLOW|unix.O_NONBLOCK, 0)
	if err != nil {
		return err
	}
	defer file.Close()
	if err := filelock.TryLock(file, filelock.Exclusive); errors.Is(err, filelock.ErrLocked) {
		return nil
	} else if err != nil {
		return err
	}
	return os.Remove(path)
}
