package task

import (
	"errors"
	"fmt"
	"math"

	taskapi "github.com/containerd/containerd/api/runtime/task/v3"
	"github.com/containerd/errdefs"
	"google.golang.org/protobuf/proto"

	"github.com/sandboxshim/sandboxshim/internal/wire"
	"github.com/sandboxshim/sandboxshim/task/internal/state"
)

// closeIO is remembered, since a client with no input may call it before Start.
func (p *pod) closeIO(c *call, r *taskapi.CloseIORequest) (proto.Message, error) {
	return nil, p.commit("stdin-closed", func(ch *change) error {
		pr, err := p.find(c.address)
		if err != nil {
			return err
		}
		if r.GetStdin() {
			pr.StdinClosed = true
			p.keeper.Send(&wire.CloseStdin{Process: pr.Name})
			ch.save(pr)
		}
		ch.answer(c, empty, nil)
		return nil
	})
}

func (p *pod) resize(c *call, r *taskapi.ResizePtyRequest) (proto.Message, error) {
	if max(r.GetWidth(), r.GetHeight()) > math.MaxUint16 {
		return nil, fmt.Errorf("a terminal cannot be %d by %d: %w", r.GetWidth(), r.GetHeight(), errdefs.ErrInvalidArgument)
	}
	v, err := p.look(c.address)
	if err != nil {
		return nil, err
	}
	// An exec gets its terminal as it starts.
	if err := p.await(c.ctx, func() bool { return v.Pid != 0 || v.Status != state.Starting }); err != nil {
		return nil, err
	}
	result, err := p.keeper.Order(&wire.Resize{Process: v.view().now.Name, Width: r.GetWidth(), Height: r.GetHeight()}).Await(c.ctx)
	if err == nil && result.Fault != wire.FaultNone {
		err = errors.New("resize the terminal: " + result.Message)
	}
	return empty, err
}
