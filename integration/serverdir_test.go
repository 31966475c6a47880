package integration

import (
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strconv"
	"syscall"
	"testing"

	containerd "github.com/containerd/containerd/v2/client"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sandboxshim/sandboxshim/integration/internal/harness"
	"github.com/sandboxshim/sandboxshim/internal/protocol/control"
)

func serverDirectory(f *harness.Fixture) string {
	f.T.Helper()
	sockets := f.ServerSockets()
	require.Len(f.T, sockets, 1)
	return filepath.Dir(sockets[0])
}

func TestServerThatCannotBeFoundIsReplaced(t *testing.T) {
	t.Parallel()
	for name, damage := range map[string]func(f *harness.Fixture, dir string) error{
		"socket removed":    func(_ *harness.Fixture, dir string) error { return os.Remove(dir + "/socket") },
		"socket renamed":    func(f *harness.Fixture, dir string) error { return os.Rename(dir+"/socket", f.Dir+"/aside") },
		"directory renamed": func(f *harness.Fixture, dir string) error { return os.Rename(dir, f.Dir+"/aside") },
		"parent renamed":    func(f *harness.Fixture, _ string) error { return os.Rename(f.ServerDir(), f.Dir+"/aside") },
		"parent removed": func(f *harness.Fixture, _ string) error {
			// The repair may be quicker than the removal.
			if err := os.RemoveAll(f.ServerDir()); !errors.Is(err, syscall.ENOTEMPTY) {
				return err
			}
			return nil
		},
	} {
		t.Run(name, func(t *testing.T) {
			f := parallelNode(t, harness.Options{})
			task := f.Run(harness.Container{ID: "steady", Steps: "await go exit 42"}, nil)
			waiting, hidden := beginWait(f, task), serverPid(f)

			f.Must(damage(f, serverDirectory(f)))
			f.Must(f.AwaitEnd(f.Ctx, hidden))
			requireHealthy(f, "newcomer")
			assert.Equal(t, serverPid(f), awaitServer(f).Server.Pid)
			assert.Equal(t, 1, statusByCtl(f).Tasks)
			waiting.requirePending()
			endNow(f, "go", task).check(t, waiting.exit().At)
			requireExit(f, task, 42)
		})
	}
}

func TestServerPutsBackItsPidAndLog(t *testing.T) {
	f := parallelNode(t, harness.Options{})
	task := f.Run(harness.Container{ID: "steady", Steps: "await go exit 42"}, nil)
	dir, server := serverDirectory(f), serverPid(f)

	f.Must(errors.Join(os.Remove(dir+"/pid"), os.Remove(dir+"/log")))
	f.Eventually("the pid is back, and the log is the server's stderr", func() bool {
		pid, _ := os.Readlink(dir + "/pid")
		stderr, _ := os.Readlink(f.ProcPath(server, "fd/2"))
		return pid == strconv.Itoa(server) && stderr == dir+"/log"
	})
	endNow(f, "go")
	requireExit(f, task, 42)
}

// listedTasks returns what "sandboxctl status" says of each task, and its warnings.
func listedTasks(f *harness.Fixture) (tasks map[string]string, warnings string) {
	f.T.Helper()
	run := startCtl(f, "--root", f.Root(), "status", "--json")
	f.Must(run.cmd.Wait())
	var status struct {
		Tasks   int
		Keepers []struct {
			control.Keeper
			Problem string
		}
	}
	f.Must(json.Unmarshal([]byte(run.stdout.String()), &status))
	tasks = map[string]string{}
	for _, keeper := range status.Keepers {
		for _, task := range keeper.Tasks {
			tasks[task.ID] = listedAs(keeper.Pid, task.Pid, task.Status, keeper.Problem)
		}
	}
	require.Len(f.T, tasks, status.Tasks)
	return tasks, run.stderr.String()
}

func listedAs(keeper int, pid uint32, status, problem string) string {
	return fmt.Sprintf("keeper %d, pid %d, %s: %s", keeper, pid, status, problem)
}

