package integration

// The TestIsolation tests show that one pod, one disk or one bad request harms no other pod.
// Those that need neither the server nor the ledger also run under the stock shim.

import (
	"context"
	"os"
	"syscall"

	containerd "github.com/containerd/containerd/v2/client"
	"github.com/containerd/containerd/v2/pkg/cio"
	"github.com/stretchr/testify/require"

	"github.com/sandboxshim/sandboxshim/integration/internal/harness"
	"github.com/sandboxshim/sandboxshim/internal/ledger/ledgerfile"
)

// hasLedger is false under the stock shim, which also has no server and no keepers.
func hasLedger() bool { return harness.Runtime() != harness.StockRuntime }

// An endedTask is a task that has been deleted, and the exit that its clients were told.
type endedTask struct {
	task containerd.Task
	exit harness.Exit
}

// requireToldExit is requireExit without the ledger. It gives Wait and Delete as long as CRI gives a Delete.
func requireToldExit(f *harness.Fixture, task containerd.Task, code uint32) endedTask {
	f.T.Helper()
	require.NoError(f.T, errorOf(harness.Wait(within(f, deleteDeadline), task)), "Wait of %s", task.ID())
	exit := requireStopped(f, task, code)
	requireExitEvent(f, task.ID(), "", task.Pid(), exit)
	requireDeleted(f, task.ID(), exit)
	return endedTask{task, exit}
}

// awaitRecorded waits until the ledger, if there is one, has each exit as the only run of its ID.
func awaitRecorded(f *harness.Fixture, ended ...endedTask) {
	f.T.Helper()
	if !hasLedger() {
		return
	}
	for _, e := range ended {
		f.Eventually("the ledger has one run of "+e.task.ID()+", which has ended", func() bool {
			records, err := f.Records(e.task.ID())
			return err == nil && len(records) == 1 && records[0].Ended()
		})
		requireRecorded(f, f.Record(e.task.ID()), e.task, e.exit)
	}
}

// awaitNoHolds waits until the ledger takes every task for deleted. A run that stayed held would never be pruned.
func awaitNoHolds(f *harness.Fixture) {
	f.T.Helper()
	f.Eventually("the ledger holds no run", func() bool {
		holds, _ := os.ReadDir(f.HostPath(ledgerfile.Dir(f.LedgerDir()).Held()))
		return len(holds) == 0
	})
}

// requireOthersServed takes a running task through Stats, Exec, Kill, Wait and Delete, and then runs a new pod.
func requireOthersServed(f *harness.Fixture, running containerd.Task) []endedTask {
	f.T.Helper()
	require.NoError(f.T, errorOf(running.Metrics(within(f, deleteDeadline))), "Stats of another pod")

	ctx, cancel := context.WithTimeout(f.Ctx, harness.Patience())
	defer cancel()
	exec, err := running.Exec(ctx, "probe", harness.ProcessSpec("exit 3"), cio.NullIO)
	require.NoError(f.T, err, "Exec in another pod")
	require.NoError(f.T, exec.Start(ctx), "Start of an exec in another pod")
	requireExecExit(f, running, exec, 3)

	require.NoError(f.T, running.Kill(within(f, deleteDeadline), syscall.SIGKILL), "Kill of another pod")
	killed := requireToldExit(f, running, 137)

	container, err := f.NewContainer(ctx, harness.Container{ID: "after-" + running.ID(), Steps: "exit 7"})
	f.Must(err)
	fresh, err := container.NewTask(ctx, cio.NullIO)
	require.NoError(f.T, err, "Create of a new pod")
	require.NoError(f.T, fresh.Start(ctx), "Start of a new pod")
	return []endedTask{killed, requireToldExit(f, fresh, 7)}
}
