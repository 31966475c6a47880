package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"sync"
	"sync/atomic"

	containerd "github.com/containerd/containerd/v2/client"
	"github.com/containerd/containerd/v2/pkg/cio"

	"github.com/sandboxshim/sandboxshim/integration/internal/harness"
)

// each calls work for every number in [from, to), several at once, and stops at the first error.
func each(from, to, atOnce int, work func(i int) error) error {
	var taken atomic.Int64
	var workers sync.WaitGroup
	failures := make([]error, atOnce)
	for w := range atOnce {
		workers.Go(func() {
			for i := from + int(taken.Add(1)) - 1; i < to; i = from + int(taken.Add(1)) - 1 {
				if failures[w] = work(i); failures[w] != nil {
					taken.Add(int64(to))
				}
			}
		})
	}
	workers.Wait()
	return errors.Join(failures...)
}

// startIdle starts a container as a node has them: with stdout, stderr and a pending Wait.
func startIdle(ctx context.Context, n *harness.Node, id, runtime string) (containerd.Task, error) {
	container, err := n.NewContainer(ctx, harness.Container{ID: id, Steps: "echo ready pause", Runtime: runtime})
	if err != nil {
		return nil, err
	}
	task, err := container.NewTask(ctx, n.Streams(nil, io.Discard, io.Discard))
	if err != nil {
		return nil, err
	}
	if _, err := task.Wait(ctx); err != nil {
		return nil, err
	}
	return task, task.Start(ctx)
}

// An execKind is one of the ways that an exec can go.
type execKind int

const (
	withPipes execKind = iota
	withoutStdio
	withTerminal
	missingProgram
	missingProgramWithTerminal
	neverStarted
	execKinds
)

// runExec takes an exec from Exec to Delete. Its number decides its kind and its exit code.
func runExec(ctx context.Context, n *harness.Node, task containerd.Task, i int) error {
	kind, code := execKind(i)%execKinds, uint32(i%256)
	spec, stdio := harness.ProcessSpec(fmt.Sprint("echo hello exit ", code)), n.Streams(nil, io.Discard, io.Discard)
	switch kind {
	case withoutStdio:
		stdio = cio.NullIO
	case withTerminal, missingProgramWithTerminal:
		spec.Terminal, stdio = true, n.Streams(nil, io.Discard, nil, cio.WithTerminal)
	}
	mustFail := kind == missingProgram || kind == missingProgramWithTerminal
	if mustFail {
		spec.Args = []string{"/missing"}
	}

	process, err := task.Exec(ctx, fmt.Sprint("e", i), spec, stdio)
	if err != nil {
		return err
	}
	if kind != neverStarted {
		if err := process.Start(ctx); (err != nil) != mustFail {
			return errors.Join(fmt.Errorf("exec %d of %s: unexpected result of Start", i, spec.Args[0]), err)
		}
	}
	if kind != neverStarted && !mustFail {
		if exit, err := harness.Wait(ctx, process); err != nil || exit.Code != code {
			return errors.Join(fmt.Errorf("exec %d: exit code %d, not %d", i, exit.Code, code), err)
		}
	}
	_, err = process.Delete(ctx)
	return err
}
