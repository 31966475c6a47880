package pod

import (
	"cmp"
	"encoding/json"
	"errors"
	"time"

	"github.com/containerd/containerd/api/events"
	api "github.com/containerd/containerd/api/runtime/task/v3"
	"github.com/opencontainers/runtime-spec/specs-go"
	"google.golang.org/protobuf/proto"

	"github.com/sandboxshim/sandboxshim/internal/ledger/ledgerfile"
	"github.com/sandboxshim/sandboxshim/internal/protocol/wire"
	"github.com/sandboxshim/sandboxshim/internal/server/timeouts"
	"github.com/sandboxshim/sandboxshim/runtime"
	"github.com/sandboxshim/sandboxshim/task/internal/replay"
	"github.com/sandboxshim/sandboxshim/task/internal/state"
)

func (p *Pod) start(r *replay.Request, _ *api.StartRequest) (proto.Message, error) {
	pr, err := p.begin(r, func() (*process, error) { return p.admitStart(r) })
	if err != nil {
		return nil, err
	}
	t := pr.task
	result, err := pr.startProgram(r)
	var started state.Process
	if result != nil {
		started.Pid, started.StartedAt = cmp.Or(pr.Pid, result.Pid), time.Unix(0, result.UnixNano).UTC()
		// A start that had to be asked about, or that came after the exit, has too late a time.
		if pr.report != nil && pr.report.UnixNano < result.UnixNano {
			started.StartedAt = time.Unix(0, pr.report.UnixNano).UTC()
		}
		if pr.isInit() {
			t.recordStart(r.Job, started)
		}
	}
	if pr.Status.IsDeleted() || t.Init.Status.IsDeleted() { // an exec whose task was deleted meanwhile
		pr.release()
		return nil, state.Deleted.Allows(state.Start)
	}
	if pr.isInit() {
		t.background("OOM check", t.checkOOM)
	}
	if result == nil {
		pr.failStart(r, err)
		return nil, err
	}
	pr.announceStart(r, started)
	return &api.StartResponse{Pid: pr.Pid}, err
}

func (p *Pod) admitStart(r *replay.Request) (*process, error) {
	pr, err := p.find(r.Address)
	if err == nil && !pr.isInit() {
		err = pr.task.Init.Status.Allows(state.StartExec)
	}
	if err == nil && pr.startIsUnwanted(r) {
		err = errCallerGone
	}
	if err == nil && pr.wasKilledUnstarted() { // It may have yet to die, and would do so in the middle of its work.
		err = state.Stopped.Allows(state.Start)
	}
	if err == nil {
		err = pr.Apply(state.Start)
	}
	if err != nil {
		return nil, err
	}
	if pr.Call, pr.StartUptime = r.ID, p.ports.Clock.Uptime(); pr.Pid == 0 {
		pr.setName(processName(r))
	}
	pr.task.commit("starting", pr.save)
	return pr, nil
}

// startProgram returns a result only if the process has started, which it may have in spite of an error.
func (pr *process) startProgram(r *replay.Request) (*wire.Result, error) {
	switch t := pr.task; {
	case !pr.isInit():
		t.pod.ports.Kernel.ExpectExec()
		// A keeper that writes the spec also checks the paths, so the disk worker need not.
		found := t.asCreated()
		if pr.Spec == "" {
			found = t.inspect(r.Job)
		}
		result, err := pr.launch(r, found, runtime.Exec(t.ID, pr.SpecFile))
		if err != nil {
			return nil, err
		}
		return result, nil
	case t.Checkpoint != "":
		return t.restoreCheckpoint(r)
	default:
		return t.startInit(r)
	}
}

