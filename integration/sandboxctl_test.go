package integration

import (
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/containerd/containerd/v2/pkg/cio"
	"github.com/containerd/containerd/v2/pkg/oci"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sandboxshim/sandboxshim/integration/internal/harness"
	"github.com/sandboxshim/sandboxshim/internal/build/version"
	"github.com/sandboxshim/sandboxshim/internal/protocol/control"
)

// A ctlRun is a run of sandboxctl.
type ctlRun struct {
	cmd            *harness.Cmd
	stdout, stderr harness.Buffer
}

func startCtl(f *harness.Fixture, args ...string) *ctlRun {
	f.T.Helper()
	run := &ctlRun{cmd: f.Command(f.Ctx, "sandboxctl", args...)}
	run.cmd.Stdout, run.cmd.Stderr = &run.stdout, &run.stderr
	f.Must(run.cmd.Start())
	return run
}

func failingCtl(f *harness.Fixture, args ...string) (stdout, stderr string) {
	f.T.Helper()
	run := startCtl(f, args...)
	require.EqualError(f.T, run.cmd.Wait(), "exit status 1", "%s%s", &run.stdout, &run.stderr)
	return run.stdout.String(), run.stderr.String()
}

func TestSandboxctlExits(t *testing.T) {
	f := parallelNode(t, harness.Options{})
	id, name := strings.Repeat("5e", 32), map[string]string{"nerdctl/name": "web"}
	f.Wait(f.Run(harness.Container{ID: "fine", Steps: "exit 0"}, nil))
	task := f.Run(harness.Container{ID: id, Steps: "pause", Labels: name, Spec: []oci.SpecOpts{oci.WithAnnotations(name)}}, nil)
	f.Must(task.Kill(f.Ctx, syscall.SIGKILL))
	exit := f.Wait(task)
	assert.Equal(t, "137\n137\n0\n", f.Output("sandboxctl", "wait", "web", "5e5", "fine"))
	f.Delete(task)

	table := f.Output("sandboxctl", "exits")
	assert.Regexp(t, "^ID .*\nfine .* 0 +completed\n"+id+" +web .* 137 +killed by SIGKILL\n$", table)
	for _, selector := range []string{id, "web", "5e5", "--tail=1"} {
		var line struct {
			ID       string
			Pid      uint32
			Code     uint32    `json:"exit_code"`
			ExitedAt time.Time `json:"exited_at"`
		}
		f.Must(json.Unmarshal([]byte(f.Output("sandboxctl", "exits", "--json", selector)), &line))
		assert.Equal(t, []any{id, task.Pid(), exit}, []any{line.ID, line.Pid, harness.NewExit(line.Code, line.ExitedAt)})
	}

	f.Down(syscall.SIGKILL)
	assert.Equal(t, table, f.Output("sandboxctl", "exits", "--root", f.Root()))
	_, stderr := failingCtl(f, "exits")
	assert.Contains(t, stderr, "--root")
}

func TestSandboxctlWaitAcrossRestarts(t *testing.T) {
	f := parallelNode(t, harness.Options{})
	slow := f.Run(harness.Container{ID: "slow", Steps: "await slow exit 42"}, nil)
	quick := f.Run(harness.Container{ID: "quick", Steps: "await quick exit 0"}, nil)
	f.Wait(f.Run(harness.Container{ID: "done", Steps: "exit 7"}, nil))

	stdout, stderr := failingCtl(f, "wait", "--rm", "--timeout", "200ms", "slow")
	assert.Empty(t, stdout)
	assert.Contains(t, stderr, "timed out after 200ms")
	requireRunning(f, slow)
	stdout, stderr = failingCtl(f, "wait", "absent", "done")
	assert.Equal(t, "7\n", stdout)
	assert.Contains(t, stderr, `no such container: "absent"`)

	f.Down(syscall.SIGKILL)
	wait := startCtl(f, "wait", "--rm", "done", "slow", "quick")
	awaitOutput(f, &wait.stderr, "waiting for it")
	f.Up()
	awaitOutput(f, &wait.stdout, "7\n")
	f.Down(syscall.SIGTERM)
	endNow(f, "quick", quick)
	endNow(f, "slow", slow)
	f.Up()
	require.NoError(t, wait.cmd.Wait(), "%s", &wait.stderr)
	assert.Equal(t, "7\n42\n0\n", wait.stdout.String())
	for _, id := range []string{"done", "slow", "quick"} {
		requireContainerGone(f, id)
	}
}

