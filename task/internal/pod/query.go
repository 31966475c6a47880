package pod

import (
	"encoding/json"
	"fmt"

	api "github.com/containerd/containerd/api/runtime/task/v3"
	"github.com/containerd/containerd/api/types/runc/options"
	tasktypes "github.com/containerd/containerd/api/types/task"
	"github.com/containerd/errdefs"
	"google.golang.org/protobuf/proto"

	"github.com/sandboxshim/sandboxshim/internal/server/timeouts"
	"github.com/sandboxshim/sandboxshim/runtime"
	"github.com/sandboxshim/sandboxshim/task/internal/replay"
	"github.com/sandboxshim/sandboxshim/task/internal/state"
	"github.com/sandboxshim/sandboxshim/task/internal/taskapi"
)

// connect succeeds for an unknown ID too, since it is how containerd tests a shim.
func (p *Pod) connect(r *replay.Request, _ *api.ConnectRequest) (proto.Message, error) {
	if init, err := p.find(r.Address); err == nil {
		return p.connectReply(init.Pid), nil
	}
	return p.connectReply(0), nil
}

func (p *Pod) connectReply(pid uint32) *api.ConnectResponse {
	return &api.ConnectResponse{ShimPid: uint32(p.keeper.Pid), TaskPid: pid, Version: p.hello.Version}
}

func (p *Pod) probe(r *replay.Request, _ *api.PidsRequest) (proto.Message, error) {
	init, err := p.findEvenDeleted(r)
	if err != nil {
		return nil, err
	}
	return init.probeReply(), nil
}

func (p *Pod) state(r *replay.Request, _ *api.StateRequest) (proto.Message, error) {
	pr, err := p.findEvenDeleted(r)
	if err == nil && pr.exited() && !pr.ended() {
		pr.awaitEnd(r.Job, timeouts.Settling) // so as not to call a dead process running
		pr, err = p.findEvenDeleted(r)
	}
	if err != nil {
		return nil, err
	}
	return pr.stateReply(), nil
}

func (p *Pod) pids(r *replay.Request, _ *api.PidsRequest) (proto.Message, error) {
	init, err := p.find(r.Address)
	if err != nil {
		return nil, err
	}
	t, reply := init.task, new(api.PidsResponse)
	var pids []uint32
	switch {
	case init.Pid == 0 || init.ended():
	case t.Runtime.Native && t.OwnCgroup:
		pids, err = readCgroup(r, t, Kernel.Pids)
	default:
		pids, err = t.askRuntimeForPids(r)
	}
	execs := map[uint32]string{}
	for id, exec := range t.execs {
		if exec.Status == state.Running {
			execs[exec.Pid] = id
		}
	}
	for _, pid := range pids {
		info := &tasktypes.ProcessInfo{Pid: pid}
		if id, ok := execs[pid]; ok {
			info.Info = taskapi.Any(&options.ProcessDetails{ExecID: id})
		}
		reply.Processes = append(reply.Processes, info)
	}
	return reply, err
}

func (t *task) askRuntimeForPids(r *replay.Request) (pids []uint32, err error) {
	result, err := t.run(r, runtime.Pids(t.ID))
	if err == nil {
		if err = json.Unmarshal(runtime.Printed(result.Output), &pids); err != nil {
			err = fmt.Errorf("OCI runtime ps printed %q: %w", result.Output, err)
		}
	}
	return pids, err
}

func (p *Pod) stats(r *replay.Request, _ *api.StatsRequest) (proto.Message, error) {
	init, err := p.find(r.Address)
	if err != nil {
		return nil, err
	}
	if init.Status == state.Recovered {
		return nil, fmt.Errorf("cgroup does not exist: %w", errdefs.ErrNotFound)
	}
	metrics, err := readCgroup(r, init.task, Kernel.Stats)
	if err != nil {
		return nil, err
	}
	return &api.StatsResponse{Stats: taskapi.Any(metrics)}, nil
}

// readCgroup does one read of a task's cgroup at a time, since each takes a thread of the shared server.
func readCgroup[T any](r *replay.Request, t *task, read func(Kernel, *state.Task) (T, error)) (value T, err error) {
	if !r.AwaitTurnToRead() {
		return value, fmt.Errorf("an earlier request is still reading the cgroup: %w", r.Err())
	}
	t.askKernel(r.Job, func(k Kernel, t *state.Task) { value, err = read(k, t) })
	return value, err
}
