package task

import (
	"errors"
	"strings"

	"github.com/containerd/containerd/api/events"
	taskapi "github.com/containerd/containerd/api/runtime/task/v3"
	"google.golang.org/protobuf/proto"

	"github.com/sandboxshim/sandboxshim/task/internal/state"
)

func (p *pod) pause(c *call, _ *taskapi.PauseRequest) (proto.Message, error) {
	var t *task
	if err := p.commit("pausing", func(ch *change) error {
		pr, err := p.find(c.address)
		if err != nil {
			return err
		}
		if t = pr.task; pr.Call == c.id {
			return nil
		}
		if err := pr.Apply(state.Pause); err != nil {
			return err
		}
		pr.Call = c.id
		ch.saveAll(t)
		return nil
	}); err != nil {
		return nil, err
	}

	_, cause := t.run(c.ctx, c, "pause", t.ID)
	if errors.Is(cause, errInterrupted) {
		_ = t.chore("resume", t.ID)
	}
	return nil, p.commit("paused", func(ch *change) error {
		switch {
		case t.Init.Status != state.Pausing: // it exited meanwhile
			_, cause = t.Init.Status.After(state.Pause)
			return cause
		case cause != nil:
			_ = t.Init.Apply(state.Fail)
		default:
			_ = t.Init.Apply(state.Succeed)
			ch.publish(t, topicPaused, &events.TaskPaused{ContainerID: t.ID})
		}
		ch.saveAll(t)
		ch.answer(c, empty, cause)
		return nil
	})
}

func (p *pod) resume(c *call, _ *taskapi.ResumeRequest) (proto.Message, error) {
	t, err := p.allow(c, state.Resume)
	if err != nil {
		return nil, err
	}
	// A Resume that was cut short may have thawed it.
	if _, err := t.run(c.ctx, c, "resume", t.ID); err != nil && !strings.Contains(err.Error(), "not paused") {
		return nil, err
	}
	return nil, p.commit("resumed", func(ch *change) error {
		// A container that exited as soon as it was thawed has been resumed all the same.
		if t.Init.Apply(state.Resume) == nil {
			ch.saveAll(t)
			ch.publish(t, topicResumed, &events.TaskResumed{ContainerID: t.ID})
		}
		ch.answer(c, empty, nil)
		return nil
	})
}

// allow returns the call's task, if its status allows the event.
func (p *pod) allow(c *call, e state.Event) (*task, error) {
	v, err := p.look(c.address)
	if err != nil {
		return nil, err
	}
	_, err = v.now.Status.After(e)
	return v.task, err
}
