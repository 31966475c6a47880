package integration

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/containerd/containerd/api/services/tasks/v1"
	containerd "github.com/containerd/containerd/v2/client"
	"github.com/containerd/containerd/v2/core/containers"
	"github.com/containerd/containerd/v2/pkg/cio"
	"github.com/containerd/containerd/v2/pkg/oci"
	"github.com/containerd/errdefs"
	"github.com/containerd/typeurl/v2"
	"github.com/opencontainers/runtime-spec/specs-go"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/sandboxshim/sandboxshim/integration/internal/harness"
	"github.com/sandboxshim/sandboxshim/internal/build/version"
	"github.com/sandboxshim/sandboxshim/internal/ledger/ledgerfile"
	"github.com/sandboxshim/sandboxshim/internal/node/bundle"
	"github.com/sandboxshim/sandboxshim/ledger"
)

const recoveredGroup = "@recovered"

func workDir(f *harness.Fixture, id string) string {
	return filepath.Join(f.Root(), bundle.TaskPlugin, f.Namespace, id)
}

func taskIDs(f *harness.Fixture) (ids []string) {
	f.T.Helper()
	list, err := f.Client.TaskService().List(f.Ctx, new(tasks.ListTasksRequest))
	f.Must(err)
	for _, task := range list.Tasks {
		ids = append(ids, task.ID)
	}
	return ids
}

// requireRecovered checks that Wait, State and Delete give a task the exit in its record. It deletes the task.
func requireRecovered(f *harness.Fixture, id string, code uint32) {
	f.T.Helper()
	task, err := loadTask(f, id)
	f.Must(err)
	exit, record := requireStopped(f, task, code), f.Record(id)
	require.Equal(f.T, harness.NewExit(code, record.ExitedAt), exit, "the ledger")
	require.Equal(f.T, record.Pid, task.Pid())
	require.Equal(f.T, exit, f.Delete(task), "Delete")
	require.Equal(f.T, record, f.Record(id), "Delete has changed the record")
}

func awaitEndOfRun(f *harness.Fixture, id string) {
	f.T.Helper()
	f.Eventually("the ledger has the exit of "+id, func() bool { return f.Record(id).Ended() })
}

// Each task that still existed is back, stopped, with its recorded exit or 255. It gets no exit event, and its OOM event
// comes when it is deleted.
func TestRecoverAfterAPowerCut(t *testing.T) {
	f := parallelNode(t, harness.Options{})
	f.Wait(f.Run(harness.Container{ID: "undeleted", Steps: "exit 42"}, nil))
	f.Wait(f.Run(harness.Container{ID: "hog", Steps: "alloc 128", Spec: []oci.SpecOpts{oci.WithMemoryLimit(32 << 20), oci.WithMemorySwap(32 << 20)}}, nil))
	f.Wait(f.Run(harness.Container{ID: "unflushed", Steps: "exit 43"}, nil))
	f.Run(harness.Container{ID: "running", Steps: "pause"}, nil)
	requireHealthy(f, "deleted")
	unheard := f.Run(harness.Container{ID: "unheard", Steps: "await go exit 0"}, nil)
	f.Down(syscall.SIGKILL)
	ended := endNow(f, "go", unheard)
	awaitEndOfRun(f, "unheard")

	f.Must(f.Reboot())
	require.Equal(t, 5, f.Recover())
	require.Equal(t, 5, f.Recover())
	require.Len(t, f.Keepers(), 1)
	lost := f.Record("running")
	f.Eventually("the loss is written down", func() bool {
		file, err := ledgerfile.Dir(f.LedgerDir()).Read(ledgerfile.KeyOf(lost))
		return err == nil && file.Ended()
	})
	f.Must(f.Reboot())
	f.Must(os.Remove(workDir(f, "unflushed")))
	require.Equal(t, 5, f.Recover())
	crashServer(f)
	f.Up()
	f.Restart(syscall.SIGKILL)

	require.ElementsMatch(t, []string{"undeleted", "hog", "unflushed", "running", "unheard"}, taskIDs(f))
	told := len(eventsOf(f, "hog"))
	for id, code := range map[string]uint32{"undeleted": 42, "hog": 137, "unflushed": 43, "running": 255, "unheard": 0} {
		requireRecovered(f, id, code)
	}
	ended.check(t, f.Record("unheard").ExitedAt)
	assert.Equal(t, []string{"oom", "delete"}, story(eventsOf(f, "hog")[told:]))
	assert.Equal(t, lost, f.Record("running"))
	assert.Equal(t, ledger.SourceReboot, lost.Source)
	assert.Nil(t, lost.ExitCode)

	container, err := f.Client.LoadContainer(f.Ctx, "undeleted")
	f.Must(err)
	again, err := container.NewTask(f.Ctx, cio.NullIO)
	f.Must(err)
	f.Must(again.Start(f.Ctx))
	assert.EqualValues(t, 42, f.Wait(again).Code)
	f.Delete(again)
	f.Must(f.Reboot())
	assert.Zero(t, f.Recover(), "every task was deleted")
}

