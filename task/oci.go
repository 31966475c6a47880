package task

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/containerd/errdefs"
	"golang.org/x/sys/unix"

	"github.com/sandboxshim/sandboxshim/internal/failpoint"
	"github.com/sandboxshim/sandboxshim/internal/wire"
	"github.com/sandboxshim/sandboxshim/runtime"
	"github.com/sandboxshim/sandboxshim/task/internal/link"
)

const (
	// lastChance lets an expired call that was sent again collect a step's result.
	lastChance = 200 * time.Millisecond
	// killWait is how long a killed runtime may take to die.
	killWait = time.Second
	// choreLimit bounds a runtime call that no client waits for.
	choreLimit = 5 * time.Second
)

// errInterrupted marks a runtime call that was cut short, so that how far it got is unknown.
var errInterrupted = errors.New("it did not finish in time and was killed")

// command describes a run of the OCI runtime as a step of a call.
func (t *task) command(c *call, args ...string) wire.Run {
	verb := args[0]
	log := t.Bundle.Private(fmt.Sprintf("%d-%s.log", c.id, verb))
	return wire.Run{
		Call: c.id, Step: verb, Path: t.Runtime.Path, Args: t.Runtime.Args(log, args...), Dir: string(t.Bundle), LogFile: log,
	}
}

// run runs the OCI runtime once for a call, however often the call is run.
func (t *task) run(ctx context.Context, c *call, args ...string) (*wire.Result, error) {
	run := t.command(c, args...)
	return t.pod.step(ctx, c, args[0], &run)
}

// chore runs a command that may be repeated and that no call's end should cut short.
func (t *task) chore(args ...string) error {
	verb := args[0]
	order := t.pod.keeper.Order(&wire.Run{
		Path: t.Runtime.Path, Args: t.Runtime.Args("", args...), Dir: string(t.Bundle), Timeout: choreLimit,
	})
	ctx, cancel := context.WithTimeout(context.Background(), choreLimit+killWait)
	defer cancel()
	var result *wire.Result
	err := failpoint.Around("runtime.chore-"+verb, func() (err error) {
		result, err = order.Await(ctx)
		return err
	})
	return runtimeError(verb, result, err)
}

// step has the keeper do a step of a call, and interrupts it when ctx ends.
func (p *pod) step(ctx context.Context, c *call, verb string, m wire.Message) (result *wire.Result, err error) {
	if c.poisoned && c.turn != nil {
		p.keeper.Send(&wire.Interrupt{Call: c.id})
		return nil, fmt.Errorf("%w: %w", errInterrupted, errPoisoned)
	}
	failpoint.Reach("runtime." + verb + ".before")
	order := p.keeper.Order(m)
	failpoint.Reach("runtime." + verb + ".during")
	defer failpoint.Reach("runtime." + verb + ".after")

	if result, err = order.Await(ctx); ctx.Err() == nil || result != nil {
		return result, runtimeError(verb, result, err)
	}
	if result, err = awaitFor(order, lastChance); errors.Is(err, context.DeadlineExceeded) {
		p.keeper.Send(&wire.Interrupt{Call: c.id})
		result, err = awaitFor(order, killWait)
	}
	return result, runtimeError(verb, result, err)
}

func awaitFor(order link.Order, limit time.Duration) (*wire.Result, error) {
	ctx, cancel := context.WithTimeout(context.Background(), limit)
	defer cancel()
	return order.Await(ctx)
}

// runtimeError returns what went wrong with a step, if anything.
func runtimeError(verb string, result *wire.Result, err error) error {
	if errors.Is(err, context.DeadlineExceeded) || result != nil && result.Fault == wire.FaultInterrupted {
		return fmt.Errorf("OCI runtime %s failed: %w: %w", verb, errInterrupted, context.DeadlineExceeded)
	}
	if err != nil {
		return err
	}
	switch result.Fault {
	case wire.FaultNone:
	case wire.FaultGone:
		return errFinished
	case wire.FaultExhausted:
		return fmt.Errorf("%s: %w", result.Message, errdefs.ErrResourceExhausted)
	default:
		return fmt.Errorf("%s: %s", verb, result.Message)
	}
	switch status := unix.WaitStatus(result.WaitStatus); {
	case status == 0:
		return nil
	case status.Signaled():
		return runtime.Failure(verb, result.Log, result.Output, "signal: "+status.Signal().String())
	default:
		return runtime.Failure(verb, result.Log, result.Output, fmt.Sprint("exit status ", status.ExitStatus()))
	}
}

// bounded returns when work does or ctx ends. It is for system calls that can
// hang, and cannot be interrupted.
func bounded(ctx context.Context, name string, work func() error) error {
	done := make(chan error, 1)
	go func() { done <- failpoint.Around(name, work) }()
	select {
	case err := <-done:
		return err
	case <-ctx.Done():
	}
	select {
	case err := <-done:
		return err
	case <-time.After(lastChance):
		return fmt.Errorf("%s has not finished: %w", name, ctx.Err())
	}
}
