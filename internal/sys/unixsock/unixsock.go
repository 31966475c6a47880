// Package unixsock opens Unix stream sockets that serve one user only. It does
// without package net, which the keeper does not link.
package unixsock

import (
	"errors"
	"fmt"
	"os"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
)

const (
	flags = unix.SOCK_NONBLOCK | unix.SOCK_CLOEXEC
	// The kernel lowers this to net.core.somaxconn.
	backlog = 65535
	// acceptRetry is the pause after a shortage of descriptors or memory.
	acceptRetry = 100 * time.Millisecond
)

// Listen creates a socket at path with mode 0600.
func Listen(path string) (*os.File, error) {
	socket, err := Unbound(path)
	if err != nil {
		return nil, err
	}
	if err := ListenOn(socket, path); err != nil {
		_ = socket.Close()
		return nil, err
	}
	return socket, nil
}

// Unbound is the first half of Listen, which makes no file.
func Unbound(path string) (*os.File, error) {
	// bind gives the file the socket's mode, so there is no moment with a wider one.
	return open("listen", path, func(fd int) error { return unix.Fchmod(fd, 0o600) })
}

// ListenOn is the second half.
func ListenOn(socket *os.File, path string) (err error) {
	Control(socket, func(fd int) {
		if err = unix.Bind(fd, &unix.SockaddrUnix{Name: path}); err == nil {
			err = unix.Listen(fd, backlog)
		}
	})
	if err != nil {
		return &os.PathError{Op: "listen", Path: path, Err: err}
	}
	return nil
}

// Dial connects to the socket at path, if it belongs to this user. It does not
// wait for the listener to accept.
func Dial(path string) (*os.File, error) {
	return open("connect", path, func(fd int) error {
		if err := unix.Connect(fd, &unix.SockaddrUnix{Name: path}); err != nil {
			return err
		}
		_, err := peer(fd)
		return err
	})
}

// IsDead reports whether an error of Dial means that nobody listens.
func IsDead(err error) bool {
	return errors.Is(err, unix.ECONNREFUSED) || errors.Is(err, unix.ENOENT)
}

// Inherit adopts a socket that the parent process passed as descriptor fd.
func Inherit(fd int) (*os.File, error) {
	if err := unix.SetNonblock(fd, true); err != nil {
		return nil, fmt.Errorf("inherit a socket as descriptor %d: %w", fd, err)
	}
	unix.CloseOnExec(fd)
	return os.NewFile(uintptr(fd), "listener"), nil
}

// Accept returns the next connection from this user, and the peer's pid. It
// fails only when the listener is closed or its deadline passes.
func Accept(listener *os.File) (*os.File, int, error) {
	raw, err := listener.SyscallConn()
	if err != nil {
		return nil, 0, err
	}
	for {
		var fd int
		var acceptErr error
		if err := raw.Read(func(l uintptr) bool {
			fd, _, acceptErr = unix.Accept4(int(l), flags)
			return !errors.Is(acceptErr, unix.EAGAIN)
		}); err != nil {
			return nil, 0, err
		}
		if acceptErr != nil {
			time.Sleep(acceptRetry)
			continue
		}
		if pid, err := peer(fd); err == nil {
			return os.NewFile(uintptr(fd), "connection"), pid, nil
		}
		_ = unix.Close(fd)
	}
}

// Credentials returns those of the process at the other end of a socket. Its pid
// is 0 if that process is in another pid namespace.
func Credentials(socket syscall.Conn) (peer *unix.Ucred, err error) {
	raw, err := socket.SyscallConn()
	if err != nil {
		return nil, err
	}
	controlErr := raw.Control(func(fd uintptr) {
		peer, err = unix.GetsockoptUcred(int(fd), unix.SOL_SOCKET, unix.SO_PEERCRED)
	})
	return peer, errors.Join(controlErr, err)
}

// Descriptor returns the number of an open file. Unlike File.Fd it never
// changes the blocking mode, which every copy of the descriptor shares.
func Descriptor(f *os.File) uintptr {
	number := -1
	Control(f, func(fd int) { number = fd })
	return uintptr(number)
}

// Control calls use with f's descriptor, unless f is closed.
func Control(f *os.File, use func(fd int)) {
	if raw, err := f.SyscallConn(); err == nil {
		_ = raw.Control(func(fd uintptr) { use(int(fd)) })
	}
}

func open(op, path string, prepare func(fd int) error) (*os.File, error) {
	fd, err := unix.Socket(unix.AF_UNIX, unix.SOCK_STREAM|flags, 0)
	if err == nil {
		if err = prepare(fd); err == nil {
			return os.NewFile(uintptr(fd), path), nil
		}
		_ = unix.Close(fd)
	}
	return nil, &os.PathError{Op: op, Path: path, Err: err}
}

func peer(fd int) (pid int, err error) {
	cred, err := unix.GetsockoptUcred(fd, unix.SOL_SOCKET, unix.SO_PEERCRED)
	if err != nil {
		return 0, err
	}
	if int(cred.Uid) != os.Geteuid() {
		return 0, fmt.Errorf("the peer is user %d: %w", cred.Uid, os.ErrPermission)
	}
	return int(cred.Pid), nil
}
