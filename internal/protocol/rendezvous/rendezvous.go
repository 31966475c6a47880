// Package rendezvous is where keepers and sandboxctl find the server.
//
// There is one server for each containerd address and mount namespace. Its
// directory is <address>.sandbox/<namespace inode>, and holds:
//
//	socket   where the server listens
//	pid      a symbolic link whose target is the server's pid; that needs no free block
//	log      the server's stderr
//	locks    a file on which the server takes locks
//	crashes  what the server notes to find the cause of a crash; see package crashlog
//
// The server holds a lock on the directory. Whoever gets the lock instead makes
// the socket, and starts a server that inherits both.
//
// A server that holds the lock and does not serve is killed. Any other such holder is left
// alone, and Replace puts a new directory, with a free lock, in the place of the locked one.
//
// The directory and its parent are used only if they belong to the caller and
// are not symbolic links, since containerd's socket may lie in a shared place.
package rendezvous

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/sandboxshim/sandboxshim/internal/sys/filelock"
	"github.com/sandboxshim/sandboxshim/internal/sys/unixsock"
)

// The descriptors that a server inherits.
const (
	LockFD     = 3
	ListenerFD = 4
)

// The entries of a server's directory.
const (
	socketName    = "socket"
	pidName       = "pid"
	nextPidName   = "pid.new"
	logName       = "log"
	locksName     = "locks"
	unwrittenName = "unwritten"
	mountsName    = "mounts"
	crashesName   = "crashes"
)

// rootSuffix turns containerd's address into the parent of its servers' directories.
const rootSuffix = ".sandbox"

// ErrClaimed reports that a server, or somebody who is starting one, holds the lock.
var ErrClaimed = errors.New("another process holds the server's lock")

// Dir is the directory of one server.
type Dir string

func root(address string) string { return address + rootSuffix }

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
	parent, err := openOwnDir(unix.AT_FDCWD, root(address), root(address))
	if errors.Is(err, os.ErrNotExist) {
		return nil, nil
	} else if err != nil {
		return nil, err
	}
	defer parent.Close()
	entries, err := parent.ReadDir(0)
	var dirs []Dir
	for _, e := range entries {
		dirs = append(dirs, Dir(filepath.Join(root(address), e.Name())))
	}
	return dirs, err
}

// Log returns the path of the server's stderr.
func (d Dir) Log() string { return d.join(logName) }

// Locks returns the path of the file on which the server takes locks.
func (d Dir) Locks() string { return d.join(locksName) }

// Mounts returns the path of the file in which disk workers note the mount of each ledger.
func (d Dir) Mounts() string { return d.join(mountsName) }

// Unwritten returns the path of the directory in which runs wait for the ledger. Vacate leaves it to the next server.
func (d Dir) Unwritten() string { return d.join(unwrittenName) }

// Crashes returns the path of the server's crash log.
func (d Dir) Crashes() string { return d.join(crashesName) }

func (d Dir) join(name string) string { return filepath.Join(string(d), name) }

func (d Dir) parent() string { return filepath.Dir(string(d)) }

// procPath names an open file. A path through it cannot be diverted, and is
// short enough for a socket, whose path may have only 107 bytes.
func procPath(f *os.File, name string) string {
	return filepath.Join("/proc/self/fd", strconv.Itoa(int(f.Fd())), name)
}

// OpenLog opens the server's log for appending, and creates it if need be.
func (d Dir) OpenLog() (*os.File, error) {
	dir, err := d.open()
	if err != nil {
		return nil, err
	}
	defer dir.Close()
	// Without O_NONBLOCK, opening a FIFO would wait for a reader.
	return openOwn(int(dir.Fd()), logName, d.Log(), unix.O_WRONLY|unix.O_APPEND|unix.O_CREAT|unix.O_NONBLOCK, unix.S_IFREG)
}

// Dial connects to the server.
func (d Dir) Dial() (*os.File, error) {
	dir, err := d.open()
	if err != nil {
		return nil, err
	}
	defer dir.Close()
	// A symbolic link in the socket's place is not followed. It refuses the
	// connection like a dead socket, and Claim replaces it.
	socket, err := os.OpenFile(procPath(dir, socketName), unix.O_PATH|unix.O_NOFOLLOW, 0)
	if err != nil {
		return nil, &os.PathError{Op: "connect", Path: d.join(socketName), Err: errors.Unwrap(err)}
	}
	defer socket.Close()
	conn, err := unixsock.Dial(procPath(socket, ""))
	if err != nil {
		return nil, &os.PathError{Op: "connect", Path: d.join(socketName), Err: errors.Unwrap(err)}
	}
	return conn, nil
}

