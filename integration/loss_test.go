package integration

import (
	"context"
	"os"
	"path/filepath"
	"syscall"
	"testing"
	"time"

	"github.com/containerd/containerd/api/events"
	containerd "github.com/containerd/containerd/v2/client"
	"github.com/containerd/containerd/v2/core/containers"
	"github.com/containerd/containerd/v2/pkg/cio"
	"github.com/containerd/containerd/v2/pkg/oci"
	"github.com/containerd/errdefs"
	"github.com/opencontainers/runtime-spec/specs-go"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sandboxshim/sandboxshim/integration/internal/harness"
	"github.com/sandboxshim/sandboxshim/ledger"
)

// The pod's running containers end with 137, and their records say shim-lost. An exit that the keeper had seen stays as it
// was.
func TestKilledKeeperCostsOnlyItsPod(t *testing.T) {
	t.Parallel()
	for name, c := range map[string]struct{ containerdDown, serverDead bool }{
		"alone":                 {},
		"with containerd down":  {containerdDown: true},
		"with the server":       {serverDead: true},
		"with both of them out": {containerdDown: true, serverDead: true},
	} {
		t.Run(name, func(t *testing.T) {
			f := parallelNode(t, harness.Options{})
			// This keeper comes first, so it is also the server's parent.
			exited := f.Run(harness.Container{ID: "exited", Pod: "lost", Steps: "exit 42"}, nil)
			exit := f.Wait(exited)
			running := f.Run(harness.Container{ID: "running", Pod: "lost", Steps: "pause", Spec: sharedPids}, fileLogger(f, "log"))
			exec := f.Exec(running, "exec", "pause", nil)
			paused := f.Run(harness.Container{ID: "paused", Pod: "lost", Steps: "pause"}, nil)
			f.Must(paused.Pause(f.Ctx))
			created := f.Create(harness.Container{ID: "created", Pod: "lost", Steps: "pause"}, nil)
			neighbour := f.Run(harness.Container{ID: "neighbour", Steps: "await go exit 7"}, nil)
			requireExitEvent(f, "exited", "", exited.Pid(), exit)
			f.Eventually("the ledger has the pids", func() bool { return f.Record("created").Pid != 0 })

			if c.containerdDown {
				f.Down(syscall.SIGKILL)
			}
			keeper, server := keeperPid(f, "lost"), serverPid(f)
			if c.serverDead {
				suspend(f, server)
			}
			before := time.Now()
			f.Must(f.Signal(keeper, syscall.SIGKILL))
			if c.serverDead {
				f.Must(f.Signal(server, syscall.SIGKILL))
			}
			if c.containerdDown {
				if !c.serverDead {
					f.Must(f.AwaitEnd(f.Ctx, int(running.Pid())))
				}
				f.Up()
			}

			f.Must(f.AwaitEnd(f.Ctx, int(exec.Pid())))
			for _, task := range []containerd.Task{exited, running, paused, created} {
				f.Must(f.AwaitEnd(f.Ctx, int(task.Pid())))
				requireNoTrace(f, task.ID())
			}
			requireRecorded(f, f.Record("exited"), exited, exit)
			requireOnlyExit(f, exited, exit)
			for _, task := range []containerd.Task{running, paused, created} {
				record := f.Record(task.ID())
				assert.Equal(t, ledger.SourceShimLost, record.Source, task.ID())
				assert.False(t, record.Authoritative())
				assert.Equal(t, task.Pid(), record.Pid)
				span{before, time.Now()}.check(t, record.ExitedAt)
				told := recordedExit(f, record)
				assert.EqualValues(t, 137, told.Code, task.ID())
				if !c.containerdDown {
					f.AwaitEvent(topicExit, task.ID(), "")
				}
				requireOnlyExit(f, task, told)
			}

			requireRunning(f, neighbour)
			endNow(f, "go")
			requireExit(f, neighbour, 7)
			requireExit(f, f.Run(harness.Container{ID: "successor", Pod: "lost", Steps: "exit 8"}, nil), 8)
		})
	}
}

// requireOnlyExit checks that no exit event so far says anything else of a task.
func requireOnlyExit(f *harness.Fixture, task containerd.Task, exit harness.Exit) {
	f.T.Helper()
	for _, event := range eventsOf(f, task.ID()) {
		if e, ok := event.Payload.(*events.TaskExit); ok && event.ExecID == "" {
			assert.Equal(f.T, task.Pid(), e.Pid, task.ID())
			assert.Equal(f.T, exit, harness.NewExit(e.ExitStatus, e.ExitedAt.AsTime()), task.ID())
		}
	}
}

