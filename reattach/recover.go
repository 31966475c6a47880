package reattach

import (
	"context"
	"errors"
	"fmt"
	"path/filepath"
	"slices"

	tasktypes "github.com/containerd/containerd/api/types/task"
	containerd "github.com/containerd/containerd/v2/client"
	"github.com/containerd/containerd/v2/pkg/cio"
	"github.com/containerd/errdefs"
	"golang.org/x/sync/errgroup"
)

// recoverAtOnce bounds the containers that Recover asks about at one time.
const recoverAtOnce = 32

// Inventory sorts a namespace's containers. Each is in exactly one list.
type Inventory struct {
	// Running includes paused tasks, and those whose shim does not answer.
	Running []Entry
	// Exited containers have an authoritative result, whether or not they have a task.
	Exited []Entry
	// Lost containers have no result. That includes a container without a task if nothing
	// tells whether it ever ran: it has another runtime, or the ledger may lack its record.
	Lost []Entry
	// NeverStarted containers have had no task, or have one that is waiting for Start.
	NeverStarted []Entry
}

// Entry is one container of an Inventory.
type Entry struct {
	Container containerd.Container
	// Run is set for every running or exited container, and for any other that has a task.
	Run *Run
	// Exit is set for an exited container.
	Exit Exit
	// Err is a *NoResultError for a lost container. For any other, it says why
	// stdio could not be attached, or why the task could not be asked.
	Err error
}

// Recover takes stock of a namespace, for a controller that is starting.
//
// It calls attach, from several goroutines, for each container that has a task
// with FIFOs. That includes exited tasks, whose unread output the shim has kept.
// If attach is nil or returns nil, the stdio is left alone.
//
// With an error, the Inventory has the containers that were sorted until then,
// so that their stdio can be closed.
func (c *Client) Recover(ctx context.Context, attach func(containerd.Container) cio.Attach) (Inventory, error) {
	ctx, namespace, err := c.scope(ctx)
	if err != nil {
		return Inventory{}, err
	}
	var all []containerd.Container
	if err := persist(ctx, c.node, func() (err error) {
		all, err = c.node.containers(ctx)
		return err
	}); err != nil {
		return Inventory{}, fmt.Errorf("list containers: %w", err)
	}

	var inventory Inventory
	recoveries := make([]recovery, len(all))
	// The group has no context of its own: attached stdio must outlive it.
	var group errgroup.Group
	group.SetLimit(recoverAtOnce)
	for i, container := range all {
		group.Go(func() error {
			info, err := container.Info(ctx, containerd.WithoutRefreshedMetadata)
			if err == nil {
				recoveries[i].Entry = Entry{Container: container, Run: c.newRun(namespace, info)}
				err = recoveries[i].sort(ctx, &inventory, attach)
			}
			if err != nil {
				return fmt.Errorf("recover container %s: %w", container.ID(), err)
			}
			return nil
		})
	}
	err = group.Wait()
	for _, r := range recoveries {
		if r.list != nil {
			*r.list = append(*r.list, r.Entry)
		}
	}
	return inventory, err
}

// A recovery finds the list for one container. It has none if the container was deleted meanwhile.
type recovery struct {
	Entry
	list *[]Entry
}

func (r *recovery) sort(ctx context.Context, into *Inventory, attach func(containerd.Container) cio.Attach) error {
	w := waiting{Run: r.Run, untilAlive: true}
	var silence error
	if err := persist(ctx, w.client.node, func() (err error) {
		w.last, err = w.look(ctx)
		if errdefs.IsDeadlineExceeded(err) && ctx.Err() == nil {
			// containerd gave up on the shim. One such task must not hold up the rest.
			silence, err = err, nil
		}
		return err
	}); err != nil {
		return err
	}
	if silence != nil {
		r.list, r.Err = &into.Running, fmt.Errorf("the task does not answer: %w", silence)
		return nil
	}

	exit, err := w.run(ctx)
	s := w.last
	_, noResult := errors.AsType[*NoResultError](err)
	switch {
	case err != nil && ctx.Err() != nil:
		return ctx.Err()
	case s.containerGone:
		return nil
	case errors.Is(err, errAlive) && s.process.Status == tasktypes.Status_CREATED, errors.Is(err, ErrNotStarted):
		r.list = &into.NeverStarted
	case errors.Is(err, errAlive):
		r.list = &into.Running
	case err == nil:
		r.list, r.Exit = &into.Exited, exit
	case noResult:
		r.list, r.Err = &into.Lost, err
	default:
		return err
	}
	if s.process != nil {
		r.Err = errors.Join(r.Err, r.loadTask(ctx, s.process, attach))
	} else if r.list != &into.Exited {
		r.Run = nil
	}
	return nil
}

func (r *recovery) loadTask(ctx context.Context, process *tasktypes.Process, attach func(containerd.Container) cio.Attach) error {
	var stdio cio.Attach
	// Anything but a path is the URI of a log, which the shim serves itself.
	if attach != nil && slices.ContainsFunc([]string{process.Stdin, process.Stdout, process.Stderr}, filepath.IsAbs) {
		stdio = attach(r.Container)
	}
	var attachErr error
	var attachOnce cio.Attach
	if stdio != nil {
		attachOnce = func(fifos *cio.FIFOSet) (cio.IO, error) {
			streams, err := stdio(fifos)
			if attachErr = err; err != nil {
				return nil, nil // The handle is of use without stdio.
			}
			return streams, nil
		}
	}
	err := persist(ctx, r.Run.client.node, func() (err error) {
		r.Run.task, err = r.Container.Task(ctx, attachOnce)
		return err
	})
	if err := errors.Join(err, attachErr); err != nil {
		return fmt.Errorf("attach to container %s: %w", r.Container.ID(), err)
	}
	return nil
}
