package integration

import (
	"syscall"
	"testing"
	"time"

	taskapi "github.com/containerd/containerd/api/runtime/task/v3"
	tasks "github.com/containerd/containerd/api/services/tasks/v1"
	containerd "github.com/containerd/containerd/v2/client"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc/codes"

	"github.com/sandboxshim/sandboxshim/integration/internal/harness"
)

// deleteUnheard takes a task as far as containerd does before it removes the bundle, without containerd's knowledge.
func deleteUnheard(f *harness.Fixture, id string) harness.Exit {
	f.T.Helper()
	shim := f.Shim(id)
	reply, err := shim.Delete(f.Ctx, &taskapi.DeleteRequest{ID: id})
	f.Must(err)
	f.Must(errorOf(shim.Shutdown(f.Ctx, &taskapi.ShutdownRequest{ID: id})))
	f.Must(shim.Close())
	return harness.NewExit(reply.ExitStatus, reply.ExitedAt.AsTime())
}

// requireExitOutlastsDelete deletes an exited task twice, with a fault in between.
func requireExitOutlastsDelete(f *harness.Fixture, task containerd.Task, fault func()) {
	f.T.Helper()
	exit, keeper := f.Wait(task), keeperPid(f, task.ID())
	assert.Equal(f.T, exit, deleteUnheard(f, task.ID()))
	f.AwaitEvent(topicDelete, task.ID(), "")
	awaitIdle(f)
	fault()
	assert.Equal(f.T, exit, requireExit(f, task, exit.Code))
	f.Must(f.AwaitEnd(f.Ctx, keeper))
	assert.Equal(f.T, []string{"create", "start", "exit", "delete"}, story(harness.Distinct(eventsOf(f, task.ID()))))
}

// The reply to Delete may reach nobody. State, Wait and Delete then give the same exit again, with no second event.
func TestExitOutlastsDeleteUntilTheBundleIsGone(t *testing.T) {
	t.Parallel()
	for name, fault := range map[string]func(*harness.Fixture){
		"containerd stays":    func(*harness.Fixture) {},
		"containerd restarts": func(f *harness.Fixture) { f.Restart(syscall.SIGTERM) },
		"it restarts with no server": func(f *harness.Fixture) {
			allow := banServer(f)
			f.Restart(syscall.SIGKILL)
			allow()
			awaitServer(f)
		},
	} {
		t.Run(name, func(t *testing.T) {
			f := parallelNode(t, harness.Options{})
			requireExitOutlastsDelete(f, f.Run(harness.Container{ID: "job", Steps: "exit 42"}, nil), func() { fault(f) })
		})
	}
}

func TestDeleteThatOutlastsItsCallerCanBeRetried(t *testing.T) {
	f := parallelNode(t, harness.Options{})
	exit := f.Wait(f.Run(harness.Container{ID: "job", Steps: "exit 42"}, nil))
	request, keeper := &tasks.DeleteTaskRequest{ContainerID: "job"}, keeperPid(f, "job")
	// The keeper counts the request's time from when it reads it, so the shim sees no deadline pass.
	suspend(f, keeper)
	require.Error(t, errorOf(f.Client.TaskService().Delete(within(f, 2*time.Second), request)))
	f.Must(f.Signal(keeper, syscall.SIGCONT))

	reply, err := f.Client.TaskService().Delete(f.Ctx, request)
	f.Must(err)
	assert.Equal(t, exit, harness.NewExit(reply.ExitStatus, reply.ExitedAt.AsTime()))
}

func TestDeletedTaskIsUnknownOnceItsBundleIsGone(t *testing.T) {
	f := parallelNode(t, harness.Options{})
	f.Run(harness.Container{ID: "neighbour", Pod: "pod", Steps: "pause"}, nil)
	shim := f.Shim("neighbour")
	requireExit(f, f.Run(harness.Container{ID: "job", Pod: "pod", Steps: "exit 42"}, nil), 42)
	requireCode(t, codes.NotFound, errorOf(shim.State(f.Ctx, &taskapi.StateRequest{ID: "job"})))
	requireCode(t, codes.NotFound, errorOf(shim.Wait(f.Ctx, &taskapi.WaitRequest{ID: "job"})))
	requireCode(t, codes.NotFound, errorOf(shim.Delete(f.Ctx, &taskapi.DeleteRequest{ID: "job"})))
}
