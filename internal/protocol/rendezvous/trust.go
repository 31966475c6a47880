package rendezvous

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"

	"golang.org/x/sys/unix"
)

func wrongType(path string) error {
	return fmt.Errorf("%s is a symbolic link or the wrong type of file: remove it", path)
}

// openOwn opens a file of the given type that belongs to this user, and follows
// no symbolic link in the last step. The path is for messages.
func openOwn(at int, name, path string, flags int, fileType uint32) (*os.File, error) {
	fd, err := unix.Openat(at, name, flags|unix.O_NOFOLLOW|unix.O_CLOEXEC, 0o600)
	if errors.Is(err, unix.ELOOP) || errors.Is(err, unix.ENOTDIR) {
		return nil, wrongType(path)
	} else if err != nil {
		return nil, &os.PathError{Op: "open", Path: path, Err: err}
	}
	var file unix.Stat_t
	switch err = unix.Fstat(fd, &file); {
	case err != nil:
		err = &os.PathError{Op: "stat", Path: path, Err: err}
	case file.Mode&unix.S_IFMT != fileType:
		err = wrongType(path)
	case int(file.Uid) != os.Geteuid():
		err = fmt.Errorf("%s belongs to user %d, not to user %d: %w", path, file.Uid, os.Geteuid(), os.ErrPermission)
	default:
		return os.NewFile(uintptr(fd), path), nil
	}
	_ = unix.Close(fd)
	return nil, err
}

func openOwnDir(at int, name, path string) (*os.File, error) {
	return openOwn(at, name, path, unix.O_RDONLY|unix.O_DIRECTORY, unix.S_IFDIR)
}

func (d Dir) openParent() (*os.File, error) {
	return openOwnDir(unix.AT_FDCWD, d.parent(), d.parent())
}

func (d Dir) openIn(parent *os.File) (*os.File, error) {
	return openOwnDir(int(parent.Fd()), filepath.Base(string(d)), string(d))
}

func (d Dir) open() (*os.File, error) {
	parent, err := d.openParent()
	if err != nil {
		return nil, err
	}
	defer parent.Close()
	return d.openIn(parent)
}

// create opens the directory, having made whatever is missing of its path.
func (d Dir) create() (*os.File, error) {
	if err := os.MkdirAll(d.parent(), 0o700); err != nil {
		return nil, err
	}
	parent, err := d.openParent()
	if err != nil {
		return nil, err
	}
	defer parent.Close()
	if err := unix.Mkdirat(int(parent.Fd()), filepath.Base(string(d)), 0o700); err != nil && !errors.Is(err, unix.EEXIST) {
		return nil, &os.PathError{Op: "mkdir", Path: string(d), Err: err}
	}
	return d.openIn(parent)
}

// MakePrivate makes the paths in the directory safe to use. The caller holds the lock.
//
// A directory that others can write to is repaired, not refused: a careless
// chmod -R must not leave running pods without a server.
func (d Dir) MakePrivate() error {
	parent, err := d.openParent()
	if err != nil {
		return err
	}
	defer parent.Close()
	// The mode of a directory that this package did not name is not ours to change.
	if filepath.Ext(d.parent()) == rootSuffix {
		if _, err := closeToOthers(parent); err != nil {
			return err
		}
	}
	dir, err := d.openIn(parent)
	if err != nil {
		return err
	}
	defer dir.Close()
	wasOpen, err := closeToOthers(dir)
	if wasOpen {
		// Anybody may have planted these. Dial checks the socket for itself.
		removeEntries(dir, pidName, nextPidName, logName, locksName, mountsName, unwrittenName, crashesName)
	}
	return err
}

func closeToOthers(dir *os.File) (wasOpen bool, _ error) {
	info, err := dir.Stat()
	if err != nil || info.Mode()&0o022 == 0 {
		return false, err
	}
	return true, dir.Chmod(0o700)
}
