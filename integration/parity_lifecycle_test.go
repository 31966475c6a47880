package integration

import (
	"errors"
	"fmt"
	"slices"
	"syscall"
	"testing"

	statsv1 "github.com/containerd/cgroups/v3/cgroup1/stats"
	statsv2 "github.com/containerd/cgroups/v3/cgroup2/stats"
	taskapi "github.com/containerd/containerd/api/runtime/task/v3"
	runcoptions "github.com/containerd/containerd/api/types/runc/options"
	containerd "github.com/containerd/containerd/v2/client"
	"github.com/containerd/containerd/v2/pkg/cio"
	"github.com/containerd/containerd/v2/pkg/oci"
	"github.com/containerd/typeurl/v2"
	"github.com/opencontainers/runtime-spec/specs-go"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/sandboxshim/sandboxshim/integration/internal/harness"
)

// eventHistory waits for a task's delete event, and returns all of its events as "TOPIC" or "TOPIC EXEC".
func eventHistory(f *harness.Fixture, id string) []string {
	f.T.Helper()
	f.AwaitEvent("/tasks/delete", id, "")
	var history []string
	for _, event := range f.Events.Of(id) {
		entry := event.Topic[len("/tasks/"):]
		if event.ExecID != "" {
			entry += " " + event.ExecID
		}
		history = append(history, entry)
	}
	return history
}

type cgroupFigures struct{ memory, memoryLimit, pidsLimit, cpuTime uint64 }

// statsOf calls Stats, whose reply must be of the node's cgroup version.
func statsOf(f *harness.Fixture, task containerd.Task) cgroupFigures {
	f.T.Helper()
	metric, err := task.Metrics(f.Ctx)
	f.Must(err)
	if f.CgroupV2() {
		var m statsv2.Metrics
		f.Must(typeurl.UnmarshalTo(metric.Data, &m))
		return cgroupFigures{m.GetMemory().GetUsage(), m.GetMemory().GetUsageLimit(), m.GetPids().GetLimit(), m.GetCPU().GetUsageUsec()}
	}
	var m statsv1.Metrics
	f.Must(typeurl.UnmarshalTo(metric.Data, &m))
	usage := m.GetMemory().GetUsage()
	return cgroupFigures{usage.GetUsage(), usage.GetLimit(), m.GetPids().GetLimit(), m.GetCPU().GetUsage().GetTotal()}
}

