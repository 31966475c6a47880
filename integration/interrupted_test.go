package integration

import (
	"syscall"
	"testing"
	"time"

	taskapi "github.com/containerd/containerd/api/runtime/task/v3"
	"github.com/containerd/containerd/v2/pkg/cio"
	"github.com/containerd/containerd/v2/pkg/oci"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc/codes"

	"github.com/sandboxshim/sandboxshim/integration/internal/harness"
)

// Removing the container afterwards leaves nothing behind.
func TestContainerdDiesInsideCreate(t *testing.T) {
	f := parallelNode(t, harness.Options{
		RuntimeWrapper: `[ "$verb" = create ] && { "$runtime" "$@" || exit; echo >>"$shared/created"; ` + awaitShared("return") + `; exit; }`,
	})
	container, err := f.NewContainer(f.Ctx, harness.Container{ID: "orphan", Steps: "mark ran"})
	f.Must(err)
	created := inBackground(func() error { return errorOf(container.NewTask(f.Ctx, cio.NullIO)) })
	f.AwaitMark("created")
	f.Down(syscall.SIGKILL)
	require.Error(t, created())
	f.Must(f.Trigger("return"))

	// Whether the task came to be or not, removing the container leaves nothing.
	f.Must(f.Drain(f.Ctx))
	assert.Zero(t, f.Marks("ran"))
	records, err := f.Records("orphan")
	f.Must(err)
	for _, record := range records {
		assert.True(t, record.Ended())
	}
}

// CRI saves an exit only after Delete has returned, and says 255 if it then finds no task.
func TestContainerdDiesInsideDelete(t *testing.T) {
	t.Parallel()
	for name, backFirst := range map[string]bool{"it ends in the outage": false, "it outlasts the outage": true} {
		t.Run(name, func(t *testing.T) {
			f := parallelNode(t, harness.Options{
				RuntimeWrapper: `[ "$verb" = delete ] && { echo >>"$shared/deleting"; ` + awaitShared("return") + `; }`,
			})
			var out harness.Buffer
			task := f.Run(harness.Container{ID: "kept", Steps: "echo last exit 42"}, f.Streams(nil, &out, nil))
			exit := f.Wait(task)
			f.AwaitEvent(topicExit, "kept", "")
			shim := f.Shim("kept")
			deleted := inBackground(func() error { return errorOf(task.Delete(f.Ctx)) })
			f.AwaitMark("deleting")
			f.Down(syscall.SIGKILL)
			require.Error(t, deleted())
			if backFirst {
				f.Up()
			}
			// This reaches the server after the news of containerd's death.
			f.Must(errorOf(shim.Pids(f.Ctx, &taskapi.PidsRequest{ID: "kept"})))
			f.Must(f.Trigger("return"))
			// An Update has its turn after the Delete, and then finds the task stopped.
			requireCode(t, codes.FailedPrecondition, errorOf(shim.Update(f.Ctx, &taskapi.UpdateTaskRequest{ID: "kept"})))
			f.Must(shim.Close())
			if !backFirst {
				f.Up()
			}

			assert.Equal(t, exit, requireExit(f, task, 42))
		})
	}
}

// probeHalfMade leaves a keeper with no task, and a connection that is between a starting containerd's Connect and Pids.
func probeHalfMade(f *harness.Fixture) (loading *harness.Shim, keeper int) {
	f.T.Helper()
	last := f.Run(harness.Container{ID: "last", Pod: "pod", Steps: "exit 0"}, nil)
	loading = f.Shim("last")
	connected, err := loading.Connect(f.Ctx, &taskapi.ConnectRequest{ID: "half-made"})
	f.Must(err)
	requireExit(f, last, 0)
	return loading, int(connected.ShimPid)
}

// containerd loads a pod's tasks side by side, and shuts down each that was never created.
// It keeps one whose Pids fails in any other way than NotFound, and later announces an exit of 255 for it.
func TestProbeOfAHalfMadeTaskIsAlwaysAnswered(t *testing.T) {
	t.Parallel()
	requireNotFound := func(f *harness.Fixture, loading *harness.Shim) {
		requireCode(f.T, codes.NotFound, errorOf(loading.Pids(f.Ctx, &taskapi.PidsRequest{ID: "half-made"})))
	}
	t.Run("after another connection's Shutdown", func(t *testing.T) {
		f := parallelNode(t, harness.Options{})
		loading, keeper := probeHalfMade(f)
		requireNotFound(f, loading)
		// Not even a connection that containerd leaks holds the keeper for good.
		f.Must(f.AwaitEnd(f.Ctx, keeper))
	})
	t.Run("with no server", func(t *testing.T) {
		f := parallelNode(t, harness.Options{})
		loading, keeper := probeHalfMade(f)
		allow := banServer(f)
		requireNotFound(f, loading)
		// The keeper may be gone before its reply is read.
		_, _ = loading.Shutdown(f.Ctx, &taskapi.ShutdownRequest{ID: "half-made"})
		f.Must(f.AwaitEnd(f.Ctx, keeper))
		allow()
		requireHealthy(f, "next")
	})
}

// A starting containerd waits for the Create to be undone, for up to 5 s, and then leaves the ID taken.
func TestCreateWithATerminalThatARestartCutsOffIsUndoneAtOnce(t *testing.T) {
	f := parallelNode(t, harness.Options{})
	cutOffACreateWithATerminal(f)
}

func cutOffACreateWithATerminal(f *harness.Fixture) {
	f.T.Helper()
	container, err := f.NewContainer(f.Ctx, harness.Container{ID: "cut", Pod: "pod", Steps: "exit 7", Spec: []oci.SpecOpts{oci.WithTTY}})
	f.Must(err)
	onTerminal := func() cio.Creator { return f.Streams(nil, new(harness.Buffer), nil, cio.WithTerminal) }
	f.Must(f.WrapRuntime(`[ "$verb" = create ] && { "$runtime" "$@" || exit; echo >>"$shared/created"; ` + awaitShared("return") + `; exit; }`))
	created := inBackground(func() error { return errorOf(container.NewTask(f.Ctx, onTerminal())) })
	f.AwaitMark("created")
	shim := f.Shim("cut")
	f.Down(syscall.SIGKILL)
	require.Error(f.T, created())
	f.Must(f.Trigger("return"))

	// This Delete is the starting containerd's, and has its turn after the Create.
	requireCode(f.T, codes.NotFound, errorOf(shim.Delete(within(f, 4*time.Second), &taskapi.DeleteRequest{ID: "cut"})))
	f.Must(shim.Close())
	f.Up()
	task, err := container.NewTask(f.Ctx, onTerminal())
	f.Must(err)
	f.Must(task.Start(f.Ctx))
	assert.EqualValues(f.T, 7, f.Wait(task).Code)
}
