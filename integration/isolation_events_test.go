package integration

import (
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"syscall"
	"testing"

	taskapi "github.com/containerd/containerd/api/runtime/task/v3"
	"github.com/containerd/typeurl/v2"
	"github.com/stretchr/testify/assert"
	"golang.org/x/sync/errgroup"

	"github.com/sandboxshim/sandboxshim/integration/internal/harness"
)

// addExecs adds execs to a task without starting them. Each of their three streams has that path.
func addExecs(f *harness.Fixture, shim *harness.Shim, id string, count int, stream string) {
	f.T.Helper()
	spec, err := typeurl.MarshalAnyToProto(harness.ProcessSpec("exit 0"))
	f.Must(err)
	group, ctx := errgroup.WithContext(f.Ctx)
	group.SetLimit(8)
	for i := range count {
		group.Go(func() error {
			return errorOf(shim.Exec(ctx, &taskapi.ExecProcessRequest{
				ID: id, ExecID: fmt.Sprint("e", i), Spec: spec, Stdin: stream, Stdout: stream, Stderr: stream,
			}))
		})
	}
	f.Must(group.Wait())
}

// Exec needs less time than its event. Its callers are slowed down long before the shim would drop events.
func TestAFloodOfExecsDoesNotOutrunItsEvents(t *testing.T) {
	f := parallelNode(t, harness.Options{})
	f.Run(harness.Container{ID: "busy", Steps: "pause"}, nil)
	const execs = 5000
	addExecs(f, f.Shim("busy"), "busy", execs, "")
	f.Must(f.SyncEvents(f.Ctx))
	assert.Less(t, execs-len(f.Events.Of("busy")), 3000, "events that have yet to come")
}

// One task's flood of events does not delay another task's events.
func TestIsolationOfAnEventBacklog(t *testing.T) {
	const backlog = 2000
	f := parallelNode(t, harness.Options{})
	f.Run(harness.Container{ID: "busy", Steps: "pause"}, nil)
	neighbour := f.Run(harness.Container{ID: "neighbour", Steps: "await go exit 42"}, nil)
	f.AwaitEvent(topicStart, "neighbour", "")
	f.Down(syscall.SIGKILL)
	addExecs(f, f.Shim("busy"), "busy", backlog, "")
	f.Must(f.Trigger("go"))
	f.Must(errorOf(f.Shim("neighbour").Wait(f.Ctx, &taskapi.WaitRequest{ID: "neighbour"})))
	f.Up()

	f.AwaitEvent(topicExit, "neighbour", "")
	all := f.Events.All()
	exit := slices.IndexFunc(all, func(e harness.Event) bool { return e.Topic == topicExit })
	assert.Less(t, execsAdded(all[:exit]), backlog/2, "events of the busy pod before its neighbour's exit")
	f.Eventually("the whole backlog arrives", func() bool { return execsAdded(f.Events.All()) == backlog })
	requireExit(f, neighbour, 42)
}

func execsAdded(list []harness.Event) int {
	added := map[string]bool{}
	for _, event := range list {
		if event.Topic == topicExecAdded {
			added[event.ExecID] = true
		}
	}
	return len(added)
}

// A shim learns the address for its events once, when containerd starts it.
func TestIsolationOfAnOldEventAddress(t *testing.T) {
	node := parallelNode(t, harness.Options{})
	old := node.Run(harness.Container{ID: "old", Steps: "await go exit 42"}, nil)
	node.AwaitEvent(topicStart, "old", "")
	node.Down(syscall.SIGTERM)
	config, err := os.ReadFile(node.ConfigPath())
	node.Must(err)
	address := filepath.Join(filepath.Dir(node.Address()), "moved.ttrpc")
	node.Must(os.WriteFile(node.ConfigPath(), fmt.Appendf(config, "[ttrpc]\naddress = %q\n", address), 0o644))
	node.Up()
	// This event is made before anyone knows where to send it.
	endNow(node, "go", old)

	arrived := t.Run("a new pod's events arrive", func(t *testing.T) {
		f := node.For(t)
		task := f.Run(harness.Container{ID: "new", Steps: "exit 7"}, nil)
		shim := shimPidOf(f, "new")
		awaitRecorded(f, requireToldExit(f, task, 7))
		assert.Equal(t, []string{"create", "start", "exit", "delete"}, eventHistory(f, "new"))
		f.Must(f.AwaitEnd(f.Ctx, shim))
	})
	if arrived {
		t.Run("and then the old pod's", func(t *testing.T) {
			f := node.For(t)
			awaitRecorded(f, requireToldExit(f, old, 42))
		})
	}
}
