package task

import (
	"context"
	"errors"
	"fmt"
	"os"
	"sync"
	"time"

	"github.com/containerd/containerd/api/events"
	taskapi "github.com/containerd/containerd/api/runtime/task/v3"
	"github.com/containerd/errdefs"
	"golang.org/x/sys/unix"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/sandboxshim/sandboxshim/internal/failpoint"
	"github.com/sandboxshim/sandboxshim/internal/wire"
	"github.com/sandboxshim/sandboxshim/task/internal/state"
)

const (
	// deleteLimit stands in for half of the deadline when the caller has none.
	deleteLimit = time.Minute
	// deleteTurnWait is how long an earlier call may keep a Delete waiting before it is cancelled.
	deleteTurnWait = 2 * time.Second
	// drainLimit bounds the wait for a slow reader. The keeper goes on feeding it.
	drainLimit = 20 * time.Second
	// flushLimit bounds the wait for containerd to take the task's events. They stay queued.
	flushLimit = 2 * time.Second
)

func (p *pod) delete(c *call, _ *taskapi.DeleteRequest) (proto.Message, error) {
	// Half of the caller's time is for the work and a quarter for the events, so
	// that it hears what went wrong and can try again.
	limit := deleteLimit
	if deadline, ok := c.ctx.Deadline(); ok {
		limit = time.Until(deadline) / 2
	}
	ctx, cancel := context.WithTimeout(c.ctx, limit)
	defer cancel()

	pr, err := p.claimForDelete(ctx, c)
	if err != nil {
		return nil, err
	}
	t := pr.task
	if pr.isInit() && pr.view().now.Status != state.Deleted {
		if err := t.destroy(ctx, c); err != nil {
			return nil, err
		}
	}
	pr.drain(ctx)
	if pr.isInit() {
		if err := t.markDeleted(c); err != nil {
			return nil, err
		}
	} else {
		_ = os.Remove(pr.view().now.SpecFile)
	}

	flush, cancel := context.WithTimeout(c.ctx, min(flushLimit, limit/2))
	defer cancel()
	p.service.outbox.Flush(flush, t.Namespace, t.ID)

	return nil, p.commit("removed", func(ch *change) error {
		neverStarted := pr.Exit == nil
		// An exec may have gone with its task, whose ID may be in use again.
		if pr.isInit() && p.tasks[t.ID] == t || t.execs[pr.ExecID] == pr {
			ch.remove(pr)
		}
		response := deleteResponse(pr.Process)
		if neverStarted {
			// containerd's clients expect this. A waiter gets 255, so as not to see a success.
			response.ExitStatus = 0
		}
		ch.answer(c, response, nil)
		return nil
	})
}

func deleteResponse(pr *state.Process) *taskapi.DeleteResponse {
	return &taskapi.DeleteResponse{Pid: pr.Pid, ExitStatus: pr.Exit.ExitStatus(), ExitedAt: timestamppb.New(pr.Exit.At)}
}

// claimForDelete returns the process once the call has its turn and may delete it.
func (p *pod) claimForDelete(ctx context.Context, c *call) (*process, error) {
	p.mu.Lock()
	t := p.tasks[c.address.id]
	begun := t != nil && t.Init.Call == c.id
	p.mu.Unlock()
	if begun {
		return t.init, nil
	}
	if t != nil {
		t.forgetIfDisowned()
	}

	check := func() (*process, error) {
		v, err := p.look(c.address)
		if err != nil {
			return nil, err
		}
		if v.ending {
			if err := v.awaitEnd(ctx); err != nil {
				return nil, fmt.Errorf("the exit is still being recorded: %w", err)
			}
		}
		_, err = v.view().now.Status.After(state.Delete)
		return v.process, err
	}
	soon, cancel := context.WithTimeout(ctx, deleteTurnWait)
	defer cancel()
	if c.awaitTurn(soon) != nil {
		// What is stuck must not keep the process from being deleted, if it can be.
		if v, err := p.look(c.address); err == nil && !v.ending && v.now.Status != state.Starting {
			if _, err := check(); err != nil {
				return nil, err
			}
		}
		p.interrupt(c.address)
		if err := c.awaitTurn(ctx); err != nil {
			return nil, err
		}
	}
	return check()
}

