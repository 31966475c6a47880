package integration

import (
	"context"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/containerd/containerd/api/services/tasks/v1"
	"github.com/containerd/containerd/api/types"
	containerd "github.com/containerd/containerd/v2/client"
	"github.com/containerd/containerd/v2/pkg/cio"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sandboxshim/sandboxshim/integration/internal/harness"
	"github.com/sandboxshim/sandboxshim/ledger"
)

// A frozenPlace is something that the pod "stuck" needs from a disk that freezes.
type frozenPlace struct {
	mountPoint func(*harness.Fixture) string
	// stick freezes the disk and makes the pod write to it. Its result thaws the disk, and sees the pod to its end.
	stick func(*harness.Fixture, *harness.Disk) (finish func() endedTask)
}

func spareDisk(f *harness.Fixture) string { return filepath.Join(f.Dir, "spare") }

var frozenPlaces = map[string]frozenPlace{
	"upper directory": {spareDisk, func(f *harness.Fixture, disk *harness.Disk) func() endedTask {
		request := createWithUpperOn(f, disk)
		thaw := disk.Freeze()
		created := inBackground(func() error { return errorOf(f.Client.TaskService().Create(f.Ctx, request)) })
		return func() endedTask {
			thaw()
			return finishCreate(f, created)
		}
	}},
	"new log file": {spareDisk, func(f *harness.Fixture, disk *harness.Disk) func() endedTask {
		log := filepath.Join(disk.Dir, "logs", "log")
		request := createWithLog(f, log)
		thaw := disk.Freeze()
		created := inBackground(func() error { return errorOf(f.Client.TaskService().Create(f.Ctx, request)) })
		return func() endedTask {
			thaw()
			ended := finishCreate(f, created)
			assert.Equal(f.T, "late\n", string(readInNode(f, log)))
			return ended
		}
	}},
	"open log file": {spareDisk, func(f *harness.Fixture, disk *harness.Disk) func() endedTask {
		// This is more than a pipe holds, so the container waits for the disk too.
		const lines = linesPerMiB
		log := filepath.Join(disk.Dir, "log")
		task := f.Run(harness.Container{ID: "stuck", Steps: fmt.Sprintf("await write count 0 %d await go exit 42", lines)}, cio.LogFile(log))
		thaw := disk.Freeze()
		f.Must(f.Trigger("write"))
		return func() endedTask {
			thaw()
			f.Eventually("the log is whole", func() bool { return len(readInNode(f, log)) >= lines*harness.LineSize })
			f.Must(f.Trigger("go"))
			ended := requireToldExit(f, task, 42)
			requireNumbered(f, readInNode(f, log), lines)
			return ended
		}
	}},
	"ledger": {(*harness.Fixture).LedgerDir, func(f *harness.Fixture, disk *harness.Disk) func() endedTask {
		task := f.Run(harness.Container{ID: "stuck", Steps: "await go exit 42"}, nil)
		thaw := disk.Freeze()
		endNow(f, "go", task)
		return func() endedTask {
			ended := requireToldExit(f, task, 42)
			thaw()
			return ended
		}
	}},
}

func stuckContainer(f *harness.Fixture) containerd.Container {
	f.T.Helper()
	container, err := f.NewContainer(f.Ctx, harness.Container{ID: "stuck", Steps: "echo late await go exit 42"})
	f.Must(err)
	return container
}

// createWithSnapshot returns the request that the client would send for a new container "stuck".
func createWithSnapshot(f *harness.Fixture) *tasks.CreateTaskRequest {
	f.T.Helper()
	info, err := stuckContainer(f).Info(f.Ctx)
	f.Must(err)
	mounts, err := f.Client.SnapshotService(info.Snapshotter).Mounts(f.Ctx, info.SnapshotKey)
	f.Must(err)
	require.Len(f.T, mounts, 1)
	require.Equal(f.T, "overlay", mounts[0].Type)
	return &tasks.CreateTaskRequest{ContainerID: "stuck", Rootfs: []*types.Mount{{Type: "overlay", Source: "overlay", Options: mounts[0].Options}}}
}

