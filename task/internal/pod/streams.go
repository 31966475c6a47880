package pod

import (
	"errors"
	"fmt"
	"math"

	api "github.com/containerd/containerd/api/runtime/task/v3"
	"github.com/containerd/errdefs"
	"google.golang.org/protobuf/proto"

	"github.com/sandboxshim/sandboxshim/internal/wire"
)

// closeIO is remembered, since a client with no input may call it before Start.
func (r *request) closeIO(m *api.CloseIORequest) (proto.Message, error) {
	pr, err := r.find(r.address)
	if err != nil || !m.GetStdin() {
		return empty, err
	}
	pr.StdinClosed = true
	r.send(&wire.CloseStdin{Process: pr.Name})
	r.commit("stdin-closed", pr.task, save(pr), r.answer(empty, nil))
	return nil, nil
}

func (r *request) resize(m *api.ResizePtyRequest) (proto.Message, error) {
	if max(m.GetWidth(), m.GetHeight()) > math.MaxUint16 {
		return nil, fmt.Errorf("a terminal cannot be %d by %d: %w", m.GetWidth(), m.GetHeight(), errdefs.ErrInvalidArgument)
	}
	pr, err := r.find(r.address)
	if err != nil {
		return nil, err
	}
	// An exec gets its terminal as it starts.
	if !r.await(forever, &pr.changed, pr.launchIsOver) {
		return nil, r.err()
	}
	o := r.order(&wire.Resize{Process: pr.Name, Width: m.GetWidth(), Height: m.GetHeight()})
	if !o.await(&r.job, forever) {
		return nil, r.err()
	} else if o.value.Fault != wire.FaultNone {
		return nil, errors.New("resize the terminal: " + o.value.Message)
	}
	return empty, nil
}