func TestSandboxctlWaitRemovesTheFIFOsOfADetachedContainer(t *testing.T) {
	f := parallelNode(t, harness.Options{})
	fifos, err := cio.NewFIFOSetInDir(f.FIFODir(), "detached", false)
	f.Must(err)
	f.Must(errors.Join(syscall.Mkfifo(fifos.Stdin, 0o600), syscall.Mkfifo(fifos.Stdout, 0o600), syscall.Mkfifo(fifos.Stderr, 0o600)))
	f.Run(harness.Container{ID: "detached", Steps: "echo unread exit 7"}, unattended(fifos.Config))
	assert.Equal(t, "7\n", f.Output("sandboxctl", "wait", "--rm", "detached"))
	assert.NoDirExists(t, filepath.Dir(fifos.Stdout))
}

func TestSandboxctlAfterAReboot(t *testing.T) {
	f := parallelNode(t, harness.Options{})
	f.Run(harness.Container{ID: "alive", Steps: "pause"}, nil)
	f.Wait(f.Run(harness.Container{ID: "done", Steps: "exit 42"}, nil))
	f.Must(f.Reboot())
	assert.Contains(t, f.Output("sandboxctl", "--root", f.Root(), "exits", "alive"), "lost in a reboot (not authoritative)")

	f.Up()
	stdout, stderr := failingCtl(f, "wait", "--rm", "alive", "done")
	assert.Equal(t, "42\n", stdout)
	assert.Regexp(t, "container alive: the result is lost: the machine rebooted; it was over by 2.*, with status unknown", stderr)
	containerNamed(f, "alive")
	requireContainerGone(f, "done")
}

type ctlStatus struct {
	Server            *control.Server
	Keepers           []control.Keeper
	Tasks             int
	UndeliveredEvents int   `json:"undelivered_events"`
	SpooledBytes      int64 `json:"spooled_bytes"`
	Ledger            struct{ Runs, Bytes int }
}

func statusByCtl(f *harness.Fixture) (status ctlStatus) {
	f.T.Helper()
	f.Must(json.Unmarshal([]byte(f.Output("sandboxctl", "status", "--json")), &status))
	return status
}

func TestSandboxctlStatusAndUpgrade(t *testing.T) {
	f := parallelNode(t, harness.Options{PrivateShim: true})
	assert.Nil(t, statusByCtl(f).Server)
	unread := filepath.Join(f.Dir, "unread.fifo")
	f.Must(syscall.Mkfifo(unread, 0o600))
	task := f.Run(harness.Container{ID: "talker", Steps: "count 0 65536 mark said await go exit 42"}, unattended(cio.Config{Stdout: unread}))
	f.AwaitMark("said")

	before := statusByCtl(f)
	assert.Equal(t, serverPid(f), before.Server.Pid)
	assert.Contains(t, f.Output(version.ShimBinary, "-version"), " "+before.Server.Version+"\n")
	require.Len(t, before.Keepers, 1)
	assert.Equal(t, keeperPid(f, "talker"), before.Keepers[0].Pid)
	assert.Equal(t, before.Server.Version, before.Keepers[0].Version)
	assert.Equal(t, []int{1, 1}, []int{before.Tasks, before.Ledger.Runs})
	assert.Positive(t, before.SpooledBytes)
	assert.GreaterOrEqual(t, sample(f, "spooled_bytes"), float64(before.SpooledBytes))
	assert.Positive(t, before.Ledger.Bytes)
	assert.Regexp(t, fmt.Sprintf(`(?s)Server: +pid %d, .* talker +%d +running`, before.Server.Pid, task.Pid()), f.Output("sandboxctl", "status"))

	installed := filepath.Join(f.BinDir(), version.ShimBinary)
	f.Must(harness.InstallScript("#!/bin/sh\necho broken build >&2; exit 1", installed))
	_, stderr := failingCtl(f, "upgrade")
	assert.Contains(t, stderr, "broken build")
	assert.Equal(t, before.Server.Pid, statusByCtl(f).Server.Pid)
	f.Must(harness.Install(filepath.Join(harness.ShimDir(), version.ShimBinary), installed))
	assert.Contains(t, f.Output("sandboxctl", "doctor"), "run 'sandboxctl upgrade'")
	report := f.Output("sandboxctl", "upgrade")
	after := statusByCtl(f).Server
	assert.NotEqual(t, before.Server.Pid, after.Pid)
	assert.Equal(t, fmt.Sprintf("Server %s (pid %d) handed 1 keeper over to %s (pid %d).\n",
		before.Server.Version, before.Server.Pid, after.Version, after.Pid), report)

	f.Down(syscall.SIGKILL)
	endNow(f, "go", task)
	f.Eventually("the exit event waits for containerd", func() bool { return statusByCtl(f).UndeliveredEvents > 0 })
	assert.Equal(t, 1, statusByCtl(f).Ledger.Runs)
}