func awaitRecordedStart(f *harness.Fixture, tasks ...containerd.Task) {
	f.T.Helper()
	for _, task := range tasks {
		f.Eventually("the ledger has the start", func() bool { return !f.Record(task.ID()).StartedAt.IsZero() })
	}
}

func TestStatusListsTasksWithoutAServer(t *testing.T) {
	f := parallelNode(t, harness.Options{})
	running := f.Run(harness.Container{ID: "running", Pod: "pod", Steps: "pause"}, nil)
	ends := f.Run(harness.Container{ID: "ends", Pod: "pod", Steps: "await go exit 42"}, nil)
	created := f.Create(harness.Container{ID: "created", Steps: "pause"}, nil)
	orphan := f.Run(harness.Container{ID: "orphan", Steps: "pause"}, nil)
	requireHealthy(f, "deleted")
	awaitRecordedStart(f, running, ends, orphan)
	f.Eventually("the ledger has the pid", func() bool { return f.Record("created").Pid != 0 })
	f.Eventually("the deleted task's keeper leaves", func() bool { return len(f.Keepers()) == 3 })
	pod, alone := keeperPid(f, "pod"), keeperPid(f, "created")

	allow := banServer(f)
	assert.Regexp(t, fmt.Sprintf(`(?s)Server: +none answers\n.*Tasks: +4\n.* running +%d +running +- +\(no server answers\)`, running.Pid()),
		f.Output("sandboxctl", "status"))
	report, _ := failingCtl(f, "doctor")
	assert.Regexp(t, "(?m)^FAULT +server +3 keepers without a server.*no server answers", report)

	f.Down(syscall.SIGKILL)
	endNow(f, "go", ends)
	lost := keeperPid(f, "orphan")
	f.Must(f.Signal(lost, syscall.SIGKILL))
	f.Must(f.AwaitEnd(f.Ctx, lost))
	tasks, warnings := listedTasks(f)
	assert.Equal(t, map[string]string{
		"running": listedAs(pod, running.Pid(), "running", "no server answers"),
		"ends":    listedAs(pod, ends.Pid(), "stopped", "no server answers"),
		"created": listedAs(alone, created.Pid(), "created", "no server answers"),
		"orphan":  listedAs(0, orphan.Pid(), "running", "its keeper is gone"),
	}, tasks)
	assert.Contains(t, warnings, "as the ledger has them")

	// Without containerd's root there is no ledger, but the keepers still show.
	blind := startCtl(f, "status")
	f.Must(blind.cmd.Wait())
	assert.Regexp(t, `Keepers: +2\n`, blind.stdout.String())
	assert.Regexp(t, "(?s)--root.*their tasks may be missing", blind.stderr.String())
	allow()
}

func TestStatusListsTheTasksOfAKeeperThatIsNotAttached(t *testing.T) {
	f := parallelNode(t, harness.Options{})
	served := f.Run(harness.Container{ID: "served", Steps: "pause"}, nil)
	apart := f.Run(harness.Container{ID: "apart", Steps: "pause"}, nil)
	awaitRecordedStart(f, apart)
	stopped := keeperPid(f, "apart")
	suspend(f, stopped)
	f.Must(f.KillServer(f.Ctx))
	f.Eventually("the other keeper has a server", func() bool {
		servers, _ := control.Statuses(f.Ctx, f.Address())
		return len(servers) == 1 && len(servers[0].Keepers) == 1
	})

	tasks, _ := listedTasks(f)
	assert.Equal(t, map[string]string{
		"served": listedAs(keeperPid(f, "served"), served.Pid(), "running", ""),
		"apart":  listedAs(stopped, apart.Pid(), "running", "the keeper has not attached, or the server cannot restore its pod"),
	}, tasks)
	report, _ := failingCtl(f, "doctor")
	assert.Contains(t, report, fmt.Sprintf("1 keeper without a server, among them pid %d of test/apart", stopped))

	f.Must(f.Signal(stopped, syscall.SIGCONT))
	awaitServer(f)
	_, warnings := listedTasks(f)
	assert.Empty(t, warnings)
	f.Output("sandboxctl", "doctor")
}
