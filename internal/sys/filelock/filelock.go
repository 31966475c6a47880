// Package filelock takes advisory locks on open files. A lock belongs to the open
// file and not to the process, so it also excludes other goroutines, and a child
// can inherit it. The kernel releases it when the last descriptor is closed.
//
// The lock libraries open the file themselves and cannot lock a part of it, and the
// keeper links none.
package filelock

import (
	"errors"
	"os"

	"golang.org/x/sys/unix"
)

// ErrLocked is in the error of TryLock and TryLockByte when another has the lock.
const ErrLocked = unix.EWOULDBLOCK

// Mode says whether others may have the lock at the same time.
type Mode int

// The modes of a lock.
const (
	Shared    Mode = unix.LOCK_SH
	Exclusive Mode = unix.LOCK_EX
)

// Lock waits for the lock of a whole file or directory.
func Lock(f *os.File, mode Mode) error { return flock(f, int(mode)) }

// TryLock is Lock without the wait.
func TryLock(f *os.File, mode Mode) error { return flock(f, int(mode)|unix.LOCK_NB) }

// Unlock releases the lock at once. Closing the file may not, because a child
// shares every descriptor between fork and exec.
func Unlock(f *os.File) { _ = flock(f, unix.LOCK_UN) }

// LockPath waits for the exclusive lock of a file or directory that exists.
func LockPath(path string) (unlock func(), err error) {
	f, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	if err := Lock(f, Exclusive); err != nil {
		_ = f.Close()
		return nil, err
	}
	return func() {
		Unlock(f)
		_ = f.Close()
	}, nil
}

// LockByte waits for the exclusive lock of one byte of a file that is open for
// writing. The byte need not exist, so one empty file can hold any number of locks.
func LockByte(f *os.File, offset int64) error {
	return setByte(f, offset, unix.F_OFD_SETLKW, unix.F_WRLCK)
}

// TryLockByte is LockByte without the wait.
func TryLockByte(f *os.File, offset int64) error {
	return setByte(f, offset, unix.F_OFD_SETLK, unix.F_WRLCK)
}

// UnlockByte is Unlock for a byte.
func UnlockByte(f *os.File, offset int64) { _ = setByte(f, offset, unix.F_OFD_SETLK, unix.F_UNLCK) }

func flock(f *os.File, how int) error {
	return uninterrupted(f, func() error { return unix.Flock(int(f.Fd()), how) })
}

func setByte(f *os.File, offset int64, command int, kind int16) error {
	return uninterrupted(f, func() error {
		return unix.FcntlFlock(f.Fd(), command, &unix.Flock_t{Type: kind, Start: offset, Len: 1})
	})
}

func uninterrupted(f *os.File, call func() error) error {
	for {
		switch err := call(); {
		case err == nil:
			return nil
		case !errors.Is(err, unix.EINTR):
			return &os.PathError{Op: "lock", Path: f.Name(), Err: err}
		}
	}
}
