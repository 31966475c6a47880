package waiting

import (
	"os/exec"
	"syscall"
	"testing"

	containerd "github.com/containerd/containerd/v2/client"
	"github.com/containerd/containerd/v2/pkg/cio"
	"github.com/stretchr/testify/require"

	"github.com/sandboxshim/sandboxshim/integration/internal/harness"
)

func newNode(t *testing.T) *harness.Fixture {
	t.Parallel()
	return harness.New(t, harness.Options{Config: harness.DebugConfig})
}

func forEachStop(t *testing.T, test func(t *testing.T, f *harness.Fixture, stop syscall.Signal)) {
	t.Parallel()
	for name, stop := range map[string]syscall.Signal{"SIGKILL": syscall.SIGKILL, "SIGTERM": syscall.SIGTERM} {
		t.Run(name, func(t *testing.T) { test(t, newNode(t), stop) })
	}
}

// end lets processes pass "await TRIGGER", and waits until they have ended.
func end(f *harness.Fixture, trigger string, processes ...containerd.Process) {
	f.T.Helper()
	f.Must(f.Trigger(trigger))
	for _, p := range processes {
		f.Must(f.AwaitEnd(f.Ctx, int(p.Pid())))
	}
}

// runAgain replaces a container's task, which has exited, with a new one.
func runAgain(f *harness.Fixture, task containerd.Task) containerd.Task {
	f.T.Helper()
	f.Wait(task)
	f.Delete(task)
	container, err := f.Client.LoadContainer(f.Ctx, task.ID())
	f.Must(err)
	again, err := container.NewTask(f.Ctx, cio.NullIO)
	f.Must(err)
	f.Must(again.Start(f.Ctx))
	return again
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
