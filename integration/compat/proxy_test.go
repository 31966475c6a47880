//go:build compat

package compat

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sandboxshim/sandboxshim/integration/internal/harness"
)

// proxied returns nerdctl's arguments for a command through the proxy.
func (n nerdctlNode) proxied(args ...string) []string {
	return append([]string{"--address", n.ProxyAddress()}, args...)
}

// A foreground is a run of nerdctl that the test goes on beside.
type foreground struct {
	*harness.Cmd
	stdout, stderr harness.Buffer
}

func (n nerdctlNode) startProxied(args ...string) *foreground {
	n.T.Helper()
	run := &foreground{Cmd: n.Command(n.Ctx, "nerdctl", n.proxied(args...)...)}
	run.Stdout, run.Stderr = &run.stdout, &run.stderr
	n.Must(run.Start())
	n.T.Cleanup(func() { _, _ = run.Process.Kill(), run.Wait() })
	return run
}

func (f *foreground) requireExit(t testing.TB, code int) {
	t.Helper()
	require.Equal(t, code, exitCode(t, f.Wait()), f.stderr.String())
}

func TestNerdctlThroughTheProxy(t *testing.T) {
	t.Parallel()
	for name, stop := range map[string]syscall.Signal{"SIGKILL": syscall.SIGKILL, "SIGTERM": syscall.SIGTERM} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			n := newNerdctlNode(t)
			n.StartProxy()
			const steps = "count 0 10 mark ready await go count 10 49990 mark done exit "
			n.nerdctl(n.proxied(n.runArgs("host", "-d", "await later exit 44")...)...)
			run := n.startProxied(n.runArgs("job", "--rm", steps+"42")...)
			exec := n.startProxied(strings.Fields("exec host /workload " + steps + "43")...)
			wait := n.startProxied("wait", "host")
			n.Eventually("both are ready", func() bool { return n.Marks("ready") == 2 })
			n.AwaitOnlyWaits(5) // The two containers' loggers wait too.

			n.Restart(stop)
			n.Down(stop)
			n.Must(n.Trigger("go"))
			n.Eventually("both end", func() bool { return n.Marks("done") == 2 })
			begunInOutage := n.startProxied("wait", "host")
			n.Up()

			run.requireExit(t, 42)
			assertSameText(t, numbered(50000), run.stdout.String())
			assert.Error(t, exec.Wait())
			assert.Contains(t, exec.stderr.String(), "exit code 43")
			assertSameText(t, numbered(50000), exec.stdout.String())
			n.Must(n.Trigger("later"))
			for _, w := range []*foreground{wait, begunInOutage} {
				w.requireExit(t, 0)
				assert.Equal(t, "44\n", w.stdout.String())
			}
			assert.Equal(t, "host", n.nerdctl(n.proxied("ps", "-a", "--format", "{{.Names}}")...))
			n.nerdctl(n.proxied("rm", "host")...)
		})
	}
}

func TestNerdctlTerminalThroughTheProxy(t *testing.T) {
	t.Parallel()
	n := newNerdctlNode(t)
	n.StartProxy()
	run := n.onTerminal(n.proxied(n.runArgs("shell", "--rm -it", "echo prompt line ttysize line exit 42")...)...)
	run.expect("prompt\r\n")
	run.awaitSize("shell")
	n.AwaitOnlyWaits(1)

	n.Down(syscall.SIGKILL)
	run.press("first\r")
	run.expect("first\r\nfirst\r\n31 97\r\n")
	n.Up()
	run.press("second\r")
	run.expect("second\r\nsecond\r\n")
	assert.Equal(t, 42, exitCode(t, run.wait()))
	assert.Empty(t, n.nerdctl("ps", "-aq"))
}

