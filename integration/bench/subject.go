package main

import (
	"context"
	"errors"
	"fmt"
	"io"

	containerd "github.com/containerd/containerd/v2/client"
	"github.com/containerd/containerd/v2/pkg/cio"

	"github.com/sandboxshim/sandboxshim/integration/internal/harness"
	"github.com/sandboxshim/sandboxshim/internal/build/version"
)

// A subject is one shim under its own containerd.
type subject struct {
	*harness.Node
	runtime   string
	outputMiB int
	probes    int
	// residents are idle, each with stdout and a pending Wait.
	residents []containerd.Task
	// worked is set once the residents have been polled and probed.
	worked bool
	lastID int
	bare   *bareRuntime
}

func startSubjects(ctx context.Context, o options) (ours, stock *subject, err error) {
	ours = &subject{runtime: version.RuntimeName, outputMiB: o.outputMiB, probes: o.probes}
	stock = &subject{runtime: harness.StockRuntime, outputMiB: o.outputMiB, probes: o.probes}
	if ours.Node, err = harness.Start(ctx, harness.Options{}); err != nil {
		return nil, nil, err
	}
	if stock.Node, err = harness.Start(ctx, harness.Options{}); err != nil {
		return nil, nil, errors.Join(err, ours.Close())
	}
	return ours, stock, nil
}

func (s *subject) Close() error {
	if s.bare != nil {
		s.bare.close()
	}
	return s.Node.Close()
}

func (s *subject) newID() string {
	s.lastID++
	return fmt.Sprint("b", s.lastID)
}

func (s *subject) newContainer(ctx context.Context, steps string) (containerd.Container, error) {
	return s.NewContainer(ctx, harness.Container{ID: s.newID(), Steps: steps, Runtime: s.runtime})
}

func (s *subject) populate(ctx context.Context, count int) error {
	for len(s.residents) < count {
		container, err := s.newContainer(ctx, "echo ready pause")
		if err != nil {
			return err
		}
		task, _, err := startTask(ctx, container, s.Streams(nil, io.Discard, io.Discard))
		if err != nil {
			return err
		}
		s.residents = append(s.residents, task)
	}
	return nil
}

// runExec takes an exec from Exec to Delete.
func (s *subject) runExec(ctx context.Context, task containerd.Task, steps string, stdio cio.Creator) error {
	process, err := task.Exec(ctx, s.newID(), harness.ProcessSpec(steps), stdio)
	if err != nil {
		return err
	}
	exited, err := start(ctx, process)
	if err != nil {
		return err
	}
	return finish(ctx, process, <-exited, 0)
}

// startTask calls Create, Wait and Start, as clients do.
func startTask(ctx context.Context, container containerd.Container, stdio cio.Creator) (containerd.Task, <-chan containerd.ExitStatus, error) {
	task, err := container.NewTask(ctx, stdio)
	if err != nil {
		return nil, nil, err
	}
	exited, err := start(ctx, task)
	return task, exited, err
}

func start(ctx context.Context, p containerd.Process) (<-chan containerd.ExitStatus, error) {
	exited, err := p.Wait(ctx)
	if err != nil {
		return nil, err
	}
	return exited, p.Start(ctx)
}

// finish checks a process's exit, and deletes it.
func finish(ctx context.Context, p containerd.Process, status containerd.ExitStatus, want uint32) error {
	if err := status.Error(); err != nil {
		return err
	}
	if status.ExitCode() != want {
		return fmt.Errorf("%s exited with %d, not %d", p.ID(), status.ExitCode(), want)
	}
	_, err := p.Delete(ctx)
	return err
}
