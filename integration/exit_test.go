package integration

import (
	"context"
	"fmt"
	"syscall"
	"testing"
	"time"

	"github.com/containerd/containerd/api/events"
	containerd "github.com/containerd/containerd/v2/client"
	"github.com/containerd/containerd/v2/pkg/cio"
	"github.com/containerd/containerd/v2/pkg/namespaces"
	"github.com/containerd/containerd/v2/pkg/oci"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"

	"github.com/sandboxshim/sandboxshim/integration/internal/harness"
)

// Wait, State, Delete, the events and the ledger give one code and one time. The code is 128+n after signal n.
func TestExitIsTheSameEverywhere(t *testing.T) {
	node := parallelNode(t, harness.Options{})
	for _, c := range []struct {
		id     string
		code   uint32
		signal syscall.Signal
	}{
		{id: "exit-0"},
		{id: "exit-1", code: 1},
		{id: "exit-137", code: 137},
		{id: "exit-255", code: 255},
		{id: "sigterm", code: 143, signal: syscall.SIGTERM},
		{id: "sigkill", code: 137, signal: syscall.SIGKILL},
	} {
		t.Run(c.id, func(t *testing.T) {
			f := node.For(t)
			task := f.Run(harness.Container{ID: c.id, Steps: fmt.Sprintf("await %s exit %d", c.id, c.code), Spec: sharedPids}, nil)
			early := beginWait(f, task)
			before := time.Now()
			if c.signal != 0 {
				f.Must(task.Kill(f.Ctx, c.signal))
			} else {
				f.Must(f.Trigger(c.id))
			}
			exit := early.exit()
			span{before, time.Now()}.check(t, exit.At)

			assert.Equal(t, exit, requireExit(f, task, c.code))
			deleted := f.AwaitEvent(topicDelete, c.id, "").Payload.(*events.TaskDelete)
			assert.Equal(t, exit, harness.NewExit(deleted.ExitStatus, deleted.ExitedAt.AsTime()))
			record := f.Record(c.id)
			requireRecorded(f, record, task, exit)
			assert.Equal(t, int(c.signal), record.Signal)
			assert.False(t, record.OOMKilled)
		})
	}
}

// A task that exits at once gets its own code, and its exit event follows its start event.
func TestInstantExits(t *testing.T) {
	f := parallelNode(t, harness.Options{})
	count := 500
	if testing.Short() {
		count = 40
	}
	id := func(i int) string { return fmt.Sprint("instant-", i) }
	code := func(i int) uint32 { return uint32(i % 256) }

	exits := make([]harness.Exit, count)
	// On a busy machine the whole run outlasts the fixture's context.
	group, all := errgroup.WithContext(t.Context())
	group.SetLimit(8)
	for i := range count {
		group.Go(func() (err error) {
			ctx, cancel := context.WithTimeout(all, harness.Patience())
			defer cancel()
			exits[i], err = runToEnd(ctx, f.Node, harness.Container{ID: id(i), Steps: fmt.Sprint("exit ", code(i))})
			return err
		})
	}
	f.Must(group.Wait())

	f.Must(f.SyncEvents(t.Context()))
	for i, exit := range exits {
		require.Equal(t, code(i), exit.Code, id(i))
		told := f.Events.Of(id(i))
		require.Equal(t, []string{"create", "start", "exit", "delete"}, story(told), id(i))
		event := told[2].Payload.(*events.TaskExit)
		require.Equal(t, exit, harness.NewExit(event.ExitStatus, event.ExitedAt.AsTime()), id(i))
		record := f.Record(id(i))
		require.Equal(t, exit, recordedExit(f, record), id(i))
		require.WithinRange(t, record.StartedAt, record.CreatedAt, record.ExitedAt, id(i))
	}
}

// runToEnd runs a container and deletes it.
func runToEnd(ctx context.Context, n *harness.Node, c harness.Container) (exit harness.Exit, err error) {
	container, err := n.NewContainer(ctx, c)
	if err != nil {
		return exit, err
	}
	task, err := container.NewTask(ctx, cio.NullIO)
	if err != nil {
		return exit, err
	}
	if err := task.Start(ctx); err != nil {
		return exit, err
	}
	if exit, err = harness.Wait(ctx, task); err != nil {
		return exit, err
	}
	if _, err := task.Delete(ctx); err != nil {
		return exit, err
	}
	return exit, container.Delete(ctx, containerd.WithSnapshotCleanup)
}

func TestUsedIDNeverGetsTheEarlierExit(t *testing.T) {
	t.Parallel()
	for name, pod := range map[string]string{"new keeper": "", "same keeper": "pod"} {
		t.Run(name, func(t *testing.T) {
			f := parallelNode(t, harness.Options{})
			if pod != "" {
				f.Run(harness.Container{ID: pod, Pod: pod, Steps: "pause"}, nil)
			}
			first := f.Run(harness.Container{ID: "used", Pod: pod, Steps: "exit 11"}, nil)
			firstExit := requireExit(f, first, 11)

			container, err := f.Client.LoadContainer(f.Ctx, "used")
			f.Must(err)
			spec, err := container.Spec(f.Ctx)
			f.Must(err)
			f.Must(container.Update(f.Ctx, containerd.UpdateContainerOpts(
				containerd.WithSpec(spec, oci.WithProcessArgs(harness.ProcessSpec("await go exit 22").Args...)))))
			second, err := container.NewTask(f.Ctx, cio.NullIO)
			f.Must(err)
			assert.Equal(t, containerd.Created, f.Status(second).Status)
			beginWait(f, second).requirePending()
			f.Must(second.Start(f.Ctx))

			f.Must(f.KillServer(f.Ctx))
			f.Restart(syscall.SIGKILL)
			requireRunning(f, second)
			beginWait(f, second).requirePending()
			ended := endNow(f, "go", second)
			secondExit := requireExit(f, second, 22)
			ended.check(t, secondExit.At)

			records, err := f.Records("used")
			f.Must(err)
			require.Len(t, records, 2)
			requireRecorded(f, records[0], first, firstExit)
			requireRecorded(f, records[1], second, secondExit)
			assert.NotEqual(t, records[0].RunID, records[1].RunID)
		})
	}
}

func TestSameIDInTwoNamespaces(t *testing.T) {
	f := parallelNode(t, harness.Options{})
	f.Must(f.ImportImage(f.Ctx, "other"))
	running := f.Run(harness.Container{ID: "twin", Steps: "await go exit 1"}, nil)

	exit, err := runToEnd(namespaces.WithNamespace(f.Ctx, "other"), f.Node, harness.Container{ID: "twin", Steps: "exit 2"})
	f.Must(err)
	assert.EqualValues(t, 2, exit.Code)
	requireRunning(f, running)
	assert.False(t, f.Record("twin").Ended())

	endNow(f, "go")
	requireExit(f, running, 1)
}
