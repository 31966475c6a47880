//go:build compat

package compat

import (
	"context"
	"encoding/json"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/containerd/console"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sandboxshim/sandboxshim/integration/internal/harness"
	"github.com/sandboxshim/sandboxshim/internal/build/version"
)

type nerdctlNode struct{ *harness.Fixture }

func newNerdctlNode(t *testing.T) nerdctlNode {
	t.Helper()
	tool(t, "nerdctl")
	n := nerdctlNode{harness.New(t, harness.Options{
		Env:    []string{"NERDCTL_TOML=/run/nerdctl.toml"},
		Config: harness.DebugConfig + "[plugins.\"io.containerd.internal.v1.restart\"]\ninterval = \"200ms\"",
	})}
	n.Must(os.WriteFile(n.HostPath("/run/nerdctl.toml"), fmt.Appendf(nil,
		"data_root = %q\ncni_netconfpath = '/run/net.d'\ncgroup_manager = 'cgroupfs'\n", filepath.Join(n.Dir, "nerdctl")), 0o644))
	return n
}

func (n nerdctlNode) nerdctl(args ...string) string {
	n.T.Helper()
	return strings.TrimSpace(n.Output("nerdctl", args...))
}

// runArgs are those of "nerdctl run" for a workload.
func (n nerdctlNode) runArgs(name, flags, steps string) []string {
	return strings.Fields(fmt.Sprintf("run --name %s --runtime %s --network none --pull never -v %s:/shared %s %s %s",
		name, harness.Runtime(), n.SharedDir(), flags, harness.Image, steps))
}

type nerdctlState struct {
	Status        string
	Pid, ExitCode int
	FinishedAt    string
}

func (n nerdctlNode) state(name string) (state nerdctlState) {
	n.T.Helper()
	n.Must(json.Unmarshal([]byte(n.nerdctl("container", "inspect", "--format", "{{json .State}}", name)), &state))
	return state
}

func TestNerdctlExitDuringOutage(t *testing.T) {
	t.Parallel()
	n := newNerdctlNode(t)
	n.nerdctl(n.runArgs("job", "-d", "count 0 10 await go count 10 49990 print last exit 42")...)
	outage := endDuringOutage(n.Fixture, syscall.SIGKILL, n.state("job").Pid)
	n.Up()

	assert.Regexp(t, `^Exited \(42\)`, n.nerdctl("ps", "-a", "--format", "{{.Status}}"))
	state := n.state("job")
	assert.Equal(t, 42, state.ExitCode)
	finished, err := time.Parse(time.RFC3339Nano, state.FinishedAt)
	n.Must(err)
	outage.assertHolds(t, finished)
	assert.Equal(t, "42", n.nerdctl("wait", "job"))
	assertSameText(t, numbered(50000)+"last", n.nerdctl("logs", "-f", "job"))
	assertSameText(t, numbered(50000)+"last", n.nerdctl("logs", "job"))

	record := n.Record(n.nerdctl("ps", "-aq", "--no-trunc"))
	assert.Equal(t, "job", record.Name)
	n.nerdctl("rm", "job")
}

func TestNerdctlTakesTheSecondNameForRuncs(t *testing.T) {
	t.Parallel()
	n := newNerdctlNode(t)
	id := n.nerdctl(n.runArgs("job", "-d --runtime "+version.RuncRuntimeName, "await go exit 42")...)
	container, err := n.Client.ContainerService().Get(n.Ctx, id)
	n.Must(err)
	assert.Equal(t, version.RuncRuntimeName, container.Runtime.Name)
	assert.Equal(t, "containerd.runc.v1.Options", container.Runtime.Options.GetTypeUrl())
	var status struct{ Tasks int }
	n.Must(json.Unmarshal([]byte(n.Output("sandboxctl", "status", "--json")), &status))
	assert.Equal(t, 1, status.Tasks)

	config, err := os.ReadFile(n.HostPath("/run/nerdctl.toml"))
	n.Must(err)
	cutPowerAfterOutage(n.Fixture, n.state("job").Pid)
	n.Must(os.WriteFile(n.HostPath("/run/nerdctl.toml"), config, 0o644))
	n.Up()
	assert.Equal(t, "42", n.nerdctl("wait", "job"))
	assert.Equal(t, new(uint32(42)), n.Record(id).ExitCode)
	n.nerdctl("rm", "job")
}

func TestNerdctlRestartsOnFailureDuringOutage(t *testing.T) {
	t.Parallel()
	n := newNerdctlNode(t)
	n.nerdctl(n.runArgs("fails", "-d --restart=on-failure:1", "mark fails await go exit 42")...)
	n.nerdctl(n.runArgs("succeeds", "-d --restart=on-failure:1", "mark succeeds await go exit 0")...)
	endDuringOutage(n.Fixture, syscall.SIGTERM, n.state("fails").Pid, n.state("succeeds").Pid)
	n.Up()

	n.Eventually("the failed container runs again", func() bool { return n.Marks("fails") == 2 })
	id := n.nerdctl("container", "inspect", "--format", "{{.ID}}", "fails")
	n.Eventually("the ledger has both exits", func() bool {
		runs, err := n.Records(id)
		n.Must(err)
		return len(runs) == 2 && runs[0].Ended() && runs[1].Ended()
	})
	assert.Equal(t, 1, n.Marks("succeeds"))
	n.nerdctl("rm", "-f", "fails", "succeeds")
}

