package integration

import (
	"slices"
	"syscall"
	"testing"

	"github.com/containerd/containerd/api/events"
	taskapi "github.com/containerd/containerd/api/runtime/task/v3"
	"github.com/containerd/containerd/api/services/tasks/v1"
	"github.com/containerd/containerd/api/types/runc/options"
	tasktypes "github.com/containerd/containerd/api/types/task"
	containerd "github.com/containerd/containerd/v2/client"
	"github.com/containerd/containerd/v2/pkg/cio"
	"github.com/containerd/containerd/v2/pkg/oci"
	"github.com/containerd/typeurl/v2"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/sandboxshim/sandboxshim/integration/internal/harness"
)

// The events come in the order of the calls, and init's exit follows those of its execs.
func TestLifecycleAndItsEvents(t *testing.T) {
	f := parallelNode(t, harness.Options{})
	task := f.Create(harness.Container{ID: "life", Steps: "mark ran await go exit 9"}, nil)
	assert.Equal(t, containerd.Created, f.Status(task).Status)
	assert.Zero(t, f.Marks("ran"))
	assert.Contains(t, f.TaskLeaks(), "mount "+f.Bundle("life")+"/rootfs")

	f.Must(task.Start(f.Ctx))
	f.AwaitMark("ran")
	state, err := f.Shim("life").State(f.Ctx, &taskapi.StateRequest{ID: "life"})
	f.Must(err)
	assert.Equal(t, tasktypes.Status_RUNNING, state.Status)
	assert.Equal(t, task.Pid(), state.Pid)
	assert.Equal(t, f.Bundle("life"), state.Bundle)

	brief := f.Exec(task, "brief", "exit 3", nil)
	requireExecExit(f, task, brief, 3)
	lasting := f.Exec(task, "lasting", "pause", nil)
	f.Must(task.Pause(f.Ctx))
	assert.Equal(t, containerd.Paused, f.Status(task).Status)
	assert.Equal(t, containerd.Paused, f.Status(lasting).Status)
	f.Must(task.Resume(f.Ctx))
	assert.Equal(t, containerd.Running, f.Status(lasting).Status)
	endNow(f, "go")
	requireExecStopped(f, task, lasting, 137)
	requireExit(f, task, 9)

	told := eventsOf(f, "life")
	require.Equal(t, []string{
		"create", "start",
		"exec-added brief", "exec-started brief", "exit brief",
		"exec-added lasting", "exec-started lasting",
		"paused", "resumed",
		"exit lasting", "exit", "delete",
	}, story(told))
	created := told[0].Payload.(*events.TaskCreate)
	assert.Equal(t, task.Pid(), created.Pid)
	assert.Equal(t, f.Bundle("life"), created.Bundle)
	assert.Equal(t, task.Pid(), told[1].Payload.(*events.TaskStart).Pid)
	assert.Equal(t, brief.Pid(), told[3].Payload.(*events.TaskExecStarted).Pid)
	for _, event := range told {
		assert.Equal(t, f.Namespace, event.Namespace)
	}
}

func TestTaskThatNeverStarts(t *testing.T) {
	f := parallelNode(t, harness.Options{})
	killed := f.Create(harness.Container{ID: "killed", Steps: "mark ran"}, nil)
	f.Must(killed.Kill(f.Ctx, syscall.SIGKILL))
	requireStopped(f, killed, 137)
	require.Error(t, killed.Start(f.Ctx))
	requireExit(f, killed, 137)
	assert.Zero(t, f.Record("killed").StartedAt)

	// Only the Go client refuses to delete a created task.
	deleted := f.Create(harness.Container{ID: "deleted", Steps: "mark ran"}, nil)
	waiting := beginWait(f, deleted)
	waiting.requirePending()
	response, err := f.Client.TaskService().Delete(f.Ctx, &tasks.DeleteTaskRequest{ContainerID: "deleted"})
	f.Must(err)
	exit := harness.NewExit(response.ExitStatus, response.ExitedAt.AsTime())
	assert.EqualValues(t, 137, exit.Code)
	assert.Equal(t, exit, waiting.exit())
	requireRecorded(f, f.Record("deleted"), deleted, exit)
	assert.Zero(t, f.Marks("ran"))
}

