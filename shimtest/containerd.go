package shimtest

import (
	"context"
	"errors"
	"fmt"
	"os"
	"syscall"
	"time"

	"github.com/sandboxshim/sandboxshim/internal/testnode"
)

// A daemon is one run of containerd.
type daemon struct {
	process *os.Process
	exited  chan struct{}
}

func (d *daemon) kill() {
	_ = d.process.Kill()
	<-d.exited
}

// config has version 2, which containerd 1.7 and 2.x all read.
func (n *Node) config(options Options) string {
	disabled := `"io.containerd.internal.v1.opt"`
	if !options.CRI {
		disabled += `, "io.containerd.grpc.v1.cri", "io.containerd.cri.v1.images", "io.containerd.cri.v1.runtime", "io.containerd.nri.v1.nri"`
	}
	return fmt.Sprintf(`version = 2
root = %q
state = %q
imports = []
disabled_plugins = [%s]

[grpc]
address = %q

%s
`, n.Root(), testnode.StateDir, disabled, n.Address(), options.Config)
}

// StartContainerd returns once containerd serves. ctx limits only the wait, not the daemon's life.
func (n *Node) StartContainerd(ctx context.Context) error {
	if n.daemon.Load() != nil {
		return errors.New("containerd is running already")
	}
	log, err := os.OpenFile(n.files.ContainerdLog(), os.O_WRONLY|os.O_APPEND|os.O_CREATE, 0o644)
	if err != nil {
		return err
	}
	defer log.Close()
	cmd := n.Command(context.Background(), n.Containerd[0], n.Containerd[1:]...)
	cmd.Stdout, cmd.Stderr = log, log
	cmd.SysProcAttr = &syscall.SysProcAttr{Setsid: true}
	if err := cmd.Start(); err != nil {
		return err
	}

	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	d := &daemon{process: cmd.Process, exited: make(chan struct{})}
	go func() {
		_ = cmd.Wait()
		cancel(errors.New(cmd.ProcessState.String()))
		close(d.exited)
	}()
	if err := poll(ctx, func() bool {
		serving, _ := n.Client.IsServing(ctx)
		return serving
	}); err != nil {
		d.kill()
		return fmt.Errorf("containerd did not come up: %w\n%s", err, testnode.Tail(log.Name()))
	}
	n.daemon.Store(d)
	return nil
}

// StopContainerd sends containerd the signal, normally SIGTERM or SIGKILL, and waits until
// it is gone. Containers go on running. If ctx ends first, it kills containerd and fails.
func (n *Node) StopContainerd(ctx context.Context, signal syscall.Signal) error {
	d := n.daemon.Swap(nil)
	if d == nil {
		return errors.New("containerd is not running")
	}
	if err := d.process.Signal(signal); err != nil {
		return fmt.Errorf("signal containerd: %w", err)
	}
	select {
	case <-d.exited:
		return nil
	case <-ctx.Done():
		d.kill()
		return fmt.Errorf("containerd did not end on signal %d: %w", signal, context.Cause(ctx))
	}
}

func poll(ctx context.Context, condition func() bool) error {
	for !condition() {
		select {
		case <-ctx.Done():
			return context.Cause(ctx)
		case <-time.After(10 * time.Millisecond):
		}
	}
	return nil
}
