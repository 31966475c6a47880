package ledgerstore

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"github.com/sandboxshim/sandboxshim/internal/ledgerfile"
)

// abandonedAfter is the age at which a temporary file has no writer any more.
const abandonedAfter = time.Hour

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
	if err := flock(dir, unix.LOCK_EX|unix.LOCK_NB); errors.Is(err, unix.EWOULDBLOCK) {
		return nil // Another writer is at it.
	} else if err != nil {
		return err
	}
	// A child between fork and exec shares the lock, so closing is not enough.
	defer func() { _ = flock(dir, unix.LOCK_UN) }()
	if m.boot, err = ledgerfile.ThisBoot(); err != nil {
		return err
	}
	held, err := m.holds()
	if err != nil {
		return err
	}
	for _, k := range held {
		m.note(m.releaseIfStale(k))
	}
	last := m.lastSweep()
	if !last.due(m.boot, m.keep, m.now) {
		return nil
	}
	m.removeAbandoned()
	m.expireDamaged()
	return m.sweep(last)
}

// releaseIfStale marks and releases a run of an earlier boot. If its record cannot
// say which boot that was, the time of the last write does.
func (m *maintenance) releaseIfStale(k ledgerfile.Key) error {
	if f, err := m.readHeld(k); err == nil {
		if f.BootID == m.boot.ID {
			return nil
		}
		m.note(m.markLost(k))
	} else if info, err := os.Lstat(m.dir.Hold(k)); err != nil || !info.ModTime().Before(m.boot.Time) {
		return err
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

func (m *maintenance) removeAbandoned() {
	names, err := ledgerfile.Entries(m.dir.Temp())
	m.note(err)
	for _, name := range names {
		path := filepath.Join(m.dir.Temp(), name)
		if info, err := os.Lstat(path); err == nil && m.now.Sub(info.ModTime()) > abandonedAfter {
			m.note(os.Remove(path))
		}
	}
}