func TestParityPauseStatsUpdate(t *testing.T) {
	t.Parallel()
	run := onOneNode(t, harness.Options{})

	run("a pause outlasts a restart of containerd", func(t *testing.T, f *harness.Fixture) {
		task := f.Run(harness.Container{ID: "pause", Steps: "await thaw exit 8"}, nil)
		exec := f.Exec(task, "e", "pause", nil)
		f.Must(task.Pause(f.Ctx))
		f.Must(f.Trigger("thaw"))
		require.Error(t, task.Pause(f.Ctx), "a second Pause")
		f.Restart(syscall.SIGKILL)
		assert.Equal(t, containerd.Paused, f.Status(task).Status)
		assert.Equal(t, containerd.Paused, f.Status(exec).Status)
		f.Must(task.Resume(f.Ctx))
		assert.EqualValues(t, 8, f.Wait(task).Code)
		assert.EqualValues(t, 137, f.Wait(exec).Code)
	})
	run("events of a pause", func(t *testing.T, f *harness.Fixture) {
		task := f.Run(harness.Container{ID: "events", Steps: "pause"}, nil)
		f.Exec(task, "e", "pause", nil)
		require.Error(t, task.Resume(f.Ctx), "Resume of a running task")
		f.Must(task.Pause(f.Ctx))
		f.Must(task.Resume(f.Ctx))
		assert.Equal(t, containerd.Running, f.Status(task).Status)
		f.Must(task.Kill(f.Ctx, syscall.SIGKILL))
		f.Wait(task)
		f.Delete(task)
		assert.Equal(t, []string{"create", "start", "exec-added e", "exec-started e", "paused", "resumed", "exit e", "exit", "delete"}, eventHistory(f, "events"))
	})
	run("SIGKILL ends a paused task", func(t *testing.T, f *harness.Fixture) {
		task := f.Run(harness.Container{ID: "killed", Steps: "pause"}, nil)
		f.Must(task.Pause(f.Ctx))
		f.Must(task.Kill(f.Ctx, syscall.SIGKILL))
		assert.EqualValues(t, 137, f.Wait(task).Code)
		assert.Equal(t, containerd.Stopped, f.Status(task).Status)
		f.Delete(task)
	})
	run("stats and update", func(t *testing.T, f *harness.Fixture) {
		task := f.Run(harness.Container{ID: "stats", Steps: "alloc 16 mark allocated pause", Spec: []oci.SpecOpts{oci.WithMemoryLimit(64 << 20)}}, nil)
		f.AwaitMark("allocated")
		before := statsOf(f, task)
		assert.GreaterOrEqual(t, before.memory, uint64(16<<20))
		assert.EqualValues(t, 64<<20, before.memoryLimit)
		assert.Positive(t, before.cpuTime)

		f.Must(task.Update(f.Ctx, containerd.WithResources(&specs.LinuxResources{
			Memory: &specs.LinuxMemory{Limit: new(int64(128 << 20))},
			Pids:   &specs.LinuxPids{Limit: new(int64(77))},
		})))
		after := statsOf(f, task)
		assert.EqualValues(t, 128<<20, after.memoryLimit)
		assert.EqualValues(t, 77, after.pidsLimit)

		require.Error(t, task.Update(f.Ctx, containerd.WithResources(&specs.LinuxResources{CPU: &specs.LinuxCPU{Cpus: "none"}})))
		assert.Equal(t, containerd.Running, f.Status(task).Status)
	})
}

func TestParityOOM(t *testing.T) {
	t.Parallel()
	run := onOneNode(t, harness.Options{})
	limit := []oci.SpecOpts{oci.WithMemoryLimit(32 << 20), oci.WithMemorySwap(32 << 20)}

	run("the event comes before the exit that it caused", func(t *testing.T, f *harness.Fixture) {
		task := f.Run(harness.Container{ID: "init", Steps: "alloc 256", Spec: limit}, nil)
		assert.EqualValues(t, 137, f.Wait(task).Code)
		f.Delete(task)
		assert.Equal(t, []string{"create", "start", "oom", "exit", "delete"}, slices.Compact(eventHistory(f, "init")))
	})
	run("the event follows the start, however slow", func(t *testing.T, f *harness.Fixture) {
		task := f.Create(harness.Container{ID: "early", Steps: "alloc 256", Spec: limit}, nil)
		f.Must(f.WrapRuntime(`[ "$verb" = start ] && { "$runtime" "$@" || exit; ` + awaitShared("return") + `; exit; }`))
		started := inBackground(func() error { return task.Start(f.Ctx) })
		awaitReaped(f, int(task.Pid()))
		beginWait(f, task).requirePending()
		f.Must(errors.Join(f.Trigger("return"), started(), f.WrapRuntime("")))
		requireExit(f, task, 137)
		assert.Equal(t, []string{"create", "start", "oom", "exit", "delete"}, slices.Compact(eventHistory(f, "early")))
	})
	run("it is watched from Create", func(t *testing.T, f *harness.Fixture) {
		task := f.Create(harness.Container{ID: "created", Steps: "pause", Spec: limit}, nil)
		assert.EqualValues(t, 137, f.Wait(f.Exec(task, "e", "alloc 256", nil)).Code)
		f.AwaitEvent("/tasks/oom", "created", "")
	})
	run("SIGKILL is no OOM", func(t *testing.T, f *harness.Fixture) {
		task := f.Run(harness.Container{ID: "killed", Steps: "pause", Spec: limit}, nil)
		f.Must(task.Kill(f.Ctx, syscall.SIGKILL))
		f.Wait(task)
		f.Delete(task)
		assert.Equal(t, []string{"create", "start", "exit", "delete"}, eventHistory(f, "killed"))
	})
}