func TestKill(t *testing.T) {
	f := parallelNode(t, harness.Options{})
	task := f.Run(harness.Container{ID: "target", Steps: "note USR1 init mark init-up pause"}, nil)
	exec := f.Exec(task, "exec", "note USR1 exec mark exec-up pause", nil)
	f.AwaitMark("init-up")
	f.AwaitMark("exec-up")

	f.Must(task.Kill(f.Ctx, syscall.SIGUSR1))
	f.AwaitMark("init")
	f.Must(exec.Kill(f.Ctx, syscall.SIGUSR1))
	f.AwaitMark("exec")
	f.Must(exec.Kill(f.Ctx, syscall.SIGTERM))
	requireExecExit(f, task, exec, 143)
	assert.Equal(t, 1, f.Marks("init"))
	assert.Equal(t, 1, f.Marks("exec"))

	f.Must(task.Pause(f.Ctx))
	f.Must(task.Kill(f.Ctx, syscall.SIGKILL))
	requireExit(f, task, 137)

	all := f.Run(harness.Container{ID: "all", Steps: "pause", Spec: sharedPids}, nil)
	exec = f.Exec(all, "exec", "pause", nil)
	f.Must(all.Kill(f.Ctx, syscall.SIGKILL, containerd.WithKillAll))
	requireExecExit(f, all, exec, 137)
	requireExit(f, all, 137)
}

func TestInitExitKillsTheRestOfASharedPidNamespace(t *testing.T) {
	f := parallelNode(t, harness.Options{})
	var out harness.Buffer
	args := oci.WithProcessArgs("/workload", "background", "mark child pause", "await", "go", "exit", "4")
	task := f.Run(harness.Container{ID: "shared", Spec: append(slices.Clone(sharedPids), args)}, f.Streams(nil, &out, nil))
	exec := f.Exec(task, "exec", "pause", nil)
	f.AwaitMark("child")
	processes, err := task.Pids(f.Ctx)
	f.Must(err)
	require.Len(t, processes, 3)

	endNow(f, "go")
	for _, p := range processes {
		f.Must(f.AwaitEnd(f.Ctx, int(p.Pid)))
	}
	requireExecStopped(f, task, exec, 137)
	requireExit(f, task, 4)
	told := story(eventsOf(f, "shared"))
	assert.Equal(t, []string{"exit exec", "exit", "delete"}, told[len(told)-3:])
}

func TestPidsNamesExecs(t *testing.T) {
	f := parallelNode(t, harness.Options{})
	task := f.Run(harness.Container{ID: "listed", Steps: "pause"}, nil)
	exec := f.Exec(task, "exec", "await go", nil)
	listed := func() map[uint32]string {
		processes, err := task.Pids(f.Ctx)
		f.Must(err)
		execIDs := map[uint32]string{}
		for _, p := range processes {
			var details options.ProcessDetails
			if p.Info != nil {
				f.Must(typeurl.UnmarshalTo(p.Info, &details))
			}
			execIDs[p.Pid] = details.ExecID
		}
		return execIDs
	}
	assert.Equal(t, map[uint32]string{task.Pid(): "", exec.Pid(): "exec"}, listed())

	endNow(f, "go", exec)
	assert.Equal(t, map[uint32]string{task.Pid(): ""}, listed())
	f.Must(task.Kill(f.Ctx, syscall.SIGKILL))
	f.Wait(task)
	assert.Empty(t, listed())
}

// At start-up containerd deletes a task whose Pids, asked straight after Connect, is empty.
func TestOnlyTheStartUpProbeSeesAnExitedPid(t *testing.T) {
	f := parallelNode(t, harness.Options{})
	task := f.Run(harness.Container{ID: "exited", Steps: "exit 1"}, nil)
	f.Wait(task)
	probe := func(shim *harness.Shim, id string) (*taskapi.PidsResponse, error) {
		_, err := shim.Connect(f.Ctx, &taskapi.ConnectRequest{ID: id})
		f.Must(err)
		return shim.Pids(f.Ctx, &taskapi.PidsRequest{ID: id})
	}

	shim := f.Shim("exited")
	first, err := probe(shim, "exited")
	f.Must(err)
	require.Len(t, first.Processes, 1)
	assert.Equal(t, task.Pid(), first.Processes[0].Pid)
	second, err := probe(shim, "exited")
	f.Must(err)
	assert.Empty(t, second.Processes)

	_, err = probe(f.Shim("exited"), "never-created")
	requireCode(t, codes.NotFound, err)
}

func TestConnectAndShutdown(t *testing.T) {
	f := parallelNode(t, harness.Options{})
	task := f.Run(harness.Container{ID: "stays", Steps: "await go exit 6"}, nil)
	shim := f.Shim("stays")

	known, err := shim.Connect(f.Ctx, &taskapi.ConnectRequest{ID: "stays"})
	f.Must(err)
	assert.Equal(t, task.Pid(), known.TaskPid)
	assert.EqualValues(t, keeperPid(f, "stays"), known.ShimPid)
	unknown, err := shim.Connect(f.Ctx, &taskapi.ConnectRequest{ID: "unknown"})
	f.Must(err)
	assert.Zero(t, unknown.TaskPid)
	assert.Equal(t, known.ShimPid, unknown.ShimPid)

	_, err = shim.Shutdown(f.Ctx, &taskapi.ShutdownRequest{ID: "stays", Now: true})
	f.Must(err)
	requireRunning(f, task)
	endNow(f, "go")
	requireExit(f, task, 6)
	f.Must(f.AwaitEnd(f.Ctx, int(known.ShimPid)))
}

