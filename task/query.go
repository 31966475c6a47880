package task

import (
	"context"
	"encoding/json"
	"fmt"
	"slices"

	taskapi "github.com/containerd/containerd/api/runtime/task/v3"
	"github.com/containerd/containerd/api/types/runc/options"
	tasktypes "github.com/containerd/containerd/api/types/task"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/sandboxshim/sandboxshim/task/internal/state"
)

// connect succeeds for an unknown ID too: it is how containerd tests a shim.
func (p *pod) connect(c *call, _ *taskapi.ConnectRequest) (proto.Message, error) {
	v, _ := p.look(c.address)
	return p.connectResponse(v.now.Pid), nil
}

func (p *pod) connectResponse(pid uint32) *taskapi.ConnectResponse {
	return &taskapi.ConnectResponse{ShimPid: uint32(p.keeperID.Pid), TaskPid: pid, Version: p.hello.Version}
}

func (p *pod) probe(c *call, _ *taskapi.PidsRequest) (proto.Message, error) {
	v, err := p.look(c.address)
	return probeResponse(v.now.Pid), err
}

// probeResponse names init even after its exit. A starting containerd deletes a
// task that has no pids, which is how the runc shim's exits are lost.
func probeResponse(pid uint32) *taskapi.PidsResponse {
	return &taskapi.PidsResponse{Processes: []*tasktypes.ProcessInfo{{Pid: pid}}}
}

func (p *pod) state(c *call, _ *taskapi.StateRequest) (proto.Message, error) {
	v, err := p.look(c.address)
	if err != nil {
		return nil, err
	}
	if v.ending {
		v.awaitSettling(c.ctx)
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	if _, err := p.find(c.address); err != nil {
		return nil, err
	}
	return v.stateResponse(), nil
}

// stateResponse needs the mutex held.
func (pr *process) stateResponse() *taskapi.StateResponse {
	t := pr.task
	r := &taskapi.StateResponse{
		ID: t.ID, ExecID: pr.ExecID, Bundle: string(t.Bundle), Pid: pr.Pid, Status: apiStatus[pr.Status],
		Stdin: pr.Stdio.Stdin, Stdout: pr.Stdio.Stdout, Stderr: pr.Stdio.Stderr, Terminal: pr.Stdio.Terminal,
	}
	if !pr.isInit() {
		r.ID = pr.ExecID
	}
	switch {
	case pr.Status.Ended():
		r.Status, r.ExitStatus, r.ExitedAt = tasktypes.Status_STOPPED, pr.Exit.ExitStatus(), timestamppb.New(pr.Exit.At)
	case t.Init.Status == state.Paused || t.Init.Status == state.Pausing:
		r.Status = apiStatus[t.Init.Status]
	}
	return r
}

// wait leaves the call with the process, so that no later Delete can come
// between the exit and the answer.
func (p *pod) wait(c *call, _ *taskapi.WaitRequest) (proto.Message, error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	pr, err := p.find(c.address)
	if err != nil {
		return nil, err
	}
	pr.waiters = append(pr.waiters, c)
	pr.answerWaiters()
	context.AfterFunc(c.ctx, func() {
		p.mu.Lock()
		defer p.mu.Unlock()
		pr.waiters = slices.DeleteFunc(pr.waiters, func(w *call) bool { return w == c })
		p.reply(c, nil, c.ctx.Err())
	})
	return nil, nil
}

// answerWaiters needs the mutex held.
func (pr *process) answerWaiters() {
	if pr.Exit == nil || pr.flushing && pr.Status != state.Deleted {
		return
	}
	for _, c := range pr.waiters {
		pr.task.pod.reply(c, &taskapi.WaitResponse{ExitStatus: pr.Exit.ExitStatus(), ExitedAt: timestamppb.New(pr.Exit.At)}, nil)
	}
	pr.waiters = nil
}

func (p *pod) pids(c *call, _ *taskapi.PidsRequest) (proto.Message, error) {
	v, err := p.look(c.address)
	if err != nil {
		return nil, err
	}
	response := new(taskapi.PidsResponse)
	// After the exit, init's pid may be another process's.
	if v.now.Pid == 0 || v.now.Status.Ended() {
		return response, nil
	}
	pids, err := v.listPids(c)
	if err != nil {
		return nil, err
	}

	execs := map[uint32]string{}
	p.mu.Lock()
	for id, exec := range v.task.execs {
		if exec.Status == state.Running {
			execs[exec.Pid] = id
		}
	}
	p.mu.Unlock()
	for _, pid := range pids {
		info := &tasktypes.ProcessInfo{Pid: pid}
		if id, ok := execs[pid]; ok {
			info.Info = marshalAny(&options.ProcessDetails{ExecID: id})
		}
		response.Processes = append(response.Processes, info)
	}
	return response, nil
}

func (v view) listPids(c *call) (pids []uint32, err error) {
	t := v.task
	if t.Runtime.Native && v.owner.OwnCgroup {
		return v.owner.Cgroup.Pids()
	}
	result, err := t.run(c.ctx, c, "ps", "--format", "json", t.ID)
	if err != nil {
		return nil, err
	}
	if err := json.Unmarshal(result.Output, &pids); err != nil {
		return nil, fmt.Errorf("OCI runtime ps printed %q: %w", result.Output, err)
	}
	return pids, nil
}

func (p *pod) stats(c *call, _ *taskapi.StatsRequest) (proto.Message, error) {
	v, err := p.look(c.address)
	if err != nil {
		return nil, err
	}
	metrics, err := v.owner.Cgroup.Stats()
	if err != nil {
		return nil, err
	}
	return &taskapi.StatsResponse{Stats: marshalAny(metrics)}, nil
}
