package integration

import (
	"context"
	"fmt"
	"os"
	"path/filepath"
	"syscall"
	"testing"
	"time"

	taskapi "github.com/containerd/containerd/api/runtime/task/v3"
	"github.com/containerd/containerd/api/services/tasks/v1"
	containerd "github.com/containerd/containerd/v2/client"
	"github.com/containerd/containerd/v2/pkg/cio"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sandboxshim/sandboxshim/integration/internal/harness"
)

// The deadlines that containerd and CRI give these calls.
const (
	stateDeadline  = 2 * time.Second
	deleteDeadline = 10 * time.Second
)

// tryDelete deletes a task as CRI does, without waiting for its output, and requires an answer within the deadline.
func tryDelete(f *harness.Fixture, id string) (harness.Exit, error) {
	f.T.Helper()
	ctx := within(f, deleteDeadline)
	response, err := f.Client.TaskService().Delete(ctx, &tasks.DeleteTaskRequest{ContainerID: id})
	require.NoError(f.T, ctx.Err(), "Delete took its whole deadline")
	return harness.NewExit(response.GetExitStatus(), response.GetExitedAt().AsTime()), err
}

func requireDeleted(f *harness.Fixture, id string, want harness.Exit) {
	f.T.Helper()
	exit, err := tryDelete(f, id)
	f.Must(err)
	require.Equal(f.T, want, exit)
}

func requirePromptState(f *harness.Fixture, id string) {
	f.T.Helper()
	f.Must(errorOf(f.Shim(id).State(within(f, stateDeadline), &taskapi.StateRequest{ID: id})))
}

// requirePodWorks checks that a task can run from start to end under the keeper of "pod".
func requirePodWorks(f *harness.Fixture, id string) {
	f.T.Helper()
	requireExit(f, f.Run(harness.Container{ID: id, Pod: "pod", Steps: "exit 7"}, nil), 7)
}

// blockedWriter is the steps of a process that is stuck writing, but exits when told to.
var blockedWriter = fmt.Sprint("trap TERM 42 mark writing count 0 ", 256*linesPerMiB)

// State answers at once, Delete succeeds and other pods work, whichever reader, logger or log file stalls or fails.
func TestStalledOutputHoldsNothingUp(t *testing.T) {
	t.Parallel()
	for name, stdio := range map[string]func(*harness.Fixture) cio.Creator{
		"reader that stalls": func(f *harness.Fixture) cio.Creator {
			stdout := newFIFO(f, "stdout")
			stdout.reader()
			return stdout.asStdout()
		},
		"reader that never comes": func(f *harness.Fixture) cio.Creator { return newFIFO(f, "stdout").asStdout() },
		"logger that stalls":      func(f *harness.Fixture) cio.Creator { return logger(f, "logger", "exec sleep 3600 5>&-") },
		"logger that stalls and ignores SIGTERM": func(f *harness.Fixture) cio.Creator {
			return logger(f, "logger", "trap '' TERM; exec sleep 3600 5>&-")
		},
		"logger that always fails": func(f *harness.Fixture) cio.Creator { return logger(f, "logger", "exit 1") },
		"log file on a full disk": func(f *harness.Fixture) cio.Creator {
			dir := filepath.Join(f.Dir, "logs")
			f.Must(f.Mount("tmpfs", dir, "tmpfs", 0, "size=64k"))
			return cio.LogFile(dir + "/log")
		},
	} {
		t.Run(name, func(t *testing.T) {
			f := parallelNode(t, harness.Options{Settings: `spool_limit = "1MiB"`})
			task := f.Run(harness.Container{ID: "stuck", Pod: "pod", Steps: blockedWriter}, stdio(f))
			f.AwaitMark("writing")
			requirePodWorks(f, "neighbour")
			requirePromptState(f, "stuck")
			requireRunning(f, task)

			f.Must(task.Kill(f.Ctx, syscall.SIGTERM))
			requireDeleted(f, "stuck", requireStopped(f, task, 42))
		})
	}
}

func TestLoggerThatQuitsIsStartedAgain(t *testing.T) {
	f := parallelNode(t, harness.Options{})
	stdio := logger(f, "logger", `exec 5>&-; echo >>"$shared/started"
[ -e "$shared/log" ] || exec dd bs=16 count=10 <&3 >"$shared/log"
trap '' TERM; exec cat <&3 >>"$shared/log"`)
	task := f.Run(harness.Container{ID: "logged", Steps: fmt.Sprintf("count 0 %d await go", linesPerMiB)}, stdio)
	f.Eventually("the log is whole", func() bool { return len(sharedFile(f, "log")) >= 1<<20 })
	endNow(f, "go")
	requireExit(f, task, 0)
	requireNumbered(f, []byte(sharedFile(f, "log")), linesPerMiB)
	assert.Equal(t, 2, f.Marks("started"))
}