func TestComposeThroughTheProxy(t *testing.T) {
	t.Parallel()
	n := newNerdctlNode(t)
	n.StartProxy()
	file := filepath.Join(n.Dir, "compose.yaml")
	n.Must(os.WriteFile(file, fmt.Appendf(nil, `services:
  job:
    image: %s
    runtime: %s
    network_mode: none
    pull_policy: never
    volumes: ["%s:/shared"]
    command: echo before await go echo during await later echo after exit 42
`, harness.Image, harness.Runtime(), n.SharedDir()), 0o644))
	compose := []string{"compose", "--file", file, "--project-name", "project"}
	up := n.startProxied(append(compose, "up")...)
	shows := func(line string) {
		t.Helper()
		n.Eventually("compose shows "+line, func() bool { return strings.Contains(up.stdout.String(), line) })
	}
	shows("before")
	n.AwaitOnlyWaits(2)

	n.Down(syscall.SIGKILL)
	n.Must(n.Trigger("go"))
	shows("during")
	n.Up()
	n.AwaitOnlyWaits(2)
	n.Must(n.Trigger("later"))
	up.requireExit(t, 0)
	shows("after")
	assert.Equal(t, 42, n.state("project-job-1").ExitCode)
	n.nerdctl(n.proxied(append(compose, "down")...)...)
}

// This is why the manual keeps nerdctl from the proxy, and the way back that the changelog gives.
func TestNerdctlKeepsItsDataByAddress(t *testing.T) {
	t.Parallel()
	n := newNerdctlNode(t)
	proxy := n.StartProxy()
	archive, err := harness.ImageArchive()
	n.Must(err)
	n.Must(os.WriteFile(filepath.Join(n.Dir, "image.tar"), archive, 0o644))
	n.nerdctl("rmi", harness.Image)
	n.nerdctl(n.proxied("load", "--input", filepath.Join(n.Dir, "image.tar"))...)
	n.nerdctl(n.proxied("volume", "create", "data")...)
	n.nerdctl(n.proxied(n.runArgs("job", "-d", "echo before await go echo after exit 42")...)...)

	// The container's logger is a client of the proxy too, and must outlive it.
	n.AwaitOnlyWaits(1)
	require.Error(t, proxy.Stop(syscall.SIGKILL))
	n.StartProxy()
	n.Must(n.Trigger("go"))
	assert.Equal(t, "42", n.nerdctl(n.proxied("wait", "job")...))
	assert.Equal(t, "before\nafter", n.nerdctl(n.proxied("logs", "-f", "job")...))

	assert.Equal(t, "job", n.nerdctl("ps", "-a", "--format", "{{.Names}}"))
	assert.Empty(t, n.nerdctl("volume", "ls", "-q"))
	_, err = n.Command(n.Ctx, "nerdctl", "logs", "job").Output()
	assert.ErrorContains(t, err, "no such file")
	n.nerdctl(n.proxied("rm", "job")...)

	const mountpoint = "volume inspect --format {{.Mountpoint}} data"
	from := n.nerdctl(n.proxied(strings.Fields(mountpoint)...)...)
	n.Must(os.WriteFile(filepath.Join(from, "go"), nil, 0o644))
	n.nerdctl("volume", "create", "data")
	n.Output("cp", "-a", from+"/.", n.nerdctl(strings.Fields(mountpoint)...))
	n.nerdctl("run", "--rm", "--runtime", harness.Runtime(), "--network", "none", "--pull", "never", "-v", "data:/shared", harness.Image, "await", "go")
}

func TestNerdctlRidesOutARestartWithoutTheProxy(t *testing.T) {
	t.Parallel()
	n := newNerdctlNode(t)
	n.nerdctl(n.runArgs("job", "-d", "await go exit 42")...)
	n.Down(syscall.SIGKILL)
	wait := &foreground{Cmd: n.Command(n.Ctx, "sandboxctl", "--address", n.Address(), "wait", "job")}
	wait.Stdout, wait.Stderr = &wait.stdout, &wait.stderr
	n.Must(wait.Start())
	n.Must(n.Trigger("go"))
	n.Up()
	wait.requireExit(t, 0)
	assert.Equal(t, "42\n", wait.stdout.String())
	n.nerdctl("rm", "job")
}

func TestCrictlThroughTheProxy(t *testing.T) {
	t.Parallel()
	direct := newCRINode(t, current)
	direct.StartProxy()
	n := direct
	n.address = n.ProxyAddress()
	id := n.start(n.runPod("pod", ""), "job", "await go exit 42")
	assert.Equal(t, "inside", n.crictl("exec", "--sync", id, "/workload", "echo", "inside"))
	assert.Equal(t, direct.crictl("images"), n.crictl("images"))

	n.Down(syscall.SIGKILL)
	n.Must(n.Trigger("go"))
	n.up()
	assert.Equal(t, 42, n.awaitExit(id).Status.ExitCode)
}
