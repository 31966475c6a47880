package task

import (
	"encoding/json"
	"fmt"
	"os"

	"github.com/containerd/containerd/api/events"
	taskapi "github.com/containerd/containerd/api/runtime/task/v3"
	"github.com/containerd/containerd/v2/pkg/identifiers"
	"github.com/containerd/errdefs"
	"google.golang.org/protobuf/proto"

	"github.com/sandboxshim/sandboxshim/internal/failpoint"
	"github.com/sandboxshim/sandboxshim/task/internal/state"
)

func (p *pod) exec(c *call, r *taskapi.ExecProcessRequest) (proto.Message, error) {
	if err := identifiers.Validate(r.GetExecID()); err != nil {
		return nil, fmt.Errorf("exec ID: %w", err)
	}
	v, err := p.look(address{id: r.GetID()})
	if err != nil {
		return nil, err
	}
	if v.ending {
		v.awaitSettling(c.ctx)
	}
	if _, err := parseOutput(r.GetStdout()); err != nil {
		return nil, err
	}
	spec, err := execSpec(r)
	if err != nil {
		return nil, err
	}

	t := v.task
	specFile := t.Bundle.Private(fmt.Sprintf("%d.json", c.id))
	err = failpoint.Around("exec.spec", func() error { return os.WriteFile(specFile, spec, 0o600) })
	if err == nil {
		err = p.commit("exec-added", func(ch *change) error {
			if t.execs[r.GetExecID()] != nil {
				return fmt.Errorf("exec %s: %w", r.GetExecID(), errdefs.ErrAlreadyExists)
			}
			if _, err := t.Init.Status.After(state.Exec); err != nil {
				return err
			}
			pr := &process{task: t, Process: &state.Process{
				ExecID: r.GetExecID(), Status: state.Created, SpecFile: specFile,
				Stdio: state.Stdio{Stdin: r.GetStdin(), Stdout: r.GetStdout(), Stderr: r.GetStderr(), Terminal: r.GetTerminal()},
			}}
			t.execs[pr.ExecID] = pr
			ch.save(pr)
			ch.publish(t, topicExecAdded, &events.TaskExecAdded{ContainerID: t.ID, ExecID: pr.ExecID})
			ch.answer(c, empty, nil)
			return nil
		})
	}
	if err != nil {
		_ = os.Remove(specFile)
	}
	return nil, err
}

// execSpec returns the process spec with the request's choice of a terminal.
// Other fields pass through unread, so those of a newer spec are kept.
func execSpec(r *taskapi.ExecProcessRequest) ([]byte, error) {
	var fields map[string]json.RawMessage
	if err := json.Unmarshal(r.GetSpec().GetValue(), &fields); err != nil {
		return nil, fmt.Errorf("the exec's process spec: %w: %w", err, errdefs.ErrInvalidArgument)
	}
	if fields == nil {
		return nil, fmt.Errorf("the exec has no process spec: %w", errdefs.ErrInvalidArgument)
	}
	fields["terminal"] = fmt.Append(nil, r.GetTerminal())
	return json.Marshal(fields)
}
