package integration

import (
	"strings"
	"syscall"
	"testing"
	"time"

	taskapi "github.com/containerd/containerd/api/runtime/task/v3"
	containerd "github.com/containerd/containerd/v2/client"
	"github.com/containerd/containerd/v2/pkg/cio"
	"github.com/containerd/containerd/v2/pkg/oci"
	"github.com/containerd/errdefs"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sandboxshim/sandboxshim/integration/internal/harness"
)

// A running task and its exec keep their pids, and a new Wait blocks until the real exit.
func TestRunningAcrossRestart(t *testing.T) {
	forEachStop(t, func(t *testing.T, f *harness.Fixture, stop syscall.Signal) {
		task := f.Run(harness.Container{ID: "running", Steps: "await init exit 42"}, nil)
		exec := f.Exec(task, "exec", "await exec exit 43", nil)
		beginWait(f, task)

		f.Restart(stop)
		requireRunning(f, task)
		assert.Equal(t, containerd.Running, f.Status(exec).Status)
		taskWait, execWait := beginWait(f, task), beginWait(f, exec)
		execWait.requirePending()

		endNow(f, "exec", exec).check(t, execWait.exit().At)
		requireExecExit(f, task, exec, 43)
		taskWait.requirePending()
		endNow(f, "init", task).check(t, taskWait.exit().At)
		requireExit(f, task, 42)
	})
}

func TestCreatedAndPausedAcrossRestart(t *testing.T) {
	f := parallelNode(t, harness.Options{})
	created := f.Create(harness.Container{ID: "created", Steps: "exit 1"}, nil)
	paused := f.Run(harness.Container{ID: "paused", Steps: "await go exit 2"}, nil)
	unstarted, err := paused.Exec(f.Ctx, "unstarted", harness.ProcessSpec("exit 3"), cio.NullIO)
	f.Must(err)
	f.Must(paused.Pause(f.Ctx))

	f.Restart(syscall.SIGKILL)
	f.Must(f.KillServer(f.Ctx))
	assert.Equal(t, containerd.Created, f.Status(created).Status)
	assert.Equal(t, containerd.Paused, f.Status(paused).Status)

	f.Must(created.Start(f.Ctx))
	requireExit(f, created, 1)
	f.Must(paused.Resume(f.Ctx))
	f.Must(unstarted.Start(f.Ctx))
	requireExecExit(f, paused, unstarted, 3)
	endNow(f, "go")
	requireExit(f, paused, 2)
}

// containerd gets the real code, and the moment at which the process ended.
func TestExitWhileContainerdIsDown(t *testing.T) {
	forEachStop(t, func(t *testing.T, f *harness.Fixture, stop syscall.Signal) {
		task := f.Run(harness.Container{ID: "ends", Steps: "await go exit 42"}, nil)
		host := f.Run(harness.Container{ID: "goes-on", Steps: "pause"}, nil)
		exec := f.Exec(host, "exec", "await go exit 42", nil)

		f.Down(stop)
		ended := endNow(f, "go", task, exec)
		f.Eventually("the ledger has the exit while containerd is down", func() bool { return f.Record("ends").Ended() })
		f.Up()

		ended.check(t, requireExit(f, task, 42).At)
		ended.check(t, requireExecExit(f, host, exec, 42).At)
		requireRunning(f, host)
	})
}

func TestExitedTaskSurvivesThreeRestarts(t *testing.T) {
	f := parallelNode(t, harness.Options{})
	task := f.Run(harness.Container{ID: "exited", Steps: "await init exit 42"}, nil)
	exec := f.Exec(task, "exec", "exit 43", nil)
	execExit := requireExecStopped(f, task, exec, 43)
	endNow(f, "init")
	exit := requireStopped(f, task, 42)
	f.AwaitEvent(topicExit, "exited", "")

	for _, stop := range []syscall.Signal{syscall.SIGTERM, syscall.SIGKILL, syscall.SIGTERM} {
		f.Restart(stop)
		assert.Equal(t, exit, requireStopped(f, task, 42))
		assert.Equal(t, execExit, requireExecStopped(f, task, exec, 43))
		assert.Equal(t, []string{"PID", "INFO"}, strings.Fields(f.Output("ctr", "task", "ps", "exited")))
	}

	assert.Equal(t, exit, requireExit(f, task, 42))
	f.Restart(syscall.SIGTERM)
	_, err := loadTask(f, "exited")
	require.ErrorIs(t, err, errdefs.ErrNotFound)
	requireRecorded(f, f.Record("exited"), task, exit)
}