// The exits that the shutdown caused come back with their real codes.
func TestRecoverAfterAShutdown(t *testing.T) {
	f := parallelNode(t, harness.Options{})
	f.Run(harness.Container{ID: "service", Steps: "trap TERM 7 mark ready pause"}, nil)
	f.Wait(f.Run(harness.Container{ID: "job", Steps: "exit 0"}, nil))
	f.AwaitMark("ready")
	f.ShutDown()
	require.Equal(t, 2, f.Recover())
	// The keeper of recovered tasks does not hold up a shutdown either.
	f.ShutDown()
	require.Equal(t, 2, f.Recover())
	f.Up()
	requireRecovered(f, "service", 7)
	requireRecovered(f, "job", 0)
}

func TestRecoverWithTheStateDirectoryOnADisk(t *testing.T) {
	f := parallelNode(t, harness.Options{})
	f.Wait(f.Run(harness.Container{ID: "kept", Steps: "exit 42"}, nil))
	f.Wait(f.Run(harness.Container{ID: "gone", Steps: "exit 43"}, nil))
	// A power cut can undo the removal of a bundle, while that of its container is flushed.
	f.Must(f.Client.ContainerService().Delete(f.Ctx, "gone"))
	f.Down(syscall.SIGKILL)
	bundles, saved := filepath.Dir(f.Bundle("kept")), filepath.Join(f.Dir, "bundles.tar")
	f.Output("tar", "--create", "--file", saved, "--directory", bundles, "--exclude", "rootfs/*", ".")
	f.Must(f.Reboot())
	f.Output("mkdir", "-p", bundles)
	f.Output("tar", "--extract", "--file", saved, "--directory", bundles)

	require.Equal(t, 1, f.Recover())
	f.Up()
	assert.Equal(t, []string{"kept"}, taskIDs(f))
	requireRecovered(f, "kept", 42)
}

// ext4 with small inodes keeps no birth times, and nor does older XFS.
func TestRecoverWithoutBirthTimes(t *testing.T) {
	f := parallelNode(t, harness.Options{})
	disk := f.NewDiskWithoutBirthTimes(f.Root() + workDirs)
	var stat unix.Statx_t
	f.Must(unix.Statx(unix.AT_FDCWD, f.HostPath(disk.Dir), 0, unix.STATX_BTIME, &stat))
	require.Zero(t, stat.Mask&unix.STATX_BTIME)
	f.Wait(f.Run(harness.Container{ID: "quiet", Steps: "exit 42"}, nil))
	f.Wait(f.Run(harness.Container{ID: "spooling", Steps: "count 0 1000 exit 43"}, newFIFO(f, "stdout").asStdout()))
	f.Eventually("output is spooled", func() bool { return spoolFileBytes(f) > 0 })
	f.Wait(f.Run(harness.Container{ID: "reused", Steps: "exit 0"}, nil))
	f.Must(f.Reboot())
	disk.Remount()
	// The directory of another shim's task usually gets the inode of the one before it.
	f.Must(errors.Join(os.RemoveAll(f.HostPath(workDir(f, "reused"))), os.Mkdir(f.HostPath(workDir(f, "reused")), 0o711)))

	require.Equal(t, 2, f.Recover())
	f.Up()
	requireRecovered(f, "quiet", 42)
	requireRecovered(f, "spooling", 43)
}

