package integration

import (
	"fmt"
	"os"
	"path/filepath"
	"syscall"
	"testing"

	taskapi "github.com/containerd/containerd/api/runtime/task/v3"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sandboxshim/sandboxshim/integration/internal/harness"
	"github.com/sandboxshim/sandboxshim/ledger"
)

// A volume is a directory that is mounted elsewhere in a node. It has the same device
// as its mount point, and the test can read it whether or not it is mounted.
type volume struct {
	f                  *harness.Fixture
	source, mountPoint string
}

// moveToVolume makes a directory a mount of its own. Nothing may be using it.
func moveToVolume(f *harness.Fixture, dir string) volume {
	f.T.Helper()
	v := volume{f, dir + ".volume", dir}
	f.Must(os.MkdirAll(dir, 0o711))
	f.Must(os.Rename(dir, v.source))
	v.mount()
	return v
}

func moveRootToVolume(f *harness.Fixture) volume {
	f.T.Helper()
	f.Down(syscall.SIGTERM)
	defer f.Up()
	return moveToVolume(f, f.Root())
}

func (v volume) mount() { v.f.Must(v.f.Mount(v.source, v.mountPoint, "", syscall.MS_BIND, "")) }

func (v volume) unmount(flags int) error {
	return v.f.Do(func() error { return syscall.Unmount(v.mountPoint, flags) })
}

// moveBack stands for the mount after a reboot, when the harness reads the ledger without the node's mounts.
func (v volume) moveBack() {
	v.f.T.Helper()
	v.requireNothingHidden()
	v.f.Must(syscall.Rename(v.source, v.mountPoint))
}

// requireNothingHidden goes by the test's own view, in which the volume is never mounted.
func (v volume) requireNothingHidden() {
	v.f.T.Helper()
	entries, err := os.ReadDir(v.mountPoint)
	v.f.Must(err)
	require.Empty(v.f.T, entries, "these are under the mount point")
}

// awaitExitIn waits until the ledger in a directory has an exit of the ID.
func awaitExitIn(f *harness.Fixture, dir, id string) {
	f.T.Helper()
	history, err := ledger.Open(dir)
	f.Must(err)
	f.Eventually("the ledger has the exit", func() bool {
		listing, _ := history.List(ledger.Query{Namespace: f.Namespace, ID: id})
		return len(listing.Records) == 1 && listing.Records[0].Ended()
	})
}

func crashWorker(f *harness.Fixture) {
	f.T.Helper()
	worker, err := f.WorkerPid(f.Ctx)
	f.Must(err)
	f.Must(f.Signal(worker, syscall.SIGKILL))
	awaitReaped(f, worker)
}

// At shutdown systemd stops containerd, unmounts its root if that is not busy, and only then sends the last SIGTERM.
func TestShutdownCannotUnmountTheLedger(t *testing.T) {
	f := parallelNode(t, harness.Options{})
	root := moveRootToVolume(f)
	f.Run(harness.Container{ID: "service", Steps: "trap TERM 7 mark ready pause"}, nil)
	f.AwaitMark("ready")
	f.Down(syscall.SIGTERM)
	allow := banServer(f)
	assert.ErrorIs(t, root.unmount(0), syscall.EBUSY, "even while no server runs")
	allow()
	awaitServer(f)
	f.ShutDown()

	root.moveBack()
	require.Equal(t, 1, f.Recover())
	f.Up()
	requireRecovered(f, "service", 7)
}

func TestExitReachesALedgerThatWasUnmountedLazily(t *testing.T) {
	t.Parallel()
	for name, crash := range map[string]func(*harness.Fixture){"no crash": func(*harness.Fixture) {}, "worker": crashWorker, "server": crashServer} {
		t.Run(name, func(t *testing.T) {
			f := parallelNode(t, harness.Options{})
			root := moveRootToVolume(f)
			job := f.Run(harness.Container{ID: "job", Steps: "await go exit 42"}, nil)
			f.Down(syscall.SIGTERM)
			f.Must(root.unmount(syscall.MNT_DETACH))
			crash(f)
			endNow(f, "go", job)
			awaitExitIn(f, filepath.Join(root.source, filepath.Base(f.LedgerDir())), "job")
			root.requireNothingHidden()
			root.mount()
			f.Up()
			requireExit(f, job, 42)
		})
	}
}

// moveLedgerToVolume sets ledger_dir to a directory on a new volume, and returns that directory's name in it.
func moveLedgerToVolume(f *harness.Fixture) (_ volume, name string) {
	f.T.Helper()
	v := moveToVolume(f, filepath.Join(f.Dir, "data"))
	writeSettings(f, fmt.Sprintf("ledger_dir = %q", filepath.Join(v.mountPoint, "ledger")))
	return v, "ledger"
}

func TestRunsWaitForTheMountOfTheirLedger(t *testing.T) {
	f := parallelNode(t, harness.Options{})
	data, name := moveLedgerToVolume(f)
	f.Run(harness.Container{ID: "old", Steps: "pause"}, nil)
	f.Must(data.unmount(syscall.MNT_DETACH))
	crashServer(f)
	job := f.Run(harness.Container{ID: "new", Steps: "exit 42"}, nil)
	requireStopped(f, job, 42)
	f.Delete(job)
	data.requireNothingHidden()
	awaitLog(f, "nothing is mounted there any more")

	data.mount()
	awaitExitIn(f, filepath.Join(data.source, name), "new")
	f.Must(f.RemoveContainers(f.Ctx))
	f.Eventually("the last task lets go of the mount", func() bool { return len(f.Servers()) == 0 && data.unmount(0) == nil })
}

func TestUnmountedRootGetsNoPointerToTheLedger(t *testing.T) {
	f := parallelNode(t, harness.Options{})
	root := moveRootToVolume(f)
	data, name := moveLedgerToVolume(f)
	job := f.Run(harness.Container{ID: "job", Steps: "await go exit 42"}, nil)
	f.Down(syscall.SIGTERM)
	f.Must(root.unmount(syscall.MNT_DETACH))
	endNow(f, "go", job)
	awaitExitIn(f, filepath.Join(data.source, name), "job")
	f.Must(errorOf(f.Shim("job").Wait(f.Ctx, &taskapi.WaitRequest{ID: "job"})))
	root.requireNothingHidden()
	root.mount()
}

func TestDeletedLedgerComesBackOnItsMount(t *testing.T) {
	f := parallelNode(t, harness.Options{})
	root := moveRootToVolume(f)
	job := f.Run(harness.Container{ID: "job", Steps: "await go exit 42"}, nil)
	f.Eventually("the ledger is deleted", func() bool { return os.RemoveAll(f.HostPath(f.LedgerDir())) == nil })
	crashServer(f)
	endNow(f, "go", job)
	requireExit(f, job, 42)
	requireHealthy(f, "next")
	root.requireNothingHidden()
}