func TestExitThatOnlyTheKeeperSawOutlastsIt(t *testing.T) {
	f := parallelNode(t, harness.Options{})
	task := f.Run(harness.Container{ID: "seen", Steps: "await go exit 42"}, nil)
	allow := banServer(f)
	ended := endNow(f, "go", task)
	f.Must(f.Signal(keeperPid(f, "seen"), syscall.SIGKILL))
	requireNoTrace(f, "seen")
	allow()

	record := f.Record("seen")
	exit := harness.NewExit(42, record.ExitedAt)
	ended.check(t, exit.At)
	requireRecorded(f, record, task, exit)
	requireExitEvent(f, "seen", "", task.Pid(), exit)
	// The next server replaces the dead one's socket.
	requireHealthy(f, "later")
}

func TestShutdownRecordsExitsAndEndsOurProcesses(t *testing.T) {
	t.Parallel()
	for name, containerdFirst := range map[string]bool{"containerd stopped first": true, "containerd still up": false} {
		t.Run(name, func(t *testing.T) {
			f := parallelNode(t, harness.Options{})
			unread := newFIFO(f, "unread")
			prompt := f.Run(harness.Container{ID: "prompt", Pod: "pod", Steps: "trap TERM 11 echo unread mark prompt pause"}, unread.asStdout())
			plain := f.Run(harness.Container{ID: "plain", Steps: "pause", Spec: sharedPids}, fileLogger(f, "log"))
			slow := f.Run(harness.Container{ID: "slow", Pod: "pod", Steps: "note TERM asked mark slow await go exit 12"}, nil)
			f.AwaitMark("prompt")
			f.AwaitMark("slow")
			plainKeeper, podKeeper := keeperPid(f, "plain"), keeperPid(f, "pod")

			if containerdFirst {
				f.Down(syscall.SIGTERM)
			}
			before := time.Now()
			for _, pid := range []int{serverPid(f), plainKeeper, podKeeper, int(prompt.Pid()), int(plain.Pid()), int(slow.Pid())} {
				f.Must(f.Signal(pid, syscall.SIGTERM))
			}
			// systemd would wait 90 s for them.
			f.Must(f.AwaitEnd(within(f, 15*time.Second), plainKeeper))
			f.AwaitMark("asked")
			require.True(t, f.Alive(int(slow.Pid())))
			require.True(t, f.Alive(podKeeper))
			endNow(f, "go", slow)
			ours := append(f.Keepers(), f.Servers()...)
			for _, p := range ours {
				f.Must(f.AwaitEnd(within(f, 15*time.Second), p.Pid))
			}
			assert.Empty(t, append(f.Keepers(), f.Servers()...))
			ended := span{before, time.Now()}

			f.Must(f.Reboot())
			for code, task := range map[uint32]containerd.Task{11: prompt, 143: plain, 12: slow} {
				record := f.Record(task.ID())
				requireRecorded(f, record, task, harness.NewExit(code, record.ExitedAt))
				ended.check(t, record.ExitedAt)
			}
		})
	}
}

// Finished runs are unchanged. The others say reboot, with no code, and a time by which they were over.
func TestReboot(t *testing.T) {
	f := parallelNode(t, harness.Options{})
	requireHealthy(f, "deleted")
	f.Wait(f.Run(harness.Container{ID: "exited", Steps: "exit 42"}, nil))
	running := f.Run(harness.Container{ID: "running", Steps: "pause"}, nil)
	f.Create(harness.Container{ID: "created", Steps: "pause"}, nil)
	f.Eventually("the record has the start", func() bool { return !f.Record("running").StartedAt.IsZero() })
	finished := []ledger.Record{f.Record("deleted"), f.Record("exited")}
	oldBoot := bootID(f)

	f.Must(f.Reboot())
	require.NotEqual(t, oldBoot, bootID(f))
	lost := []ledger.Record{f.Record("running"), f.Record("created")}
	for _, record := range lost {
		assert.Equal(t, ledger.SourceReboot, record.Source)
		assert.False(t, record.Authoritative())
		assert.Nil(t, record.ExitCode)
		assert.Equal(t, oldBoot, record.BootID)
		assert.WithinRange(t, record.ExitedAt, record.CreatedAt, time.Now())
	}
	assert.Equal(t, running.Pid(), lost[0].Pid)

	// The first server of the new boot writes down what readers have inferred so far.
	f.Up()
	_, err := loadTask(f, "running")
	require.ErrorIs(t, err, errdefs.ErrNotFound)
	container, err := f.Client.LoadContainer(f.Ctx, "running")
	f.Must(err)
	again, err := container.NewTask(f.Ctx, cio.NullIO)
	f.Must(err)
	f.Must(again.Start(f.Ctx))
	f.Eventually("the old runs are released", func() bool {
		held, _ := filepath.Glob(filepath.Join(f.LedgerDir(), "held", "*"))
		return len(held) == 1
	})
	runs, err := f.Records("running")
	f.Must(err)
	require.Len(t, runs, 2)
	assert.Equal(t, lost, []ledger.Record{runs[0], f.Record("created")})
	assert.Equal(t, finished, []ledger.Record{f.Record("deleted"), f.Record("exited")})
	assert.False(t, runs[1].Ended())
	assert.Equal(t, bootID(f), runs[1].BootID)
}