func TestLoggerThatIsNeverReadyFailsCreate(t *testing.T) {
	f := parallelNode(t, harness.Options{})
	f.Run(harness.Container{ID: "first", Pod: "pod", Steps: "pause"}, nil)
	container, err := f.NewContainer(f.Ctx, harness.Container{ID: "unready", Pod: "pod"})
	f.Must(err)
	stdio := logger(f, "logger", `echo $$ >"$shared/pid"; echo >>"$shared/started"; exec sleep 3600`)
	created := inBackground(func() error { return errorOf(container.NewTask(within(f, 5*time.Second), stdio)) })
	f.AwaitMark("started")
	requirePodWorks(f, "neighbour")

	require.Error(t, created())
	f.Must(f.AwaitEnd(f.Ctx, sharedPid(f, "pid")))
	requireNoTrace(f, "unready")
}

func sharedPid(f *harness.Fixture, name string) (pid int) {
	f.T.Helper()
	f.Must(errorOf(fmt.Sscan(sharedFile(f, name), &pid)))
	return pid
}

func TestLogFileResumesWhenItsDiskHasRoom(t *testing.T) {
	f := parallelNode(t, harness.Options{})
	dir := filepath.Join(f.Dir, "logs")
	f.Must(f.Mount("tmpfs", dir, "tmpfs", 0, "size=256k"))
	task := f.Run(harness.Container{ID: "filed", Steps: fmt.Sprint("count 0 ", 2*linesPerMiB)}, cio.LogFile(dir+"/log"))
	f.Eventually("the disk fills", func() bool { return freeBlocks(f, dir) == 0 })
	requireRunning(f, task)

	f.Must(f.Mount("", dir, "", syscall.MS_REMOUNT, "size=8m"))
	requireExit(f, task, 0)
	log, err := os.ReadFile(f.HostPath(dir + "/log"))
	f.Must(err)
	requireNumbered(f, log, 2*linesPerMiB)
}

// sabotageRuntime makes the runtime run a script in place of one verb, for the task "victim".
func sabotageRuntime(f *harness.Fixture, verb, script string) (repair func()) {
	f.T.Helper()
	f.Must(f.WrapRuntime(fmt.Sprintf(`case "$verb $* " in "%[1]s "*" victim "* | "%[1]s "*" victim-too "*)
echo $$ >"$shared/pid"; echo >>"$shared/sabotaged"; %[2]s
esac`, verb, script)))
	return func() { f.Must(f.WrapRuntime("")) }
}

// runtimeLogs returns the commands with which a runtime wrapper logs a line, where runc would.
func runtimeLogs(line string) string {
	return `log= previous=; for argument; do [ "$previous" != --log ] || log=$argument; previous=$argument; done; ` +
		`if [ -z "$log" ]; then echo '` + line + `' >&2; else echo '` + line + `' >>"$log"; fi`
}

// runtimeFaults are what a runtime can do wrong, and what the caller must then be told.
var runtimeFaults = map[string]struct{ script, message string }{
	"stalls":    {"exec sleep 3600", ""},
	"fails":     {runtimeLogs(`{"level":"error","msg":"out of luck"}`) + "; exit 1", "failed: out of luck"},
	"is killed": {"kill -KILL $$", "OCI runtime"},
}

// A stalled runtime is killed at the caller's deadline. State answers meanwhile, and other tasks do not notice.
func TestFaultyRuntimeHoldsUpOnlyItsCall(t *testing.T) {
	t.Parallel()
	for name, fault := range runtimeFaults {
		t.Run(name, func(t *testing.T) {
			f := parallelNode(t, harness.Options{})
			f.Run(harness.Container{ID: "first", Pod: "pod", Steps: "pause"}, nil)
			// failOnce makes a call with the fault, and then without it.
			failOnce := func(verb string, call func(context.Context) error, meanwhile func()) {
				t.Helper()
				repair, before := sabotageRuntime(f, verb, fault.script), f.Marks("sabotaged")
				ctx := f.Ctx
				if name == "stalls" {
					ctx = within(f, 4*time.Second)
				}
				done := inBackground(func() error { return call(ctx) })
				f.Eventually("the runtime is called", func() bool { return f.Marks("sabotaged") > before })
				meanwhile()
				require.ErrorContains(t, done(), fault.message, verb)
				f.Must(f.AwaitEnd(f.Ctx, sharedPid(f, "pid")))
				repair()
			}
			promptState := func() { requirePromptState(f, "victim") }

			container, err := f.NewContainer(f.Ctx, harness.Container{ID: "victim", Pod: "pod", Steps: "await go exit 42"})
			f.Must(err)
			refused := container
			if name == "stalls" {
				// containerd is still removing the bundle when the caller has timed out, and would take the next one.
				refused, err = f.NewContainer(f.Ctx, harness.Container{ID: "victim-too", Pod: "pod", Steps: "pause"})
				f.Must(err)
			}
			failOnce("create", func(ctx context.Context) error { return errorOf(refused.NewTask(ctx, cio.NullIO)) },
				func() { requirePodWorks(f, "neighbour") })
			requireNoTrace(f, refused.ID())
			f.Eventually("the record is discarded", func() bool {
				records, err := f.Records(refused.ID())
				return err == nil && len(records) == 0
			})
			task, err := container.NewTask(f.Ctx, cio.NullIO)
			f.Must(err)

			failOnce("start", task.Start, promptState)
			f.Must(task.Start(f.Ctx))
			failOnce("pause", task.Pause, promptState)
			f.Eventually("the pause is undone", func() bool { return f.Status(task).Status == containerd.Running })
			exec, err := task.Exec(f.Ctx, "exec", harness.ProcessSpec("pause"), cio.NullIO)
			f.Must(err)
			failOnce("exec", exec.Start, promptState)
			f.Wait(exec)
			requireRunning(f, task)
			endNow(f, "go")
			requireExit(f, task, 42)
		})
	}
}