// createWithUpperOn moves the overlay's writable directories to a disk. Mounting an overlay writes to them.
func createWithUpperOn(f *harness.Fixture, disk *harness.Disk) *tasks.CreateTaskRequest {
	f.T.Helper()
	request := createWithSnapshot(f)
	options := request.Rootfs[0].Options
	for i, option := range options {
		if key, _, _ := strings.Cut(option, "="); key == "upperdir" || key == "workdir" {
			dir := filepath.Join(disk.Dir, key)
			f.Must(os.Mkdir(f.HostPath(dir), 0o755))
			options[i] = key + "=" + dir
		}
	}
	return request
}

func createWithLog(f *harness.Fixture, log string) *tasks.CreateTaskRequest {
	f.T.Helper()
	request := createWithSnapshot(f)
	request.Stdout, request.Stderr = "file://"+log, "file://"+log
	return request
}

// finishCreate requires that a pending Create of "stuck" succeeds, and that its task works.
func finishCreate(f *harness.Fixture, created func() error) endedTask {
	f.T.Helper()
	require.NoError(f.T, created(), "the Create that waited for the disk")
	task, err := loadTask(f, "stuck")
	f.Must(err)
	f.Must(task.Start(f.Ctx))
	f.Must(f.Trigger("go"))
	return requireToldExit(f, task, 42)
}

func readInNode(f *harness.Fixture, path string) []byte {
	f.T.Helper()
	content, err := os.ReadFile(f.HostPath(path))
	f.Must(err)
	return content
}

// signalWorker does not wait for the signal's effect, which a stuck thread can put off until the thaw.
func signalWorker(f *harness.Fixture, signal syscall.Signal) {
	f.T.Helper()
	worker, err := f.WorkerPid(within(f, deleteDeadline))
	f.Must(err)
	f.Must(f.Signal(worker, signal))
}

// Other pods are served while one waits for a frozen disk, also through a crash or an upgrade of the server.
func TestIsolationOfAFrozenDisk(t *testing.T) {
	t.Parallel()
	faults := map[string]func(*harness.Fixture){
		"alone":         func(*harness.Fixture) {},
		"server killed": func(f *harness.Fixture) { f.Must(f.Signal(serverPid(f), syscall.SIGKILL)) },
		"upgrade": func(f *harness.Fixture) {
			reinstall(f)
			f.Must(errorOf(f.Command(within(f, time.Minute), "sandboxctl", "upgrade").Output()))
		},
		"worker killed":  func(f *harness.Fixture) { signalWorker(f, syscall.SIGKILL) },
		"worker stopped": func(f *harness.Fixture) { signalWorker(f, syscall.SIGSTOP) },
	}
	for placeName, place := range frozenPlaces {
		for faultName, fault := range faults {
			t.Run(placeName+"/"+faultName, func(t *testing.T) {
				f := parallelNode(t, harness.Options{PrivateShim: faultName == "upgrade"})
				disk := f.NewDisk(place.mountPoint(f))
				neighbour := f.Run(harness.Container{ID: "neighbour", Steps: "pause"}, nil)
				finish := place.stick(f, disk)
				f.AwaitStuckThread()

				fault(f)
				ended := requireOthersServed(f, neighbour)
				if faultName == "upgrade" {
					requireServerRuns(f, stat(f, installedShim(f)))
				}

				awaitRecorded(f, append(ended, finish())...)
				awaitNoHolds(f)
			})
		}
	}
}

// Another disk worker takes over the work of one that is killed or stopped.
func TestIsolationOfALostWorker(t *testing.T) {
	t.Parallel()
	for name, signal := range map[string]syscall.Signal{"killed": syscall.SIGKILL, "stopped": syscall.SIGSTOP} {
		t.Run(name, func(t *testing.T) {
			f := parallelNode(t, harness.Options{})
			ends := f.Run(harness.Container{ID: "ends", Steps: "await go exit 42"}, nil)
			neighbour := f.Run(harness.Container{ID: "neighbour", Steps: "pause"}, nil)
			server := serverPid(f)

			// The first work that finds no worker is an exit's record, and then a new pod's mount.
			signalWorker(f, signal)
			endNow(f, "go")
			awaitRecorded(f, requireToldExit(f, ends, 42))
			signalWorker(f, signal)
			awaitRecorded(f, requireToldExit(f, f.Run(harness.Container{ID: "new", Steps: "exit 7"}, nil), 7))

			assert.Equal(t, server, serverPid(f))
			awaitRecorded(f, requireOthersServed(f, neighbour)...)
			awaitNoHolds(f)
		})
	}
}

