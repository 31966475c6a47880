package integration

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sandboxshim/sandboxshim/integration/internal/harness"
	"github.com/sandboxshim/sandboxshim/internal/sys/filelock"
)

// beginStalledRecover starts a recover that waits for a server, with one task to put back.
func beginStalledRecover(f *harness.Fixture) (_ *harness.Cmd, allow func()) {
	f.T.Helper()
	f.Wait(f.Run(harness.Container{ID: "job", Steps: "exit 42"}, nil))
	f.Must(f.Reboot())
	// The keeper is started under the lock of its socket's directory.
	sockets := filepath.Join(harness.StateDir, "s")
	f.Output("mkdir", "-p", sockets)
	allow, err := filelock.LockPath(f.HostPath(sockets))
	f.Must(err)
	command := f.RecoverCommand()
	f.Must(command.Start())
	f.T.Cleanup(func() { _ = errors.Join(command.Process.Kill(), command.Wait()) }) // A node cannot end until its processes are reaped.
	f.Eventually("recover waits for the lock", func() bool {
		return slices.ContainsFunc(recoverProcesses(f), func(p harness.Process) bool {
			open, _ := filepath.Glob(f.ProcPath(p.Pid, "fd/*"))
			return slices.ContainsFunc(open, func(fd string) bool {
				target, _ := os.Readlink(fd)
				return target == sockets
			})
		})
	})
	return command, allow
}

func recoverProcesses(f *harness.Fixture) []harness.Process {
	return slices.DeleteFunc(f.Processes(), func(p harness.Process) bool { return !slices.Contains(p.Args, "recover") })
}

func TestContainerdThatStartsDuringRecoverWaitsForIt(t *testing.T) {
	f := parallelNode(t, harness.Options{})
	command, allow := beginStalledRecover(f)
	db, err := os.Open(filepath.Join(f.Root(), "io.containerd.metadata.v1.bolt", "meta.db"))
	f.Must(err)
	require.ErrorIs(t, errors.Join(filelock.TryLock(db, filelock.Exclusive), db.Close()), filelock.ErrLocked, "the lock that containerd takes")

	started := inBackground(func() error { return f.StartContainerd(f.Ctx) })
	allow()
	f.Must(errors.Join(command.Wait(), started()))
	requireRecovered(f, "job", 42)
}

func TestRecoverEndsWithItsCommand(t *testing.T) {
	f := parallelNode(t, harness.Options{})
	command, allow := beginStalledRecover(f)
	f.Must(command.Process.Signal(syscall.SIGTERM))
	require.Error(t, command.Wait())
	f.Up()
	f.Eventually("the work ends", func() bool { return len(recoverProcesses(f)) == 0 })
	allow()
	assert.EqualValues(t, 42, f.Wait(requireStartsAgain(f, "job")).Code)
}

// Two containerds share a ledger, and each has a container of one name. The other has been given no recover.
func TestRecoverLeavesAnotherContainerdsTasksAlone(t *testing.T) {
	ledgerDir := t.TempDir()
	options := harness.Options{Settings: fmt.Sprintf("ledger_dir = %q", ledgerDir)}
	ours, theirs := parallelNode(t, options), harness.New(t, options)
	requireHealthy(ours, "earlier")
	createContainers(ours, "job", 1)
	for _, id := range []string{"job0", "other"} {
		theirs.Wait(theirs.Run(harness.Container{ID: id, Steps: "exit 0"}, nil))
	}
	ours.Must(ours.Reboot())
	assert.Zero(t, ours.Recover())
	ours.Up()
	assert.Empty(t, taskIDs(ours))
}

// All shims are killed, and the runtime takes for ever to remove a container.
func TestRecoverPutsExitsBackBeforeAnythingIsCleanedUp(t *testing.T) {
	const tasks = 3
	f := parallelNode(t, harness.Options{RuntimeWrapper: `
if [ $verb = delete ]; then
	grep -q '"recovery"' sandbox-shim/task.json || { echo "$id" >>$shared/early; touch $shared/quick; }
	until [ -e $shared/quick ]; do sleep 0.1; done
fi`})
	for i := range tasks {
		f.Wait(f.Run(harness.Container{ID: fmt.Sprint("job", i), Pod: "pod", Steps: "exit 42"}, nil))
	}
	keeper := keeperPid(f, "pod")
	f.Down(syscall.SIGKILL)
	allow := banServer(f)
	f.Must(f.Signal(keeper, syscall.SIGKILL))
	awaitReaped(f, keeper)
	allow()

	require.Equal(t, tasks, f.Recover())
	require.Empty(t, sharedFile(f, "early"), "removed before the task was back")
	f.Must(f.Trigger("quick"))
	f.Eventually("the containers are removed before anybody asks", func() bool {
		left, _ := os.ReadDir(f.HostPath(filepath.Join(harness.StateDir, "runc", f.Namespace)))
		return len(left) == 0
	})
	f.Up()
	for i := range tasks {
		requireRecovered(f, fmt.Sprint("job", i), 42)
	}
}

func TestRecoverSaysWhatItPassesOverInACopyOfTheRoot(t *testing.T) {
	f := parallelNode(t, harness.Options{})
	f.Wait(f.Run(harness.Container{ID: "job", Steps: "exit 42"}, nil))
	f.Must(f.Reboot())
	f.Must(os.Rename(f.Root(), f.Root()+".old"))
	f.Output("cp", "-a", f.Root()+".old", f.Root())

	out, err := f.RecoverCommand().CombinedOutput()
	f.Must(err)
	assert.Contains(t, string(out), "put back: 0")
	assert.Contains(t, string(out), "test/job: run "+f.Record("job").RunID+" had another work directory")
}
