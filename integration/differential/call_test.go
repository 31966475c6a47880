package differential

import (
	"context"
	"errors"
	"fmt"
	"os"
	"syscall"

	"github.com/containerd/containerd/api/services/tasks/v1"
	"github.com/containerd/typeurl/v2"
	"github.com/opencontainers/runtime-spec/specs-go"
	"google.golang.org/protobuf/types/known/anypb"

	"github.com/sandboxshim/sandboxshim/integration/internal/harness"
)

// take makes a step on this side. p is the process as it is before the step.
func (s *side) take(ctx context.Context, st step, p process) reply {
	ctx, cancel := context.WithTimeout(ctx, harness.Patience())
	defer cancel()
	if st.fault != "" {
		path := s.shared(s.id + ".fault")
		if err := os.WriteFile(path, fmt.Appendln(nil, st.runtimeVerb(), st.fault), 0o644); err != nil {
			return reply{err: err}
		}
		defer os.Remove(path)
	}
	value, err := s.call(ctx, st, p)
	return reply{value, err}
}

// call returns a reply's content in words that are the same on both sides. They mean nothing after an error.
func (s *side) call(ctx context.Context, st step, p process) (string, error) {
	id, execID, i := s.id, st.process, s.instances[st.process]
	if st.process == initName {
		execID = ""
	}
	switch st.action {
	case create, addExec:
		return s.launch(ctx, st, p)
	case start:
		r, err := s.tasks.Start(ctx, &tasks.StartRequest{ContainerID: id, ExecID: execID})
		if err == nil && i.pid == 0 {
			i.pid = r.GetPid()
		}
		return s.describePid(r.GetPid()), err
	case kill:
		return nothing(s.tasks.Kill(ctx, &tasks.KillRequest{ContainerID: id, ExecID: execID, Signal: uint32(st.signal), All: st.all}))
	case remove:
		r, err := s.delete(ctx, execID)
		return s.describePid(r.GetPid()) + " " + s.describeExit(st.process, r), err
	case pause:
		return nothing(s.tasks.Pause(ctx, &tasks.PauseTaskRequest{ContainerID: id}))
	case resume:
		return nothing(s.tasks.Resume(ctx, &tasks.ResumeTaskRequest{ContainerID: id}))
	case state:
		r, err := s.tasks.Get(ctx, &tasks.GetRequest{ContainerID: id, ExecID: execID})
		return s.describeState(st.process, r.GetProcess()), err
	case wait:
		request := &tasks.WaitRequest{ContainerID: id, ExecID: execID}
		if p.phase != absent && !p.ended() {
			s.beginWait(ctx, i, request)
			return "in flight", nil
		}
		r, err := s.tasks.Wait(ctx, request)
		return s.describeExit(st.process, r), err
	case listPids:
		r, err := s.tasks.ListPids(ctx, &tasks.ListPidsRequest{ContainerID: id})
		return s.describePids(r.GetProcesses()), err
	case stats:
		r, err := s.tasks.Metrics(ctx, &tasks.MetricsRequest{Filters: []string{"id==" + id}})
		return describeMetrics(r.GetMetrics()), err
	case update:
		resources := &specs.LinuxResources{Pids: &specs.LinuxPids{Limit: new(int64(st.number))}}
		if st.flaw == badValue {
			resources = &specs.LinuxResources{CPU: &specs.LinuxCPU{Cpus: "none"}}
		}
		return nothing(s.tasks.Update(ctx, &tasks.UpdateTaskRequest{ContainerID: id, Resources: encode(resources, st.flaw)}))
	case resize:
		request := &tasks.ResizePtyRequest{ContainerID: id, ExecID: execID, Width: uint32(st.number), Height: uint32(st.number / 2)}
		if st.flaw == badValue {
			request.Width += 1 << 16
		}
		if _, err := s.tasks.ResizePty(ctx, request); err != nil || !p.exists() || p.stdio != terminal || p.stdinClosed {
			return "", err
		}
		return s.terminalSize(i.pid)
	case closeIO:
		if p.phase != absent {
			_ = i.stdin.Close()
		}
		return nothing(s.tasks.CloseIO(ctx, &tasks.CloseIORequest{ContainerID: id, ExecID: execID, Stdin: true}))
	case checkpoint:
		return nothing(s.tasks.Checkpoint(ctx, &tasks.CheckpointTaskRequest{ContainerID: id}))
	case feed:
		return nothing(fmt.Fprintln(i.stdin, line(st)))
	case quit:
		return "", s.Signal(int(i.pid), syscall.SIGUSR1)
	}
	return "", errors.New("unknown action")
}

func nothing[T any](_ T, err error) (string, error) { return "", err }

// launch calls Create or Exec, with new streams.
func (s *side) launch(ctx context.Context, st step, p process) (string, error) {
	io, err := newStreams(s.FIFODir(), st.launch.stdio)
	if err != nil {
		return "", err
	}
	i := &instance{streams: io}
	if p.phase != absent {
		defer i.close()
	} else {
		if earlier := s.instances[p.name]; earlier != nil {
			earlier.close()
		}
		s.instances[p.name] = i
		_ = os.Remove(s.shared(s.mark(p.name)))
	}

	if st.action == addExec {
		spec := &specs.Process{Args: s.arguments(p.name, st.launch), Cwd: "/"}
		return nothing(s.tasks.Exec(ctx, &tasks.ExecProcessRequest{
			ContainerID: s.id, ExecID: p.name, Spec: encode(spec, st.flaw),
			Stdin: io.stdinPath, Stdout: io.stdoutPath, Stderr: io.stderrPath, Terminal: st.launch.stdio == terminal,
		}))
	}
	r, err := s.tasks.Create(ctx, &tasks.CreateTaskRequest{
		ContainerID: s.id, Rootfs: s.rootfs(),
		Stdin: io.stdinPath, Stdout: io.stdoutPath, Stderr: io.stderrPath, Terminal: st.launch.stdio == terminal,
	})
	i.pid = r.GetPid()
	return s.describePid(i.pid), err
}

func (s *side) delete(ctx context.Context, execID string) (*tasks.DeleteResponse, error) {
	if execID == "" {
		return s.tasks.Delete(ctx, &tasks.DeleteTaskRequest{ContainerID: s.id})
	}
	return s.tasks.DeleteProcess(ctx, &tasks.DeleteProcessRequest{ContainerID: s.id, ExecID: execID})
}

// beginWait leaves a Wait in flight beyond its step.
func (s *side) beginWait(ctx context.Context, i *instance, request *tasks.WaitRequest) {
	ctx, cancel := context.WithCancel(context.WithoutCancel(ctx))
	waited := make(chan waitResult, 1)
	i.waited, i.cancelWait = waited, cancel
	go func() {
		response, err := s.tasks.Wait(ctx, request)
		waited <- waitResult{response, err}
	}()
}

// encode marshals a part of the OCI spec.
func encode(value any, f flaw) *anypb.Any {
	encoded, err := typeurl.MarshalAnyToProto(value)
	if err != nil {
		panic(err) // containerd's client registers these types.
	}
	if f == notJSON {
		encoded.Value = []byte("{")
	}
	return encoded
}