// A mount that completes after its Create was given up is undone, and does not touch the next run of the ID.
func TestIsolationOfACreateThatIsGivenUp(t *testing.T) {
	t.Parallel()
	requests := map[string]func(*harness.Fixture, *harness.Disk) *tasks.CreateTaskRequest{
		"upper directory": createWithUpperOn,
		"new log file": func(f *harness.Fixture, disk *harness.Disk) *tasks.CreateTaskRequest {
			return createWithLog(f, filepath.Join(disk.Dir, "log"))
		},
	}
	for place, newRequest := range requests {
		// A shim is told of a deadline, but not that a call was cancelled.
		for _, how := range []string{"deadline", "cancelled"} {
			t.Run(place+"/"+how, func(t *testing.T) {
				f := parallelNode(t, harness.Options{})
				disk := f.NewDisk(spareDisk(f))
				neighbour := f.Run(harness.Container{ID: "neighbour", Steps: "pause"}, nil)
				request := newRequest(f, disk)
				thaw := disk.Freeze()
				ctx, cancel := context.WithCancel(f.Ctx)
				defer cancel()
				if how == "deadline" {
					ctx = within(f, 5*time.Second)
				}
				created := inBackground(func() error { return errorOf(f.Client.TaskService().Create(ctx, request)) })
				f.AwaitStuckThread()
				cancel()
				require.Error(t, created())
				awaitBundleRemoved(f, "stuck")

				// The next task of that ID has the same bundle, and a root file system that is not frozen.
				second, err := containerNamed(f, "stuck").NewTask(within(f, time.Minute), cio.NullIO)
				require.NoError(t, err, "Create with the ID of the one that was given up")
				f.Must(second.Start(f.Ctx))
				rootfs := mountsOf(f, "stuck")
				require.Len(t, rootfs, 1)

				thaw()
				ended := requireOthersServed(f, neighbour)
				f.Eventually("only the second task's root file system is mounted", func() bool { return slices.Equal(rootfs, mountsOf(f, "stuck")) })
				requireRunning(f, second)
				requireExecExit(f, second, f.Exec(second, "exec", "exit 5", nil), 5)
				f.Must(f.Trigger("go"))
				awaitRecorded(f, append(ended, requireToldExit(f, second, 42))...)
				awaitNoHolds(f)
			})
		}
	}
}

func awaitBundleRemoved(f *harness.Fixture, id string) {
	f.T.Helper()
	work := filepath.Join(f.Root(), "io.containerd.runtime.v2.task", f.Namespace, id)
	f.Eventually("containerd removes the bundle of "+id, func() bool {
		return os.IsNotExist(errorOf(os.Stat(f.HostPath(f.Bundle(id))))) && os.IsNotExist(errorOf(os.Stat(work)))
	})
}

// mountsOf describes the mounts in a task's bundle.
func mountsOf(f *harness.Fixture, id string) (mounts []string) {
	f.T.Helper()
	all, err := f.Mounts()
	f.Must(err)
	for _, m := range all {
		if strings.HasPrefix(m.Mountpoint, f.Bundle(id)+"/") {
			mounts = append(mounts, fmt.Sprint(m.ID, " ", m.Mountpoint, " ", m.VFSOptions))
		}
	}
	return mounts
}

