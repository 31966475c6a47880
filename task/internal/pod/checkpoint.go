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

	"github.com/sandboxshim/sandboxshim/internal/wire"
	"github.com/sandboxshim/sandboxshim/task/internal/disk"
	"github.com/sandboxshim/sandboxshim/task/internal/state"
)

// maxCheckpointOptions keeps the command within a frame, although options grow sevenfold as flags.
const maxCheckpointOptions = 256 << 10

func (r *request) checkpoint(m *api.CheckpointTaskRequest) (proto.Message, error) {
	t, err := r.taskThatAllows(state.Checkpoint)
	// An earlier run of this request may be what stopped the container.
	if t == nil || err != nil && (!r.replayed || !t.init.exited()) {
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
	work := cmp.Or(o.GetWorkPath(), filepath.Join(r.inspect(t).WorkDir, "criu-work"))
	if _, err = r.runRuntime(t, append(checkpointArgs(m.GetPath(), work, o), t.ID)...); err != nil {
		kept := t.Bundle.Join("criu-dump.log")
		keep := disk.Op{Verb: disk.CopyFile, Paths: []string{filepath.Join(work, "dump.log"), kept}}
		if _, copyErr := r.detached().doDisk(&t.Task, keep, disk.UntilStalled); copyErr == nil {
			err = fmt.Errorf("%w (CRIU's log is in %s)", err, kept)
		}
	}
	if o.GetWorkPath() == "" {
		_, _ = r.removeFiles(t, work).result(&r.job, disk.UntilStalled)
	}
	return empty, err
}

func checkpointArgs(image, work string, o *options.CheckpointOptions) []string {
	args := appendFlags([]string{"checkpoint"},
		"--image-path", image, "--work-path", work, "--parent-path", o.GetParentPath(), "--manage-cgroups-mode", o.GetCgroupsMode())
	for _, flag := range []struct {
		name string
		set  bool
	}{
		{"--tcp-established", o.GetOpenTcp()},
		{"--ext-unix-sk", o.GetExternalUnixSockets()},
		{"--shell-job", o.GetTerminal()},
		{"--file-locks", o.GetFileLocks()},
		{"--leave-running", !o.GetExit()},
	} {
		if flag.set {
			args = append(args, flag.name)
		}
	}
	for _, namespace := range o.GetEmptyNamespaces() {
		args = append(args, "--empty-ns", namespace)
	}
	return args
}

// restoreCheckpoint starts a task from its checkpoint. The result is nil if it fails.
func (r *request) restoreCheckpoint(t *task) (*wire.Result, error) {
	found := r.inspect(t)
	result, err := r.launch(t.init, found, appendFlags(append(t.createArgs("restore"), "--detach", "--no-subreaper"),
		"--image-path", t.Checkpoint, "--work-path", cmp.Or(t.Runtime.CriuWorkPath, found.WorkDir), "--parent-path", t.ParentCheckpoint))
	if err != nil {
		return nil, err
	}
	// The container runs, so it is better started without a manifest than failed.
	if err := r.adopt(t, result.Pid); err != nil {
		t.log.WithError(err).Warn("after restoring the container")
	}
	return result, nil
}

// appendFlags appends those pairs of flag and value that have a value.
func appendFlags(args []string, pairs ...string) []string {
	for i := 0; i < len(pairs); i += 2 {
		if pairs[i+1] != "" {
			args = append(args, pairs[i], pairs[i+1])
		}
	}
	return args
}