// The lost keeper's tasks come back stopped, and a task whose keeper lives is left alone.
func TestRecoverAfterAKeeperIsKilled(t *testing.T) {
	t.Parallel()
	for name, withServer := range map[string]bool{"the server cleans up": true, "the server is killed too": false} {
		t.Run(name, func(t *testing.T) {
			f := parallelNode(t, harness.Options{})
			job := f.Run(harness.Container{ID: "job", Pod: "pod", Steps: "await go exit 42"}, nil)
			mate := f.Run(harness.Container{ID: "mate", Pod: "pod", Steps: "pause"}, nil)
			live := f.Run(harness.Container{ID: "live", Steps: "await later exit 7"}, nil)
			keeper := keeperPid(f, "pod")
			f.Down(syscall.SIGKILL)
			allow := func() {}
			if !withServer {
				allow = banServer(f)
			}
			ended := endNow(f, "go", job)
			f.Must(f.Signal(keeper, syscall.SIGKILL))
			awaitReaped(f, keeper)
			allow()

			require.Equal(t, 2, f.Recover())
			// And the same once more for the keeper that has them now.
			keeper = keeperPid(f, recoveredGroup)
			f.Must(f.Signal(keeper, syscall.SIGKILL))
			awaitReaped(f, keeper)
			require.Equal(t, 2, f.Recover())
			f.Up()

			requireRunning(f, live)
			ended.check(t, requireStopped(f, job, 42).At)
			requireRecovered(f, "job", 42)
			assert.False(t, f.Alive(int(mate.Pid())))
			requireRecovered(f, "mate", 137)
			assert.Equal(t, ledger.SourceShimLost, f.Record("mate").Source)
			endNow(f, "later", live)
			requireExit(f, live, 7)
		})
	}
}

func TestRecoveredTaskReachesNoProcessOrRuntime(t *testing.T) {
	f := parallelNode(t, harness.Options{})
	f.Output("sh", "-c", "echo 5000 >"+lastPid)
	var heirs []bystander
	ids := []string{"called", "abandoned"}
	for _, id := range ids {
		// With this runtime name, containerd would have the runc shim clean up unless the bundle names ours.
		ours := containerd.WithRuntimePath(filepath.Join(harness.ShimDir(), version.ShimBinary))
		f.Run(harness.Container{ID: id, Steps: "pause", Spec: sharedPids, Runtime: "io.containerd.runc.v2"}, nil, ours)
	}
	f.Must(f.Reboot())
	f.Must(f.WrapRuntime(`echo "$*" >>$shared/calls`))
	for _, id := range ids {
		heirs = append(heirs, newBystander(f, int(f.Record(id).Pid)))
	}
	require.Equal(t, 2, f.Recover())
	f.Up()
	task, err := loadTask(f, "called")
	f.Must(err)

	// A request that is replayed takes other paths.
	allow := banServer(f)
	killed := inBackground(func() error { return task.Kill(f.Ctx, syscall.SIGKILL) })
	f.Status(task)
	allow()
	require.ErrorIs(t, killed(), errdefs.ErrNotFound)
	require.ErrorIs(t, task.Kill(f.Ctx, syscall.SIGTERM), errdefs.ErrNotFound)
	require.NoError(t, task.Kill(f.Ctx, syscall.SIGKILL, containerd.WithKillAll))
	for call, err := range map[string]error{
		"Start":      task.Start(f.Ctx),
		"Pause":      task.Pause(f.Ctx),
		"Resume":     task.Resume(f.Ctx),
		"Update":     task.Update(f.Ctx, containerd.WithResources(&specs.LinuxResources{})),
		"Exec":       errorOf(task.Exec(f.Ctx, "exec", harness.ProcessSpec("exit 0"), cio.NullIO)),
		"Checkpoint": errorOf(f.Client.TaskService().Checkpoint(f.Ctx, &tasks.CheckpointTaskRequest{ContainerID: "called"})),
	} {
		assert.ErrorContains(t, err, "stopped", call)
	}
	assert.Error(t, errorOf(task.Metrics(f.Ctx)))
	f.Must(task.CloseIO(f.Ctx, containerd.WithStdinCloser))
	processes, err := task.Pids(f.Ctx)
	f.Must(err)
	assert.Empty(t, processes)
	requireRecovered(f, "called", 255)

	// Both the server and the delete command clean up after a keeper.
	f.Must(f.Signal(keeperPid(f, recoveredGroup), syscall.SIGKILL))
	requireNoTrace(f, "abandoned")
	f.Eventually("the server leaves", func() bool { return len(f.Servers()) == 0 })
	assert.Empty(t, sharedFile(f, "calls"))
	for _, heir := range heirs {
		heir.requireUnharmed()
	}
}

