package integration

import (
	"bufio"
	"bytes"
	"fmt"
	"os"
	"path/filepath"
	"syscall"
	"testing"

	containerd "github.com/containerd/containerd/v2/client"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sandboxshim/sandboxshim/integration/internal/harness"
	"github.com/sandboxshim/sandboxshim/internal/protocol/wire"
	"github.com/sandboxshim/sandboxshim/ledger"
	"github.com/sandboxshim/sandboxshim/reattach"
)

// cutShort are the steps of a job that exits 0 at SIGTERM, as "sleep 999; echo finished" does.
const cutShort = "trap TERM 0 mark ready pause"

// runCutShort runs such a job. Another container of its pod ignores SIGTERM, so the keeper stays.
func runCutShort(f *harness.Fixture) containerd.Task {
	f.T.Helper()
	f.Run(harness.Container{ID: "deaf", Pod: "pod", Steps: "note TERM ignored mark deaf pause"}, nil)
	job := f.Run(harness.Container{ID: "job", Pod: "pod", Steps: cutShort}, nil)
	f.AwaitMark("deaf")
	f.AwaitMark("ready")
	return job
}

func terminate(f *harness.Fixture, pids ...int) {
	f.T.Helper()
	for _, pid := range pids {
		f.Must(f.Signal(pid, syscall.SIGTERM))
	}
}

// terminateWithKeeper sends SIGTERM as init does, which stops all processes meanwhile. The job has ended before its keeper runs again.
func terminateWithKeeper(f *harness.Fixture, job containerd.Task, keeper int) {
	f.T.Helper()
	suspend(f, keeper)
	terminate(f, int(job.Pid()))
	f.Must(f.AwaitEnd(f.Ctx, int(job.Pid())))
	terminate(f, keeper)
	f.Must(f.Signal(keeper, syscall.SIGCONT))
}

// requireEndedByShutdown checks that the ledger has the code 0 and its cause. It returns what clients are to be told.
func requireEndedByShutdown(f *harness.Fixture, id string) harness.Exit {
	f.T.Helper()
	awaitEndOfRun(f, id)
	record := f.Record(id)
	require.Equal(f.T, ledger.SourceShutdown, record.Source)
	require.Zero(f.T, recordedExit(f, record).Code)
	return harness.NewExit(255, record.ExitedAt)
}

// After the reboot CRI gives its own verdict on a job that was cut short, as under the stock shim. It gets the other exits.
func TestCRIIsNotToldOfASuccessThatAShutdownCaused(t *testing.T) {
	n := parallelCRI(t, harness.Options{})
	ids := n.RunPod("pod", cutShort, "trap TERM 7 mark failing pause", "await go exit 0")
	cut, failed, finished := ids[0], ids[1], ids[2]
	n.AwaitMark("ready")
	n.AwaitMark("failing")
	n.Down(syscall.SIGTERM)
	if n.Must(n.Trigger("go")); hasLedger() {
		awaitEndOfRun(n.Fixture, finished)
		n.ShutDown()
		n.Recover()
	} else {
		n.Must(n.Reboot())
	}
	n.Up()

	status := n.AwaitExit(cut)
	require.Equal(t, "255 Unknown", fmt.Sprint(status.ExitCode, " ", status.Reason))
	if hasLedger() {
		requireEndedByShutdown(n.Fixture, cut)
		requireCRIExit(n, failed, 7)
		requireCRIExit(n, finished, 0)
	}
}

func TestNoReaderTakesTheZeroOfAShutdownForASuccess(t *testing.T) {
	f := parallelNode(t, harness.Options{})
	f.Run(harness.Container{ID: "job", Steps: cutShort}, nil)
	f.AwaitMark("ready")
	f.ShutDown()
	require.Equal(t, 1, f.Recover())
	f.Up()
	told := requireEndedByShutdown(f, "job")

	assert.Equal(t, "job 0 shutdown false shutdown\n",
		f.Output("sandboxctl", "exits", "--failed", "--format", "{{.ID}} {{.ExitCode}} {{.Source}} {{.Authoritative}} {{.Reason}}"))
	assert.Contains(t, f.Output("sandboxctl", "exits"), "ended by a shutdown")
	assert.EqualValues(t, 1, sample(f, `exits_total{reason="shutdown"}`))
	printed, err := f.Command(f.Ctx, "sandboxctl", "wait", "job").Output()
	require.ErrorContains(t, err, "the machine's shutdown ended it")
	assert.Empty(t, printed)
	_, err = reattach.New(f.Client, reattach.Options{}).Wait(f.Ctx, "job")
	require.ErrorIs(t, err, reattach.ErrLost)

	f.StartProxy()
	container, err := f.ProxyClient().LoadContainer(f.Ctx, "job")
	f.Must(err)
	task, err := container.Task(f.Ctx, nil)
	f.Must(err)
	assert.Equal(t, told, f.Wait(task), "the proxy")
	requireRecovered(f, "job", 255)
	_, err = harness.Wait(f.Ctx, task)
	require.ErrorContains(t, err, "not found", "the proxy, once the task is gone")
}

