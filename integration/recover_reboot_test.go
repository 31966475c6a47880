package integration

import (
	"fmt"
	"os"
	"path/filepath"
	"syscall"
	"testing"

	containerd "github.com/containerd/containerd/v2/client"
	"github.com/containerd/containerd/v2/pkg/cio"
	"github.com/containerd/containerd/v2/pkg/oci"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sandboxshim/sandboxshim/integration/internal/harness"
	"github.com/sandboxshim/sandboxshim/internal/ledger/ledgerfile"
	"github.com/sandboxshim/sandboxshim/internal/protocol/wire"
	"github.com/sandboxshim/sandboxshim/ledger"
)

func awaitSavedOutput(f *harness.Fixture, id string, size int) {
	f.T.Helper()
	f.Eventually("the unread output is on disk", func() bool {
		info, err := os.Stat(filepath.Join(workDir(f, id), wire.UnreadStdout))
		return err == nil && info.Size() == int64(size)
	})
}

// A job prints and ends during an outage, and then the node reboots. CRI gets its exit and its whole log.
func TestRecoverBringsBackUnreadOutput(t *testing.T) {
	t.Parallel()
	for name, c := range map[string]struct {
		lines    int
		settings string
		reboot   func(*harness.Fixture)
	}{
		"shutdown": {150_000, "", (*harness.Fixture).ShutDown},
		"power cut, with more than the spool takes": {6000, `spool_limit = "64KiB"`, func(f *harness.Fixture) { f.Must(f.Reboot()) }},
	} {
		t.Run(name, func(t *testing.T) {
			n := parallelCRI(t, harness.Options{Settings: c.settings})
			f := n.Fixture
			id := runInPod(n, "job", fmt.Sprintf("await go count 0 %d exit 0", c.lines))
			f.Down(syscall.SIGKILL)
			f.Must(f.Trigger("go"))
			awaitEndOfRun(f, id)
			awaitSavedOutput(f, id, c.lines*harness.LineSize)
			c.reboot(f)

			require.Equal(t, 1, f.Recover())
			n.Up()
			requireCRIExit(n, id, 0)
			awaitCRILog(n, id, harness.Numbered(0, c.lines))
		})
	}
}

// The log is a FIFO that is read too slowly for CRI's 10 s. The exit matters more than the rest of the output.
func TestRecoveredOutputDoesNotCostCRITheExit(t *testing.T) {
	const lines = 20_000
	n := parallelCRI(t, harness.Options{})
	f := n.Fixture
	id := runInPod(n, "job", fmt.Sprintf("await go count 0 %d exit 42", lines))
	logPath := n.ContainerStatus(id).LogPath
	f.Down(syscall.SIGKILL)
	f.Must(f.Trigger("go"))
	awaitEndOfRun(f, id)
	awaitSavedOutput(f, id, lines*harness.LineSize)
	f.Must(f.Reboot())
	f.Must(os.Remove(logPath))
	f.Must(syscall.Mkfifo(logPath, 0o600))
	log, err := os.OpenFile(logPath, os.O_RDWR, 0)
	f.Must(err)
	defer log.Close()

	require.Equal(t, 1, f.Recover())
	read := inBackground(func() error {
		err := harness.Until(f.Ctx, func() error {
			if info, err := os.Stat(filepath.Join(workDir(f, id), wire.UnreadStdout)); err == nil && info.Size() > 0 {
				return fmt.Errorf("%d bytes of output are still there", info.Size())
			}
			return nil
		})
		go func() { _, _ = log.WriteTo(new(harness.Buffer)) }()
		return err
	})
	n.Up()
	f.Must(read())
	requireCRIExit(n, id, 42)
}

func requireStartsAgain(f *harness.Fixture, id string) containerd.Task {
	f.T.Helper()
	container, err := f.Client.LoadContainer(f.Ctx, id)
	f.Must(err)
	task, err := container.NewTask(f.Ctx, cio.NullIO)
	f.Must(err)
	f.Must(task.Start(f.Ctx))
	return task
}

// Deleting a recovered task removes the runtime's container, even if the power cut has emptied the manifest.
func TestContainerStartsAgainWhenTheRuntimesStateOutlastsAReboot(t *testing.T) {
	f := parallelNode(t, harness.Options{})
	ids := []string{"sound", "emptied"}
	for _, id := range ids {
		f.Wait(f.Run(harness.Container{ID: id, Steps: "exit 42"}, nil))
	}
	f.Down(syscall.SIGKILL)
	f.RebootKeepingState()
	f.Must(os.Truncate(f.HostPath(filepath.Join(f.Bundle("emptied"), "sandbox-shim", "task.json")), 0))
	require.Equal(t, 2, f.Recover())
	require.Equal(t, 2, f.Recover())
	f.Up()
	for _, id := range ids {
		requireRecovered(f, id, 42)
		assert.EqualValues(t, 42, f.Wait(requireStartsAgain(f, id)).Code)
	}
}

func TestRecoverGivesNoExitToAContainerThatWasMadeAgain(t *testing.T) {
	f := parallelNode(t, harness.Options{})
	f.Wait(f.Run(harness.Container{ID: "job0", Steps: "exit 0"}, nil))
	f.Must(f.Reboot())
	f.Up()
	f.Must(f.RemoveContainers(f.Ctx))
	createContainers(f, "job", 1)
	f.Must(f.Reboot())
	assert.Zero(t, f.Recover())
	f.Up()
	assert.Empty(t, taskIDs(f))
}

// containerd runs in a container, and that is restarted. All its processes end, and the boot ID stays.
func TestRecoverAfterARestartThatKeepsTheBootID(t *testing.T) {
	t.Parallel()
	for name, restart := range map[string]func(*harness.Fixture){
		"state lost": func(f *harness.Fixture) { f.Must(f.Reboot()) },
		"state kept": (*harness.Fixture).RebootKeepingState,
	} {
		t.Run(name, func(t *testing.T) {
			n := parallelCRI(t, harness.Options{})
			f, bootIDFile := n.Fixture, filepath.Join(n.Dir, "boot_id")
			f.Must(f.Reboot())
			bootID, err := os.ReadFile(bootIDFile)
			f.Must(err)
			n.Up()
			f.Wait(f.Run(harness.Container{ID: "job", Steps: "exit 42"}, nil))
			nerdctls := oci.WithAnnotations(map[string]string{"nerdctl/name": "running"})
			f.Run(harness.Container{ID: "running", Steps: "pause", Spec: []oci.SpecOpts{nerdctls}}, nil)
			f.Run(harness.Container{ID: "nameless", Steps: "pause"}, nil)
			inPod := runInPod(n, "pod", "pause")
			f.Down(syscall.SIGKILL)
			// While this is open, the next pid namespace cannot get the same number.
			pids, err := os.Open(f.ProcPath(1, "ns/pid"))
			f.Must(err)
			defer pids.Close()
			restart(f)
			f.Must(os.WriteFile(bootIDFile, bootID, 0o644))

			require.Equal(t, 4, f.Recover())
			n.Up()
			requireRecovered(f, "job", 42)
			requireRecovered(f, "running", 137)
			requireRecovered(f, "nameless", 137)
			requireCRIExit(n, inPod, 137)
			assert.Equal(t, ledger.SourceShimLost, f.Record(inPod).Source)
			held, err := ledgerfile.Dir(f.LedgerDir()).Holds()
			f.Must(err)
			assert.Empty(t, held)
		})
	}
}
