package proxy

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"net"
	"os"
	"path/filepath"
	"syscall"

	"github.com/coreos/go-systemd/v22/activation"
	"golang.org/x/sys/unix"
)

// ownerOnly is the socket's mode until containerd's is known.
const ownerOnly = 0o600

// Listen creates a socket at path. It replaces one that a dead process has left, and nothing else.
func Listen(ctx context.Context, path string) (*net.UnixListener, error) {
	// This also keeps "@name" from meaning an abstract socket, which anybody could connect to.
	path, err := filepath.Abs(path)
	if err != nil {
		return nil, err
	}
	if limit := len(unix.RawSockaddrUnix{}.Path) - 1; len(path) > limit {
		return nil, fmt.Errorf("%s is too long for a socket: the limit is %d bytes", path, limit)
	}
	if err := removeStale(ctx, path); err != nil {
		return nil, err
	}
	config := net.ListenConfig{Control: func(_, _ string, socket syscall.RawConn) (err error) {
		// Linux gives the file the mode that the socket has when it is bound.
		controlErr := socket.Control(func(fd uintptr) { err = unix.Fchmod(int(fd), ownerOnly) })
		return errors.Join(controlErr, err)
	}}
	listener, err := config.Listen(ctx, "unix", path)
	if err != nil {
		return nil, err
	}
	return listener.(*net.UnixListener), nil
}

func removeStale(ctx context.Context, path string) error {
	info, err := os.Lstat(path)
	switch {
	case errors.Is(err, fs.ErrNotExist):
		return nil
	case err != nil:
		return err
	case info.Mode().Type() != fs.ModeSocket:
		return fmt.Errorf("%s exists, and is not a socket", path)
	}
	conn, err := new(net.Dialer).DialContext(ctx, "unix", path)
	if err == nil {
		_ = conn.Close()
		return fmt.Errorf("another program is listening on %s", path)
	} else if !errors.Is(err, unix.ECONNREFUSED) {
		return err
	}
	return os.Remove(path)
}

// Inherit returns the socket that systemd has passed to this process.
func Inherit() (*net.UnixListener, error) {
	listeners, err := activation.Listeners()
	if err != nil {
		return nil, err
	}
	if len(listeners) != 1 {
		return nil, fmt.Errorf("systemd has passed %d sockets, not one", len(listeners))
	}
	listener, ok := listeners[0].(*net.UnixListener)
	if !ok || !filepath.IsAbs(listener.Addr().String()) {
		return nil, errors.New("systemd's socket is not a Unix socket with a path, so it cannot have containerd's permissions")
	}
	return listener, nil
}