func TestParityLifecycle(t *testing.T) {
	t.Parallel()
	run := onOneNode(t, harness.Options{})

	run("exec while created", func(t *testing.T, f *harness.Fixture) {
		task := f.Create(harness.Container{ID: "created", Steps: "pause"}, nil)
		assert.EqualValues(t, 9, f.Wait(f.Exec(task, "e", "exit 9", nil)).Code)
		assert.Equal(t, containerd.Created, f.Status(task).Status)
	})
	run("a failed exec start releases Wait", func(t *testing.T, f *harness.Fixture) {
		exec, err := f.Run(harness.Container{ID: "bad-exec", Steps: "pause"}, nil).Exec(f.Ctx, "e", &specs.Process{Args: []string{"/absent"}, Cwd: "/"}, cio.NullIO)
		f.Must(err)
		exited, err := exec.Wait(f.Ctx)
		f.Must(err)
		err = exec.Start(f.Ctx)
		require.ErrorContains(t, err, "OCI runtime exec failed: ")
		require.Regexp(t, "(?i)no such file or directory", err)
		exit := <-exited
		f.Must(exit.Error())
	})
	run("Pids names execs", func(t *testing.T, f *harness.Fixture) {
		task := f.Run(harness.Container{ID: "pids", Steps: "pause"}, nil)
		exec := f.Exec(task, "named", "pause", nil)
		processes, err := task.Pids(f.Ctx)
		f.Must(err)
		names := map[uint32]string{}
		for _, p := range processes {
			var details runcoptions.ProcessDetails
			if p.Info.GetValue() != nil {
				f.Must(typeurl.UnmarshalTo(p.Info, &details))
			}
			names[p.Pid] = details.ExecID
		}
		assert.Len(t, names, 2)
		assert.Contains(t, names, task.Pid())
		assert.Equal(t, "named", names[exec.Pid()])
	})
	for _, owner := range []string{"host", "pod"} {
		run("init's exit kills the rest in the "+owner+"'s pid namespace", func(t *testing.T, f *harness.Fixture) {
			neighbour := f.Run(harness.Container{ID: owner + "-neighbour", Pod: owner, Steps: "pause"}, nil)
			namespace := oci.WithHostNamespace(specs.PIDNamespace)
			if owner == "pod" {
				namespace = oci.WithLinuxNamespace(specs.LinuxNamespace{Type: specs.PIDNamespace, Path: fmt.Sprintf("/proc/%d/ns/pid", neighbour.Pid())})
			}
			steps := fmt.Sprintf("background pause mark %[1]s-forked await %[1]s-leave", owner)
			task := f.Run(harness.Container{ID: owner, Pod: owner, Steps: steps, Spec: []oci.SpecOpts{namespace}}, nil)
			f.AwaitMark(owner + "-forked")
			processes, err := task.Pids(f.Ctx)
			f.Must(err)
			require.Len(t, processes, 2)
			f.Must(f.Trigger(owner + "-leave"))
			for _, p := range processes {
				f.Must(f.AwaitEnd(f.Ctx, int(p.Pid)))
			}
			assert.Zero(t, f.Wait(task).Code)
			assert.True(t, f.Alive(int(neighbour.Pid())))
		})
	}
	run("killing all of a paused task ends its execs", func(t *testing.T, f *harness.Fixture) {
		task := f.Run(harness.Container{ID: "thaw", Steps: "pause"}, nil)
		exec := f.Exec(task, "e", "pause", nil)
		f.Must(task.Pause(f.Ctx))
		f.Must(task.Kill(f.Ctx, syscall.SIGKILL, containerd.WithKillAll))
		assert.EqualValues(t, 137, f.Wait(exec).Code)
		assert.EqualValues(t, 137, f.Wait(task).Code)
		f.Delete(task)
	})
	run("Delete tolerates missing runtime state", func(t *testing.T, f *harness.Fixture) {
		task := f.Run(harness.Container{ID: "stateless", Steps: "exit 10"}, nil)
		f.Wait(task)
		f.Output("runc", "--root", "/run/containerd/runc/test", "delete", "stateless")
		assert.EqualValues(t, 10, f.Delete(task).Code)
	})
	run("Connect takes any ID, and Shutdown waits for the last task", func(t *testing.T, f *harness.Fixture) {
		task := f.Run(harness.Container{ID: "shutdown", Steps: "await finish exit 11"}, nil)
		shim := f.Shim("shutdown")
		reply, err := shim.Connect(f.Ctx, &taskapi.ConnectRequest{ID: "unknown"})
		f.Must(err)
		assert.Zero(t, reply.TaskPid)
		assert.True(t, f.Alive(int(reply.ShimPid)))
		_, err = shim.Shutdown(f.Ctx, &taskapi.ShutdownRequest{ID: "shutdown"})
		f.Must(err)
		f.Must(f.Trigger("finish"))
		assert.EqualValues(t, 11, f.Wait(task).Code)
	})
}

