package chaos

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"sync"
	"time"

	"github.com/containerd/containerd/api/services/tasks/v1"
	"github.com/containerd/containerd/api/types"
	tasktypes "github.com/containerd/containerd/api/types/task"
	"github.com/containerd/containerd/v2/pkg/protobuf"
	"github.com/containerd/typeurl/v2"
	"golang.org/x/sys/unix"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/sandboxshim/sandboxshim/integration/internal/harness"
)

// A process drives an init or an exec, and writes its history. It calls the Tasks
// service itself, because the client's handles close their stdio when a call fails.
type process struct {
	*processHistory
	arena   *arena
	service tasks.TasksClient
	stdout  string
	reader  *fifoReader
	waited  chan error

	mu sync.Mutex // for Steps
}

func newProcess(a *arena, plan processPlan) *process {
	return &process{processHistory: &processHistory{processPlan: plan}, arena: a, service: a.Client.TaskService(), waited: make(chan error, 1)}
}

func (p *process) record(s step) {
	p.mu.Lock()
	defer p.mu.Unlock()
	s.Ended = time.Now()
	p.Steps = append(p.Steps, s)
}

// call repeats a call until containerd lives to answer it. A refusal with one of
// the codes means, after an interruption, that the earlier attempt took effect.
// The State that follows shows whether it did.
func (p *process) call(o op, attempt func(*step) error, alreadyDone ...codes.Code) error {
	for repeated := false; ; repeated = true {
		s := step{Op: o, Epoch: p.arena.awaitContainerd(), Began: time.Now()}
		s.Err = attempt(&s)
		s.Interrupted = status.Code(s.Err) == codes.Unavailable && p.arena.killedSince(s.Epoch)
		p.record(s)
		if s.Interrupted {
			continue
		}
		for _, code := range alreadyDone {
			if repeated && status.Code(s.Err) == code {
				return nil
			}
		}
		if s.Err != nil {
			return fmt.Errorf("%s of %s: %w", o, p.name(), s.Err)
		}
		return nil
	}
}

func exitOf(code uint32, at *timestamppb.Timestamp) *harness.Exit {
	exit := harness.NewExit(code, protobuf.FromTimestamp(at))
	return &exit
}

func (p *process) state(ctx context.Context) error {
	return p.call(opState, func(s *step) error {
		r, err := p.service.Get(ctx, &tasks.GetRequest{ContainerID: p.ID, ExecID: p.ExecID})
		if s.Pid, s.Status = r.GetProcess().GetPid(), r.GetProcess().GetStatus(); s.Status == tasktypes.Status_STOPPED {
			s.Exit = exitOf(r.Process.ExitStatus, r.Process.ExitedAt)
		}
		return err
	})
}

// change makes a call, and asks for the state that it leads to.
func (p *process) change(ctx context.Context, o op, attempt func(*step) error, alreadyDone ...codes.Code) error {
	if err := p.call(o, attempt, alreadyDone...); err != nil {
		return err
	}
	return p.state(ctx)
}

func (p *process) wait(ctx context.Context) error {
	return p.call(opWait, func(s *step) error {
		r, err := p.service.Wait(ctx, &tasks.WaitRequest{ContainerID: p.ID, ExecID: p.ExecID})
		if err == nil {
			s.Exit = exitOf(r.ExitStatus, r.ExitedAt)
		}
		return err
	})
}

func (p *process) makeStdout() (err error) {
	if p.Lines == 0 {
		return nil
	}
	p.stdout = filepath.Join(p.arena.FIFODir(), p.name())
	if err = unix.Mkfifo(p.stdout, 0o600); err == nil && !p.LateReader {
		p.reader, err = openReader(p.stdout)
	}
	return err
}

