package integration

import (
	"bytes"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
	cri "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/sandboxshim/sandboxshim/integration/internal/harness"
	"github.com/sandboxshim/sandboxshim/integration/internal/kubenode"
)

func criContainerDir(n *kubenode.CRI, id string) string {
	return filepath.Join(n.Root(), "io.containerd.grpc.v1.cri", "containers", id)
}

// keepCRIFromSaving holds CRI between its deletion of a task and its saving of the exit.
func keepCRIFromSaving(n *kubenode.CRI, ids ...string) (allow func()) {
	n.T.Helper()
	forEach := func(do func(dir string) error) {
		for _, id := range ids {
			n.Must(n.Do(func() error { return do(criContainerDir(n, id)) }))
		}
	}
	forEach(func(dir string) error {
		return errors.Join(unix.Mount(dir, dir, "", unix.MS_BIND, ""), unix.Mount("", dir, "", unix.MS_BIND|unix.MS_REMOUNT|unix.MS_RDONLY, ""))
	})
	return func() { forEach(func(dir string) error { return unix.Unmount(dir, 0) }) }
}

func awaitRemoval(f *harness.Fixture, ids ...string) {
	f.T.Helper()
	for _, id := range ids {
		f.Eventually("containerd has removed the task", func() bool {
			_, bundleErr := os.Stat(f.HostPath(f.Bundle(id)))
			_, workErr := os.Stat(workDir(f, id))
			return os.IsNotExist(bundleErr) && os.IsNotExist(workErr)
		})
	}
}

// createInPod creates a container in a pod of its own, with a memory limit of 32 MiB.
func createInPod(n *kubenode.CRI, name, steps string) string {
	n.T.Helper()
	podConfig, config := n.PodConfig(name), n.ContainerConfig(name, steps)
	config.Linux.Resources = &cri.LinuxContainerResources{MemoryLimitInBytes: 32 << 20, MemorySwapLimitInBytes: 32 << 20}
	pod, err := n.Runtime.RunPodSandbox(n.Ctx, &cri.RunPodSandboxRequest{Config: podConfig})
	n.Must(err)
	created, err := n.Runtime.CreateContainer(n.Ctx, &cri.CreateContainerRequest{PodSandboxId: pod.PodSandboxId, SandboxConfig: podConfig, Config: config})
	n.Must(err)
	return created.ContainerId
}

func runInPod(n *kubenode.CRI, name, steps string) string {
	n.T.Helper()
	id := createInPod(n, name, steps)
	n.Must(errorOf(n.Runtime.StartContainer(n.Ctx, &cri.StartContainerRequest{ContainerId: id})))
	return id
}

func awaitOOMKilled(n *kubenode.CRI, id string) {
	n.T.Helper()
	requireCRIExit(n, id, 137)
	n.Eventually("CRI knows of the OOM kill", func() bool { return n.ContainerStatus(id).Reason == "OOMKilled" })
}

// CRI gets the real code, reason and time although containerd stops after it has deleted the task, again and again.
func TestRecoverGivesCRIWhatItHadNotSaved(t *testing.T) {
	n := parallelCRI(t, harness.Options{})
	f := n.Fixture
	job, hog := runInPod(n, "job", "await go exit 42"), runInPod(n, "hog", "await go alloc 128")
	allow := keepCRIFromSaving(n, job, hog)
	f.Must(f.Trigger("go"))
	awaitRemoval(f, job, hog)

	// Twice, CRI deletes the tasks as it starts, and again saves nothing.
	for range 2 {
		f.Down(syscall.SIGKILL)
		require.Equal(t, 2, f.Recover())
		n.Up()
		awaitRemoval(f, job, hog)
	}
	f.Down(syscall.SIGKILL)
	allow()
	require.Equal(t, 2, f.Recover())
	n.Up()
	requireCRIExit(n, job, 42)
	awaitOOMKilled(n, hog)

	f.Down(syscall.SIGKILL)
	assert.Zero(t, f.Recover(), "CRI has saved everything")
}

func TestRecoverGivesCRIWhatItHadNotSavedBeforeAReboot(t *testing.T) {
	n := parallelCRI(t, harness.Options{})
	f := n.Fixture
	job, hog := runInPod(n, "job", "await go exit 42"), runInPod(n, "hog", "alloc 128")
	awaitOOMKilled(n, hog)
	keepCRIFromSaving(n, job)
	f.Must(f.Trigger("go"))
	awaitRemoval(f, job)
	f.Must(f.Reboot())
	// This is the file when CRI has saved the exit, and has not got to the OOM event.
	path := filepath.Join(criContainerDir(n, hog), "status")
	status, err := os.ReadFile(path)
	f.Must(err)
	f.Must(os.WriteFile(path, bytes.Replace(status, []byte("OOMKilled"), nil, 1), 0o600))

	require.Equal(t, 2, f.Recover())
	n.Up()
	requireCRIExit(n, job, 42)
	awaitOOMKilled(n, hog)
}