// Claim takes the lock and makes the socket, for a new server to inherit.
func (d Dir) Claim() (lock, listener *os.File, err error) {
	if lock, err = d.create(); err != nil {
		return nil, nil, err
	}
	err = filelock.TryLock(lock, filelock.Exclusive)
	if errors.Is(err, filelock.ErrLocked) {
		err = ErrClaimed
	}
	if err == nil {
		err = d.MakePrivate()
	}
	if err == nil {
		_ = os.Remove(procPath(lock, socketName))
		// This fails if a departing server removed the directory that we locked.
		listener, err = unixsock.Listen(procPath(lock, socketName))
	}
	if err != nil {
		_ = lock.Close()
		return nil, nil, err
	}
	return lock, listener, nil
}

// Displaced returns why a keeper can no longer find the server that holds lock,
// or nil if it can. It opens nothing, so a shortage of descriptors misleads nobody.
func (d Dir) Displaced(lock *os.File) error {
	held, err := lock.Stat()
	if err != nil {
		return err
	}
	if dir, err := os.Stat(string(d)); err != nil || !os.SameFile(held, dir) {
		return fmt.Errorf("%s was removed or replaced", d)
	}
	if socket, err := os.Lstat(d.join(socketName)); err != nil || socket.Mode().Type() != os.ModeSocket {
		return fmt.Errorf("%s was removed or replaced", d.join(socketName))
	}
	return nil
}

// Announce names the server's process for Kill. It leaves no moment without a pid, which would say
// that the server has left. It writes through the lock, since the path may lead to another server's directory.
func Announce(lock *os.File, pid int) error { return announce(lock, strconv.Itoa(pid)) }

// AnnounceSuccessor names the process to which a server is about to hand over, and
// which has the lock and the socket already. It is the one to kill if the server dies first.
func AnnounceSuccessor(lock *os.File, pid int) error {
	return announce(lock, successorMark+strconv.Itoa(pid))
}

// successorMark goes before a successor's pid. Keepers of earlier releases take it for a plus sign, and still read the pid.
const successorMark = "+"

func announce(dir *os.File, target string) error {
	next := procPath(dir, nextPidName)
	_ = os.Remove(next)
	if err := os.Symlink(target, next); err != nil {
		return err
	}
	return os.Rename(next, procPath(dir, pidName))
}

// Pid returns the pid that was last announced.
func (d Dir) Pid() (int, error) {
	pid, _, err := d.Announced()
	return pid, err
}

// Announced is Pid, and also reports whether that is a successor which has yet to take over.
func (d Dir) Announced() (pid int, isSuccessor bool, _ error) {
	dir, err := d.open()
	if err != nil {
		return 0, false, err
	}
	defer dir.Close()
	target, err := os.Readlink(procPath(dir, pidName))
	if err != nil {
		return 0, false, err
	}
	pid, err = strconv.Atoi(target)
	return pid, strings.HasPrefix(target, successorMark), err
}

// Kill kills process pid if it is this directory's server, and the children that may have its descriptors.
func (d Dir) Kill(pid int) error {
	pidfd, err := unix.PidfdOpen(pid, 0)
	if err != nil {
		return fmt.Errorf("open process %d: %w", pid, err)
	}
	defer unix.Close(pidfd)
	// The pid may have been reused, but only a server has the lock in that place.
	held, heldErr := os.Stat(fmt.Sprintf("/proc/%d/fd/%d", pid, LockFD))
	dir, dirErr := os.Lstat(string(d))
	if heldErr != nil || dirErr != nil || !os.SameFile(held, dir) {
		return fmt.Errorf("process %d is not the server of %s", pid, d)
	}
	_ = unix.Kill(-pid, unix.SIGKILL) // A server leads its process group, which its disk worker leaves.
	return unix.PidfdSendSignal(pidfd, unix.SIGKILL, nil, 0)
}

// Vacate removes the directory for a departing server. A log with something in
// it stays, for whoever looks into a crash.
func (d Dir) Vacate() {
	dir, err := d.open()
	if err != nil {
		return
	}
	defer dir.Close()
	removeEntries(dir, socketName, pidName, nextPidName, locksName, mountsName, crashesName)
	if log, err := os.Lstat(procPath(dir, logName)); err == nil && log.Size() == 0 {
		removeEntries(dir, logName)
	}
	_ = unix.Rmdir(string(d))
	_ = unix.Rmdir(d.parent())
}

func removeEntries(dir *os.File, names ...string) {
	for _, name := range names {
		_ = os.RemoveAll(procPath(dir, name))
	}
}
