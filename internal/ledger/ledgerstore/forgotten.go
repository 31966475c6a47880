package ledgerstore

import (
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"time"

	"golang.org/x/sys/unix"

	"github.com/sandboxshim/sandboxshim/internal/ledger/ledgerfile"
)

// begin readies the ledger for a boot's first record.
func (s *Store) begin() error {
	if s.home == "" {
		return nil // Whether this ledger is the first cannot be told, so a sweep makes its file.
	}
	_, unused := os.Lstat(s.home.Used())
	dir := s.runsDir()
	places, err := s.home.Places()
	// Only a containerd's very first ledger has forgotten nothing. Any other follows one that was deleted or moved, or is an earlier version's.
	forgotten := ledgerfile.ForgottenUntil(time.Now())
	if err == nil && errors.Is(unused, fs.ErrNotExist) && !slices.ContainsFunc(append(places, dir), hasRuns) {
		forgotten = ledgerfile.Forgotten{}
	}
	if err := s.provideForgotten(dir, forgotten); err != nil {
		return err
	}
	if unused != nil {
		_ = symlinkOnce(string(dir), s.home.Used()) // The runs matter more, and may be on another disk.
	}
	return nil
}

// runsDir is the store's directory, or for the start failures that of the runs. Only that has the file.
func (s *Store) runsDir() ledgerfile.Dir { return ledgerfile.Dir(filepath.Dir(s.boots)) }

// mendForgotten makes up for the sweeps of an earlier version, and for a file that is missing or damaged.
func (m *maintenance) mendForgotten() error {
	if filepath.Clean(string(m.dir)) != string(m.runsDir()) || !hasRuns(m.dir) {
		return nil
	}
	if err := m.forget(func(f *ledgerfile.Forgotten) { f.AddAll(m.dir.EarlierVersionsSweep()) }); err != nil {
		return err
	}
	_ = m.provideForgotten(m.dir, ledgerfile.ForgottenUntil(m.now)) // On a full disk, a later sweep makes it.
	return nil
}

func hasRuns(dir ledgerfile.Dir) bool {
	shards, _ := dir.Shards("")
	return len(shards) > 0
}

// provideForgotten makes the file unless it exists. Of several writers the first wins, which found no trace of the others.
func (s *Store) provideForgotten(dir ledgerfile.Dir, forgotten ledgerfile.Forgotten) error {
	if _, err := os.Lstat(dir.Forgotten()); !errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	err := s.withTemp(forgotten.Encode(), func(temp string) error { return link(temp, dir.Forgotten()) })
	if err != nil && !errors.Is(err, fs.ErrExist) {
		return err
	}
	return syncPath(string(dir))
}

// forget makes a change to the file of forgotten containers durable, before their runs go. It writes in place,
// which a full disk allows. If that fails too it removes the file, and readers then doubt every container.
func (m *maintenance) forget(change func(*ledgerfile.Forgotten)) error {
	forgotten, err := m.dir.ReadForgotten()
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	} else if err == nil {
		before := forgotten
		if change(&forgotten); forgotten != before {
			err = overwrite(m.dir.Forgotten(), forgotten.Encode())
		}
	}
	if err != nil {
		m.note(err)
		return unlink(m.dir.Forgotten())
	}
	return nil
}

func overwrite(path string, data []byte) error {
	file, err := os.OpenFile(path, os.O_WRONLY|unix.O_NOFOLLOW|unix.O_DSYNC, 0)
	if err != nil {
		return err
	}
	_, err = file.Write(data)
	return errors.Join(err, file.Close())
}