// containerd waits for "shim delete" before it announces a lost task's exit, and before it serves after a restart.
func TestIsolationOfAKeeperLostWithTheLedgerFrozen(t *testing.T) {
	t.Parallel()
	for name, c := range map[string]struct{ containerdDown, serverDead bool }{
		"alone":                 {},
		"with containerd down":  {containerdDown: true},
		"with both of them out": {containerdDown: true, serverDead: true},
	} {
		t.Run(name, func(t *testing.T) {
			f := parallelNode(t, harness.Options{})
			disk := f.NewDisk(f.LedgerDir())
			neighbour := f.Run(harness.Container{ID: "neighbour", Steps: "pause"}, nil)
			exited := f.Run(harness.Container{ID: "exited", Pod: "lost", Steps: "await go exit 42"}, nil)
			running := f.Run(harness.Container{ID: "running", Pod: "lost", Steps: "pause"}, nil)
			thaw := disk.Freeze()
			f.Must(f.Trigger("go"))
			exit := requireStopped(f, exited, 42)
			f.AwaitStuckThread()

			if c.containerdDown {
				f.Down(syscall.SIGKILL)
			}
			if c.serverDead {
				f.Must(f.Signal(serverPid(f), syscall.SIGKILL))
			}
			f.Must(f.Signal(keeperPid(f, "lost"), syscall.SIGKILL))
			if c.containerdDown {
				f.Up()
			} else {
				f.AwaitEvent(topicDelete, "exited", "")
				f.AwaitEvent(topicDelete, "running", "")
				f.Restart(syscall.SIGKILL)
			}
			f.Must(f.AwaitEnd(f.Ctx, int(running.Pid())))
			awaitBundleRemoved(f, "exited")
			awaitBundleRemoved(f, "running")
			assert.NotContains(t, f.Logs(), "failed to clean up after shim disconnected")
			requireOnlyExit(f, exited, exit)
			ended := requireOthersServed(f, neighbour)

			thaw()
			awaitRecorded(f, append(ended, endedTask{exited, exit})...)
			f.Eventually("the ledger has the lost run", func() bool {
				records, err := f.Records("running")
				return err == nil && len(records) == 1 && records[0].Source == ledger.SourceShimLost
			})
			awaitNoHolds(f)
		})
	}
}

// No other pod waits for the clean-up of one that is stuck on a frozen disk.
func TestIsolationOfAStuckPodsCleanUp(t *testing.T) {
	t.Parallel()
	t.Run("its mount is pending", func(t *testing.T) {
		f := parallelNode(t, harness.Options{})
		disk := f.NewDisk(spareDisk(f))
		neighbour := f.Run(harness.Container{ID: "neighbour", Steps: "pause"}, nil)
		request := createWithUpperOn(f, disk)
		thaw := disk.Freeze()
		created := inBackground(func() error { return errorOf(f.Client.TaskService().Create(f.Ctx, request)) })
		f.AwaitStuckThread()

		f.Must(f.Signal(keeperPid(f, "stuck"), syscall.SIGKILL))
		require.Error(t, created())
		awaitBundleRemoved(f, "stuck")
		f.Must(f.Signal(serverPid(f), syscall.SIGKILL))
		f.Restart(syscall.SIGKILL)
		ended := requireOthersServed(f, neighbour)

		thaw()
		awaitRecorded(f, ended...)
		requireNoTrace(f, "stuck")
		awaitNoHolds(f)
	})
	// This keeper cannot finish dying before the thaw.
	t.Run("its keeper is writing", func(t *testing.T) {
		f := parallelNode(t, harness.Options{})
		disk := f.NewDisk(spareDisk(f))
		neighbour := f.Run(harness.Container{ID: "neighbour", Steps: "pause"}, nil)
		task := f.Run(harness.Container{ID: "stuck", Steps: "await write echo late pause"}, cio.LogFile(filepath.Join(disk.Dir, "log")))
		thaw := disk.Freeze()
		f.Must(f.Trigger("write"))
		f.AwaitStuckThread()

		f.Must(f.Signal(keeperPid(f, "stuck"), syscall.SIGKILL))
		f.Must(f.Signal(serverPid(f), syscall.SIGKILL))
		ended := requireOthersServed(f, neighbour)

		thaw()
		awaitRecorded(f, ended...)
		f.Must(f.AwaitEnd(f.Ctx, int(task.Pid())))
		requireNoTrace(f, "stuck")
		awaitNoHolds(f)
	})
}
