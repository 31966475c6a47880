package proxy

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/peer"
	"google.golang.org/grpc/status"
)

const (
	// followInterval is how long a user whom containerd's socket has just admitted may have to wait for ours.
	followInterval = time.Second
	aclAttribute   = "system.posix_acl_access"
	// maxAttributeSize is Linux's XATTR_SIZE_MAX.
	maxAttributeSize = 64 << 10
)

// A gate admits to the proxy those whom containerd's socket admits, in two ways.
// The proxy's socket has a copy of that one's permissions, which also holds while
// containerd is away. And each call is checked against the original, because the
// copy lags, and says nothing of the directories on the way to it.
type gate struct {
	containerd string
	// socket pins the proxy's socket file, so that nothing else at its path is ever changed.
	socket *os.File
	copied permissions
}

type permissions struct {
	uid, gid uint32
	mode     fs.FileMode
	acl      string
}

func newGate(socketPath, containerd string) (*gate, error) {
	socket, err := os.OpenFile(socketPath, unix.O_PATH|unix.O_NOFOLLOW, 0)
	if err != nil {
		return nil, err
	}
	g := &gate{containerd: containerd, socket: socket}
	if err := g.copyPermissions(); err != nil {
		g.close()
		return nil, err
	}
	return g, nil
}

func (g *gate) close() { _ = g.socket.Close() }

// follow keeps the copy up to date until ctx ends. A failure does not stop the
// proxy, since that would fail every Wait, and calls are still checked.
func (g *gate) follow(ctx context.Context, warn func(error)) {
	failing := false
	for ticks := time.Tick(followInterval); ; {
		select {
		case <-ctx.Done():
			return
		case <-ticks:
		}
		err := g.copyPermissions()
		if err != nil && !failing {
			warn(err)
		}
		failing = err != nil
	}
}

func (g *gate) copyPermissions() error {
	original, err := os.OpenFile(g.containerd, unix.O_PATH, 0)
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	} else if err != nil {
		return fmt.Errorf("containerd's socket: %w", err)
	}
	defer original.Close()
	theirs, theirErr := original.Stat()
	ours, ourErr := g.socket.Stat()
	switch {
	case theirErr != nil || ourErr != nil:
		return errors.Join(theirErr, ourErr)
	case theirs.Mode().Type() != fs.ModeSocket:
		return fmt.Errorf("containerd's address, %s, is not a socket", g.containerd)
	case ours.Mode().Type() != fs.ModeSocket:
		return fmt.Errorf("%s is no longer a socket", g.socket.Name())
	case os.SameFile(theirs, ours):
		return fmt.Errorf("%s is the proxy's own socket: give containerd's with --address", g.containerd)
	}
	acl, err := readACL(original)
	if err != nil {
		return fmt.Errorf("read the ACL of %s: %w", g.containerd, err)
	}
	owner := theirs.Sys().(*syscall.Stat_t)
	wanted := permissions{owner.Uid, owner.Gid, theirs.Mode(), acl}
	if wanted != g.copied {
		if err := wanted.apply(g.socket); err != nil {
			g.copied = permissions{}
			return fmt.Errorf("give %s the permissions of %s (run the proxy as containerd's user): %w", g.socket.Name(), g.containerd, err)
		}
		g.copied = wanted
	}
	return nil
}

// pathOf names a file that was opened with O_PATH, since few calls take such a descriptor.
func pathOf(file *os.File) string { return fmt.Sprint("/proc/self/fd/", file.Fd()) }

func readACL(file *os.File) (string, error) {
	acl := make([]byte, maxAttributeSize)
	size, err := unix.Getxattr(pathOf(file), aclAttribute, acl)
	if err != nil {
		return "", ignoreNoACL(err)
	}
	return string(acl[:size]), nil
}

func ignoreNoACL(err error) error {
	if errors.Is(err, unix.ENODATA) || errors.Is(err, unix.EOPNOTSUPP) {
		return nil
	}
	return err
}

// apply gives file these permissions. It narrows the mode first, so that the new
// group never has the rights of the old.
func (p permissions) apply(file *os.File) error {
	path := pathOf(file)
	if err := errors.Join(
		os.Chmod(path, ownerOnly),
		ignoreNoACL(unix.Removexattr(path, aclAttribute)),
		os.Chown(path, int(p.uid), int(p.gid)),
	); err != nil {
		return err
	}
	if p.acl != "" {
		// An ACL includes the mode.
		return unix.Setxattr(path, aclAttribute, []byte(p.acl), 0)
	}
	return os.Chmod(path, p.mode)
}

// intercept checks each call as it arrives.
func (g *gate) intercept(server any, call grpc.ServerStream, _ *grpc.StreamServerInfo, handle grpc.StreamHandler) error {
	if err := g.admit(call.Context()); err != nil {
		return err
	}
	return handle(server, call)
}

// admit refuses the call that ctx belongs to if its user could not connect to containerd.
func (g *gate) admit(ctx context.Context) error {
	from, _ := peer.FromContext(ctx)
	caller := from.Addr.(user)
	// Root and the proxy's own user have the proxy's rights already.
	if caller.uid == 0 || int(caller.uid) == os.Geteuid() {
		return nil
	}
	if err := caller.do(g.reachContainerd); err != nil {
		return status.Errorf(codes.PermissionDenied, "sandboxctl proxy: %s may not use %s: %v", caller, g.containerd, err)
	}
	return nil
}

func (g *gate) reachContainerd() error {
	err := unix.Faccessat2(unix.AT_FDCWD, g.containerd, unix.W_OK, unix.AT_EACCESS)
	if !errors.Is(err, unix.ENOENT) {
		return err
	}
	// containerd removes its socket when it stops. Ours has its last permissions,
	// which may be narrower than when the caller connected.
	if err := unix.Faccessat2(unix.AT_FDCWD, filepath.Dir(g.containerd), unix.X_OK, unix.AT_EACCESS); err != nil {
		return err
	}
	return unix.Faccessat2(int(g.socket.Fd()), "", unix.W_OK, unix.AT_EACCESS|unix.AT_EMPTY_PATH)
}