func TestZeroAtShutdownIsNoSuccess(t *testing.T) {
	t.Parallel()
	for name, shutDown := range map[string]func(f *harness.Fixture, job containerd.Task, keeper int){
		"the container is first": func(f *harness.Fixture, job containerd.Task, keeper int) {
			f.Down(syscall.SIGTERM)
			terminate(f, serverPid(f))
			terminateWithKeeper(f, job, keeper)
		},
		"systemd's last stage has yet to signal the keeper": func(f *harness.Fixture, job containerd.Task, _ int) {
			f.Down(syscall.SIGTERM)
			pretendSystemd(f, "systemd-shutdow", "")
			terminate(f, int(job.Pid()))
		},
		"systemd is slow to answer, and no client waits": func(f *harness.Fixture, job containerd.Task, keeper int) {
			pretendSystemd(f, "systemd", "")
			// The delay is the point: it is far longer than the wait for a late signal.
			f.Must(harness.InstallScript(`echo >>`+filepath.Join(f.SharedDir(), "asked")+`; sleep 1; echo stopping`, filepath.Join(f.BinDir(), "systemctl")))
			terminate(f, keeper)
			f.AwaitMark("asked")
			terminate(f, int(job.Pid()))
		},
		"the server crashes": func(f *harness.Fixture, job containerd.Task, keeper int) {
			f.Down(syscall.SIGTERM)
			pretendSystemd(f, "systemd", "stopping")
			f.Must(f.Arm("ledger.finish.before", "crash"))
			terminateWithKeeper(f, job, keeper)
		},
	} {
		t.Run(name, func(t *testing.T) {
			f := parallelNode(t, harness.Options{})
			job := runCutShort(f)
			f.AwaitEvent(topicStart, "job", "")
			shutDown(f, job, keeperPid(f, "pod"))
			told := requireEndedByShutdown(f, "job")
			if !f.ContainerdRunning() {
				f.Up()
			}
			assert.Equal(t, told, requireStopped(f, job, 255))
			requireExitEvent(f, "job", "", job.Pid(), told)
			assert.Equal(t, told, f.Delete(job), "Delete")
		})
	}
}

func TestZeroThatAClientSeesOrNoShutdownCausesStays(t *testing.T) {
	t.Parallel()
	beginShutdown := func(f *harness.Fixture) {
		pretendSystemd(f, "systemd", "stopping")
		terminate(f, keeperPid(f, "pod"))
		f.Eventually("the keeper asks systemd", func() bool { return errorOf(os.Stat(filepath.Join(f.BinDir(), "systemctl.asked"))) == nil })
	}
	for name, end := range map[string]func(*harness.Fixture, containerd.Task){
		"a client asks for it": func(f *harness.Fixture, job containerd.Task) {
			beginShutdown(f)
			f.Must(job.Kill(f.Ctx, syscall.SIGTERM))
		},
		"a client waits for it": func(f *harness.Fixture, job containerd.Task) {
			waiting := beginWait(f, job)
			beginShutdown(f)
			terminate(f, int(job.Pid()))
			require.Zero(f.T, waiting.exit().Code)
		},
		"the SIGTERM is a stray one": func(f *harness.Fixture, job containerd.Task) {
			pretendSystemd(f, "systemd", "running")
			terminateWithKeeper(f, job, keeperPid(f, "pod"))
		},
	} {
		t.Run(name, func(t *testing.T) {
			f := parallelNode(t, harness.Options{})
			job := runCutShort(f)
			end(f, job)
			awaitEndOfRun(f, "job")
			requireExit(f, job, 0)
		})
	}
}

// No server records the exit, so all that is left of it is the keeper's journal.
func TestJournalSaysThatAShutdownEndedTheRun(t *testing.T) {
	t.Parallel()
	for name, keeperFirst := range map[string]bool{"the keeper is first": true, "the container is first": false} {
		t.Run(name, func(t *testing.T) {
			f := parallelNode(t, harness.Options{})
			job, keeper := runCutShort(f), keeperPid(f, "pod")
			f.Down(syscall.SIGTERM)
			pretendSystemd(f, "systemd-shutdow", "")
			allow := banServer(f)
			if keeperFirst {
				terminateWithKeeper(f, job, keeper)
			} else {
				terminate(f, int(job.Pid()))
				awaitReaped(f, int(job.Pid()))
				terminate(f, keeper)
			}
			f.Eventually("the journal tells of the shutdown", func() bool {
				journal, _ := os.ReadFile(f.HostPath(filepath.Join(f.Bundle("job"), "sandbox-shim", "exit")))
				frame, _ := wire.ReadFrame(bufio.NewReader(bytes.NewReader(journal)))
				exited, ok := frame.Message.(*wire.Exited)
				return ok && exited.MayBeShutdown
			})
			f.Must(f.Signal(keeper, syscall.SIGKILL))
			awaitReaped(f, keeper)
			allow()

			_, exit := deleteResponse(f, shimDelete(f, "job", f.Bundle("job")))
			assert.Equal(t, requireEndedByShutdown(f, "job"), exit)
			f.Up()
			requireHealthy(f, "next")
		})
	}
}
