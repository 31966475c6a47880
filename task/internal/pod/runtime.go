package pod

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/containerd/errdefs"
	"golang.org/x/sys/unix"

	"github.com/sandboxshim/sandboxshim/internal/failpoint"
	"github.com/sandboxshim/sandboxshim/internal/timeouts"
	"github.com/sandboxshim/sandboxshim/internal/wire"
	"github.com/sandboxshim/sandboxshim/runtime"
	"github.com/sandboxshim/sandboxshim/task/internal/disk"
	"github.com/sandboxshim/sandboxshim/task/internal/taskapi"
)

// maxWarnings bounds what one run of the runtime adds to the log.
const maxWarnings = 8

// errInterrupted marks a run of the runtime that was cut short, so that how far it got is unknown.
var errInterrupted = errors.New("it did not finish in time and was killed")

// order is a message to the keeper that has a result.
type order = future[*wire.Result]

func (p *Pod) order(m wire.Message) *order {
	p.lastOrder = max(p.lastOrder+1, 1)
	o := new(order)
	p.orders[p.lastOrder] = o
	p.ports.Keeper.Send(wire.Frame{Sequence: p.lastOrder, Message: m})
	return o
}

// inspect looks for the task's runtime and bundle. If the disk stalls, it returns the paths that the task was created with.
func (j *job) inspect(t *task) disk.Result {
	found, _ := j.startDisk(&t.Task, disk.Op{Verb: disk.Inspect}).result(j, disk.UntilStalled)
	found.Runtime, found.WorkDir = cmp.Or(found.Runtime, t.Runtime.Path), cmp.Or(found.WorkDir, t.Bundle.Join("work"))
	j.found = &found
	return found
}

// inspectOnce saves a round trip to the disk worker if the job has looked already.
func (j *job) inspectOnce(t *task) disk.Result {
	if j.found == nil {
		return j.inspect(t)
	}
	return *j.found
}

// command describes a run of the OCI runtime. The keeper does a request's run
// once for each verb, however often the request is replayed.
func (j *job) command(t *task, found disk.Result, args ...string) *wire.Run {
	run := &wire.Run{Call: j.call, Step: args[0], Path: found.Runtime, Dir: string(t.Bundle)}
	if j.call != 0 {
		run.LogFile = t.Bundle.Private(fmt.Sprintf("%d-%s.log", j.call, args[0]))
	}
	run.Args = t.Runtime.Args(run.LogFile, args...)
	return run
}

// runRuntime runs the OCI runtime as a step of the request.
func (r *request) runRuntime(t *task, args ...string) (*wire.Result, error) {
	return r.step(t, args[0], r.command(t, r.inspect(t), args...))
}

// step has the keeper do a step of the request. As under the runc shim, the runtime is killed when the request's time is up.
func (r *request) step(t *task, verb string, m wire.Message) (*wire.Result, error) {
	if r.causesCrashes() {
		r.send(&wire.Interrupt{Call: r.call})
		return nil, fmt.Errorf("%w: %w", errInterrupted, errCrashes)
	}
	defer failpoint.ReachFor(t.ID, "runtime."+verb+".after")
	o := r.beginStep(t, verb, m)
	if !o.await(&r.job, forever) {
		r.interrupt(o)
	}
	return o.value, runtimeError(t, verb, o.value)
}

func (j *job) beginStep(t *task, verb string, m wire.Message) *order {
	failpoint.ReachFor(t.ID, "runtime."+verb+".before")
	defer failpoint.ReachFor(t.ID, "runtime."+verb+".during")
	return j.order(m)
}

// interrupt kills a request's run of the runtime, unless its result is about to come.
func (r *request) interrupt(o *order) {
	if !o.await(r.detached(), timeouts.LateResult) {
		r.send(&wire.Interrupt{Call: r.call})
		o.await(r.detached(), timeouts.RuntimeDeath)
	}
}

// runOutsideRequest runs a command that no client has asked for, and that may be
// repeated. It is killed at the limit, since it could otherwise reach the next
// container of this ID. Only delete is left to finish, for the sake of its hooks.
func (j *job) runOutsideRequest(t *task, limit time.Duration, args ...string) (*wire.Result, error) {
	j, verb := j.detached(), args[0]
	found := j.inspect(t)
	if found.Disowned {
		return nil, fmt.Errorf("the ID may be another container's by now: %w", errdefs.ErrNotFound)
	}
	defer failpoint.ReachFor(t.ID, "runtime.own-"+verb+".after")
	run := j.command(t, found, args...)
	if run.Timeout = limit; verb == "delete" {
		run.Timeout = timeouts.Leftover
	}
	o := j.beginStep(t, "own-"+verb, run)
	if !o.await(j, limit) && verb != "delete" {
		// A keeper that was held up began the command late, and has not killed it yet.
		// It takes orders in turn, so its reply to an empty one shows that the limit is running.
		j.order(&wire.Flush{}).await(j, forever)
		o.await(j, limit)
	}
	if !o.done {
		return nil, fmt.Errorf("OCI runtime %s has not finished: %w", verb, context.DeadlineExceeded)
	}
	return o.value, runtimeError(t, verb, o.value)
}

// runtimeError returns what went wrong with a step, if anything. A nil result is one that never came.
func runtimeError(t *task, verb string, result *wire.Result) error {
	if result == nil || result.Fault == wire.FaultInterrupted {
		return fmt.Errorf("OCI runtime %s failed: %w: %w", verb, errInterrupted, context.DeadlineExceeded)
	}
	warnings := runtime.Warnings(result.Log)
	for _, warning := range warnings[:min(len(warnings), maxWarnings)] {
		t.log.Warnf("OCI runtime %s: %.1024s", verb, warning)
	}
	switch status := unix.WaitStatus(result.WaitStatus); {
	case result.Fault == wire.FaultGone:
		return taskapi.ErrFinished
	case result.Fault == wire.FaultExhausted:
		return fmt.Errorf("%s: %w", result.Message, errdefs.ErrResourceExhausted)
	case result.Fault != wire.FaultNone:
		return fmt.Errorf("%s: %s", verb, result.Message)
	case status.Signaled():
		return runtime.Failure(verb, result.Log, result.Output, "signal: "+status.Signal().String())
	case status != 0:
		return runtime.Failure(verb, result.Log, result.Output, fmt.Sprint("exit status ", status.ExitStatus()))
	}
	return nil
}

// release has the keeper kill a process if need be, deliver the rest of its output and forget it.
func (p *Pod) release(pr *process) *order {
	if pr.Name == "" {
		return &order{done: true}
	}
	return p.order(&wire.Release{Process: pr.Name})
}

func (p *Pod) sendSIGKILL(pr *process) {
	p.send(&wire.Signal{Process: pr.Name, Signal: uint32(unix.SIGKILL)})
}