// The stock shim drops an event after about 15 s.
func TestEventsOutlastALongOutage(t *testing.T) {
	const outage = 60 * time.Second
	f := parallelNode(t, harness.Options{})
	task := f.Run(harness.Container{ID: "patient", Steps: "await init exit 42"}, nil)
	first, second := f.Exec(task, "first", "await first exit 1", nil), f.Exec(task, "second", "await second exit 2", nil)
	f.AwaitEvent(topicExecStarted, "patient", "second")
	shim := f.Shim("patient")

	f.Down(syscall.SIGTERM)
	endNow(f, "second", second)
	f.Must(errorOf(shim.Wait(f.Ctx, &taskapi.WaitRequest{ID: "patient", ExecID: "second"})))
	f.Must(shim.Close())
	endNow(f, "first", first)
	ended := endNow(f, "init", task)
	time.Sleep(outage)
	assert.GreaterOrEqual(t, awaitServer(f).UndeliveredEvents, 3)
	f.Up()

	f.AwaitEvent(topicExit, "patient", "")
	told := story(harness.Distinct(f.Events.Of("patient")))
	assert.Equal(t, []string{"exit second", "exit first", "exit"}, told[len(told)-3:])
	ended.check(t, requireExit(f, task, 42).At)
}

func TestPendingEventsGoBeforeDeleteReturns(t *testing.T) {
	f := parallelNode(t, harness.Options{})
	task := f.Run(harness.Container{ID: "hasty", Steps: "await go exit 42"}, nil)
	f.AwaitEvent(topicStart, "hasty", "")
	f.Down(syscall.SIGKILL)
	endNow(f, "go", task)
	f.Up()

	f.Wait(task)
	f.Delete(task)
	assert.Equal(t, []string{"create", "start", "exit", "delete"}, story(harness.Distinct(eventsOf(f, "hasty"))))
}

// The events that containerd does not take stay queued, and arrive after Delete has returned.
func TestDeleteDoesNotWaitForEverForContainerd(t *testing.T) {
	f := parallelNode(t, harness.Options{})
	f.Run(harness.Container{ID: "pod", Pod: "pod", Steps: "pause"}, nil)
	task := f.Run(harness.Container{ID: "member", Pod: "pod", Steps: "await go exit 42"}, nil)
	shim := f.Shim("member")
	f.Down(syscall.SIGKILL)
	endNow(f, "go", task)
	_, err := shim.Wait(f.Ctx, &taskapi.WaitRequest{ID: "member"})
	f.Must(err)

	deleted, err := shim.Delete(within(f, 10*time.Second), &taskapi.DeleteRequest{ID: "member"})
	f.Must(err)
	assert.EqualValues(t, 42, deleted.ExitStatus)
	f.Up()
	requireExitEvent(f, "member", "", task.Pid(), harness.NewExit(42, deleted.ExitedAt.AsTime()))
}

// The OOM event comes before the exit event, and the record tells init's OOM kill from a child's.
func TestOOMKillWhileContainerdIsDown(t *testing.T) {
	f := parallelNode(t, harness.Options{})
	const limit = 32 << 20
	run := func(id string, steps ...string) containerd.Task {
		args := oci.WithProcessArgs(append([]string{"/workload", "await", "go"}, steps...)...)
		return f.Run(harness.Container{ID: id, Spec: []oci.SpecOpts{args, oci.WithMemoryLimit(limit), oci.WithMemorySwap(limit)}}, nil)
	}
	victim := run("victim", "alloc", "256")
	// The kernel kills the largest process, which is the child.
	parent := run("parent", "child", "alloc 256", "exit", "3")
	// This one outlives its child's OOM kill, and is then killed by a client.
	survivor := run("survivor", "child", "alloc 256", "mark", "survived", "pause")

	f.Down(syscall.SIGKILL)
	ended := endNow(f, "go", victim, parent)
	f.AwaitMark("survived")
	f.Up()
	f.AwaitEvent(topicOOM, "survivor", "")
	f.Must(survivor.Kill(f.Ctx, syscall.SIGKILL))

	ended.check(t, requireExit(f, victim, 137).At)
	requireExit(f, parent, 3)
	requireExit(f, survivor, 137)
	for id, initKilled := range map[string]bool{"victim": true, "parent": false, "survivor": false} {
		told := story(harness.Distinct(eventsOf(f, id)))
		assert.Equal(t, []string{"oom", "exit", "delete"}, told[len(told)-3:], id)
		record := f.Record(id)
		assert.Equal(t, initKilled, record.OOMKilled, id)
		assert.Positive(t, record.OOMKills, id)
	}
}
