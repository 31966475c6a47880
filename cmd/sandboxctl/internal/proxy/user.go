package proxy

import (
	"errors"
	"fmt"
	"net"
	"runtime"
	"unsafe"

	"golang.org/x/sys/unix"
)

// A user is who has connected, as the kernel tells it. It serves as the
// connection's remote address, which is how it reaches a gRPC handler.
type user struct {
	uid, gid uint32
	groups   []int
}

func (user) Network() string  { return "unix" }
func (u user) String() string { return fmt.Sprint("user ", u.uid) }

// do calls f with the user's rights to files, on a thread that is then discarded.
func (u user) do(f func() error) error {
	result := make(chan error, 1)
	go func() {
		runtime.LockOSThread()
		if unix.Gettid() == unix.Getpid() {
			// The main thread cannot be discarded. While it is held, the next try gets another.
			defer runtime.UnlockOSThread()
			result <- u.do(f)
			return
		}
		err := u.become()
		if err == nil {
			err = f()
		}
		result <- err
	}()
	return <-result
}

// become changes only the calling thread, unlike the calls of package syscall.
func (u user) become() error {
	if err := unix.Setgroups(u.groups); err != nil {
		return fmt.Errorf("only a proxy that runs as root can check other users: %w", err)
	}
	// These two never fail. A second call tells whether the first has worked.
	var uid, gid int
	for range 2 {
		gid, _ = unix.SetfsgidRetGid(int(u.gid))
		uid, _ = unix.SetfsuidRetUid(int(u.uid))
	}
	if uid != int(u.uid) || gid != int(u.gid) {
		return errors.New("the proxy cannot take on that user's rights to check them")
	}
	return nil
}

// A peerListener gives each connection its user.
type peerListener struct{ *net.UnixListener }

type peerConn struct {
	net.Conn
	user user
}

func (c peerConn) RemoteAddr() net.Addr { return c.user }

func (l peerListener) Accept() (net.Conn, error) {
	for {
		conn, err := l.AcceptUnix()
		if err != nil {
			return nil, err
		}
		if u, err := userOf(conn); err == nil {
			return peerConn{conn, u}, nil
		}
		_ = conn.Close()
	}
}

func userOf(conn *net.UnixConn) (u user, err error) {
	socket, err := conn.SyscallConn()
	if err != nil {
		return u, err
	}
	controlErr := socket.Control(func(fd uintptr) {
		var credentials *unix.Ucred
		if credentials, err = unix.GetsockoptUcred(int(fd), unix.SOL_SOCKET, unix.SO_PEERCRED); err == nil {
			u.uid, u.gid = credentials.Uid, credentials.Gid
			u.groups, err = peerGroups(fd)
		}
	})
	return u, errors.Join(controlErr, err)
}

// peerGroups reads SO_PEERGROUPS, for which package unix has no function.
func peerGroups(fd uintptr) ([]int, error) {
	const gidSize = 4
	for size := uint32(64 * gidSize); ; {
		gids := make([]uint32, size/gidSize)
		_, _, errno := unix.Syscall6(unix.SYS_GETSOCKOPT, fd, unix.SOL_SOCKET, unix.SO_PEERGROUPS,
			uintptr(unsafe.Pointer(&gids[0])), uintptr(unsafe.Pointer(&size)), 0)
		if errno == unix.ERANGE {
			continue // The kernel has set size to what it needs.
		} else if errno != 0 {
			return nil, errno
		}
		groups := make([]int, size/gidSize)
		for i := range groups {
			groups[i] = int(gids[i])
		}
		return groups, nil
	}
}
