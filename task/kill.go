package task

import (
	"context"
	"fmt"
	"strconv"
	"time"

	taskapi "github.com/containerd/containerd/api/runtime/task/v3"
	"github.com/containerd/errdefs"
	"golang.org/x/sys/unix"
	"google.golang.org/protobuf/proto"

	"github.com/sandboxshim/sandboxshim/internal/wire"
	"github.com/sandboxshim/sandboxshim/task/internal/state"
)

// killTurnWait is how long a signal waits behind a call that may be stuck.
const killTurnWait = time.Second

// errFinished has the text that callers look for.
var errFinished = fmt.Errorf("process already finished: %w", errdefs.ErrNotFound)

func (p *pod) kill(c *call, r *taskapi.KillRequest) (proto.Message, error) {
	ctx, cancel := context.WithTimeout(c.ctx, killTurnWait)
	_ = c.awaitTurn(ctx)
	cancel()
	v, err := p.look(c.address)
	if err != nil {
		return nil, err
	}

	wholeTask := r.GetAll() && v.isInit()
	switch {
	case v.now.Pid == 0:
		return nil, fmt.Errorf("process not created: %w", errdefs.ErrFailedPrecondition)
	// If the call was sent before, the keeper knows whether it is what ended the process.
	case (v.ending || v.now.Status.Ended()) && (!c.replayed || wholeTask):
		err = errFinished
	default:
		err = v.signal(c, r)
	}
	if !errdefs.IsNotFound(err) {
		return empty, err
	}
	// Callers take this answer to mean that they can delete the process now.
	ctx, cancel = context.WithTimeout(c.ctx, choreLimit)
	defer cancel()
	if v.awaitEnd(ctx) == nil && wholeTask {
		v.awaitReaders(ctx)
		return empty, nil // all of none, as runc has it
	}
	return nil, errFinished
}

// awaitReaders lets a client that has just attached begin to read. containerd's
// client opens FIFOs in the background, and a Delete WithProcessKill gives up those
// that are not open after its Kill. CRI does both at once for an exit that it missed.
func (v view) awaitReaders(ctx context.Context) {
	flush := &wire.Flush{Process: v.now.Name, Stall: flushStall, Limit: flushWait, ExpectReaders: true}
	_, _ = v.task.pod.keeper.Order(flush).Await(ctx)
}

func (v view) signal(c *call, r *taskapi.KillRequest) error {
	t := v.task
	if v.isInit() && r.GetSignal() == uint32(unix.SIGKILL) && !v.ending {
		if err := t.pod.commit("kill-sent", func(ch *change) error {
			if !t.Init.Status.Ended() {
				t.OOM.KillSent = true
				ch.save(t.init)
			}
			return nil
		}); err != nil {
			return err
		}
	}

	// The runtime must thaw a paused container, and knows which processes are "all".
	frozen := v.now.Status == state.Paused || v.now.Status == state.Pausing
	if !v.isInit() || t.Runtime.Native && !frozen && !r.GetAll() && !t.SharesPids {
		_, err := t.pod.step(c.ctx, c, "signal", &wire.Signal{Call: c.id, Step: "kill", Process: v.now.Name, Signal: r.GetSignal()})
		return err
	}
	args := []string{"kill"}
	if r.GetAll() {
		args = append(args, "--all")
	}
	_, err := t.run(c.ctx, c, append(args, t.ID, strconv.FormatUint(uint64(r.GetSignal()), 10))...)
	return err
}
