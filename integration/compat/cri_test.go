//go:build compat

package compat

import (
	"fmt"
	"os"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"

	"github.com/sandboxshim/sandboxshim/integration/internal/harness"
)

func TestCRIExitDuringOutage(t *testing.T) {
	t.Parallel()
	for name, daemons := range map[string]struct{ before, after string }{
		"2.4":        {current, current},
		"2.0":        {v20, v20},
		"1.7":        {v17, v17},
		"1.7 to 2.4": {v17, current},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			n := newCRINode(t, daemons.before)
			p := n.runPod("pod", "")
			failure := n.start(p, "failure", "await go count 0 20000 warn oops echo end exit 42")
			success := n.start(p, "success", "await go echo short exit 0")
			survivor := n.start(p, "survivor", "await go echo during await later echo after exit 7")
			outage := endDuringOutage(n.Fixture, syscall.SIGKILL, n.inspect(failure).Info.Pid, n.inspect(success).Info.Pid)
			n.SetContainerd(tool(t, daemons.after))
			n.up()

			for id, want := range map[string]struct {
				code                   int
				reason, stdout, stderr string
			}{
				failure: {42, "Error", numbered(20000) + "end\n", "oops\n"},
				success: {0, "Completed", "short\n", ""},
			} {
				c := n.inspect(id)
				if id == failure { // its exit is withheld until CRI has read its output
					c = n.awaitExit(id)
				}
				assert.Equal(t, "CONTAINER_EXITED", c.Status.State)
				assert.Equal(t, want.code, c.Status.ExitCode)
				assert.Equal(t, want.reason, c.Status.Reason)
				outage.assertHolds(t, c.Status.FinishedAt)
				n.awaitLog(c, "stdout", want.stdout)
				n.awaitLog(c, "stderr", want.stderr)
			}

			assert.Equal(t, "SANDBOX_READY", n.podState(p))
			assert.Equal(t, "inside", n.crictl("exec", survivor, "/workload", "echo", "inside"))
			n.Must(n.Trigger("later"))
			c := n.awaitExit(survivor)
			assert.Equal(t, 7, c.Status.ExitCode)
			n.awaitLog(c, "stdout", "during\nafter\n")
			assert.Equal(t, 6, n.awaitExit(n.start(p, "newcomer", "exit 6")).Status.ExitCode)
		})
	}
}

// awaitLog waits, because CRI reports an exit without waiting for its own last write to the log.
func (n criNode) awaitLog(c criContainer, stream, want string) {
	n.T.Helper()
	var got string
	_ = harness.Until(n.Ctx, func() error {
		if got = n.logged(c, stream); len(got) < len(want) {
			return fmt.Errorf("the log has only %d bytes", len(got))
		}
		return nil
	})
	assertSameText(n.T, want, got)
}

func TestCRIOOMDuringLongOutage(t *testing.T) {
	t.Parallel()
	n := newCRINode(t, current)
	id := n.start(n.runPod("pod", ""), "hog", "await go alloc 512")
	outage := endDuringOutage(n.Fixture, syscall.SIGTERM, n.inspect(id).Info.Pid)
	// The length of the outage is the point: the stock shim gives up on an event after about 15 s.
	time.Sleep(time.Minute)
	n.up()

	c := n.inspect(id)
	assert.Equal(t, 137, c.Status.ExitCode)
	outage.assertHolds(t, c.Status.FinishedAt)
	n.Eventually("the reason is OOMKilled", func() bool { return n.inspect(id).Status.Reason == "OOMKilled" })
}

func TestCRIMuchOutputDuringOutage(t *testing.T) {
	t.Parallel()
	const lines = 10 << 20 / harness.LineSize
	n := newCRINode(t, current)
	n.Must(os.WriteFile(n.SettingsPath(), []byte(`spool_limit = "64MiB"`), 0o644))
	id := n.start(n.runPod("pod", ""), "chatty", fmt.Sprintf("await go count 0 %d mark written await later echo end", lines))
	n.Down(syscall.SIGKILL)
	n.Must(n.Trigger("go"))
	n.AwaitMark("written")
	n.up()

	assert.Equal(t, "CONTAINER_RUNNING", n.inspect(id).Status.State)
	n.Must(n.Trigger("later"))
	c := n.awaitExit(id)
	assert.Zero(t, c.Status.ExitCode)
	n.awaitLog(c, "stdout", numbered(lines)+"end\n")
}

func TestCRIRestartDuringStop(t *testing.T) {
	t.Parallel()
	n := newCRINode(t, current)
	p := n.runPod("pod", "")
	// One ends while containerd is away, and one when it is back.
	during := n.start(p, "during", "note TERM term mark ready await go exit 42")
	after := n.start(p, "after", "note TERM term mark ready await later exit 43")
	pid := n.inspect(during).Info.Pid
	n.Eventually("both handle SIGTERM", func() bool { return n.Marks("ready") == 2 })

	var stopping sync.WaitGroup
	for _, id := range []string{during, after} {
		// These calls fail with their connection, as the kubelet's would.
		stopping.Go(func() { _ = n.command("stop", "--timeout", "600", id).Run() })
	}
	n.Eventually("both have had SIGTERM", func() bool { return n.Marks("term") == 2 })
	outage := endDuringOutage(n.Fixture, syscall.SIGTERM, pid)
	stopping.Wait()
	n.up()

	c := n.inspect(during)
	assert.Equal(t, "CONTAINER_EXITED", c.Status.State)
	assert.Equal(t, 42, c.Status.ExitCode)
	outage.assertHolds(t, c.Status.FinishedAt)
	assert.Equal(t, "CONTAINER_RUNNING", n.inspect(after).Status.State)
	n.Must(n.Trigger("later"))
	assert.Equal(t, 43, n.awaitExit(after).Status.ExitCode)
}