func (p *process) create(ctx context.Context, rootfs []*types.Mount) error {
	if p.ExecID == "" {
		return p.change(ctx, opCreate, func(s *step) error {
			r, err := p.service.Create(ctx, &tasks.CreateTaskRequest{ContainerID: p.ID, Rootfs: rootfs, Stdout: p.stdout})
			s.Pid = r.GetPid()
			return err
		}, codes.AlreadyExists)
	}
	spec, err := typeurl.MarshalAnyToProto(harness.ProcessSpec(p.steps()))
	if err != nil {
		return err
	}
	return p.change(ctx, opExec, func(*step) error {
		_, err := p.service.Exec(ctx, &tasks.ExecProcessRequest{ContainerID: p.ID, ExecID: p.ExecID, Spec: spec, Stdout: p.stdout})
		return err
	}, codes.AlreadyExists)
}

// launch creates and starts the process, with a Wait in flight, and returns when it has written its output.
func (p *process) launch(ctx context.Context, waiters *sync.WaitGroup, rootfs []*types.Mount) error {
	if err := p.makeStdout(); err != nil {
		return err
	}
	if err := p.create(ctx, rootfs); err != nil {
		return err
	}
	waiters.Go(func() { p.waited <- p.wait(ctx) })
	if err := p.change(ctx, opStart, func(s *step) error {
		r, err := p.service.Start(ctx, &tasks.StartRequest{ContainerID: p.ID, ExecID: p.ExecID})
		s.Pid = r.GetPid()
		return err
	}, codes.FailedPrecondition); err != nil {
		return err
	}
	return harness.Until(ctx, func() error {
		if p.arena.Marks(p.name()) == 0 {
			return errors.New(p.name() + " has not left its mark")
		}
		return nil
	})
}

func (p *process) pauseAndResume(ctx context.Context) error {
	if err := p.change(ctx, opPause, func(*step) error {
		_, err := p.service.Pause(ctx, &tasks.PauseTaskRequest{ContainerID: p.ID})
		return err
	}, codes.FailedPrecondition); err != nil {
		return err
	}
	return p.change(ctx, opResume, func(*step) error {
		_, err := p.service.Resume(ctx, &tasks.ResumeTaskRequest{ContainerID: p.ID})
		return err
	}, codes.FailedPrecondition)
}

// end does what the plan says will end the process.
func (p *process) end(ctx context.Context) error {
	switch p.Ending {
	case onTrigger:
		time.Sleep(p.Life)
		p.record(step{Op: opTrigger, Epoch: p.arena.currentEpoch(), Began: time.Now()})
		return p.arena.Trigger(p.trigger())
	case onSignal:
		time.Sleep(p.Life)
		return p.change(ctx, opKill, func(*step) error {
			_, err := p.service.Kill(ctx, &tasks.KillRequest{ContainerID: p.ID, ExecID: p.ExecID, Signal: uint32(p.Signal)})
			return err
		}, codes.NotFound)
	}
	return nil
}

// collect hears the exit in every way, reads the output to its end as clients do, and deletes the process.
func (p *process) collect(ctx context.Context) (err error) {
	if err := <-p.waited; err != nil {
		return err
	}
	if err := errors.Join(p.state(ctx), p.wait(ctx)); err != nil {
		return err
	}
	if p.LateReader {
		if p.reader, err = openReader(p.stdout); err != nil {
			return err
		}
	}
	if p.reader != nil {
		if p.Output, err = p.reader.finish(ctx); err != nil {
			return fmt.Errorf("%s: %w", p.name(), err)
		}
	}
	err = p.call(opDelete, func(s *step) (err error) {
		var r *tasks.DeleteResponse
		if p.ExecID == "" {
			r, err = p.service.Delete(ctx, &tasks.DeleteTaskRequest{ContainerID: p.ID})
		} else {
			r, err = p.service.DeleteProcess(ctx, &tasks.DeleteProcessRequest{ContainerID: p.ID, ExecID: p.ExecID})
		}
		if err == nil {
			s.Pid, s.Exit = r.Pid, exitOf(r.ExitStatus, r.ExitedAt)
		}
		return err
	}, codes.NotFound)
	p.Runs = p.arena.Marks(p.name())
	_ = os.Remove(p.stdout)
	return err
}