// runc makes a container's cgroups well before it writes the state by which its delete command would find them.
func TestRuntimeKilledHalfWayThroughCreate(t *testing.T) {
	t.Parallel()
	for name, withKeeper := range map[string]bool{"by itself": false, "with its keeper": true} {
		t.Run(name, func(t *testing.T) {
			f := parallelNode(t, harness.Options{RuntimeWrapper: `[ "$verb" = create ] && echo $$ >"$shared/pid"`})
			// The hook runs at that stage, and ends when the runtime does.
			hook := specs.Hook{Path: "/bin/sh", Args: []string{"sh", "-c", `cd "$0"; echo >>hooked; while kill -0 "$(cat pid)"; do sleep 0.05; done`, f.SharedDir()}}
			withHook := func(_ context.Context, _ oci.Client, _ *containers.Container, s *oci.Spec) error {
				s.Hooks = &specs.Hooks{CreateRuntime: []specs.Hook{hook}}
				return nil
			}
			container, err := f.NewContainer(f.Ctx, harness.Container{ID: "half", Steps: "pause", Spec: []oci.SpecOpts{withHook}})
			f.Must(err)
			created := inBackground(func() error { return errorOf(container.NewTask(f.Ctx, cio.NullIO)) })
			f.AwaitMark("hooked")

			victim := sharedPid(f, "pid")
			if withKeeper {
				victim = keeperPid(f, "half")
			}
			f.Must(f.Signal(victim, syscall.SIGKILL))
			require.Error(t, created())
			f.Must(f.AwaitNoLeaks(f.Ctx))
			requireNeverCreated(f, "half")
		})
	}
}

func TestCleanUpCopesWithDamagedState(t *testing.T) {
	f := parallelNode(t, harness.Options{})
	task := f.Run(harness.Container{ID: "damaged", Steps: "pause"}, nil)
	keeper := keeperPid(f, "damaged")
	f.Down(syscall.SIGKILL)
	allow := banServer(f)
	f.Must(f.Signal(keeper, syscall.SIGKILL))
	awaitReaped(f, keeper)
	allow()
	f.Must(os.Truncate(f.HostPath(f.Bundle("damaged")+"/sandbox-shim/task.json"), 20))

	f.Up()
	f.Must(f.AwaitEnd(f.Ctx, int(task.Pid())))
	requireNoTrace(f, "damaged")
	requireHealthy(f, "later")
	f.Eventually("the run is marked as lost", func() bool { return f.Record("damaged").Source == ledger.SourceShimLost })
}

func TestCleanUpOutlastsASlowRuntime(t *testing.T) {
	f := parallelNode(t, harness.Options{RuntimeWrapper: `
		if [ "$verb" = delete ]; then
			cd /
			until [ -e "$shared/go-on" ]; do sleep 0.1; done
		fi`})
	task := f.Run(harness.Container{ID: "slow", Steps: "pause", Spec: sharedPids}, nil)
	exec := f.Exec(task, "exec", "pause", nil)
	keeper := keeperPid(f, "slow")
	f.Down(syscall.SIGKILL)
	allow := banServer(f)
	f.Must(f.Signal(keeper, syscall.SIGKILL))
	awaitReaped(f, keeper)
	allow()

	// containerd is up only when the delete command has ended, which is before the runtime has begun.
	f.Up()
	f.Must(os.WriteFile(f.SharedDir()+"/go-on", nil, 0o644))
	f.Must(f.AwaitEnd(f.Ctx, int(exec.Pid())))
	requireNoTrace(f, "slow")
	assert.Equal(t, ledger.SourceShimLost, f.Record("slow").Source)
	requireHealthy(f, "later")
}