func TestNerdctlCommands(t *testing.T) {
	t.Parallel()
	n := newNerdctlNode(t)
	n.nerdctl(n.runArgs("web", "-d --memory 64m", "trap TERM 15 echo serving mark ready pause")...)
	n.AwaitMark("ready")

	assert.Equal(t, "inside", n.nerdctl("exec", "web", "/workload", "echo", "inside"))
	assert.Contains(t, n.nerdctl("top", "web"), "/workload trap TERM")
	memory := func() string { return n.nerdctl("stats", "--no-stream", "--format", "{{.MemUsage}}", "web") }
	assert.Regexp(t, `^[1-9].* / 64MiB$`, memory())
	n.nerdctl("update", "--memory", "96m", "web")
	assert.Regexp(t, ` / 96MiB$`, memory())
	n.nerdctl("pause", "web")
	assert.Equal(t, "paused", n.state("web").Status)
	n.nerdctl("unpause", "web")
	assert.Equal(t, "running", n.state("web").Status)
	n.nerdctl("stop", "--time", "600", "web")
	assert.Equal(t, 15, n.state("web").ExitCode)
	n.nerdctl("start", "web")
	n.Eventually("it runs again", func() bool { return n.Marks("ready") == 2 })
	n.nerdctl("kill", "web")
	assert.Equal(t, "137", n.nerdctl("wait", "web"))
	n.nerdctl("rm", "web")

	// nerdctl stops reading when the container exits, so this one waits until it has been read.
	var out harness.Buffer
	cmd := n.Command(n.Ctx, "nerdctl", n.runArgs("once", "--rm -i", "cat await read exit 3")...)
	cmd.Stdin, cmd.Stdout = strings.NewReader(numbered(10000)), &out
	n.Must(cmd.Start())
	assert.NoError(t, harness.Until(n.Ctx, func() error {
		if out.String() != numbered(10000) {
			return fmt.Errorf("%d bytes of the input came back", out.Len())
		}
		return nil
	}))
	assert.NoError(t, n.Trigger("read"))
	assert.Equal(t, 3, exitCode(t, cmd.Wait()))
	assert.Empty(t, n.nerdctl("ps", "-aq"))
}

func exitCode(t testing.TB, err error) int {
	t.Helper()
	if err == nil {
		return 0
	}
	var exit *exec.ExitError
	require.ErrorAs(t, err, &exit)
	return exit.ExitCode()
}

// A session is nerdctl on a terminal of 31 rows and 97 columns.
type session struct {
	nerdctlNode
	keyboard io.Writer
	screen   *harness.Buffer
	wait     func() error
}

func (n nerdctlNode) onTerminal(args ...string) session {
	n.T.Helper()
	master, path, err := console.NewPty()
	n.Must(err)
	n.Must(master.Resize(console.WinSize{Height: 31, Width: 97}))
	terminal, err := os.OpenFile(path, os.O_RDWR|syscall.O_NOCTTY, 0)
	n.Must(err)
	defer terminal.Close()

	ctx, cancel := context.WithTimeout(n.Ctx, harness.Patience())
	cmd := n.Command(ctx, "nerdctl", args...)
	cmd.Stdin, cmd.Stdout, cmd.Stderr = terminal, terminal, terminal
	cmd.SysProcAttr = &syscall.SysProcAttr{Setsid: true, Setctty: true}
	n.Must(cmd.Start())
	s := session{n, master, &harness.Buffer{}, sync.OnceValue(cmd.Wait)}
	go func() { _, _ = io.Copy(s.screen, master) }()
	n.T.Cleanup(func() {
		cancel()
		_, _ = s.wait(), master.Close()
		if n.T.Failed() {
			n.T.Logf("nerdctl %s showed %q", args[0], s.screen)
		}
	})
	return s
}

func (s session) press(keys string) {
	s.T.Helper()
	_, err := io.WriteString(s.keyboard, keys)
	s.Must(err)
}

func (s session) expect(text string) {
	s.T.Helper()
	s.Eventually("the screen shows "+text, func() bool { return strings.Contains(s.screen.String(), text) })
}

// awaitSize waits until nerdctl has passed its terminal's size on, which it does after it has started or attached.
func (s session) awaitSize(name string) {
	s.T.Helper()
	tty := s.ProcPath(s.state(name).Pid, "fd/0")
	s.Eventually("the container's terminal is resized", func() bool {
		size, _ := s.Command(s.Ctx, "stty", "-F", strings.TrimPrefix(tty, s.HostPath("")), "size").Output()
		return string(size) == "31 97\n"
	})
}

func TestNerdctlTerminals(t *testing.T) {
	t.Parallel()
	n := newNerdctlNode(t)
	run := n.onTerminal(n.runArgs("shell", "-it", "echo prompt line ttysize line echo attached line exit 5")...)
	run.expect("prompt\r\n")
	run.awaitSize("shell")
	run.press("first\r")
	run.expect("first\r\nfirst\r\n31 97\r\n")

	inside := n.onTerminal("exec", "-it", "shell", "/workload", "echo", "inside", "line", "exit", "4")
	inside.expect("inside\r\n")
	inside.press("typed\r")
	inside.expect("typed\r\ntyped\r\n")
	inside.expect("exit code 4")
	assert.Error(t, inside.wait())

	run.press("\x10\x11") // ctrl-p ctrl-q detaches
	assert.Zero(t, exitCode(t, run.wait()))
	assert.Equal(t, "running", n.state("shell").Status)
	n.Restart(syscall.SIGKILL)

	attach := n.onTerminal("attach", "shell")
	attach.press("second\r")
	attach.expect("attached\r\n")
	attach.press("third\r")
	assert.Equal(t, 5, exitCode(t, attach.wait()))
	n.nerdctl("rm", "shell")
}