// destroy removes the container and its mounts. If it fails, the task stays as
// it was, with its exit, for another try.
func (t *task) destroy(ctx context.Context, c *call) error {
	if _, err := t.run(ctx, c, "delete", t.ID); err != nil && !errdefs.IsNotFound(err) {
		return err
	}
	if v := t.init.view(); v.now.Pid != 0 && !v.now.Status.Ended() {
		// The runtime kills a container that never started, unless it has lost track of it.
		t.pod.keeper.Send(&wire.Signal{Process: v.now.Name, Signal: uint32(unix.SIGKILL)})
		if err := t.init.awaitEnd(ctx); err != nil {
			return fmt.Errorf("the container's init has not ended: %w", err)
		}
	}
	return t.unmountRootfs(ctx)
}

// drain lets the output of a process, and for init of its execs, reach its readers.
func (pr *process) drain(ctx context.Context) {
	ctx, cancel := context.WithTimeout(ctx, drainLimit)
	defer cancel()
	var draining sync.WaitGroup
	if pr.isInit() {
		pr.task.pod.mu.Lock()
		for _, exec := range pr.task.execs {
			draining.Go(func() { _ = exec.release(ctx) })
		}
		pr.task.pod.mu.Unlock()
	}
	if err := pr.release(ctx); errors.Is(err, context.DeadlineExceeded) {
		pr.task.log.Warn("deleting a process whose output has not all been read")
	}
	draining.Wait()
}

// markDeleted commits the deletion with its event, and lets go of the run on disk.
func (t *task) markDeleted(c *call) error {
	if err := t.pod.commit("deleted", func(ch *change) error {
		if t.Init.Call == c.id {
			return nil
		}
		// containerd died without the exit. It will ask for it again, and may have reloaded the task already.
		if c.abandoned.Load() {
			return fmt.Errorf("the caller is gone: %w", context.Canceled)
		}
		if err := t.Init.Apply(state.Delete); err != nil {
			return err
		}
		t.Init.Call = c.id
		if t.Init.Exit == nil {
			t.Init.Exit = state.Unknown()
		}
		ch.save(t.init)
		r := deleteResponse(&t.Init)
		ch.publish(t, topicDelete, &events.TaskDelete{
			ContainerID: t.ID, Pid: r.GetPid(), ExitStatus: r.GetExitStatus(), ExitedAt: r.GetExitedAt(),
		})
		return nil
	}); err != nil {
		return err
	}

	s := t.init.view().owner
	if err := t.releaseRecord(s); err != nil {
		return err
	}
	// containerd runs the shim's delete command next, which then has nothing to do but report this.
	if err := failpoint.Around("manifest.delete", s.WriteManifest); err != nil {
		t.log.WithError(err).Debug("the delete command will clean up again")
	}
	return nil
}

// forgetIfDisowned drops a stopped task that containerd will never delete,
// because it has cleaned up without the keeper. That happens when a keeper was
// too slow for a starting containerd.
func (t *task) forgetIfDisowned() bool {
	v := t.init.view()
	if v.now.Status != state.Stopped || !v.owner.Disowned() || t.releaseRecord(v.owner) != nil {
		return false
	}
	return t.pod.commit("disowned", func(ch *change) error {
		if t.pod.tasks[t.ID] != t {
			return nil
		}
		t.pod.keeper.Send(&wire.Release{Process: t.Init.Name})
		for _, exec := range t.execs {
			t.pod.keeper.Send(&wire.Release{Process: exec.Name})
		}
		ch.remove(t.init)
		return nil
	}) == nil
}
