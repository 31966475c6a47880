package task

import (
	"errors"
	"fmt"
	"os"
	"time"

	"github.com/containerd/containerd/api/events"
	taskapi "github.com/containerd/containerd/api/runtime/task/v3"
	"github.com/containerd/errdefs"
	"golang.org/x/sys/unix"
	"google.golang.org/protobuf/proto"

	"github.com/sandboxshim/sandboxshim/internal/wire"
	"github.com/sandboxshim/sandboxshim/runtime"
	"github.com/sandboxshim/sandboxshim/task/internal/state"
)

func (p *pod) start(c *call, _ *taskapi.StartRequest) (proto.Message, error) {
	pr, err := p.beginStart(c)
	if err != nil {
		return nil, err
	}
	t, v := pr.task, pr.view()
	pid := v.now.Pid
	if pr.isInit() {
		defer t.catchUpOnOOM()
	}

	var result *wire.Result
	switch {
	case !pr.isInit():
		runtime.ExpectMigration()
		result, err = pr.launch(c, []string{"exec", "--process", v.now.SpecFile, "--detach"})
		_ = os.Remove(v.now.SpecFile)
	case t.Checkpoint != "":
		if result, err = pr.launch(c, t.restoreArgs()); err == nil {
			// The container runs, so it is better started without a manifest than failed.
			if err := t.adopt(result.Pid); err != nil {
				t.log.WithError(err).Warn("after restoring the container")
			}
		}
	default:
		result, err = t.run(c.ctx, c, "start", t.ID)
	}
	if err != nil {
		return nil, pr.failStart(c, err)
	}

	if pid == 0 {
		pid = result.Pid
	}
	startedAt := time.Unix(0, result.UnixNano).UTC()
	if pr.isInit() {
		t.recordProgress(pid, startedAt)
	}
	return nil, p.commit("started", func(ch *change) error {
		if err := pr.Apply(state.Succeed); err != nil {
			p.keeper.Send(&wire.Release{Process: pr.Name}) // its task was deleted meanwhile
			return err
		}
		if !pr.isInit() && t.init.exited != nil {
			// It may have joined a shared pid namespace after the rest were killed.
			p.keeper.Send(&wire.Signal{Process: pr.Name, Signal: uint32(unix.SIGKILL)})
		}
		pr.Pid, pr.StartedAt, pr.SpecFile = pid, startedAt, ""
		if pr.StdinClosed {
			p.keeper.Send(&wire.CloseStdin{Process: pr.Name})
		}
		ch.save(pr)
		if pr.isInit() {
			ch.publish(t, topicStart, &events.TaskStart{ContainerID: t.ID, Pid: pid})
		} else {
			ch.publish(t, topicExecStarted, &events.TaskExecStarted{ContainerID: t.ID, ExecID: pr.ExecID, Pid: pid})
		}
		ch.answer(c, &taskapi.StartResponse{Pid: pid}, nil)
		return nil
	})
}

func (p *pod) beginStart(c *call) (pr *process, err error) {
	err = p.commit("starting", func(ch *change) error {
		if pr, err = p.find(c.address); err != nil || pr.Call == c.id {
			return err
		}
		if init := pr.task.init; !pr.isInit() && (init.exited != nil || init.Status.Ended()) {
			return fmt.Errorf("the init process of container %s is not running: %w", pr.task.ID, errdefs.ErrFailedPrecondition)
		}
		// An exit that is being recorded, and an exec that failed to start, still show as created.
		if pr.Status == state.Created && (pr.exited != nil || pr.Exit != nil) {
			_, err := state.Stopped.After(state.Start)
			return err
		}
		if err := pr.Apply(state.Start); err != nil {
			return err
		}
		pr.Call = c.id
		if pr.Pid == 0 {
			pr.Name = processName(c)
		}
		ch.save(pr)
		return nil
	})
	return pr, err
}

// failStart answers a Start that failed, and leaves no process running unannounced.
func (pr *process) failStart(c *call, cause error) error {
	p := pr.task.pod
	return p.commit("start-failed", func(ch *change) error {
		if err := pr.Apply(state.Fail); err != nil {
			return err
		}
		switch {
		case pr.Pid == 0:
			p.keeper.Send(&wire.Release{Process: pr.Name})
			pr.Name, pr.exited = "", nil
		case errors.Is(cause, errInterrupted):
			p.keeper.Send(&wire.Signal{Process: pr.Name, Signal: uint32(unix.SIGKILL)})
		}
		if !pr.isInit() {
			// An exec has one try, and whoever waits for it must not wait forever.
			pr.Exit, pr.SpecFile = state.Unknown(), ""
		}
		ch.save(pr)
		ch.answer(c, nil, cause)
		return nil
	})
}