func TestSandboxctlDoctor(t *testing.T) {
	f := parallelNode(t, harness.Options{PrivateShim: true, Path: []string{}, Containerd: filepath.Join(harness.ToolsDir(), "containerd")})
	// The operator's shell has another PATH and no settings: only containerd's count.
	doctor := func() (string, error) {
		cmd := f.Command(f.Ctx, "sandboxctl", "--address", f.Address(), "doctor")
		cmd.Env = []string{"PATH=" + harness.ShimDir()}
		output, err := cmd.CombinedOutput()
		return string(output), err
	}
	output, err := doctor()
	require.NoError(t, err, output)
	for _, subject := range []string{"containerd", "config", "settings", "shim", "keeper", "server", "runtime", "kernel", "cgroups", "ledger"} {
		assert.Regexp(t, "(?m)^ok +"+subject+" ", output)
	}
	requireFault := func(subject, text string) {
		t.Helper()
		output, err := doctor()
		require.Error(t, err, output)
		require.Regexp(t, "(?m)^FAULT +"+subject+" .*"+text+".*\n +remedy: ", output)
	}
	inBin := func(name string) string { return filepath.Join(f.BinDir(), name) }

	f.Must(os.Rename(inBin(version.ShimBinary), inBin("containerd-shim-runc-v2")))
	output, err = doctor()
	require.NoError(t, err, "the shim may stand in for the stock one\n%s", output)
	f.Must(os.Remove(inBin(version.KeeperBinary)))
	requireFault("keeper", "is not beside")
	f.Must(os.Remove(inBin("containerd-shim-runc-v2")))
	requireFault("shim", "is not on containerd's PATH")
	f.Must(os.Remove(inBin("runc")))
	requireFault("runtime", "runc is not on containerd's PATH")
	writeSettings(f, "no_such_key = 1\n")
	requireFault("settings", "no_such_key")
	f.Must(f.Mount("tmpfs", f.LedgerDir(), "tmpfs", 0, "size=4k"))
	requireFault("ledger", "new runs are not recorded")
	f.Down(syscall.SIGTERM)
	requireFault("containerd", "cannot reach")
}

func TestSandboxctlHelpAndCompletion(t *testing.T) {
	f := parallelNode(t, harness.Options{NoContainerd: true})
	for _, word := range []string{"exits", "wait", "status", "upgrade", "doctor", "completion"} {
		assert.Contains(t, f.Output("sandboxctl", "--help"), word)
		assert.Contains(t, f.Output("sandboxctl", "--generate-shell-completion"), word)
	}
	assert.Contains(t, f.Output("sandboxctl", "wait", "--help"), "CONTAINERD_ADDRESS")
	assert.Contains(t, f.Output("sandboxctl", "exits", "--fa", "--generate-shell-completion"), "--failed")
	for _, shell := range []string{"bash", "zsh", "fish"} {
		assert.Contains(t, f.Output("sandboxctl", "completion", shell), "sandboxctl")
	}
}
