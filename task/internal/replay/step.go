package replay

import (
	"errors"
	"fmt"

	"github.com/sandboxshim/sandboxshim/internal/build/failpoint"
	"github.com/sandboxshim/sandboxshim/internal/protocol/wire"
	"github.com/sandboxshim/sandboxshim/internal/server/timeouts"
)

// ErrInterrupted marks a step that was cut short, so that how far it got is unknown.
var ErrInterrupted = errors.New("it did not finish in time and was killed")

// Step has the keeper carry out a wire.Run, Launch or Signal once for the request and the name, however often
// it is asked. The step is killed when the request's time is up. The result is nil if it never came.
func (r *Request) Step(name string, m wire.Message) (*wire.Result, error) {
	o, err := r.BeginStep(name, m)
	if err != nil {
		return nil, err
	}
	defer r.EndStep(name)
	if !o.Await(r.Job, Forever) {
		r.KillStep(o)
	}
	return o.Value, nil
}

// BeginStep is Step for a handler that does the waiting itself, and then calls EndStep.
func (r *Request) BeginStep(name string, m wire.Message) (*Order, error) {
	if r.crashes.blamed() {
		r.Interrupt()
		return nil, fmt.Errorf("%w: %w", ErrInterrupted, errCrashes)
	}
	failpoint.ReachFor(r.Address.ID, "runtime."+name+".before")
	defer failpoint.ReachFor(r.Address.ID, "runtime."+name+".during")
	return r.orderOnce(name, m), nil
}

// EndStep marks the end of a step, for tests that crash the server there.
func (r *Request) EndStep(name string) { failpoint.ReachFor(r.Address.ID, "runtime."+name+".after") }

func (r *Request) orderOnce(name string, m wire.Message) *Order {
	switch m := m.(type) {
	case *wire.Run:
		m.Call, m.Step = r.ID, name
	case *wire.Launch:
		m.Run.Call, m.Run.Step = r.ID, name
	case *wire.Signal:
		m.Call, m.Step = r.ID, name
	}
	return r.session.Order(m)
}

// Admit returns the refusal of a step, unless the request has taken that step already.
// The step itself may be what has since made the check fail, as when a signal has ended its process.
func (r *Request) Admit(step string, refusal error) error {
	if refusal == nil || !r.replayed {
		return refusal
	} else if r.crashes.blamed() {
		return errCrashes
	}
	// The keeper answers this with an earlier step's result, which may take long. If there
	// was no such step, it says at once that it has no process to signal.
	asked, j := r.orderOnce(step, new(wire.Signal)), r.Detached()
	if j.AwaitKeeper(); asked.Await(j, timeouts.KeeperReply) && asked.Value.Fault == wire.FaultGone {
		return refusal
	}
	return nil
}

// KillStep interrupts a step and waits for its end, unless its result is about to come.
func (r *Request) KillStep(o *Order) {
	if !o.Await(r.Detached(), timeouts.KeeperReply) {
		r.Interrupt()
		o.Await(r.Detached(), timeouts.Stuck)
	}
}

// Interrupt kills the request's steps that still run, also those of earlier servers.
func (r *Request) Interrupt() { r.session.Send(&wire.Interrupt{Call: r.ID}) }