// startInit runs the runtime's start command. That starts the container first and
// runs its poststart hooks afterwards, so its end says little. Unless it succeeds,
// the runtime is asked whether the container has started.
func (t *task) startInit(r *replay.Request) (*wire.Result, error) {
	began := &wire.Result{UnixNano: r.Now().UnixNano()}
	result, err := t.runWhereItWas(r, runtime.Start(t.ID), func(name string, run *wire.Run) (*wire.Result, error) {
		if deadline, ok := r.Deadline(); ok {
			run.Timeout = deadline.Sub(r.Now()) + timeouts.Leftover
		}
		o, err := r.BeginStep(name, run)
		if err != nil {
			return nil, err
		}
		defer r.EndStep(name)
		if t.startsAheadOf(r, o) {
			return began, nil
		}
		return o.Value, t.runtimeError("start", o.Value)
	})
	switch interrupted := errors.Is(err, replay.ErrInterrupted); {
	case err == nil:
		return result, nil
	case !t.hasStarted(r.Job, interrupted):
		return nil, err
	case interrupted:
		return began, nil
	}
	return began, err
}

// startsAheadOf waits for the start command. When nobody needs to hear how that ends, it
// reports true as soon as the container runs, and the hooks are left to finish.
func (t *task) startsAheadOf(r *replay.Request, command *replay.Order) bool {
	r.AwaitWhileHeard(&command.Changed, func() bool { return command.Done })
	for !command.Await(r.Detached(), timeouts.Poll) {
		if t.hasStarted(r.Job, true) && !command.Done {
			return true
		}
		if r.Err() != nil {
			r.KillStep(command)
			break
		}
	}
	return false
}

// hasStarted asks the runtime. A container that has stopped may never have run, so
// it counts only if the start command has not complained.
func (t *task) hasStarted(j *replay.Job, noComplaint bool) bool {
	var container specs.State
	if result, err := t.runUnasked(j, runtime.State(t.ID)); err == nil {
		_ = json.Unmarshal(runtime.Printed(result.Output), &container)
	}
	return container.Status == specs.StateRunning || container.Status == specs.StateStopped && noComplaint
}

func (pr *process) announceStart(r *replay.Request, started state.Process) {
	t := pr.task
	pr.Pid, pr.StartedAt, pr.SpecFile, pr.Spec = started.Pid, started.StartedAt, "", ""
	pr.must(state.Succeed)
	var event proto.Message = &events.TaskStart{ContainerID: t.ID, Pid: pr.Pid}
	if !pr.isInit() {
		event = &events.TaskExecStarted{ContainerID: t.ID, ExecID: pr.ExecID, Pid: pr.Pid}
		if t.init.exited() {
			pr.sendSIGKILL() // it may have joined a shared pid namespace after the rest were killed
		}
	}
	if pr.StdinClosed {
		pr.session().Send(&wire.CloseStdin{Process: pr.Name})
	}
	r.CommitWithReply("started", pr.save, t.publishPast(event, pr.StartUptime))
}

func (pr *process) failStart(r *replay.Request, cause error) {
	// The launch may yet have left a process. It is released only after the commit. Until
	// then the request could still find it started, and would never hear of its exit.
	var releaseLeftover replay.Item
	if name := pr.Name; pr.Pid == 0 {
		pr.sendSIGKILL()
		pr.report = nil
		delete(pr.task.pod.launched, name)
		releaseLeftover = replay.Then(func() {
			pr.session().Send(&wire.Seal{Process: name}) // as in rollBack
			pr.session().Send(&wire.Release{Process: name})
		})
	}
	if pr.isInit() {
		if pr.Pid == 0 {
			pr.Name = ""
		}
		pr.task.StartError = ledgerfile.ClipError(cause.Error())
		pr.must(state.Fail)
		pr.endAfterFailedStart()
	} else {
		// Whoever waits for the exec must not wait for ever.
		pr.Exit, pr.SpecFile, pr.Spec = state.Unknown(r.Now()), "", ""
		pr.must(state.Abort)
	}
	r.CommitWithReply("start-failed", pr.save, releaseLeftover, replay.Then(pr.answerWaiters))
}
