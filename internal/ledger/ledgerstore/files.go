package ledgerstore

import (
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"time"

	"golang.org/x/sys/unix"

	"github.com/sandboxshim/sandboxshim/internal/build/failpoint"
	"github.com/sandboxshim/sandboxshim/internal/ledger/ledgerfile"
	"github.com/sandboxshim/sandboxshim/internal/sys/filelock"
)

// create makes r's record durably, or fails with fs.ErrExist.
func (s *Store) create(r ledgerfile.Record, hold bool) (err error) {
	if r.BootID == "" {
		if r.BootID, err = ledgerfile.BootID(); err != nil {
			return err
		}
	}
	if r.CreatedUptime != 0 {
		if r.BootNumber, err = s.bootNumber(r.BootID); err != nil {
			return err
		}
	}
	data, err := ledgerfile.Encode(r)
	if err != nil {
		return err
	}
	k := ledgerfile.KeyOf(r)
	var links []string
	if hold {
		links = append(links, s.dir.Hold(k))
	}
	if r.Name != "" {
		links = append(links, s.dir.NameLink(k, r.Name))
	}
	// The file stays locked, since nobody may add an exit to the record until its name is durable.
	return s.withTemp(data, func(temp string) error {
		return failpoint.Around("ledger.link", func() error { return publish(temp, s.dir.Record(k), links) })
	})
}

// withTemp calls place with the path of a temporary file that holds data, flushed and locked.
func (s *Store) withTemp(data []byte, place func(temp string) error) error {
	file, err := s.createTemp()
	if err != nil {
		return err
	}
	defer file.Close()
	defer os.Remove(file.Name())
	if _, err := file.Write(data); err != nil {
		return err
	}
	if err := syncData(file); err != nil {
		return err
	}
	return place(file.Name())
}

// createTemp returns a new file with its lock taken, which tells Maintain that the file has a writer.
func (s *Store) createTemp() (file *os.File, err error) {
	for {
		if err := inDir(s.dir.Temp(), func() (err error) {
			file, err = os.CreateTemp(s.dir.Temp(), "")
			return err
		}); err != nil {
			return nil, err
		}
		inPlace, err := lockInPlace(file)
		if inPlace {
			return file, nil
		}
		// Maintain may have come before the lock.
		if _ = file.Close(); err != nil && !errors.Is(err, fs.ErrNotExist) {
			return nil, err
		}
	}
}

// publish links a file under its other names, and then as the record.
func publish(file, record string, links []string) (err error) {
	var made []string
	defer func() {
		if err != nil && !errors.Is(err, fs.ErrExist) {
			for _, path := range made {
				_ = os.Remove(path)
			}
		}
	}()
	for _, path := range links {
		if err := link(file, path); err == nil {
			made = append(made, path)
		} else if !errors.Is(err, fs.ErrExist) {
			return err
		}
	}
	if err := link(file, record); err != nil {
		return err
	}
	made = append(made, record)
	// Only this entry needs a flush. The first sweep of a boot makes up for the others.
	return syncPath(filepath.Dir(record))
}

// flush makes a record and the way to it durable, whatever an earlier writer left undone.
func (s *Store) flush(k ledgerfile.Key) error {
	path := s.dir.Record(k)
	for range 5 { // The record, its shard, its namespace, runs, and the ledger.
		if err := syncPath(path); err != nil {
			return err
		}
		path = filepath.Dir(path)
	}
	return nil
}

// locked calls do with the record open and locked, and known to be in its place.
func (s *Store) locked(k ledgerfile.Key, do func(*os.File) error) error {
	for {
		file, err := os.OpenFile(s.dir.Record(k), os.O_RDWR|unix.O_NOFOLLOW, 0)
		if err != nil {
			return err
		}
		inPlace, err := lockInPlace(file)
		if inPlace {
			err = do(file)
		}
		_ = file.Close() // Whatever matters was flushed.
		if inPlace || err != nil {
			return err
		}
	}
}

func lockInPlace(file *os.File) (bool, error) {
	if err := filelock.Lock(file, filelock.Exclusive); err != nil {
		return false, err
	}
	opened, err := file.Stat()
	if err != nil {
		return false, err
	}
	named, err := os.Lstat(file.Name())
	return err == nil && os.SameFile(opened, named), err
}

// setAside moves a locked record among the damaged ones, and returns its new path.
func (s *Store) setAside(k ledgerfile.Key) (string, error) {
	path := filepath.Join(s.dir.Damaged(), fmt.Sprintf("%s@%d", k, time.Now().UnixNano()))
	return path, inDir(s.dir.Damaged(), func() error { return os.Rename(s.dir.Record(k), path) })
}

// remove deletes a record, unless it is of a newer format.
func (s *Store) remove(k ledgerfile.Key) error {
	return s.locked(k, func(file *os.File) error {
		f, err := ledgerfile.ReadPath(k, file.Name())
		if errors.Is(err, ledgerfile.ErrNewerFormat) {
			return err
		}
		if f.Name != "" {
			if err := unlink(s.dir.NameLink(k, f.Name)); err != nil {
				return err
			}
		}
		return os.Remove(file.Name())
	})
}

// rewrite dirties a file's pages. After a failed flush the kernel counts them as
// clean, and another flush alone would succeed without writing them.
func rewrite(file *os.File) error {
	data, err := io.ReadAll(file)
	if err == nil {
		_, err = file.WriteAt(data, 0)
	}
	return err
}

func link(file, path string) error {
	return inDir(filepath.Dir(path), func() error { return os.Link(file, path) })
}

// symlinkOnce makes a symbolic link durably. One that is there already stands.
func symlinkOnce(target, path string) error {
	dir := filepath.Dir(path)
	if err := inDir(dir, func() error { return os.Symlink(target, path) }); err != nil && !errors.Is(err, fs.ErrExist) {
		return err
	}
	return syncPath(dir)
}

// inDir calls create, and again after making dir if that was missing.
func inDir(dir string, create func() error) error {
	if err := create(); !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	parent := filepath.Dir(dir)
	if parent != dir {
		if err := inDir(parent, func() error { return os.Mkdir(dir, 0o700) }); err != nil && !errors.Is(err, fs.ErrExist) {
			return err
		}
		if err := syncPath(parent); err != nil {
			return err
		}
	}
	return create()
}

func unlink(path string) error {
	if err := os.Remove(path); !absent(err) {
		return err
	}
	return nil
}

// absent also covers a ledger directory that could never be made.
func absent(err error) bool { return errors.Is(err, fs.ErrNotExist) || errors.Is(err, unix.ENOTDIR) }

func syncPath(path string) error {
	file, err := os.Open(path)
	if err != nil {
		return err
	}
	defer file.Close()
	return file.Sync()
}

func syncData(file *os.File) error {
	for {
		switch err := unix.Fdatasync(int(file.Fd())); {
		case err == nil:
			return nil
		case !errors.Is(err, unix.EINTR):
			return &fs.PathError{Op: "fdatasync", Path: file.Name(), Err: err}
		}
	}
}
