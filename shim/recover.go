package shim

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/signal"
	"path/filepath"
	"sync/atomic"
	"time"

	"github.com/containerd/containerd/v2/defaults"
	"github.com/containerd/ttrpc"
	"golang.org/x/sys/unix"

	"github.com/sandboxshim/sandboxshim/internal/sys/filelock"
	"github.com/sandboxshim/sandboxshim/internal/sys/unixsock"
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
	// A signal must not end the process while it has containerd's lock, since a stuck thread would keep that.
	ctx, stop := signal.NotifyContext(ctx, unix.SIGTERM, unix.SIGINT, unix.SIGHUP, unix.SIGPIPE)
	defer stop()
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

	var failed atomic.Bool
	count, err := task.Recover(ctx, r.root, r, func(problem error) {
		failed.CompareAndSwap(false, !errors.Is(problem, task.ErrPassedOver))
		fmt.Fprintln(os.Stderr, problem)
	})
	if errors.Is(err, task.ErrContainerdRuns) {
		fmt.Printf("nothing was done: a containerd with the root %s is already running, and recover must come before it\n", r.root)
		return nil
	}
	fmt.Printf("stopped tasks put back: %d\n", count)
	switch {
	case errors.Is(err, context.DeadlineExceeded):
		return fmt.Errorf("gave up after %v; other exits are only in the ledger: check the disk of %s, or raise --timeout", r.limit, r.root)
	case err == nil && failed.Load():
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
	for errors.Is(filelock.TryLock(dir, filelock.Exclusive), filelock.ErrLocked) {
		if time.Sleep(10 * time.Millisecond); ctx.Err() != nil {
			_ = dir.Close()
			return nil, fmt.Errorf("gave up after %v: another process has locked %s", r.limit, path)
		}
	}
	return func() {
		filelock.Unlock(dir)
		_ = dir.Close()
	}, nil
}

// Open starts or joins the keeper for a namespace's recovered tasks.
func (r recovery) Open(ctx context.Context, namespace string) (string, *ttrpc.Client, error) {
	if err := os.MkdirAll(defaults.DefaultStateDir, 0o711); err != nil {
		return "", nil, err
	}
	in := invocation{namespace: namespace, id: recoveredGroup, address: r.address}
	socket, err := joinOrStart(ctx, socketPath(filepath.Join(defaults.DefaultStateDir, "s"), in), func(socket string, listener, stdin *os.File) error {
		return startKeeper(in, handshake{ttrpcAddress: r.ttrpcAddress}, "", os.DevNull, socket, listener, stdin)
	})
	if err != nil {
		return "", nil, err
	}
	client, err := dialKeeper(socket)
	return socket, client, err
}

// Vacate removes a keeper's socket if nobody listens on it.
func (recovery) Vacate(socket string) { unixsock.RemoveStale(socket) }
