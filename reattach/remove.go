package reattach

import (
	"context"
	"errors"
	"fmt"
	"os"
	"syscall"
	"time"

	"github.com/containerd/containerd/v2/pkg/cio"
	"github.com/containerd/containerd/v2/pkg/namespaces"
	"github.com/containerd/errdefs"
)

// WaitAndRemove waits for the run's exit, then for the end of the output of
// Run.Task, and only then deletes the task, the container and its snapshot. It closes
// the IO of Run.Task. If there is none, it removes the task's FIFOs, as ctr task delete does.
//
// If Wait fails, nothing is deleted and the Exit is zero. Otherwise the Exit is
// valid even with an error. Output that has not ended after Options.DrainTimeout
// does not prevent the removal, but yields ErrNotDrained. A container that has
// been started again is left alone, with errdefs.ErrFailedPrecondition.
func (r *Run) WaitAndRemove(ctx context.Context) (Exit, error) {
	if r.execID != "" {
		return Exit{}, fmt.Errorf("remove exec %s: only a container's run can be removed: %w", r.execID, errdefs.ErrInvalidArgument)
	}
	exit, err := r.Wait(ctx)
	if err != nil {
		return Exit{}, err
	}
	ctx = namespaces.WithNamespace(ctx, r.namespace)
	var stdio cio.IO
	if r.task != nil {
		stdio = r.task.IO()
	}
	var undrained error
	if stdio != nil && !drain(ctx, stdio, r.client.drainTimeout) {
		undrained = ErrNotDrained
	}
	if err := persist(ctx, r.client.node, func() error { return r.remove(ctx, stdio == nil) }); err != nil {
		return exit, fmt.Errorf("remove container %s: %w", r.id, err)
	}
	if stdio != nil {
		stdio.Cancel()
		_ = stdio.Close() // Whoever deleted the task first may have removed the FIFOs.
	}
	if undrained != nil {
		return exit, fmt.Errorf("container %s was removed, but %w", r.id, undrained)
	}
	return exit, nil
}

// remove looks before it deletes, because containerd deletes by ID alone.
func (r *Run) remove(ctx context.Context, withFIFOs bool) error {
	s, err := r.look(ctx)
	switch {
	case err != nil || s.containerGone:
		return err
	case s.superseded:
		return fmt.Errorf("it has been started again: %w", errdefs.ErrFailedPrecondition)
	case s.process != nil:
		if err := r.client.node.deleteTask(ctx, r.id, withFIFOs); err != nil && !errdefs.IsNotFound(err) {
			return err
		}
	}
	if err := r.client.node.deleteContainer(ctx, r.id); !errors.Is(err, errdefs.ErrNotFound) {
		return err
	}
	return nil
}

// drain reports whether the output ended within the limit.
func drain(ctx context.Context, stdio cio.IO, limit time.Duration) bool {
	ctx, cancel := context.WithTimeout(ctx, limit)
	defer cancel()
	ended := make(chan struct{})
	go func() {
		stdio.Wait()
		close(ended)
	}()
	for {
		select {
		case <-ended:
			return true
		case <-ctx.Done():
			return false
		case <-time.After(50 * time.Millisecond):
			nudge(stdio.Config().Stdout)
			nudge(stdio.Config().Stderr)
		}
	}
}

// nudge frees a reader that came to a FIFO after the shim had left it, and so is
// waiting for a writer. While the shim has more to write, it changes nothing.
func nudge(path string) {
	if info, err := os.Lstat(path); err != nil || info.Mode().Type() != os.ModeNamedPipe {
		return
	}
	if fifo, err := os.OpenFile(path, os.O_WRONLY|syscall.O_NONBLOCK, 0); err == nil {
		_ = fifo.Close()
	}
}