// CRI gets the 137 and the time that the ledger has. Under the stock shim it finds no task, and makes up 255.
func TestCRIGetsTheKillOfAContainerWhoseKeeperWasLostInAnOutage(t *testing.T) {
	t.Parallel()
	for name, withServer := range map[string]bool{"the server cleans up": true, "the server is killed too": false} {
		t.Run(name, func(t *testing.T) {
			n := parallelCRI(t, harness.Options{})
			f, id := n.Fixture, runInPod(n, "pod", "pause")
			keeper := shimPidOf(f, id)
			f.Down(syscall.SIGKILL)
			allow := func() {}
			if hasLedger() && !withServer {
				allow = banServer(f)
			}
			f.Must(f.Signal(keeper, syscall.SIGKILL))
			awaitReaped(f, keeper)
			allow()
			if !hasLedger() {
				n.Up()
				require.EqualValues(t, 255, n.AwaitExit(id).ExitCode)
				f.Must(os.RemoveAll(f.HostPath(filepath.Join(harness.StateDir, "s")))) // It leaves its socket.
				return
			}
			if withServer {
				awaitEndOfRun(f, id)
			}

			f.Recover()
			n.Up()
			requireCRIExit(n, id, 137)
		})
	}
}

// containerd stops after each step of removing a bundle. CRI gets every exit, and the node's check finds nothing left.
func TestRecoverAfterEachStepOfRemovingABundle(t *testing.T) {
	n := parallelCRI(t, harness.Options{})
	f := n.Fixture
	hidden := func(dir string) string { return filepath.Join(filepath.Dir(dir), "."+filepath.Base(dir)) }
	steps := []func(bundle, work string) error{
		func(bundle, _ string) error { return os.Remove(filepath.Join(bundle, "rootfs")) },
		func(bundle, _ string) error { return os.Rename(bundle, hidden(bundle)) },
		func(bundle, _ string) error { return os.RemoveAll(hidden(bundle)) },
		func(_, work string) error { return os.Rename(work, hidden(work)) },
	}
	const job = "await go exit 42"
	ids := n.RunPod("pod", job, job, job, job)
	f.Down(syscall.SIGKILL)
	f.Must(f.Trigger("go"))
	for i, id := range ids {
		awaitEndOfRun(f, id)
		deleteUnheard(f, id)
		for _, step := range steps[:i+1] {
			f.Must(step(f.HostPath(f.Bundle(id)), workDir(f, id)))
		}
	}
	f.Recover()
	n.Up()
	for _, id := range ids {
		requireCRIExit(n, id, 42)
	}
}

// CRI removes a container's FIFOs when containerd gets SIGTERM inside StartContainer.
func TestRecoverRestoresCRIsFIFOs(t *testing.T) {
	const lines = 3000
	n := parallelCRI(t, harness.Options{})
	f := n.Fixture
	id := runInPod(n, "pod", fmt.Sprintf("await go count 0 %d mark printed await end count %[1]d 1 exit 42", lines))
	f.Down(syscall.SIGTERM)
	dirs, err := filepath.Glob(f.HostPath(filepath.Join(harness.StateDir, "io.containerd.grpc.v1.cri", "containers", id, "io", "*")))
	f.Must(err)
	require.Len(t, dirs, 1)
	f.Must(os.RemoveAll(dirs[0]))
	f.Must(f.Trigger("go"))
	f.AwaitMark("printed")

	assert.Zero(t, f.Recover())
	n.Up()
	require.Equal(t, cri.ContainerState_CONTAINER_RUNNING, n.ContainerStatus(id).State)
	f.Must(f.Trigger("end"))
	requireCRIExit(n, id, 42)
	awaitCRILog(n, id, harness.Numbered(0, lines+1))
}

// awaitCRILog waits until a container's log has as many lines as want, and compares them.
func awaitCRILog(n *kubenode.CRI, id string, want []byte) {
	n.T.Helper()
	var log, text []byte
	n.Eventually("the log has every line", func() bool {
		log, _ = os.ReadFile(n.ContainerStatus(id).LogPath)
		return bytes.Count(log, []byte("\n")) >= bytes.Count(want, []byte("\n"))
	})
	for line := range bytes.Lines(log) {
		text = append(text, bytes.SplitN(line, []byte(" "), 4)[3]...)
	}
	require.True(n.T, bytes.Equal(want, text), "the log has %d bytes of output, and should have %d others", len(text), len(want))
}