func TestDeleteCanBeRetriedAfterARuntimeFault(t *testing.T) {
	t.Parallel()
	for name, fault := range runtimeFaults {
		t.Run(name, func(t *testing.T) {
			f := parallelNode(t, harness.Options{})
			task := f.Run(harness.Container{ID: "victim", Steps: "exit 42"}, nil)
			exit := f.Wait(task)
			repair := sabotageRuntime(f, "delete", fault.script)
			_, err := tryDelete(f, "victim")
			require.ErrorContains(t, err, fault.message)

			assert.Equal(t, exit, requireStopped(f, task, 42))
			repair()
			requireDeleted(f, "victim", exit)
			f.AwaitEvent(topicDelete, "victim", "")
			assert.Equal(t, []string{"create", "start", "exit", "delete"}, story(eventsOf(f, "victim")))
		})
	}
}

func TestStalledExecDelaysNeitherKillNorExit(t *testing.T) {
	f := parallelNode(t, harness.Options{})
	task := f.Run(harness.Container{ID: "victim", Steps: "pause"}, nil)
	exec, err := task.Exec(f.Ctx, "exec", harness.ProcessSpec("pause"), cio.NullIO)
	f.Must(err)
	repair := sabotageRuntime(f, "exec", "exec sleep 3600")
	// No deadline will end this call.
	started := inBackground(func() error { return exec.Start(context.WithoutCancel(f.Ctx)) })
	f.AwaitMark("sabotaged")
	repair()

	f.Must(task.Kill(within(f, deleteDeadline), syscall.SIGKILL))
	requireDeleted(f, "victim", requireStopped(f, task, 137))
	require.Error(t, started())
}

func TestStartWhileAnExitIsBeingRecorded(t *testing.T) {
	f := parallelNode(t, harness.Options{})
	task := f.Create(harness.Container{ID: "victim", Steps: "mark ran", Spec: sharedPids}, nil)
	// The exit is announced only when the rest of the container has been killed.
	repair := sabotageRuntime(f, "kill", awaitShared("release"))
	f.Must(f.Signal(int(task.Pid()), syscall.SIGKILL))
	f.AwaitMark("sabotaged")
	repair()

	require.Error(t, task.Start(f.Ctx))
	f.Must(f.Trigger("release"))
	requireExit(f, task, 137)
	assert.Zero(t, f.Marks("ran"))
	f.AwaitEvent(topicDelete, "victim", "")
	assert.Equal(t, []string{"create", "exit", "delete"}, story(eventsOf(f, "victim")))
}

// The runtime knows a container only by its ID, so a command that outlived its server could kill the wrong one.
func TestStalledKillOfACrashedServerSparesTheNextContainer(t *testing.T) {
	f := parallelNode(t, harness.Options{})
	// The pod keeps its keeper, whose end would take the command with it.
	f.Run(harness.Container{ID: "pod", Pod: "pod", Steps: "pause"}, nil)
	repair := sabotageRuntime(f, "kill", awaitShared("release"))
	first := f.Run(harness.Container{ID: "victim", Pod: "pod", Steps: "await go exit 42", Spec: sharedPids}, nil)
	f.Must(f.Trigger("go"))
	f.AwaitMark("sabotaged")
	stalled := sharedPid(f, "pid")
	repair()
	crashServer(f)
	requireExit(f, first, 42)

	container, err := f.Client.LoadContainer(f.Ctx, "victim")
	f.Must(err)
	second, err := container.NewTask(f.Ctx, cio.NullIO)
	f.Must(err)
	f.Must(f.Trigger("release"))
	f.Must(f.AwaitEnd(f.Ctx, stalled))
	f.Must(second.Start(f.Ctx))
	requireExit(f, second, 42)
}

// The next Resume succeeds.
func TestResumeThatThawsAndThenStalls(t *testing.T) {
	f := parallelNode(t, harness.Options{})
	task := f.Run(harness.Container{ID: "victim", Steps: "await go exit 42"}, nil)
	f.Must(task.Pause(f.Ctx))
	repair := sabotageRuntime(f, "resume", `"$runtime" "$@"; echo >>"$shared/thawed"; exec sleep 3600`)
	resumed := inBackground(func() error { return task.Resume(within(f, 4*time.Second)) })
	f.AwaitMark("thawed")
	repair()
	require.Error(t, resumed())

	f.Must(task.Resume(f.Ctx))
	requireRunning(f, task)
	endNow(f, "go")
	requireExit(f, task, 42)
}
