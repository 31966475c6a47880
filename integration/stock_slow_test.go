package integration

import (
	"syscall"
	"testing"
	"time"

	"github.com/containerd/containerd/api/services/tasks/v1"
	containerd "github.com/containerd/containerd/v2/client"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sandboxshim/sandboxshim/integration/internal/harness"
	"github.com/sandboxshim/sandboxshim/internal/server/timeouts"
)

// slowFirstDelete is a runtime wrapper that counts deletes, and runs a script before the first, as a poststop hook would delay it.
func slowFirstDelete(script string) string {
	return `if [ "$verb" = delete ]; then
	echo >>"$shared/deletes"
	[ -e "$shared/pid" ] || { echo $$ >"$shared/pid"; ` + script + `; echo >>"$shared/finished"; }
fi`
}

func TestStockSlowDeleteGetsTheWholeDeadline(t *testing.T) {
	f := parallelNode(t, harness.Options{RuntimeWrapper: slowFirstDelete("sleep 6")})
	ended := requireToldExit(f, f.Run(harness.Container{ID: "slow", Steps: "exit 42"}, nil), 42)
	assert.Equal(t, 1, f.Marks("finished"), "the runtime was not left to finish")
	awaitRecorded(f, ended)
}

func TestStockRetryJoinsASlowDelete(t *testing.T) {
	t.Parallel()
	for name, retryWaits := range map[string]bool{"it ends during a retry": true, "it ends between two tries": false} {
		t.Run(name, func(t *testing.T) {
			f := parallelNode(t, harness.Options{RuntimeWrapper: slowFirstDelete(awaitShared("release"))})
			task := f.Run(harness.Container{ID: "slow", Steps: "exit 42"}, nil)
			exit := f.Wait(task)
			request := &tasks.DeleteTaskRequest{ContainerID: "slow"}
			// The shim kills the runtime after 1.5 times the first try's limit, so both tries must end before that.
			for _, limit := range []time.Duration{deleteDeadline, time.Second} {
				require.Error(t, errorOf(f.Client.TaskService().Delete(within(f, limit), request)), "Delete did not wait for the runtime")
				f.AwaitMark("pid")
				assert.Equal(t, exit, requireStopped(f, task, 42))
				require.True(t, f.Alive(sharedPid(f, "pid")), "the runtime was killed")
			}

			var response *tasks.DeleteResponse
			retry := func() (err error) {
				response, err = f.Client.TaskService().Delete(f.Ctx, request)
				return err
			}
			if retryWaits {
				retry = inBackground(retry)
				// A round trip lets the call get ahead of the release.
				f.Status(task)
			}
			f.Must(f.Trigger("release"))
			f.Must(f.AwaitEnd(f.Ctx, sharedPid(f, "pid")))
			f.Must(retry())
			assert.Equal(t, exit, harness.NewExit(response.ExitStatus, response.ExitedAt.AsTime()))
			assert.Equal(t, []string{"create", "start", "exit", "delete"}, eventHistory(f, "slow"))
			assert.Equal(t, 1, f.Marks("finished"))
			assert.Equal(t, 1, f.Marks("deletes"), "calls of the runtime")
			awaitRecorded(f, endedTask{task, exit})
		})
	}
}

// slowPoststart is a runtime wrapper whose start returns long after the container has started, as with a slow poststart hook.
var slowPoststart = `[ "$verb" = start ] && {
	"$runtime" "$@" || exit; echo >>"$shared/started"; ` + awaitShared("return") + `; echo >>"$shared/returned"; exit
}`

// hookTime is longer than the 10 s that other requests get after containerd has gone away.
const hookTime = 12 * time.Second

// A container that runs lives on and its start is announced, even if the caller gives up or containerd restarts before the
// runtime returns.
func TestStockSlowStart(t *testing.T) {
	t.Parallel()
	begin := func(t *testing.T) (*harness.Fixture, containerd.Task) {
		f := parallelNode(t, harness.Options{RuntimeWrapper: slowPoststart})
		return f, f.Create(harness.Container{ID: "slow", Steps: "await go exit 0"}, nil)
	}
	// requireLives lets the runtime return to a caller that has gone, and requires that the task runs as any other.
	requireLives := func(f *harness.Fixture, task containerd.Task) {
		f.T.Helper()
		time.Sleep(hookTime)
		require.True(f.T, f.Alive(int(task.Pid())), "the container was killed")
		f.Must(f.Trigger("return"))
		f.AwaitEvent(topicStart, "slow", "")
		f.AwaitMark("returned") // the runtime is left to finish
		requireRunning(f, task)
		endNow(f, "go")
		requireStartedAndEnded(f, task)
	}

	t.Run("the job exits meanwhile", func(t *testing.T) {
		f, task := begin(t)
		started := inBackground(func() error { return task.Start(f.Ctx) })
		f.AwaitMark("started")
		ended := endNow(f, "go", task)
		time.Sleep(hookTime)
		f.Must(f.Trigger("return"))
		require.NoError(t, started())
		assert.Equal(t, 1, f.Marks("returned"), "the runtime was not left to finish")
		exit := requireStartedAndEnded(f, task)
		// The stock shim stamps an exit when it gets round to it.
		if hasLedger() {
			ended.check(t, exit.At)
		}
	})
	t.Run("containerd restarts meanwhile", func(t *testing.T) {
		f, task := begin(t)
		started := inBackground(func() error { return task.Start(f.Ctx) })
		f.AwaitMark("started")
		f.AwaitEvent(topicCreate, "slow", "")
		f.Restart(syscall.SIGKILL)
		require.Error(t, started())
		requireLives(f, task)
	})
	t.Run("the deadline passes meanwhile", func(t *testing.T) {
		f, task := begin(t)
		require.Error(t, task.Start(within(f, 4*time.Second)))
		f.AwaitMark("started")
		requireLives(f, task)
	})
}

// The stock shim tells of such a start when the hook returns. Ours tells at once, and so has to wait for subscribers.
func TestStartThatARestartCutsOffIsHeldForSubscribers(t *testing.T) {
	slowState := `[ "$verb" = state ] && { ` + awaitShared("answer") + `; }`
	f := parallelNode(t, harness.Options{RuntimeWrapper: slowState + "\n" + slowPoststart})
	task := f.Create(harness.Container{ID: "slow", Steps: "pause"}, nil)
	started := inBackground(func() error { return task.Start(f.Ctx) })
	f.AwaitMark("started")
	f.AwaitEvent(topicCreate, "slow", "")
	f.Restart(syscall.SIGKILL)
	require.Error(t, started())
	returned := stat(f, f.HostPath(f.Address()+".ttrpc")).ModTime()

	f.Must(f.Trigger("answer"))
	f.AwaitEvent(topicStart, "slow", "")
	assert.GreaterOrEqual(t, time.Since(returned), timeouts.Subscribers)
	f.Must(f.Trigger("return"))
}

// requireStartedAndEnded requires that the events and the ledger know that a task ran and exited 0.
func requireStartedAndEnded(f *harness.Fixture, task containerd.Task) harness.Exit {
	f.T.Helper()
	ended := requireToldExit(f, task, 0)
	f.AwaitEvent(topicDelete, task.ID(), "")
	assert.Equal(f.T, []string{"create", "start", "exit", "delete"}, story(harness.Distinct(f.Events.Of(task.ID()))))
	awaitRecorded(f, ended)
	if hasLedger() {
		record := f.Record(task.ID())
		assert.WithinRange(f.T, record.StartedAt, record.CreatedAt, record.ExitedAt)
	}
	return ended.exit
}
