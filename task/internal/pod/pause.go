package pod

import (
	"errors"
	"strings"

	"github.com/containerd/containerd/api/events"
	api "github.com/containerd/containerd/api/runtime/task/v3"
	"google.golang.org/protobuf/proto"

	"github.com/sandboxshim/sandboxshim/internal/timeouts"
	"github.com/sandboxshim/sandboxshim/task/internal/state"
)

func (r *request) pause(*api.PauseRequest) (proto.Message, error) {
	init := r.begunProcess()
	if init == nil {
		t, err := r.taskThatAllows(state.Pause)
		if err != nil {
			return nil, err
		}
		init, t.Init.Call = t.init, r.call
		init.must(state.Pause)
		r.commitFreeze("pausing", t, save(init))
	}
	t := init.task
	_, err := r.runRuntime(t, "pause", t.ID)
	if errors.Is(err, errInterrupted) {
		_, _ = r.runOutsideRequest(t, timeouts.CleanUp, "resume", t.ID)
	}
	var event commitItem
	switch {
	case init.Status != state.Pausing: // it has exited meanwhile
		return nil, init.Status.Allows(state.Pause)
	case err != nil:
		init.must(state.Fail)
	default:
		init.must(state.Succeed)
		event = publish(&events.TaskPaused{ContainerID: t.ID})
	}
	r.commitFreeze("paused", t, save(init), event, r.answer(empty, err))
	return nil, nil
}

func (r *request) resume(*api.ResumeRequest) (proto.Message, error) {
	t, err := r.taskThatAllows(state.Resume)
	// An earlier run of this request may be what let the container exit.
	if t == nil || err != nil && (!r.replayed || t.Init.Status != state.Settling) {
		return nil, err
	}
	// A Resume that was cut short may have thawed it.
	if _, err := r.runRuntime(t, "resume", t.ID); err != nil && !strings.Contains(err.Error(), "not paused") {
		return nil, err
	}
	if !t.isVisible() {
		return empty, nil
	}
	// A container that exited as soon as it was thawed has been resumed all the same.
	_ = t.Init.Apply(state.Resume)
	r.commitFreeze("resumed", t, save(t.init), publish(&events.TaskResumed{ContainerID: t.ID}), r.answer(empty, nil))
	return nil, nil
}

// taskThatAllows returns the request's task if there is one, and an error unless its status allows the event.
func (r *request) taskThatAllows(e state.Event) (*task, error) {
	init, err := r.find(r.address)
	if err != nil {
		return nil, err
	}
	return init.task, init.Status.Allows(e)
}
