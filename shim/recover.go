package shim

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"sync/atomic"
	"time"

	"github.com/containerd/containerd/v2/defaults"
	"github.com/containerd/ttrpc"
	"golang.org/x/sys/unix"

	"github.com/sandboxshim/sandboxshim/internal/unixsock"
	"github.com/sandboxshim/sandboxshim/task"
)

// recoveredGroup names the keepers of recovered tasks. No task or pod can have it as its ID.
const recoveredGroup = "@recovered"

// recovery is the recover action, which sandboxctl recover runs. It is a process
// of its own because a read of a hung disk can keep a process from ever ending.
type recovery struct {
	address, ttrpcAddress, root string
	limit                       time.Duration
}

// run prints the number of tasks that it has put back, and each problem.
func (r recovery) run(ctx context.Context) error {
	if !filepath.IsAbs(r.address) || !filepath.IsAbs(r.root) {
		return errors.New("-address and -root must be absolute paths; this action is for sandboxctl recover")
	}
	ctx, cancel := context.WithTimeout(ctx, r.limit)
	defer cancel()
	if _, err := os.Stat(r.root); errors.Is(err, os.ErrNotExist) {
		fmt.Printf("nothing to recover: there is no %s\n", r.root)
		return nil
	}
	unlock, err := r.lock(ctx)
	if err != nil {
		return err
	}
	defer unlock()
	if databaseInUse(r.root) {
		fmt.Printf("nothing was done: a containerd with the root %s is already running, and recover must come before it\n", r.root)
		return nil
	}

	var problems atomic.Int64
	count, err := task.Recover(ctx, r.root, r, func(problem error) {
		problems.Add(1)
		fmt.Fprintln(os.Stderr, problem)
	})
	fmt.Printf("stopped tasks put back: %d\n", count)
	switch {
	case errors.Is(err, context.DeadlineExceeded):
		return fmt.Errorf("gave up after %v; other exits are only in the ledger: check the disk of %s, or raise --timeout", r.limit, r.root)
	case err == nil && problems.Load() > 0:
		return errors.New("some tasks could not be put back")
	}
	return err
}

// lock waits for any other recover of this containerd.
func (r recovery) lock(ctx context.Context) (unlock func(), _ error) {
	path := filepath.Dir(r.address)
	// With containerd's own mode. A keeper would close the directory to other users.
	if err := os.MkdirAll(path, 0o711); err != nil {
		return nil, err
	}
	dir, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	for errors.Is(unix.Flock(int(dir.Fd()), unix.LOCK_EX|unix.LOCK_NB), unix.EWOULDBLOCK) {
		if time.Sleep(10 * time.Millisecond); ctx.Err() != nil {
			_ = dir.Close()
			return nil, fmt.Errorf("gave up after %v: another process has locked %s", r.limit, path)
		}
	}
	return func() { _ = dir.Close() }, nil
}

// databaseInUse finds a containerd that is starting and does not listen yet, or that
// listens elsewhere. It locks its database before it loads any task.
func databaseInUse(root string) bool {
	db, err := os.Open(filepath.Join(root, "io.containerd.metadata.v1.bolt", "meta.db"))
	if err != nil {
		return false
	}
	defer db.Close()
	return errors.Is(unix.Flock(int(db.Fd()), unix.LOCK_SH|unix.LOCK_NB), unix.EWOULDBLOCK)
}

// Open starts or joins the keeper for a namespace's recovered tasks.
func (r recovery) Open(ctx context.Context, namespace string) (string, *ttrpc.Client, error) {
	if err := os.MkdirAll(defaults.DefaultStateDir, 0o711); err != nil {
		return "", nil, err
	}
	in := invocation{namespace: namespace, id: recoveredGroup, address: r.address}
	socket, listener, err := joinOrListen(ctx, socketPath(filepath.Join(defaults.DefaultStateDir, "s"), in))
	if err != nil {
		return "", nil, err
	}
	if listener != nil {
		defer listener.Close()
		if err := startKeeper(in, handshake{ttrpcAddress: r.ttrpcAddress}, "", os.DevNull, socket, listener); err != nil {
			_ = os.Remove(socket)
			return "", nil, err
		}
	}
	client, err := dialKeeper(socket)
	return socket, client, err
}

// Vacate removes a keeper's socket if nobody listens on it.
func (recovery) Vacate(socket string) { _ = unixsock.WithoutStale(socket, func() error { return nil }) }
