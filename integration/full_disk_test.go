package integration

import (
	"errors"
	"fmt"
	"os"
	"syscall"
	"testing"

	containerd "github.com/containerd/containerd/v2/client"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sandboxshim/sandboxshim/integration/internal/harness"
)

const unwritten = `ledger_faults{kind="unwritten"}`

// The run is recorded when there is room, also after its Delete. The metric counts it until then.
func TestLedgerThatCannotBeWrittenFailsNoCreate(t *testing.T) {
	t.Parallel()
	for name, spoil := range map[string]func(f *harness.Fixture) (mend func()){
		"full": func(f *harness.Fixture) func() { return fillDisk(f, f.LedgerDir()) },
		"read-only": func(f *harness.Fixture) func() {
			f.Must(f.Mount("", f.LedgerDir(), "", syscall.MS_REMOUNT|syscall.MS_RDONLY, ""))
			return func() { f.Must(f.Mount("", f.LedgerDir(), "", syscall.MS_REMOUNT, "")) }
		},
	} {
		t.Run(name, func(t *testing.T) {
			f := parallelNode(t, harness.Options{})
			f.Must(f.Mount("tmpfs", f.LedgerDir(), "tmpfs", 0, "size=1m"))
			mend := spoil(f)
			running := f.Run(harness.Container{ID: "running", Steps: "await go exit 41"}, nil)
			stopped := f.Run(harness.Container{ID: "stopped", Steps: "exit 42"}, nil)
			exit := requireStopped(f, stopped, 42)
			deleted := requireToldExit(f, f.Run(harness.Container{ID: "deleted", Steps: "exit 43"}, nil), 43)
			crashServer(f)
			f.Eventually("the metric counts the three runs", func() bool { return sample(f, unwritten) == 3 })

			mend()
			f.Eventually("the ledger has caught up", func() bool { return sample(f, unwritten) == 0 })
			awaitRecorded(f, deleted, endedTask{stopped, exit})
			record := f.Record("running")
			assert.Equal(t, running.Pid(), record.Pid)
			assert.False(t, record.StartedAt.IsZero() || record.Ended())
			endNow(f, "go")
			requireExit(f, running, 41)
			requireExit(f, stopped, 42)
			awaitNoHolds(f)
		})
	}
}

func TestRunsThatWaitForTheLedgerKeepFewKeepers(t *testing.T) {
	const runs, keepers = 70, 64
	f := parallelNode(t, harness.Options{})
	f.Must(f.Mount("tmpfs", f.LedgerDir(), "tmpfs", syscall.MS_RDONLY, ""))
	var ended []endedTask
	for i := range runs {
		ended = append(ended, requireToldExit(f, f.Run(harness.Container{ID: fmt.Sprint("job", i), Steps: "exit 3"}, nil), 3))
	}
	f.Eventually("the other keepers leave", func() bool { return len(f.Keepers()) == keepers })
	assert.EqualValues(t, runs, sample(f, unwritten))
	crashServer(f)
	f.Eventually("the next server has all the runs", func() bool { return sample(f, unwritten) == runs })

	f.Must(f.Mount("", f.LedgerDir(), "", syscall.MS_REMOUNT, ""))
	awaitRecorded(f, ended...)
}

// takeInodes uses up the inodes that the node's /run has, and those that were freed since the last call.
func takeInodes(f *harness.Fixture) {
	f.T.Helper()
	var run syscall.Statfs_t
	f.Must(syscall.Statfs(f.HostPath("/run"), &run))
	require.LessOrEqual(f.T, run.Files, uint64(1000), "/run is not a small file system")
	for {
		file, err := os.CreateTemp(f.HostPath("/run"), "ballast")
		if errors.Is(err, syscall.ENOSPC) {
			return
		}
		f.Must(errors.Join(err, file.Close()))
	}
}

func TestStoppingAndRemovingNeedNoNewFile(t *testing.T) {
	f := parallelNode(t, harness.Options{})
	f.Must(f.Mount("", "/run", "", syscall.MS_REMOUNT, "nr_inodes=1000"))
	// The runtime does the work for a container that is paused, or that shares a pid namespace.
	plain := f.Run(harness.Container{ID: "plain", Steps: "trap TERM 7 mark ready pause"}, f.Streams(nil, new(harness.Buffer), new(harness.Buffer)))
	shared := f.Run(harness.Container{ID: "shared", Steps: "pause", Spec: sharedPids}, nil)
	exec := f.Exec(shared, "exec", "pause", nil)
	paused := f.Run(harness.Container{ID: "paused", Steps: "pause"}, nil)
	created := f.Create(harness.Container{ID: "created", Steps: "pause"}, nil)
	lost := f.Run(harness.Container{ID: "lost", Steps: "pause"}, nil)
	if harness.Runtime() == harness.StockRuntime {
		// The stock shim leaves its socket behind when it is killed.
		socket, err := f.ShimSocket("lost")
		f.Must(err)
		t.Cleanup(func() { f.Must(os.RemoveAll(f.HostPath(socket))) })
	}
	f.AwaitMark("ready")

	for _, step := range []func(){
		func() { f.Must(paused.Pause(f.Ctx)) },
		func() { f.Must(paused.Resume(f.Ctx)) },
		func() { f.Must(paused.Pause(f.Ctx)) },
		func() { f.Must(paused.Kill(f.Ctx, syscall.SIGKILL)) },
		func() { awaitRecorded(f, requireToldExit(f, paused, 137)) },
		func() { f.Must(plain.Kill(f.Ctx, syscall.SIGTERM)) },
		func() { awaitRecorded(f, requireToldExit(f, plain, 7)) },
		func() { f.Must(exec.Kill(f.Ctx, syscall.SIGKILL)) },
		func() { requireExecExit(f, shared, exec, 137) },
		func() { f.Must(shared.Kill(f.Ctx, syscall.SIGKILL, containerd.WithKillAll)) },
		func() { awaitRecorded(f, requireToldExit(f, shared, 137)) },
		func() { f.Must(errorOf(created.Delete(f.Ctx, containerd.WithProcessKill))) },
		func() { f.Must(f.Signal(shimPidOf(f, "lost"), syscall.SIGKILL)) },
	} {
		takeInodes(f)
		step()
	}
	requireKilledWithItsShim(f, lost)
}
