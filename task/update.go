package task

import (
	"encoding/json"
	"fmt"
	"os"

	taskapi "github.com/containerd/containerd/api/runtime/task/v3"
	"github.com/containerd/errdefs"
	"github.com/opencontainers/runtime-spec/specs-go"
	"google.golang.org/protobuf/proto"

	"github.com/sandboxshim/sandboxshim/task/internal/state"
)

func (p *pod) update(c *call, r *taskapi.UpdateTaskRequest) (proto.Message, error) {
	t, err := p.allow(c, state.Update)
	if err != nil {
		return nil, err
	}
	resources := r.GetResources().GetValue()
	if len(resources) == 0 {
		return empty, nil // only annotations, which the runtime has no use for
	}
	if err := json.Unmarshal(resources, new(specs.LinuxResources)); err != nil {
		return nil, fmt.Errorf("resources: %w: %w", err, errdefs.ErrInvalidArgument)
	}

	// By rename, since a runtime that an earlier server started may be reading the file.
	file := t.Bundle.Private(fmt.Sprintf("%d.json", c.id))
	defer os.Remove(file)
	defer os.Remove(file + ".new")
	if err := os.WriteFile(file+".new", resources, 0o600); err != nil {
		return nil, err
	}
	if err := os.Rename(file+".new", file); err != nil {
		return nil, err
	}
	_, err = t.run(c.ctx, c, "update", "--resources", file, t.ID)
	return empty, err
}