func TestRecoverGivesNoExitToAnotherShimsTask(t *testing.T) {
	f := parallelNode(t, harness.Options{})
	f.Wait(f.Run(harness.Container{ID: "reused", Steps: "exit 0"}, nil))
	// A boot without recover leaves the run held.
	f.Must(f.Reboot())
	f.Up()
	f.Must(f.RemoveContainers(f.Ctx))
	theirs := f.Run(harness.Container{ID: "reused", Steps: "pause", Runtime: "io.containerd.runc.v2"}, nil)
	f.Down(syscall.SIGKILL)
	assert.Zero(t, f.Recover())
	f.Up()
	requireRunning(f, theirs)
	f.Must(f.Reboot())
	assert.Zero(t, f.Recover())
}

func TestRetentionSparesARecoveredRun(t *testing.T) {
	f := parallelNode(t, harness.Options{})
	requireHealthy(f, "old")
	f.Wait(f.Run(harness.Container{ID: "job", Steps: "exit 42"}, nil))
	f.Must(f.Reboot())
	require.Equal(t, 1, f.Recover())
	f.Up()
	writeSettings(f, `ledger_max_age = "1ms"`)
	f.Run(harness.Container{ID: "new", Steps: "pause"}, nil)
	f.Eventually("retention has run", func() bool {
		old, err := f.Records("old")
		notes, _ := os.ReadFile(ledgerfile.Dir(f.LedgerDir()).Sweep())
		return err == nil && len(old) == 0 && strings.Contains(string(notes), `"max_age_ns":1000000,`)
	})
	assert.True(t, f.Record("job").Authoritative())
}

func TestRecoverWhileContainerdRuns(t *testing.T) {
	f := parallelNode(t, harness.Options{})
	f.Wait(f.Run(harness.Container{ID: "job", Steps: "exit 42"}, nil))
	f.Must(f.Reboot())
	f.Up()
	// The second finds containerd as it would one that does not listen yet.
	for _, address := range []string{f.Address(), f.Address() + ".other"} {
		assert.Contains(t, f.Output("sandboxctl", "--address", address, "--root", f.Root(), "recover", "--timeout", harness.Patience().String()), "already running")
	}
	assert.Empty(t, f.Keepers())
	assert.NoDirExists(t, f.HostPath(f.Bundle("job")))
}

func TestRecoverNamesADamagedRecordAndGoesOn(t *testing.T) {
	f := parallelNode(t, harness.Options{})
	for _, id := range []string{"damaged", "sound"} {
		f.Wait(f.Run(harness.Container{ID: id, Steps: "exit 42"}, nil))
	}
	path := ledgerfile.Dir(f.LedgerDir()).Record(ledgerfile.KeyOf(f.Record("damaged")))
	f.Must(f.Reboot())
	f.Must(os.Truncate(path, 100))
	out, err := f.RecoverCommand().CombinedOutput()
	require.Error(t, err)
	assert.Contains(t, string(out), "put back: 1")
	assert.Contains(t, string(out), path+": damaged record")
	f.Up()
	assert.Equal(t, []string{"sound"}, taskIDs(f))
	requireRecovered(f, "sound", 42)
}

func TestRecoverWithAFrozenLedger(t *testing.T) {
	f := parallelNode(t, harness.Options{})
	f.Wait(f.Run(harness.Container{ID: "job", Steps: "exit 42"}, nil))
	f.Run(harness.Container{ID: "running", Steps: "pause"}, nil)
	f.Must(f.Reboot())
	saved := filepath.Join(f.Dir, "saved")
	f.Must(os.Rename(f.LedgerDir(), saved))
	disk := f.NewDisk(f.LedgerDir())
	f.Output("cp", "-a", saved+"/.", disk.Dir)
	thaw := disk.Freeze()

	require.Equal(t, 2, f.Recover())
	f.AwaitStuckThread()
	f.Up()
	for id, code := range map[string]uint32{"job": 42, "running": 255} {
		task, err := loadTask(f, id)
		f.Must(err)
		assert.Equal(t, requireStopped(f, task, code), f.Delete(task))
	}
	thaw()
}

