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

	"github.com/sandboxshim/sandboxshim/internal/unixsock"
	"github.com/sandboxshim/sandboxshim/internal/version"
	"github.com/sandboxshim/sandboxshim/internal/wire"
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

// joinOrListen returns the socket of the pod's keeper. If there is no keeper, it
// also returns a listener for a new one.
func joinOrListen(ctx context.Context, path string) (string, *os.File, error) {
	ctx, cancel := context.WithTimeout(ctx, joinLimit)
	defer cancel()
	if err := makeSocketDir(filepath.Dir(path)); err != nil {
		return "", nil, err
	}
	for {
		listener, err := listenIfVacant(path)
		if !errors.Is(err, unix.EADDRINUSE) {
			return path, listener, err
		}
		switch err = join(ctx, path); {
		case err == nil:
			return path, nil, nil
		case status.Code(err) == codes.Unimplemented:
			// Another runtime's shim has the pod. Joining it would lose our promises.
			path = hashedPath(filepath.Dir(path), path+version.RuntimeName)
		case errors.Is(err, os.ErrPermission):
			return "", nil, fmt.Errorf("the pod's socket is not ours: %w", err)
		case ctx.Err() != nil:
			return "", nil, fmt.Errorf("the keeper at %s does not answer: %w", path, err)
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

// listenIfVacant fails with EADDRINUSE if the socket is live, and replaces a stale one.
func listenIfVacant(path string) (listener *os.File, err error) {
	err = unixsock.WithoutStale(path, func() error {
		listener, err = unixsock.Listen(path)
		return err
	})
	return listener, err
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
