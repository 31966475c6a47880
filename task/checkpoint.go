package task

import (
	"cmp"
	"fmt"
	"os"
	"path/filepath"

	taskapi "github.com/containerd/containerd/api/runtime/task/v3"
	"github.com/containerd/containerd/api/types/runc/options"
	"github.com/containerd/errdefs"
	"github.com/containerd/typeurl/v2"
	"google.golang.org/protobuf/proto"

	"github.com/sandboxshim/sandboxshim/task/internal/state"
)

func (p *pod) checkpoint(c *call, r *taskapi.CheckpointTaskRequest) (proto.Message, error) {
	t, err := p.allow(c, state.Checkpoint)
	// An earlier run of this call may be what stopped the container.
	if t == nil || err != nil && !c.replayed {
		return nil, err
	}
	o := new(options.CheckpointOptions)
	if r.GetOptions().GetTypeUrl() != "" {
		if err := typeurl.UnmarshalTo(r.GetOptions(), o); err != nil {
			return nil, fmt.Errorf("checkpoint options: %w: %w", err, errdefs.ErrInvalidArgument)
		}
	}
	work := cmp.Or(o.GetWorkPath(), t.Runtime.CriuWorkPath)
	if work == "" {
		work = filepath.Join(t.Bundle.Work(), "criu-work")
		defer os.RemoveAll(work)
	}

	if _, err := t.run(c.ctx, c, append(checkpointArgs(r.GetPath(), work, o), t.ID)...); err != nil {
		kept := t.Bundle.Join("criu-dump.log")
		if log, readErr := os.ReadFile(filepath.Join(work, "dump.log")); readErr == nil && os.WriteFile(kept, log, 0o600) == nil {
			err = fmt.Errorf("%w (CRIU's log is in %s)", err, kept)
		}
		return nil, err
	}
	return empty, nil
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

// restoreArgs returns the command that starts a task from its checkpoint.
func (t *task) restoreArgs() []string {
	return appendFlags(append(t.createArgs("restore"), "--detach", "--no-subreaper"),
		"--image-path", t.Checkpoint, "--work-path", t.Runtime.CriuWorkPath, "--parent-path", t.ParentCheckpoint)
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
