package pod

import (
	"cmp"
	"errors"

	"github.com/containerd/containerd/api/events"
	api "github.com/containerd/containerd/api/runtime/task/v3"
	"google.golang.org/protobuf/proto"

	"github.com/sandboxshim/sandboxshim/runtime"
	"github.com/sandboxshim/sandboxshim/task/internal/replay"
	"github.com/sandboxshim/sandboxshim/task/internal/state"
)

func (p *Pod) pause(r *replay.Request, _ *api.PauseRequest) (proto.Message, error) {
	init, err := p.begin(r, func() (*process, error) { return p.admitPause(r) })
	if err != nil {
		return nil, err
	}
	t := init.task
	// A success that comes too late is undone too, since an earlier server may have undone it already.
	if _, err = t.run(r, runtime.Pause(t.ID)); errors.Is(err, replay.ErrInterrupted) || err == nil && r.Err() != nil {
		if _, undoErr := t.runUnasked(r.Job, runtime.Resume(t.ID)); undoErr == nil || runtime.SaysNotPaused(undoErr) {
			err = cmp.Or(err, r.Err())
		}
	}
	switch {
	case init.Status != state.Pausing: // It has exited meanwhile, although that may have yet to be settled.
		return nil, cmp.Or(init.Status.Allows(state.Pause), state.Stopped.Allows(state.Pause))
	case err != nil:
		init.must(state.Fail)
		r.CommitWithReply("pause-failed", init.save, t.refreshExecs)
		return nil, err
	}
	init.must(state.Succeed)
	r.CommitWithReply("paused", init.save, t.refreshExecs, t.publish(&events.TaskPaused{ContainerID: t.ID}))
	return empty, nil
}

func (p *Pod) admitPause(r *replay.Request) (*process, error) {
	init, err := p.find(r.Address)
	if err == nil {
		err = init.Apply(state.Pause)
	}
	if err != nil {
		return nil, err
	}
	init.Call = r.ID
	init.task.commit("pausing", init.save, init.task.refreshExecs)
	return init, nil
}

func (p *Pod) resume(r *replay.Request, _ *api.ResumeRequest) (proto.Message, error) {
	t, err := p.taskThatAllows(r, state.Resume, "resume")
	if err != nil {
		return nil, err
	}
	// A Resume that was cut short may have thawed it.
	if _, err := t.run(r, runtime.Resume(t.ID)); err != nil && !runtime.SaysNotPaused(err) {
		return nil, err
	}
	if t.isVisible() {
		// A container that exited as soon as it was thawed has been resumed all the same.
		_ = t.Init.Apply(state.Resume)
		r.CommitWithReply("resumed", t.init.save, t.refreshExecs, t.publish(&events.TaskResumed{ContainerID: t.ID}))
	}
	return empty, nil
}

// taskThatAllows returns the request's task if its status allows the event. step is the runtime's verb for that event.
func (p *Pod) taskThatAllows(r *replay.Request, e state.Event, step string) (*task, error) {
	init, err := p.find(r.Address)
	if err != nil {
		return nil, err
	}
	return init.task, r.Admit(step, init.Status.Allows(e))
}
