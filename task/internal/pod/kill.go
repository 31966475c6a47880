package pod

import (
	"fmt"
	"strconv"

	api "github.com/containerd/containerd/api/runtime/task/v3"
	"github.com/containerd/errdefs"
	"golang.org/x/sys/unix"
	"google.golang.org/protobuf/proto"

	"github.com/sandboxshim/sandboxshim/internal/timeouts"
	"github.com/sandboxshim/sandboxshim/internal/wire"
	"github.com/sandboxshim/sandboxshim/task/internal/state"
	"github.com/sandboxshim/sandboxshim/task/internal/taskapi"
)

func (r *request) kill(m *api.KillRequest) (proto.Message, error) {
	r.awaitTurn(timeouts.KillQueued)
	pr, err := r.find(r.address)
	if err != nil {
		return nil, err
	}
	r.await(forever, &pr.changed, pr.launchIsOver)

	signal, all := unix.Signal(m.GetSignal()), m.GetAll() && pr.isInit()
	switch {
	case pr.task.IsRecovered():
		err = taskapi.ErrFinished
	case pr.Pid == 0 && pr.isInit():
		return nil, fmt.Errorf("no such container: it has yet to be restored: %w", errdefs.ErrNotFound)
	case pr.Pid == 0:
		return nil, fmt.Errorf("process not created: %w", errdefs.ErrFailedPrecondition)
	// If the request is replayed, the keeper knows whether it is what ended the process.
	case pr.exited() && (!r.replayed || all):
		err = taskapi.ErrFinished
	default:
		err = r.signal(pr, signal, all)
	}
	if !errdefs.IsNotFound(err) {
		return empty, err
	}
	if pr.isInit() && signal == unix.SIGKILL && pr.Status == state.Starting {
		r.cancelChanges(r.address) // the caller will not wait for the hooks of a container that has ended
	}
	// Callers take this answer to mean that they can delete the process now.
	ended := r.awaitEnd(timeouts.CleanUp, pr)
	if r.disclose(pr); !ended || !all {
		return nil, taskapi.ErrFinished
	}
	// containerd's client opens FIFOs in the background, and a Delete WithProcessKill
	// gives up those that are not open after its Kill. CRI does both at once for an
	// exit that it missed. So a client that has just attached gets time to begin reading.
	r.order(&wire.Flush{Process: pr.Name, Stall: timeouts.ReaderStall, Limit: timeouts.ReaderFlush, ExpectReaders: true}).await(&r.job, forever)
	return empty, nil // runc too says that signalling all of no processes has succeeded
}

// launchIsOver reports false while the runtime is making a process whose pid is not yet known.
func (pr *process) launchIsOver() bool { return pr.Pid != 0 || pr.Status != state.Starting }

func (r *request) signal(pr *process, signal unix.Signal, all bool) error {
	t := pr.task
	fatal := pr.isInit() && signal == unix.SIGKILL && !pr.exited()
	if pr.isInit() && !pr.exited() && t.Signals.Add(signal) {
		t.OOM.KillSent = t.OOM.KillSent || fatal
		r.commit("kill-sent", t, save(t.init))
		if fatal {
			r.enforceKill(t, r.replayed)
		}
	}
	// Both ways have one name for the step, since a replay may find the task thawed or frozen and take the other.
	step := "kill"
	// The runtime must thaw a paused container, and knows which processes are "all".
	if pr.isInit() && (!t.Runtime.Native || t.Init.Status.Frozen() || all || t.SharesPids) {
		args := []string{"kill"}
		if all {
			args = append(args, "--all")
		}
		_, err := r.runRuntime(t, append(args, t.ID, strconv.Itoa(int(uint32(signal))))...)
		switch {
		case err == nil || fatal && pr.exited():
			return nil
		case pr.exited() || !fatal && !errdefs.IsNotFound(err):
			return err
		}
		// The runtime has lost track of a process that lives, or cannot kill it.
		if step = "signal"; all {
			r.askKernel(t, func(k Kernel, t *state.Task) { k.SignalOthers(t, signal) })
		}
	}
	_, err := r.step(t, "signal", &wire.Signal{Call: r.call, Step: step, Process: pr.Name, Signal: uint32(signal)})
	if fatal && step == "signal" && errdefs.IsNotFound(err) {
		return nil // enforceKill was quicker
	}
	return err
}

// enforceKill sees to it that an init which was sent SIGKILL dies, whatever the
// runtime believes and whichever of its cgroups is frozen.
func (p *Pod) enforceKill(t *task, replayed bool) {
	if t.enforcingKill {
		return
	}
	t.enforcingKill = true
	p.background("kill", &t.Task, replayed, func(j *job) {
		for pause := timeouts.KillEffect; !j.await(pause, &t.init.changed, t.init.exited); pause = min(2*pause, timeouts.CleanUp) {
			// The signal must be there before the thaw, or the container would run again.
			j.order(&wire.Signal{Process: t.Init.Name, Signal: uint32(unix.SIGKILL)}).await(j, forever)
			j.askKernel(t, Kernel.Thaw)
		}
		if t.Init.Status == state.Starting {
			j.cancelChanges(t.init.address())
		}
	})
}
