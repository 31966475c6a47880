package pod

import (
	"cmp"
	"context"
	"fmt"

	"github.com/containerd/errdefs"
	"golang.org/x/sys/unix"

	"github.com/sandboxshim/sandboxshim/internal/build/failpoint"
	"github.com/sandboxshim/sandboxshim/internal/protocol/wire"
	"github.com/sandboxshim/sandboxshim/internal/server/timeouts"
	"github.com/sandboxshim/sandboxshim/runtime"
	"github.com/sandboxshim/sandboxshim/task/internal/disk"
	"github.com/sandboxshim/sandboxshim/task/internal/replay"
	"github.com/sandboxshim/sandboxshim/task/internal/taskapi"
)

// maxWarnings bounds what one run of the runtime adds to the log.
const maxWarnings = 8

// inspect looks for the task's runtime and bundle. If the disk stalls, it returns the paths that the task was created with.
func (t *task) inspect(j *replay.Job) disk.Inspection {
	found, _ := replay.OnDisk(j, &t.Task, disk.Inspect{}, disk.UntilStalled)
	found.Runtime, found.WorkDir = cmp.Or(found.Runtime, t.asCreated().Runtime), cmp.Or(found.WorkDir, t.asCreated().WorkDir)
	return found
}

// asCreated returns the paths that the task was created with, which may have gone since.
func (t *task) asCreated() disk.Inspection {
	return disk.Inspection{Runtime: t.Runtime.Path, WorkDir: t.Bundle.Join("work")}
}

// runOf describes a run of the OCI runtime at path. The runtime logs to its output, which
// the keeper holds in memory, so that stopping a container needs no new file.
func (t *task) runOf(path string, command runtime.Command) *wire.Run {
	run := &wire.Run{Step: command.Verb, Path: path, Dir: string(t.Bundle)}
	// Under keepers before version 5, what the runtime prints would overwrite what it has logged.
	if p := t.pod; p.hello.Protocol < 5 {
		p.lastLog++
		run.LogFile = t.Bundle.Private(fmt.Sprintf("%s-%d.log", command.Verb, p.lastLog))
	}
	run.Args = t.Runtime.Args(cmp.Or(run.LogFile, runtime.Stdout), command)
	return run
}

// run runs the OCI runtime as a step of a request. As under the runc shim, it is killed when the request's time is up.
func (t *task) run(r *replay.Request, command runtime.Command) (*wire.Result, error) {
	return t.step(r, command.Verb, command.Verb, t.runOf(t.inspect(r.Job).Runtime, command))
}

// runWhereItWas is for Start and Delete, where asking the disk worker for the runtime's path would slow every task.
// It calls step with the path from Create. If the keeper cannot start that program and it has moved, it calls step again.
func (t *task) runWhereItWas(r *replay.Request, command runtime.Command, step func(name string, run *wire.Run) (*wire.Result, error)) (*wire.Result, error) {
	result, err := step(command.Verb, t.runOf(t.Runtime.Path, command))
	if result != nil && result.Fault == wire.FaultOther {
		if moved := t.inspect(r.Detached()).Runtime; moved != t.Runtime.Path {
			return step(command.Verb+"-moved", t.runOf(moved, command))
		}
	}
	return result, err
}

// step takes a step of a request, and explains a failure as one of the runtime's verb.
func (t *task) step(r *replay.Request, name, verb string, m wire.Message) (*wire.Result, error) {
	result, err := r.Step(name, m)
	if err != nil {
		return nil, err
	}
	return result, t.runtimeError(verb, result)
}

// runUnasked runs a command that no client has asked for, and that may be repeated. The keeper kills it after
// timeouts.CleanUp, or when this server dies, since it could otherwise reach the next container of this ID.
// Only delete is left to finish, for the sake of its hooks.
func (t *task) runUnasked(j *replay.Job, command runtime.Command) (*wire.Result, error) {
	j = j.Detached()
	found := t.inspect(j)
	if found.Disowned {
		return nil, fmt.Errorf("the ID may be another container's by now: %w", errdefs.ErrNotFound)
	}
	run, wait := t.runOf(found.Runtime, command), timeouts.CleanUp+timeouts.Stuck
	run.Timeout, run.EndsWithServer = timeouts.CleanUp, true
	if command.Verb == "delete" {
		run.Timeout, run.EndsWithServer, wait = timeouts.Leftover, false, timeouts.CleanUp
	}
	point := "runtime.own-" + command.Verb
	failpoint.ReachFor(t.ID, point+".before")
	defer failpoint.ReachFor(t.ID, point+".after")
	o := t.pod.session.Order(run)
	failpoint.ReachFor(t.ID, point+".during")
	// The command's time runs from when the keeper has it.
	if j.AwaitKeeper(); !o.Await(j, wait) {
		return nil, fmt.Errorf("OCI runtime %s has not finished: %w", command.Verb, context.DeadlineExceeded)
	}
	return o.Value, t.runtimeError(command.Verb, o.Value)
}

// runtimeError returns what went wrong with a step, if anything. A nil result is one that never came.
func (t *task) runtimeError(verb string, result *wire.Result) error {
	if result == nil || result.Fault == wire.FaultInterrupted {
		return fmt.Errorf("OCI runtime %s failed: %w: %w", verb, replay.ErrInterrupted, context.DeadlineExceeded)
	}
	warnings := runtime.Warnings(result.Log, result.Output)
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
