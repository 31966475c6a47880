package integration

import (
	"fmt"
	"syscall"
	"testing"

	containerd "github.com/containerd/containerd/v2/client"
	"github.com/containerd/errdefs"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sandboxshim/sandboxshim/integration/internal/harness"
	"github.com/sandboxshim/sandboxshim/ledger"
)

// lastPid belongs to the pid namespace of whoever uses it, so only commands in the node may.
const lastPid = "/proc/sys/kernel/ns_last_pid"

// A bystander is a process outside any container that has taken a pid over.
type bystander struct {
	f   *harness.Fixture
	pid int
}

func newBystander(f *harness.Fixture, pid int) bystander {
	f.T.Helper()
	// A process that got another pid, because a new thread came first, ends at once.
	script := fmt.Sprintf(`last=$(cat %[1]s); echo %[2]d >%[1]s
sh -c '[ $$ = %[3]d ] && exec sleep 3600' >/dev/null 2>&1 &
echo $!; echo $last >%[1]s`, lastPid, pid-1, pid)
	f.Eventually("a bystander gets the pid", func() bool { return f.Output("sh", "-c", script) == fmt.Sprintln(pid) })
	return bystander{f, pid}
}

// requireUnharmed ends the bystander, which any earlier signal would have done.
func (b bystander) requireUnharmed() {
	b.f.T.Helper()
	b.f.Eventually("the bystander sleeps", func() bool {
		p, _ := b.f.Process(b.pid)
		return p.Name == "sleep" && p.State == 'S'
	})
	b.f.Must(b.f.Signal(b.pid, syscall.SIGKILL))
}

func TestNoSignalReachesAPidsNextOwner(t *testing.T) {
	f := parallelNode(t, harness.Options{})
	task := f.Run(harness.Container{ID: "gone", Steps: "await go exit 42", Spec: sharedPids}, nil)
	exec := f.Exec(task, "exec", "await exec exit 43", nil)

	// The server learns of the exit only when the pid has a new owner.
	allow := banServer(f)
	endNow(f, "exec", exec)
	first := newBystander(f, int(exec.Pid()))
	killed := inBackground(func() error { return exec.Kill(f.Ctx, syscall.SIGKILL) })
	allow()
	require.ErrorIs(t, killed(), errdefs.ErrNotFound)

	endNow(f, "go", task)
	// A busy server could start a thread that took the pid.
	f.AwaitEvent(topicExit, "gone", "")
	awaitIdle(f)
	second := newBystander(f, int(task.Pid()))
	crashServer(f)
	f.Restart(syscall.SIGKILL)
	require.ErrorIs(t, task.Kill(f.Ctx, syscall.SIGKILL), errdefs.ErrNotFound)
	if err := task.Kill(f.Ctx, syscall.SIGKILL, containerd.WithKillAll); err != nil {
		require.ErrorIs(t, err, errdefs.ErrNotFound)
	}
	processes, err := task.Pids(f.Ctx)
	f.Must(err)
	assert.Empty(t, processes)
	requireExecStopped(f, task, exec, 43)
	requireExit(f, task, 42)
	first.requireUnharmed()
	second.requireUnharmed()
}

func TestCleanUpAfterAKeeperSparesAPidsNextOwner(t *testing.T) {
	f := parallelNode(t, harness.Options{})
	task := f.Run(harness.Container{ID: "unseen", Steps: "await go exit 42"}, nil)
	keeper, server := keeperPid(f, "unseen"), serverPid(f)
	f.Down(syscall.SIGKILL)
	allow := banServer(f)
	f.Must(f.Signal(keeper, syscall.SIGKILL))
	awaitReaped(f, keeper)
	endNow(f, "go", task)
	allow()
	var heirs []bystander
	for _, pid := range []int{int(task.Pid()), keeper, server} {
		awaitReaped(f, pid)
		heirs = append(heirs, newBystander(f, pid))
	}

	f.Up()
	requireNoTrace(f, "unseen")
	record := f.Record("unseen")
	assert.Equal(t, ledger.SourceShimLost, record.Source)
	assert.Equal(t, new(uint32(137)), record.ExitCode, "nobody saw the exit")
	assert.NotZero(t, record.ExitedAt)
	requireHealthy(f, "later")
	for _, heir := range heirs {
		heir.requireUnharmed()
	}
}

func TestExitGoesToThePidsRightOwner(t *testing.T) {
	f := parallelNode(t, harness.Options{})
	task := f.Run(harness.Container{ID: "host", Steps: "pause"}, nil)

	// The runtime's threads take a varying number of pids first, so it takes some tries.
	for try := range 200 {
		run := func(id, steps string) containerd.Process {
			f.Output("sh", "-c", fmt.Sprintf("echo %d >%s", 2000+100*try, lastPid))
			return f.Exec(task, fmt.Sprint(id, try), steps, nil)
		}
		earlier := run("earlier", "exit 11")
		earlierExit := requireExecStopped(f, task, earlier, 11)
		later := run("later", "pause")
		if later.Pid() != earlier.Pid() {
			f.Must(errorOf(later.Delete(f.Ctx, containerd.WithProcessKill)))
			continue
		}

		crashServer(f)
		require.ErrorIs(t, earlier.Kill(f.Ctx, syscall.SIGKILL), errdefs.ErrNotFound)
		beginWait(f, later).requirePending()
		assert.Equal(t, containerd.Running, f.Status(later).Status)
		f.Must(later.Kill(f.Ctx, syscall.SIGTERM))
		requireExecExit(f, task, later, 143)
		assert.Equal(t, earlierExit, requireExecExit(f, task, earlier, 11))
		return
	}
	t.Fatal("no two execs got the same pid")
}
