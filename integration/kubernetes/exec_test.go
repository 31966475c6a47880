//go:build kubernetes

package kubernetes

import (
	"fmt"
	"io"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"

	"github.com/containerd/console"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/sandboxshim/sandboxshim/integration/internal/harness"
	"github.com/sandboxshim/sandboxshim/integration/internal/kubenode"
	"github.com/sandboxshim/sandboxshim/internal/build/version"
)

func TestExecAndAttach(t *testing.T) {
	t.Parallel()
	cluster := kubenode.New(t, kubenode.Options{Node: harness.Options{PrivateShim: true}})
	cluster.Create(
		cluster.Pod("idle", cluster.Container("main", "pause")),
		cluster.Pod("attached", cluster.Container("main", "line await echoed exit 5").With("stdin", true)),
		cluster.Pod("probed", cluster.Container("main", "mark probed pause").With("livenessProbe", object{
			"exec": object{"command": harness.ProcessSpec("mark probe").Args}, "periodSeconds": 1, "timeoutSeconds": 60, "failureThreshold": 1,
		})),
	)
	run := func(name, pod string, test func(*testing.T, *kubenode.Cluster)) {
		t.Run(name, func(t *testing.T) {
			c := cluster.For(t)
			c.AwaitPhase(pod, "Running")
			test(t, c)
		})
	}
	exec := func(c *kubenode.Cluster, steps string, flags ...string) *harness.Cmd {
		return c.Kubectl(slices.Concat([]string{"exec", "idle"}, flags, []string{"--"}, harness.ProcessSpec(steps).Args)...)
	}

	run("exec", "idle", func(t *testing.T, c *kubenode.Cluster) {
		cmd := exec(c, "cat exit 3", "--stdin")
		cmd.Stdin = strings.NewReader("through and back\n")
		out, err := cmd.Output()
		require.ErrorContains(t, err, "exit code 3")
		assert.Equal(t, "through and back\n", string(out))
	})
	run("attach", "attached", func(t *testing.T, c *kubenode.Cluster) {
		cmd := c.Kubectl("attach", "--stdin", "attached")
		stdin, err := cmd.StdinPipe()
		c.Must(err)
		_, err = io.WriteString(stdin, "hello\n")
		c.Must(err)
		var out harness.Buffer
		cmd.Stdout = &out
		c.Must(cmd.Start())
		// CRI detaches stdout when stderr ends, so under any shim a client may miss what is written just before the exit.
		c.Eventually("the line comes back", func() bool { return strings.HasSuffix(out.String(), "\n") })
		c.Must(c.Trigger("echoed"))
		c.Must(cmd.Wait())
		assert.Equal(t, "hello\n", out.String())
		assert.Equal(t, 5, c.AwaitPhase("attached", "Failed").Status.ContainerStatuses[0].State.Terminated.ExitCode)
	})
	run("resize", "idle", func(t *testing.T, c *kubenode.Cluster) {
		master, path, err := console.NewPty()
		c.Must(err)
		defer master.Close()
		terminal, err := os.OpenFile(path, os.O_RDWR|unix.O_NOCTTY, 0)
		c.Must(err)
		defer terminal.Close()
		c.Must(master.Resize(console.WinSize{Height: 24, Width: 80}))
		cmd := exec(c, "mark listening await measure ttysize", "--stdin", "--tty")
		cmd.Stdin, cmd.Stdout, cmd.Stderr = terminal, terminal, terminal
		c.Must(cmd.Start())
		var out harness.Buffer
		go func() { _, _ = io.Copy(&out, master) }()
		defer func() { assert.NoError(t, cmd.Wait()) }()
		defer func() { _ = c.Trigger("measure") }()
		c.AwaitMark("listening")
		c.Must(master.Resize(console.WinSize{Height: 50, Width: 120}))
		c.Eventually("the exec's terminal has the size", func() bool {
			// The terminal is not kubectl's controlling one, so the kernel does not tell it.
			c.Must(cmd.Process.Signal(syscall.SIGWINCH))
			return terminalSize(c, "listening") == console.WinSize{Height: 50, Width: 120}
		})
		c.Must(c.Trigger("measure"))
		c.Eventually("the exec prints the size", func() bool { return strings.Contains(out.String(), "50 120") })
	})
	run("probes through crashes and an upgrade", "probed", func(t *testing.T, c *kubenode.Cluster) {
		awaitProbe := func() {
			before := c.Marks("probe")
			c.Eventually("another probe runs", func() bool { return c.Marks("probe") > before })
		}
		for range 3 {
			awaitProbe()
			c.Must(c.KillServer(c.Ctx))
		}
		awaitProbe()
		c.Must(harness.Install(filepath.Join(harness.ShimDir(), version.ShimBinary), filepath.Join(c.BinDir(), version.ShimBinary)))
		c.Output("sandboxctl", "upgrade")
		awaitProbe()
		awaitProbe()
		assert.Equal(t, 1, c.Marks("probed"))
		var events struct{ Items []struct{ Message string } }
		c.Must(c.Call("GET", "/api/v1/namespaces/default/events?fieldSelector=reason=Unhealthy", nil, &events))
		assert.Empty(t, events.Items)
	})
	run("execs that a restart cuts off are not spooled", "idle", func(t *testing.T, c *kubenode.Cluster) {
		const execs = 3
		for range execs {
			cmd := exec(c, fmt.Sprintf("mark started await flood mark flooding count 0 %d mark done", 1<<20/harness.LineSize))
			c.Must(cmd.Start())
			defer func() { _, _ = cmd.Process.Kill(), cmd.Wait() }()
		}
		c.Eventually("the execs run", func() bool { return c.Marks("started") == execs })
		c.Down(syscall.SIGTERM)
		c.Must(c.Trigger("flood"))
		c.Eventually("the execs write", func() bool { return c.Marks("flooding") == execs })
		c.Up()
		assert.Contains(t, strings.Join(strings.Fields(c.Output("sandboxctl", "status")), " "), "Spooled output: 0B")
		assert.Zero(t, c.Marks("done"))
	})
}

// terminalSize returns the size of the terminal of the workload that marks this name.
func terminalSize(c *kubenode.Cluster, mark string) console.WinSize {
	for _, p := range c.Processes() {
		if len(p.Args) > 0 && p.Args[0] == "/workload" && slices.Contains(p.Args, mark) {
			terminal, err := os.OpenFile(c.ProcPath(p.Pid, "fd/0"), os.O_RDONLY|unix.O_NOCTTY, 0)
			c.Must(err)
			defer terminal.Close()
			size, err := unix.IoctlGetWinsize(int(terminal.Fd()), unix.TIOCGWINSZ)
			c.Must(err)
			return console.WinSize{Height: size.Row, Width: size.Col}
		}
	}
	return console.WinSize{}
}
