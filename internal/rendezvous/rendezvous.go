// Package rendezvous is where keepers and sandboxctl find the server.
//
// There is one server for each containerd address and mount namespace. Its
// directory is <address>.sandbox/<namespace inode>, and holds:
//
//	socket  where the server listens
//	pid     a symbolic link whose target is the server's pid; that needs no free block
//	log     the server's stderr
//
// The server holds a lock on the directory. Whoever gets the lock instead makes
// the socket, and starts a server that inherits both.
package rendezvous

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strconv"

	"golang.org/x/sys/unix"

	"github.com/sandboxshim/sandboxshim/internal/unixsock"
)

// The descriptors that a server inherits.
const (
	LockFD     = 3
	ListenerFD = 4
)

// ErrClaimed reports that a server, or somebody who is starting one, holds the lock.
var ErrClaimed = errors.New("another process holds the server's lock")

// Dir is the directory of one server.
type Dir string

func root(address string) string { return address + ".sandbox" }

// For returns the directory of the server for a containerd address and the
// caller's mount namespace.
func For(address string) (Dir, error) {
	var ns unix.Stat_t
	if err := unix.Stat("/proc/self/ns/mnt", &ns); err != nil {
		return "", fmt.Errorf("identify the mount namespace: %w", err)
	}
	return Dir(filepath.Join(root(address), strconv.FormatUint(ns.Ino, 10))), nil
}

// All returns the server directories of a containerd address, live or not.
func All(address string) ([]Dir, error) {
	entries, err := os.ReadDir(root(address))
	if errors.Is(err, os.ErrNotExist) {
		return nil, nil
	}
	var dirs []Dir
	for _, e := range entries {
		dirs = append(dirs, Dir(filepath.Join(root(address), e.Name())))
	}
	return dirs, err
}

// Log returns the path of the server's stderr.
func (d Dir) Log() string { return string(d) + "/log" }

func (d Dir) pidLink() string { return string(d) + "/pid" }

func (d Dir) nextPidLink() string { return d.pidLink() + ".new" }

// socketIn names the socket through its open directory, since a socket's path
// may be only 107 bytes long.
func socketIn(dir *os.File) string {
	return "/proc/self/fd/" + strconv.Itoa(int(dir.Fd())) + "/socket"
}

// Dial connects to the server.
func (d Dir) Dial() (*os.File, error) {
	dir, err := os.Open(string(d))
	if err != nil {
		return nil, err
	}
	defer dir.Close()
	conn, err := unixsock.Dial(socketIn(dir))
	if err != nil {
		return nil, &os.PathError{Op: "connect", Path: string(d) + "/socket", Err: errors.Unwrap(err)}
	}
	return conn, nil
}

// Claim takes the lock and makes the socket, for a new server to inherit.
func (d Dir) Claim() (lock, listener *os.File, err error) {
	if err := os.MkdirAll(string(d), 0o700); err != nil {
		return nil, nil, err
	}
	if lock, err = os.Open(string(d)); err != nil {
		return nil, nil, err
	}
	err = unix.Flock(int(lock.Fd()), unix.LOCK_EX|unix.LOCK_NB)
	if errors.Is(err, unix.EWOULDBLOCK) {
		err = ErrClaimed
	}
	if err == nil {
		_ = unix.Unlink(socketIn(lock))
		// This fails if a departing server removed the directory that we locked.
		listener, err = unixsock.Listen(socketIn(lock))
	}
	if err != nil {
		_ = lock.Close()
		return nil, nil, err
	}
	return lock, listener, nil
}

// Announce names the server's process for Kill. It leaves no moment without a
// pid, which would say that the server has left.
func (d Dir) Announce(pid int) error {
	_ = os.Remove(d.nextPidLink())
	if err := os.Symlink(strconv.Itoa(pid), d.nextPidLink()); err != nil {
		return err
	}
	return os.Rename(d.nextPidLink(), d.pidLink())
}

// Pid returns the pid that was last announced.
func (d Dir) Pid() (int, error) {
	target, err := os.Readlink(d.pidLink())
	if err != nil {
		return 0, err
	}
	return strconv.Atoi(target)
}

// Kill kills process pid if it is this directory's server.
func (d Dir) Kill(pid int) error {
	pidfd, err := unix.PidfdOpen(pid, 0)
	if err != nil {
		return fmt.Errorf("open process %d: %w", pid, err)
	}
	defer unix.Close(pidfd)
	// The pid may have been reused, but only a server has the lock in that place.
	held, heldErr := os.Stat(fmt.Sprintf("/proc/%d/fd/%d", pid, LockFD))
	dir, dirErr := os.Stat(string(d))
	if heldErr != nil || dirErr != nil || !os.SameFile(held, dir) {
		return fmt.Errorf("process %d is not the server of %s", pid, d)
	}
	return unix.PidfdSendSignal(pidfd, unix.SIGKILL, nil, 0)
}

// Vacate removes the directory for a departing server. A log with something in
// it stays, for whoever looks into a crash.
func (d Dir) Vacate() {
	_ = os.Remove(string(d) + "/socket")
	_ = os.Remove(d.pidLink())
	_ = os.Remove(d.nextPidLink())
	if log, err := os.Stat(d.Log()); err == nil && log.Size() == 0 {
		_ = os.Remove(d.Log())
	}
	_ = os.Remove(string(d))
	_ = os.Remove(filepath.Dir(string(d)))
}
