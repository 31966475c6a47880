package pod

import (
	"encoding/json"
	"fmt"

	api "github.com/containerd/containerd/api/runtime/task/v3"
	"github.com/containerd/errdefs"
	"github.com/opencontainers/runtime-spec/specs-go"
	"google.golang.org/protobuf/proto"

	"github.com/sandboxshim/sandboxshim/runtime"
	"github.com/sandboxshim/sandboxshim/task/internal/disk"
	"github.com/sandboxshim/sandboxshim/task/internal/replay"
	"github.com/sandboxshim/sandboxshim/task/internal/state"
)

func (p *Pod) update(r *replay.Request, m *api.UpdateTaskRequest) (proto.Message, error) {
	t, err := p.taskThatAllows(r, state.Update, "update")
	if err != nil {
		return nil, err
	}
	resources := m.GetResources().GetValue()
	if len(resources) == 0 {
		return empty, nil // only annotations, which the runtime has no use for
	}
	if err := json.Unmarshal(resources, new(specs.LinuxResources)); err != nil {
		return nil, fmt.Errorf("resources: %w: %w", err, errdefs.ErrInvalidArgument)
	}
	file := t.requestFile(r)
	if _, err = replay.OnDisk(r.Job, &t.Task, disk.WriteFile{Path: file, Data: resources}, disk.UntilDone); err == nil {
		_, err = t.run(r, runtime.Update(t.ID, file))
	}
	t.removeFiles(r.Job, file)
	return empty, err
}
