package pod

import (
	"encoding/json"
	"fmt"

	"github.com/containerd/containerd/api/events"
	api "github.com/containerd/containerd/api/runtime/task/v3"
	"github.com/containerd/containerd/v2/pkg/identifiers"
	"github.com/containerd/errdefs"
	"google.golang.org/protobuf/proto"

	"github.com/sandboxshim/sandboxshim/internal/server/timeouts"
	"github.com/sandboxshim/sandboxshim/task/internal/disk"
	"github.com/sandboxshim/sandboxshim/task/internal/replay"
	"github.com/sandboxshim/sandboxshim/task/internal/state"
	"github.com/sandboxshim/sandboxshim/task/internal/taskapi"
)

// maxStoredSpec is far more than a usual process spec. A larger one would burden the keeper's memory.
const maxStoredSpec = 64 << 10

func (p *Pod) exec(r *replay.Request, m *api.ExecProcessRequest) (proto.Message, error) {
	if err := identifiers.Validate(m.GetExecID()); err != nil {
		return nil, fmt.Errorf("exec ID: %w", err)
	}
	if err := p.keepPaceWithEvents(r.Job); err != nil {
		return nil, err
	}
	init, err := p.find(taskapi.Address{ID: m.GetID()})
	if err != nil {
		return nil, err
	}
	if _, err := parseOutput(m.GetStdout()); err != nil {
		return nil, err
	}
	spec, err := execSpec(m)
	if err != nil {
		return nil, err
	}
	if init.exited() {
		init.awaitEnd(r.Job, timeouts.Settling) // so as to refuse with the words that callers know
	}
	t := init.task
	pr := &process{task: t, Process: &state.Process{
		ExecID: m.GetExecID(), Status: state.Created, SpecFile: t.requestFile(r), Stdio: stdioOf(m),
	}}
	if err = checkSize(state.Encode(pr.Process)); err != nil {
		return nil, err
	}
	if err = t.admitExec(pr.ExecID); err == nil {
		err = pr.keepSpec(r, spec)
	}
	if err == nil {
		err = t.admitExec(pr.ExecID)
	}
	if err != nil {
		t.removeFiles(r.Job, pr.SpecFile)
		return nil, err
	}
	t.execs[pr.ExecID] = pr
	r.CommitWithReply("exec-added", pr.save, t.publish(&events.TaskExecAdded{ContainerID: t.ID, ExecID: pr.ExecID}))
	return empty, nil
}

// keepSpec leaves the file to the keeper where it can. A trip to the disk worker is a tenth of a health probe's CPU.
func (pr *process) keepSpec(r *replay.Request, spec []byte) error {
	t := pr.task
	if t.pod.hello.Protocol >= 5 && len(spec) <= maxStoredSpec {
		pr.Spec = string(spec)
		return nil
	}
	_, err := replay.OnDisk(r.Job, &t.Task, disk.WriteFile{Path: pr.SpecFile, Data: spec}, disk.UntilDone)
	return err
}

// requestFile is where a request puts JSON for the runtime to read.
func (t *task) requestFile(r *replay.Request) string {
	return t.Bundle.Private(fmt.Sprintf("%d.json", r.ID))
}

func (t *task) admitExec(id string) error {
	if t.execs[id] != nil {
		return fmt.Errorf("exec %s: %w", id, errdefs.ErrAlreadyExists)
	}
	if t.Init.Pid == 0 { // it has yet to be restored from a checkpoint
		return fmt.Errorf("cannot exec in a created state: %w", errdefs.ErrFailedPrecondition)
	}
	return t.Init.Status.Allows(state.Exec)
}

// execSpec returns the process spec with the request's choice of a terminal.
// Other fields pass through unread, so those of a newer spec are kept.
func execSpec(m *api.ExecProcessRequest) ([]byte, error) {
	var fields map[string]json.RawMessage
	if err := json.Unmarshal(m.GetSpec().GetValue(), &fields); err != nil {
		return nil, fmt.Errorf("the exec's process spec: %w: %w", err, errdefs.ErrInvalidArgument)
	}
	if fields == nil {
		return nil, fmt.Errorf("the exec has no process spec: %w", errdefs.ErrInvalidArgument)
	}
	fields["terminal"] = fmt.Append(nil, m.GetTerminal())
	return json.Marshal(fields)
}
