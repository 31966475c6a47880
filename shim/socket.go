package shim

import (
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"net"
	"os"
	"path/filepath"
	"time"

	"github.com/containerd/ttrpc"
	"golang.org/x/sys/unix"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/types/known/emptypb"

	"github.com/sandboxshim/sandboxshim/internal/build/version"
	"github.com/sandboxshim/sandboxshim/internal/protocol/wire"
	"github.com/sandboxshim/sandboxshim/internal/sys/unixsock"
)

// joinLimit is how long a running keeper may take to answer.
const joinLimit = 10 * time.Second

// socketPath names a pod's socket as containerd's tools expect. The package
// that they do it with would slow every start of this program.
func socketPath(dir string, in invocation) string {
	return hashedPath(dir, filepath.Join(in.address, in.namespace, in.id))
}

func hashedPath(dir, name string) string {
	return filepath.Join(dir, fmt.Sprintf("%x", sha256.Sum256([]byte(name))))
}

// A keeperStart starts a keeper with a socket that is not yet bound. Its stdin ends when that is done, or never will be.
type keeperStart func(path string, socket, stdin *os.File) error

// joinOrStart returns the socket of the pod's keeper, which it starts if there is none.
func joinOrStart(ctx context.Context, path string, start keeperStart) (string, error) {
	ctx, cancel := context.WithTimeout(ctx, joinLimit)
	defer cancel()
	if err := makeSocketDir(filepath.Dir(path)); err != nil {
		return "", err
	}
	for {
		err := startIfVacant(path, start)
		if !errors.Is(err, unix.EADDRINUSE) {
			return path, err
		}
		switch err = join(ctx, path); {
		case err == nil:
			return path, nil
		case status.Code(err) == codes.Unimplemented:
			// Another runtime's shim has the pod. Joining it would lose our promises.
			path = hashedPath(filepath.Dir(path), path+version.RuntimeName)
		case errors.Is(err, os.ErrPermission):
			return "", fmt.Errorf("the pod's socket is not ours: %w", err)
		case ctx.Err() != nil:
			return "", fmt.Errorf("the keeper at %s does not answer: %w", path, err)
		default: // it was leaving
			time.Sleep(time.Millisecond)
		}
	}
}

// makeSocketDir refuses a directory in which another user could replace a
// keeper's socket with one of their own, and so answer containerd in its place.
func makeSocketDir(path string) error {
	if err := os.MkdirAll(path, 0o700); err != nil {
		return err
	}
	var dir unix.Stat_t
	switch err := unix.Stat(path, &dir); {
	case err != nil:
		return &os.PathError{Op: "stat", Path: path, Err: err}
	case dir.Uid != 0 && int(dir.Uid) != os.Geteuid():
		return fmt.Errorf("the directory for shim sockets, %s, belongs to user %d: give it to containerd's user", path, dir.Uid)
	case dir.Mode&unix.S_IWOTH != 0 && dir.Mode&unix.S_ISVTX == 0:
		return fmt.Errorf("every user may replace the shim sockets in %s: run chmod o-w on it", path)
	}
	return nil
}

// startIfVacant fails with EADDRINUSE if the path is taken. It makes the socket file only once there is
// a keeper to remove it, since containerd may kill this command at any moment and clean up nothing.
func startIfVacant(path string, start keeperStart) error {
	unixsock.RemoveStale(path)
	if _, err := os.Lstat(path); err == nil {
		return unix.EADDRINUSE
	}
	stdin, binding, err := os.Pipe()
	if err != nil {
		return err
	}
	defer stdin.Close()
	defer binding.Close()
	socket, err := unixsock.Unbound(path)
	if err != nil {
		return err
	}
	defer socket.Close()
	// All pods share the lock of WithoutStale, so the keeper starts outside it. If another gets the path first, this one leaves.
	if err := start(path, socket, stdin); err != nil {
		return err
	}
	return unixsock.WithoutStale(path, func() error { return unixsock.ListenOn(socket, path) })
}

func join(ctx context.Context, path string) error {
	client, err := dialKeeper(path)
	if err != nil {
		return err
	}
	defer client.Close()
	return client.Call(ctx, wire.KeeperService, wire.MethodJoin, &emptypb.Empty{}, &emptypb.Empty{})
}

// dialKeeper connects to a socket that a process of this user listens on.
func dialKeeper(path string) (*ttrpc.Client, error) {
	socket, err := unixsock.Dial(path)
	if err != nil {
		return nil, err
	}
	defer socket.Close()
	conn, err := net.FileConn(socket)
	if err != nil {
		return nil, err
	}
	return ttrpc.NewClient(conn), nil
}
