package pod

import (
	"fmt"

	api "github.com/containerd/containerd/api/runtime/task/v3"
	"github.com/containerd/errdefs"
	"golang.org/x/sys/unix"
	"google.golang.org/protobuf/proto"

	"github.com/sandboxshim/sandboxshim/internal/protocol/wire"
	"github.com/sandboxshim/sandboxshim/internal/server/timeouts"
	"github.com/sandboxshim/sandboxshim/internal/sys/backoff"
	"github.com/sandboxshim/sandboxshim/runtime"
	"github.com/sandboxshim/sandboxshim/task/internal/replay"
	"github.com/sandboxshim/sandboxshim/task/internal/state"
	"github.com/sandboxshim/sandboxshim/task/internal/taskapi"
)

// killStep is the runtime's verb. A direct signal has that name too, so that a request sends
// only one of the two, even if the task is frozen or thawed in between.
const killStep = "kill"

func (p *Pod) kill(r *replay.Request, m *api.KillRequest) (proto.Message, error) {
	r.AwaitTurn(timeouts.Stuck)
	pr, err := p.find(r.Address)
	if err != nil {
		return nil, err
	}
	if pr.isLeftToSuccessor(r, m) {
		return nil, errCallerGone
	}
	pr.awaitLaunch(r.Job)

	signal, all := unix.Signal(m.GetSignal()), m.GetAll() && pr.isInit()
	switch {
	case pr.task.IsRecovered():
		if err = taskapi.ErrFinished; all && signal == unix.SIGKILL {
			pr.task.limitUnread(r.Job)
		}
	case pr.Pid == 0 && pr.isInit():
		return nil, fmt.Errorf("no such container: it has yet to be restored: %w", errdefs.ErrNotFound)
	case pr.Pid == 0:
		return nil, fmt.Errorf("process not created: %w", errdefs.ErrFailedPrecondition)
	case pr.exited() && all:
		err = taskapi.ErrFinished
	case pr.exited():
		err = r.Admit(killStep, taskapi.ErrFinished)
	}
	if err == nil {
		err = pr.signal(r, signal, all)
	}
	if errdefs.IsNotFound(err) {
		err = pr.killEnded(r, signal, all)
	}
	return empty, err
}

// killEnded completes a Kill that has found its process gone. Callers take the answer to mean that they can delete it now.
func (pr *process) killEnded(r *replay.Request, signal unix.Signal, all bool) error {
	if pr.isInit() && signal == unix.SIGKILL && pr.Status == state.Starting {
		pr.session().CancelChanges(pr.address()) // the caller will not wait for the hooks of a container that has ended
	}
	ended := pr.awaitEnd(r.Job, timeouts.CleanUp)
	// While an exit is withheld, the caller believes that the process runs, so Kill succeeds.
	// If dockerd got NotFound, it would handle the exit twice, and record the code 0 the second time.
	switch withheld := pr.Status.IsWithheld(); {
	case withheld && signal != unix.SIGKILL:
		return nil // Its reader may use the grace period to catch up.
	case withheld && !all:
		r.CommitWithReply("disclosed", pr.disclosure()...)
		return nil
	}
	if pr.disclose(); !ended || !all {
		return taskapi.ErrFinished
	}
	// containerd's client opens FIFOs in the background, and a Delete WithProcessKill
	// gives up those that are not open after its Kill. CRI does both at once for an
	// exit that it missed. So a client that has just attached gets time to begin reading.
	pr.session().Order(&wire.Flush{Process: pr.Name, Stall: timeouts.ReaderStall, Limit: timeouts.ReaderFlush, ExpectReaders: true}).Await(r.Job, replay.Forever)
	return nil // runc too says that signalling all of no processes has succeeded
}

func (pr *process) signal(r *replay.Request, signal unix.Signal, all bool) error {
	t, direct := pr.task, &wire.Signal{Process: pr.Name, Signal: uint32(signal)}
	fatal := pr.isInit() && signal == unix.SIGKILL && !pr.exited()
	if pr.isInit() && !pr.exited() && t.Signals.Add(signal) {
		t.OOM.KillSent = t.OOM.KillSent || fatal
		if t.commit("kill-sent", pr.save); fatal {
			t.enforceKill()
		}
	}
	// The runtime must thaw a paused container, and knows which processes are "all".
	if needsRuntime := !t.Runtime.Native || t.Init.Status.Frozen() || all || t.SharesPids; !pr.isInit() || !needsRuntime {
		_, err := t.step(r, killStep, "signal", direct)
		return err
	}
	switch _, err := t.run(r, runtime.Kill(t.ID, signal, all)); {
	case err == nil || fatal && pr.exited():
		return nil
	case pr.exited() || !fatal && !errdefs.IsNotFound(err):
		return err
	}
	// The runtime has lost track of a process that lives, or cannot kill it.
	if all {
		t.askKernel(r.Job, func(k Kernel, t *state.Task) { k.SignalOthers(t, signal) })
	}
	_, err := t.step(r, "signal", "signal", direct)
	if fatal && errdefs.IsNotFound(err) {
		return nil // enforceKill was quicker
	}
	return err
}

// enforceKill sees to it that an init which was sent SIGKILL dies, whatever the
// runtime believes and whichever of its cgroups is frozen.
func (t *task) enforceKill() {
	if t.enforcingKill {
		return
	}
	t.enforcingKill = true
	t.background("kill", func(j *replay.Job) {
		for pauses := backoff.New(timeouts.KillEffect, timeouts.CleanUp); !j.Await(pauses.Next(), &t.init.changed, t.init.exited); {
			// The signal must be there before the thaw, or the container would run again.
			t.pod.session.Order(&wire.Signal{Process: t.Init.Name, Signal: uint32(unix.SIGKILL)}).Await(j, replay.Forever)
			t.askKernel(j, Kernel.Thaw)
		}
		if t.Init.Status == state.Starting {
			t.pod.session.CancelChanges(t.init.address())
		}
	})
}

func (pr *process) sendSIGKILL() {
	pr.session().Send(&wire.Signal{Process: pr.Name, Signal: uint32(unix.SIGKILL)})
}