func requireCode(t testing.TB, want codes.Code, err error) {
	t.Helper()
	require.Equal(t, want, status.Code(err), "the error is %v", err)
}

func errorOf[T any](_ T, err error) error { return err }

// These go straight to the shim, since containerd answers some of them itself.
func TestErrorsThatCallersRead(t *testing.T) {
	f := parallelNode(t, harness.Options{})
	f.Run(harness.Container{ID: "pod", Pod: "pod", Steps: "pause"}, nil)
	task := f.Run(harness.Container{ID: "task", Pod: "pod", Steps: "await go"}, nil)
	shim, ctx := f.Shim("task"), f.Ctx
	spec, err := typeurl.MarshalAnyToProto(harness.ProcessSpec("pause"))
	f.Must(err)
	addExec := func(id, execID string) error {
		return errorOf(shim.Exec(ctx, &taskapi.ExecProcessRequest{ID: id, ExecID: execID, Spec: spec}))
	}
	kill := func(id, execID string) error {
		return errorOf(shim.Kill(ctx, &taskapi.KillRequest{ID: id, ExecID: execID, Signal: uint32(syscall.SIGKILL)}))
	}
	start := func(id, execID string) error {
		return errorOf(shim.Start(ctx, &taskapi.StartRequest{ID: id, ExecID: execID}))
	}
	remove := func(id, execID string) error {
		return errorOf(shim.Delete(ctx, &taskapi.DeleteRequest{ID: id, ExecID: execID}))
	}

	for _, unknown := range [][2]string{{"unknown", ""}, {"task", "unknown"}} {
		id, execID := unknown[0], unknown[1]
		requireCode(t, codes.NotFound, errorOf(shim.State(ctx, &taskapi.StateRequest{ID: id, ExecID: execID})))
		requireCode(t, codes.NotFound, errorOf(shim.Wait(ctx, &taskapi.WaitRequest{ID: id, ExecID: execID})))
		requireCode(t, codes.NotFound, errorOf(shim.CloseIO(ctx, &taskapi.CloseIORequest{ID: id, ExecID: execID, Stdin: true})))
		requireCode(t, codes.NotFound, start(id, execID))
		requireCode(t, codes.NotFound, kill(id, execID))
		requireCode(t, codes.NotFound, remove(id, execID))
	}
	requireCode(t, codes.NotFound, errorOf(shim.Pids(ctx, &taskapi.PidsRequest{ID: "unknown"})))
	requireCode(t, codes.NotFound, addExec("unknown", "exec"))

	f.Must(addExec("task", "unstarted"))
	requireCode(t, codes.AlreadyExists, addExec("task", "unstarted"))
	requireCode(t, codes.FailedPrecondition, kill("task", "unstarted"))
	require.Error(t, start("task", ""), "a second Start")
	require.Error(t, remove("task", ""), "Delete of a running task")
	requireRunning(f, task)

	finished, err := task.Exec(ctx, "finished", harness.ProcessSpec("exit 0"), cio.NullIO)
	f.Must(err)
	f.Must(finished.Start(ctx))
	f.Wait(finished)
	endNow(f, "go")
	f.Wait(task)
	for _, execID := range []string{"finished", ""} {
		err := kill("task", execID)
		requireCode(t, codes.NotFound, err)
		require.ErrorContains(t, err, "process already finished")
	}
	requireCode(t, codes.FailedPrecondition, start("task", "unstarted"))
	require.ErrorContains(t, addExec("task", "late"), "cannot exec in a stopped state")

	f.Delete(finished)
	requireCode(t, codes.NotFound, remove("task", "finished"))
	f.Delete(task)
	requireCode(t, codes.NotFound, remove("task", ""))
}

func TestDeleteToleratesMissingRuntimeState(t *testing.T) {
	f := parallelNode(t, harness.Options{})
	task := f.Run(harness.Container{ID: "forgotten", Steps: "exit 8"}, nil)
	f.Wait(task)
	f.Output("runc", "--root", harness.StateDir+"/runc/"+f.Namespace, "delete", "forgotten")
	requireExit(f, task, 8)
}
