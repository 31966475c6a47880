package waiting

import (
	"syscall"
	"testing"

	containerd "github.com/containerd/containerd/v2/client"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sandboxshim/sandboxshim/integration/internal/harness"
)

func requireNext(f *harness.Fixture, c *harness.Controller, p containerd.Process, code uint32) {
	f.T.Helper()
	exit, err := c.Next()
	f.Must(err)
	require.Equal(f.T, code, exit.Code)
	require.Equal(f.T, f.Wait(p), exit)
}

func TestSteadyOutlastsRestarts(t *testing.T) {
	forEachStop(t, func(_ *testing.T, f *harness.Fixture, stop syscall.Signal) {
		during := f.Run(harness.Container{ID: "during", Steps: "await go exit 42"}, nil)
		after := f.Run(harness.Container{ID: "after", Steps: "await later exit 43"}, nil)
		exec := f.Exec(after, "e", "await go exit 44", nil)
		stock := f.Run(harness.Container{ID: "stock", Runtime: harness.StockRuntime, Steps: "await later exit 45"}, nil)
		c := f.Controller(harness.ControllerPath(), "-steady", "-keep", "during", "after/e", "after", "stock")

		f.Restart(stop)
		f.Down(stop)
		end(f, "go", during, exec)
		f.Up()
		requireNext(f, c, during, 42)
		requireNext(f, c, exec, 44)
		f.Restart(stop)
		f.Must(f.Trigger("later"))
		requireNext(f, c, after, 43)
		requireNext(f, c, stock, 45)
	})
}

func TestSteadyReportsAnExitThatTheStockShimLost(t *testing.T) {
	f := newNode(t)
	task := f.Run(harness.Container{ID: "job", Runtime: harness.StockRuntime, Steps: "await go exit 42"}, nil)
	c := f.Controller(harness.ControllerPath(), "-steady", "-keep", "job")
	f.Must(c.Process().Signal(syscall.SIGSTOP))
	f.Down(syscall.SIGKILL)
	end(f, "go", task)
	f.Eventually("the shim reaps it", func() bool {
		_, exists := f.Process(int(task.Pid()))
		return !exists
	})
	f.Up()
	f.Must(c.Process().Signal(syscall.SIGCONT))
	_, err := c.Next()
	assert.ErrorContains(t, err, "not found")
}

func TestSteadyNeverAnswersWithALaterRun(t *testing.T) {
	f := newNode(t)
	task := f.Run(harness.Container{ID: "job", Steps: "await go exit 42"}, nil)
	host := f.Run(harness.Container{ID: "host", Steps: "pause"}, nil)
	exec := f.Exec(host, "e", "await go exit 42", nil)
	c := f.Controller(harness.ControllerPath(), "-steady", "-keep", "job", "host/e")
	f.AwaitOnlyWaits(2)

	// The controller sleeps through the restart, and through what another client then does.
	f.Must(c.Process().Signal(syscall.SIGSTOP))
	f.Down(syscall.SIGKILL)
	end(f, "go", task, exec)
	f.Up()
	f.Wait(runAgain(f, task))
	f.Wait(exec)
	f.Delete(exec)
	f.Wait(f.Exec(host, "e", "exit 7", nil))
	f.Must(c.Process().Signal(syscall.SIGCONT))

	for range 2 {
		_, err := c.Next()
		assert.ErrorContains(t, err, "a later process has its ID")
	}
}

func TestSteadyEndsWhenTheShimIsLost(t *testing.T) {
	f := newNode(t)
	f.Run(harness.Container{ID: "job", Steps: "pause"}, nil)
	c := f.Controller(harness.ControllerPath(), "-ignore-cancel", "-keep", "job")
	keeper, err := f.KeeperPid("job")
	f.Must(err)
	f.Must(f.Signal(keeper, syscall.SIGKILL))
	_, err = c.Next()
	assert.ErrorContains(t, err, "not found")
}