func TestParityErrorsThatCallersRead(t *testing.T) {
	t.Parallel()
	f := harness.New(t, harness.Options{})
	f.Run(harness.Container{ID: "sandbox", Pod: "pod", Steps: "pause"}, nil)
	task := f.Run(harness.Container{ID: "task", Pod: "pod", Steps: "await go"}, nil)
	shim := f.Shim("task")
	spec, err := typeurl.MarshalAnyToProto(harness.ProcessSpec("pause"))
	f.Must(err)
	expect := func(code codes.Code, text string) func(any, error) {
		return func(_ any, err error) {
			t.Helper()
			assert.Equal(t, code, status.Code(err), "%v", err)
			assert.Contains(t, status.Convert(err).Message(), text)
		}
	}
	addExec := func(id string) (any, error) {
		return shim.Exec(f.Ctx, &taskapi.ExecProcessRequest{ID: "task", ExecID: id, Spec: spec})
	}
	kill := func(id, execID string) (any, error) {
		return shim.Kill(f.Ctx, &taskapi.KillRequest{ID: id, ExecID: execID, Signal: uint32(syscall.SIGKILL)})
	}

	expect(codes.NotFound, "")(shim.State(f.Ctx, &taskapi.StateRequest{ID: "unknown"}))
	expect(codes.NotFound, "")(shim.State(f.Ctx, &taskapi.StateRequest{ID: "task", ExecID: "unknown"}))
	expect(codes.NotFound, "")(kill("unknown", ""))
	expect(codes.OK, "")(addExec("unstarted"))
	expect(codes.AlreadyExists, "")(addExec("unstarted"))
	expect(codes.FailedPrecondition, "")(kill("task", "unstarted"))

	finished := f.Exec(task, "finished", "exit 0", nil)
	f.Wait(finished)
	expect(codes.NotFound, "process already finished")(kill("task", "finished"))
	f.Delete(finished)
	expect(codes.NotFound, "")(shim.Delete(f.Ctx, &taskapi.DeleteRequest{ID: "task", ExecID: "finished"}))

	f.Must(f.Trigger("go"))
	f.Wait(task)
	expect(codes.NotFound, "process already finished")(kill("task", ""))
	expect(codes.FailedPrecondition, "")(shim.Start(f.Ctx, &taskapi.StartRequest{ID: "task", ExecID: "unstarted"}))
	_, err = addExec("late")
	require.ErrorContains(t, err, "cannot exec in a stopped state")
	f.Delete(task)
	expect(codes.NotFound, "")(shim.Delete(f.Ctx, &taskapi.DeleteRequest{ID: "task"}))

	// Docker derives 127 and 126 from these words, which are runc's or crun's.
	for id, tc := range map[string]struct{ program, want string }{
		"not-found":      {"absent", "executable file (`absent` )?not found"},
		"not-executable": {"/proc/version", "permission denied|exists but it is not executable"},
	} {
		err := refusal(f, harness.Container{ID: id, Spec: []oci.SpecOpts{oci.WithProcessArgs(tc.program)}}, cio.NullIO)
		require.ErrorContains(t, err, "OCI runtime create failed: ")
		require.Regexp(t, tc.want, err)
	}
}
