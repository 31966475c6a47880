package integration

import (
	"flag"
	"strings"
	"testing"
	"time"

	taskapi "github.com/containerd/containerd/api/runtime/task/v3"
	containerd "github.com/containerd/containerd/v2/client"
	"github.com/containerd/typeurl/v2"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/sandboxshim/sandboxshim/integration/internal/harness"
)

var undeletedExecs = flag.Int("undeleted-execs", 1500, "the number of execs in TestIsolationOfUndeletedExecs, such as 15000")

// loopDeadline ends a call that is retried for ever. Such a loop keeps a CPU busy, so it gets less than Patience.
const loopDeadline = 30 * time.Second

// Every call still works for a task with thousands of undeleted execs.
func TestIsolationOfUndeletedExecs(t *testing.T) {
	// Together the paths of the execs' streams are more than the 16 MiB of one message to a keeper.
	const pathBytes, element = 17 << 20, "/directory"
	stream := strings.Repeat(element, pathBytes/3 / *undeletedExecs / len(element))

	f := parallelNode(t, harness.Options{})
	neighbour := f.Run(harness.Container{ID: "neighbour", Steps: "pause"}, nil)
	task := f.Run(harness.Container{ID: "crowded", Steps: "await go exit 42"}, nil)
	shim := f.Shim("crowded")
	addExecs(f, shim, "crowded", *undeletedExecs, stream)
	crash := func() {
		if hasLedger() {
			crashServer(f)
		}
	}

	require.NoError(t, task.Pause(within(f, loopDeadline)), "Pause")
	crash()
	assert.Equal(t, containerd.Paused, f.Status(task).Status)
	require.NoError(t, task.Resume(within(f, loopDeadline)), "Resume")
	f.Must(f.Trigger("go"))
	require.NoError(t, errorOf(harness.Wait(within(f, loopDeadline), task)), "Wait")
	crash()
	exec, err := shim.State(within(f, loopDeadline), &taskapi.StateRequest{ID: "crowded", ExecID: "e0"})
	f.Must(err)
	assert.Equal(t, stream, exec.Stdout)
	f.Must(shim.Close())

	awaitRecorded(f, append(requireOthersServed(f, neighbour), requireToldExit(f, task, 42))...)
}

// The request fits ttrpc's 4 MiB, but JSON takes six bytes for a control character.
func TestIsolationOfAHugeStreamName(t *testing.T) {
	t.Parallel()
	huge := strings.Repeat("\x01", 3<<20)
	for name, call := range map[string]func(*harness.Fixture) error{
		"Exec": func(f *harness.Fixture) error {
			spec, err := typeurl.MarshalAnyToProto(harness.ProcessSpec("exit 0"))
			f.Must(err)
			shim := f.Shim("member")
			defer shim.Close()
			return errorOf(shim.Exec(within(f, loopDeadline), &taskapi.ExecProcessRequest{ID: "member", ExecID: "huge", Spec: spec, Stdin: huge}))
		},
		"Create": func(f *harness.Fixture) error {
			request := createWithSnapshot(f)
			request.Stdin = huge
			return errorOf(f.Client.TaskService().Create(within(f, loopDeadline), request))
		},
	} {
		t.Run(name, func(t *testing.T) {
			f := parallelNode(t, harness.Options{})
			// The task that Create makes is in this pod too.
			member := f.Run(harness.Container{ID: "member", Pod: "stuck", Steps: "pause"}, nil)
			if err := call(f); err != nil {
				refusal := status.Convert(err)
				require.Less(t, len(refusal.Message()), 4096, "the length of the error")
				require.Contains(t, []codes.Code{codes.InvalidArgument, codes.ResourceExhausted}, refusal.Code(), refusal.Message())
			}
			awaitRecorded(f, requireOthersServed(f, member)...)
		})
	}
}
