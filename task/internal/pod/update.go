package pod

import (
	"encoding/json"
	"fmt"

	api "github.com/containerd/containerd/api/runtime/task/v3"
	"github.com/containerd/errdefs"
	"github.com/opencontainers/runtime-spec/specs-go"
	"google.golang.org/protobuf/proto"

	"github.com/sandboxshim/sandboxshim/task/internal/disk"
	"github.com/sandboxshim/sandboxshim/task/internal/state"
)

func (r *request) update(m *api.UpdateTaskRequest) (proto.Message, error) {
	t, err := r.taskThatAllows(state.Update)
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
	if _, err = r.doDisk(&t.Task, disk.Op{Verb: disk.WriteFile, Paths: []string{file}, Data: resources}, disk.UntilDone); err == nil {
		_, err = r.runRuntime(t, "update", "--resources", file, t.ID)
	}
	r.removeFiles(t, file)
	return empty, err
}
