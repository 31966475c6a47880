//go:build kubernetes

package kubernetes

import (
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sandboxshim/sandboxshim/integration/internal/kubenode"
)

func TestPodsAcrossAReboot(t *testing.T) {
	t.Parallel()
	c := kubenode.New(t, kubenode.Options{})
	ending := func(name, steps string) object { return c.Container(name, "mark "+name+" await go "+steps) }
	c.Create(
		c.Job(c.Pod("succeeds", ending("succeeds", "exit 0"))),
		c.Pod("fails", ending("fails", "exit 42")),
		c.Pod("hog", ending("hog", "alloc 512").With("resources.limits.memory", "64Mi")),
		c.Pod("running", c.Container("running", "mark running pause")),
		c.Pod("service", c.Container("service", "mark service pause")).With("spec.restartPolicy", "Always"),
	)
	names := []string{"succeeds", "fails", "hog", "running"}
	for _, name := range append(names, "service") {
		c.AwaitMark(name)
	}
	for _, name := range []string{"fails", "hog", "running", "service", c.PodsOf("succeeds")[0].Metadata.Name} {
		c.AwaitPhase(name, "Running")
	}
	c.Down(syscall.SIGKILL)
	from := time.Now().Truncate(time.Second)
	c.Must(c.Trigger("go"))
	c.Eventually("the ledger has the exits", func() bool {
		return strings.Count(c.Output("sandboxctl", "--root", c.Root(), "exits", "--json"), "\n") == 3
	})
	to := time.Now()
	c.Reboot(func() { require.Equal(t, 3, c.Recover()) })

	requireEnd := func(pod kubenode.Pod, code int, reason string) time.Time {
		t.Helper()
		end := pod.Status.ContainerStatuses[0].State.Terminated
		require.NotNil(t, end)
		assert.Equal(t, code, end.ExitCode)
		assert.Equal(t, reason, end.Reason)
		return end.FinishedAt
	}
	assert.Equal(t, "Complete", c.AwaitJob("succeeds").Type)
	pods := c.PodsOf("succeeds")
	require.Len(t, pods, 1)
	assert.WithinRange(t, requireEnd(pods[0], 0, "Completed"), from, to)
	assert.WithinRange(t, requireEnd(c.AwaitPhase("fails", "Failed"), 42, "Error"), from, to)
	assert.WithinRange(t, requireEnd(c.AwaitPhase("hog", "Failed"), 137, "OOMKilled"), from, to)
	requireEnd(c.AwaitPhase("running", "Failed"), 255, "Unknown")
	c.Eventually("the service runs again", func() bool { return c.Marks("service") == 2 })
	for _, name := range names {
		assert.Equal(t, 1, c.Marks(name), "the runs of %s", name)
	}
}
