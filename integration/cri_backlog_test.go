package integration

import (
	"fmt"
	"os"
	"slices"
	"syscall"
	"testing"
	"time"

	taskapi "github.com/containerd/containerd/api/runtime/task/v3"
	tasktypes "github.com/containerd/containerd/api/types/task"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	cri "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/sandboxshim/sandboxshim/integration/internal/harness"
	"github.com/sandboxshim/sandboxshim/integration/internal/kubenode"
	"github.com/sandboxshim/sandboxshim/internal/protocol/control"
)

func parallelCRI(t *testing.T, options harness.Options) *kubenode.CRI {
	t.Helper()
	t.Parallel()
	return kubenode.NewCRI(t, options)
}

// requireCRIExit checks that CRI reports the exit which is in the ledger.
func requireCRIExit(n *kubenode.CRI, id string, code uint32) {
	n.T.Helper()
	status := n.AwaitExit(id)
	require.Equal(n.T, cri.ContainerState_CONTAINER_EXITED, status.State)
	require.EqualValues(n.T, code, status.ExitCode)
	require.Equal(n.T, recordedExit(n.Fixture, n.Record(id)), harness.NewExit(code, time.Unix(0, status.FinishedAt)))
}

// While CRI has a backlog of output to read, State says running, and Wait and the exit event wait. Then they give the real
// exit.
func TestExitWaitsForCRIToCatchUp(t *testing.T) {
	t.Parallel()
	for name, settings := range map[string]string{"spooled": "", "still in the pipes": "spool_limit = 1"} {
		t.Run(name, func(t *testing.T) {
			const lines = 3000
			n := parallelCRI(t, harness.Options{Settings: settings})
			f, chatty := n.Fixture, fmt.Sprintf("await go count 0 %d exit 42", lines)
			ids := n.RunPod("pod", chatty, chatty, "await go echo little exit 42")
			read, killed, quiet := ids[0], ids[1], ids[2]
			f.Down(syscall.SIGKILL)
			f.Must(f.Trigger("go"))
			for _, id := range ids {
				f.Eventually("the exit is recorded", func() bool { return f.Record(id).Ended() })
			}
			shim := f.Shim(read)
			statusOf := func(id string) tasktypes.Status {
				state, err := shim.State(f.Ctx, &taskapi.StateRequest{ID: id})
				f.Must(err)
				return state.Status
			}
			f.Eventually("the quiet one is stopped", func() bool { return statusOf(quiet) == tasktypes.Status_STOPPED })
			f.Eventually("the exits are settled", func() bool {
				stopped := slices.DeleteFunc(awaitServer(f).Keepers[0].Tasks, func(t control.Task) bool { return t.Status != "stopped" })
				return len(stopped) == len(ids)
			})
			crashServer(f)
			f.Must(errorOf(shim.Kill(f.Ctx, &taskapi.KillRequest{ID: killed, Signal: uint32(syscall.SIGTERM)})))
			assert.Equal(t, tasktypes.Status_RUNNING, statusOf(killed), "the reader has the grace period")

			f.Must(errorOf(shim.Kill(f.Ctx, &taskapi.KillRequest{ID: killed, Signal: uint32(syscall.SIGKILL)})))
			waited, err := shim.Wait(f.Ctx, &taskapi.WaitRequest{ID: killed})
			f.Must(err)
			assert.EqualValues(t, 42, waited.ExitStatus)
			assert.Equal(t, tasktypes.Status_STOPPED, statusOf(killed))
			assert.Equal(t, tasktypes.Status_RUNNING, statusOf(read))
			f.Must(shim.Close())

			n.Up()
			for _, id := range ids {
				requireCRIExit(n, id, 42)
			}
			f.Eventually("the log has the last line", func() bool {
				log, _ := os.ReadFile(n.ContainerStatus(read).LogPath)
				return len(log) > harness.LineSize && string(log[len(log)-harness.LineSize:]) == string(harness.Numbered(lines-1, 1))
			})
		})
	}
}

func TestCRIGetsTheExitOfATaskThatItHadBegunToDelete(t *testing.T) {
	n := parallelCRI(t, harness.Options{})
	id := n.RunPod("pod", "await go echo last exit 42")[0]
	n.Down(syscall.SIGTERM)
	n.Must(n.Trigger("go"))
	n.Eventually("the exit is recorded", func() bool { return n.Record(id).Ended() })
	deleteUnheard(n.Fixture, id)
	n.Up()
	requireCRIExit(n, id, 42)
}

func TestCRISpoolsLittleAndNothingOfAnExec(t *testing.T) {
	const limit = 4 << 20
	n := parallelCRI(t, harness.Options{})
	f := n.Fixture
	id := n.RunPod("pod", fmt.Sprintf("await init count 0 %d pause", 5*linesPerMiB))[0]
	execed := inBackground(func() error {
		command := harness.ProcessSpec(fmt.Sprintf("mark ready await exec mark writing count 0 %d mark done", linesPerMiB)).Args
		return errorOf(n.Runtime.ExecSync(f.Ctx, &cri.ExecSyncRequest{ContainerId: id, Cmd: command}))
	})
	f.AwaitMark("ready")
	f.Down(syscall.SIGKILL)
	require.Error(t, execed())
	f.Must(f.Trigger("exec"))
	f.AwaitMark("writing")
	f.Must(f.Trigger("init"))
	f.Eventually("the spool fills", func() bool { return spooled(f) >= limit })
	assert.EqualValues(t, limit, spooled(f))
	n.Up()
	f.Eventually("the spool empties", func() bool { return spooled(f) == 0 })
	assert.Zero(t, f.Marks("done"), "the exec blocks, as under the runc shim")
}
