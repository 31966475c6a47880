package pod

import (
	"cmp"
	"fmt"
	"path/filepath"

	api "github.com/containerd/containerd/api/runtime/task/v3"
	"github.com/containerd/containerd/api/types/runc/options"
	"github.com/containerd/errdefs"
	"github.com/containerd/typeurl/v2"
	"google.golang.org/protobuf/proto"

	"github.com/sandboxshim/sandboxshim/internal/protocol/wire"
	"github.com/sandboxshim/sandboxshim/runtime"
	"github.com/sandboxshim/sandboxshim/task/internal/disk"
	"github.com/sandboxshim/sandboxshim/task/internal/replay"
	"github.com/sandboxshim/sandboxshim/task/internal/state"
)

// maxCheckpointOptions keeps the command within a frame, although options grow sevenfold as flags.
const maxCheckpointOptions = 256 << 10

func (p *Pod) checkpoint(r *replay.Request, m *api.CheckpointTaskRequest) (proto.Message, error) {
	t, err := p.taskThatAllows(r, state.Checkpoint, "checkpoint")
	if err != nil {
		return nil, err
	}
	if size := len(m.GetOptions().GetValue()); size > maxCheckpointOptions {
		return nil, fmt.Errorf("the checkpoint options take %d bytes, and the limit is %d: %w", size, maxCheckpointOptions, errdefs.ErrResourceExhausted)
	}
	o := new(options.CheckpointOptions)
	if m.GetOptions().GetTypeUrl() != "" {
		if err := typeurl.UnmarshalTo(m.GetOptions(), o); err != nil {
			return nil, fmt.Errorf("checkpoint options: %w: %w", err, errdefs.ErrInvalidArgument)
		}
	}
	work := cmp.Or(o.GetWorkPath(), filepath.Join(t.inspect(r.Job).WorkDir, "criu-work"))
	if _, err = t.run(r, runtime.Checkpoint(t.ID, m.GetPath(), work, o)); err != nil {
		kept := t.Bundle.Join("criu-dump.log")
		keep := disk.CopyFile{From: filepath.Join(work, "dump.log"), To: kept}
		if _, copyErr := replay.OnDisk(r.Detached(), &t.Task, keep, disk.UntilStalled); copyErr == nil {
			err = fmt.Errorf("%w (CRIU's log is in %s)", err, kept)
		}
	}
	if o.GetWorkPath() == "" {
		_, _ = replay.OnDisk(r.Job, &t.Task, disk.Remove{Paths: []string{work}}, disk.UntilStalled)
	}
	return empty, err
}

// restoreCheckpoint starts the task from its checkpoint. The result is nil if it fails.
func (t *task) restoreCheckpoint(r *replay.Request) (*wire.Result, error) {
	found := t.inspect(r.Job)
	work := cmp.Or(t.Runtime.CriuWorkPath, found.WorkDir)
	result, err := t.init.launch(r, found, t.Runtime.Restore(t.ID, string(t.Bundle), t.Checkpoint, t.ParentCheckpoint, work))
	if err != nil {
		return nil, err
	}
	// The container runs, so it is better started without a manifest than failed.
	if err := t.adopt(r.Job, result.Pid); err != nil {
		t.log.WithError(err).Warn("after restoring the container")
	}
	return result, nil
}