func TestRecoverReturnsAlthoughItsProcessCannotDie(t *testing.T) {
	f := parallelNode(t, harness.Options{})
	f.Wait(f.Run(harness.Container{ID: "job", Steps: "exit 42"}, nil))
	f.Must(f.Reboot())
	thaw := f.NewDisk(filepath.Dir(f.Bundle("job"))).Freeze()

	out, err := f.RecoverCommand("--timeout", harness.Scaled(5*time.Second).String()).CombinedOutput()
	require.Error(t, err)
	assert.Contains(t, string(out), "gave up after")
	f.AwaitStuckThread()
	// The stuck process holds nothing that containerd or a new pod needs.
	f.Must(f.Do(func() error { return syscall.Unmount(filepath.Dir(f.Bundle("job")), syscall.MNT_DETACH) }))
	f.Up()
	requireHealthy(f, "new")
	thaw()
}

// leaveRuns makes what runs that exited 42 in an earlier boot leave on disk.
func leaveRuns(f *harness.Fixture, prefix string, count int, withTasks bool) {
	f.T.Helper()
	for i := range count {
		id := fmt.Sprint(prefix, i)
		if withTasks {
			f.Must(os.MkdirAll(workDir(f, id), 0o711))
		}
		now := time.Now()
		record := ledgerfile.Record{
			Namespace: f.Namespace, ID: id, RunID: fmt.Sprintf("%032x", now.UnixNano()), Bundle: f.Bundle(id), BootID: "earlier",
			Pid: 100, CreatedAt: now, StartedAt: now, ExitedAt: now, ExitCode: new(uint32(42)), Source: ledger.SourceWait,
		}
		leaveRecord(f, record)
	}
}

func leaveRecord(f *harness.Fixture, record ledger.Record) {
	f.T.Helper()
	content, err := ledgerfile.Encode(record)
	f.Must(err)
	path := ledgerfile.Dir(f.LedgerDir()).Record(ledgerfile.KeyOf(record))
	f.Must(os.MkdirAll(filepath.Dir(path), 0o700))
	f.Must(os.WriteFile(path, content, 0o600))
}

func createContainers(f *harness.Fixture, prefix string, count int) {
	f.T.Helper()
	spec, err := typeurl.MarshalAny(new(specs.Spec))
	f.Must(err)
	for i := range count {
		container := containers.Container{ID: fmt.Sprint(prefix, i), Spec: spec, Runtime: containers.RuntimeInfo{Name: harness.Runtime()}}
		f.Must(errorOf(f.Client.ContainerService().Create(f.Ctx, container)))
	}
}

// Most of these have no container, as if that had been deleted just before a power cut.
func TestRecoverManyRunsOfWhichFewHaveAContainer(t *testing.T) {
	const runs, kept = 1000, 40
	f := parallelNode(t, harness.Options{})
	createContainers(f, "run", kept)
	f.Down(syscall.SIGKILL)
	leaveRuns(f, "run", runs, true)

	require.Equal(t, kept, f.Recover())
	assert.Len(t, f.Processes(), 3, "a keeper, the server and its worker")
	f.Up()
	assert.Len(t, taskIDs(f), kept)
	requireRecovered(f, "run0", 42)
}

// BenchmarkRecover times sandboxctl recover for 1,000 runs, in ledgers of two sizes.
func BenchmarkRecover(b *testing.B) {
	for _, others := range []int{0, 100_000} {
		b.Run(fmt.Sprint("others=", others), func(b *testing.B) {
			f := harness.New(b, harness.Options{})
			createContainers(f, "run", 1000)
			f.Down(syscall.SIGKILL)
			leaveRuns(f, "run", 1000, true)
			leaveRuns(f, "other", others, false)
			for b.Loop() {
				b.StopTimer()
				f.Must(f.Reboot())
				b.StartTimer()
				require.Equal(b, 1000, f.Recover())
			}
		})
	}
}
