package integration

import (
	"context"
	"strings"
	"syscall"
	"testing"
	"time"

	taskapi "github.com/containerd/containerd/api/runtime/task/v3"
	containerd "github.com/containerd/containerd/v2/client"
	"github.com/containerd/containerd/v2/pkg/cio"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc/codes"

	"github.com/sandboxshim/sandboxshim/integration/internal/harness"
)

const (
	alwaysCrash = "crash-always"
	alwaysPanic = "panic-always"
)

// holdInnocents is a runtime wrapper that keeps a Create and a Start pending, each after the runtime has done its work.
var holdInnocents = `case $verb:$id in create:creating | start:starting)
	"$runtime" "$@" || exit; echo >>"$shared/held"; ` + awaitShared("release") + `; exit
esac`

// beginInnocents leaves a Create, a Start and a Wait pending in pods of their own.
// Its result lets them finish, and requires that none was blamed for what happened meanwhile.
func beginInnocents(f *harness.Fixture) (finish func()) {
	f.T.Helper()
	running := f.Run(harness.Container{ID: "running", Steps: "await innocents exit 1"}, nil)
	waiting := beginWait(f, running)
	starting := f.Create(harness.Container{ID: "starting", Steps: "await innocents exit 2"}, nil)
	started := inBackground(func() error { return starting.Start(f.Ctx) })
	container, err := f.NewContainer(f.Ctx, harness.Container{ID: "creating", Steps: "await innocents exit 3"})
	f.Must(err)
	var creating containerd.Task
	created := inBackground(func() (err error) {
		creating, err = container.NewTask(f.Ctx, cio.NullIO)
		return err
	})
	f.Eventually("both calls are held", func() bool { return f.Marks("held") == 2 })

	return func() {
		f.T.Helper()
		f.Must(f.Trigger("release"))
		assert.NoError(f.T, started(), "another pod's Start")
		require.NoError(f.T, created(), "another pod's Create")
		f.Must(creating.Start(f.Ctx))
		requireRunning(f, starting)
		waiting.requirePending()
		f.Must(f.Trigger("innocents"))
		assert.Equal(f.T, requireExit(f, running, 1), waiting.exit())
		requireExit(f, starting, 2)
		requireExit(f, creating, 3)
		assert.Equal(f.T, 2, f.Marks("held"), "calls of the runtime")
	}
}

// timesReached counts how often servers have reached a failpoint, under its plain name or its name for the task "victim".
func timesReached(f *harness.Fixture, point string) int {
	counts := map[string]int{}
	for _, name := range f.Trace() {
		counts[name]++
	}
	return max(counts[point], counts[point+"@victim"])
}

func requireBlamed(f *harness.Fixture, err error) {
	f.T.Helper()
	require.ErrorContains(f.T, err, "the server crashed")
	requireCode(f.T, codes.Aborted, err)
}

// requireFired checks that a failpoint has crashed the server with that pid, or made it panic and go on.
func requireFired(f *harness.Fixture, action string, server int) {
	f.T.Helper()
	if action == alwaysCrash {
		require.False(f.T, f.Alive(server), "the failpoint did not crash the server")
		return
	}
	awaitLog(f, harness.RecoveredPanic)
	require.Equal(f.T, server, serverPid(f), "a panic ended the server")
}

// forEachPoison runs a test with a failpoint action that crashes the server, and with one that panics.
func forEachPoison(t *testing.T, test func(t *testing.T, f *harness.Fixture, action string)) {
	t.Parallel()
	for _, action := range []string{alwaysCrash, alwaysPanic} {
		t.Run(action, func(t *testing.T) {
			f := parallelNode(t, harness.Options{RuntimeWrapper: holdInnocents})
			if action == alwaysPanic {
				f.ExpectPanics()
			}
			test(t, f, action)
		})
	}
}

// A request fails after four crashes of the server, or after one panic.
func TestIsolationOfAPoisonedCommit(t *testing.T) {
	const point = "commit.stdin-closed.before"
	forEachPoison(t, func(t *testing.T, f *harness.Fixture, action string) {
		stdin := newFIFO(f, "stdin")
		task := f.Run(harness.Container{ID: "victim", Steps: "await go exit 42"}, unattended(cio.Config{Stdin: stdin.path}))
		finishInnocents := beginInnocents(f)
		server := serverPid(f)

		f.Must(f.Arm(point, action))
		requireBlamed(f, errorOf(f.Shim("victim").CloseIO(within(f, 30*time.Second), &taskapi.CloseIORequest{ID: "victim", Stdin: true})))
		requireFired(f, action, server)
		finishInnocents()
		// A server watches only what it replays, so the first crash is not held against the request.
		assert.Equal(t, map[string]int{alwaysCrash: 4, alwaysPanic: 1}[action], timesReached(f, point), "tries of the request")

		f.Disarm(point)
		f.Must(task.CloseIO(f.Ctx, containerd.WithStdinCloser))
		endNow(f, "go")
		requireExit(f, task, 42)
	})
}

// A request that crashes every server is undone and fails with Aborted. No other request is blamed.
func TestIsolationOfAPoisonedRequest(t *testing.T) {
	t.Parallel()
	const id = "victim"
	for method, call := range map[string]func(context.Context, *harness.Shim) error{
		"CloseIO": func(ctx context.Context, s *harness.Shim) error {
			return errorOf(s.CloseIO(ctx, &taskapi.CloseIORequest{ID: id, Stdin: true}))
		},
		// The keeper answers State by itself for the processes that it knows.
		"State": func(ctx context.Context, s *harness.Shim) error {
			return errorOf(s.State(ctx, &taskapi.StateRequest{ID: id, ExecID: "unknown"}))
		},
		"Stats": func(ctx context.Context, s *harness.Shim) error {
			return errorOf(s.Stats(ctx, &taskapi.StatsRequest{ID: id}))
		},
		"Kill": func(ctx context.Context, s *harness.Shim) error {
			return errorOf(s.Kill(ctx, &taskapi.KillRequest{ID: id, Signal: uint32(syscall.SIGKILL)}))
		},
		"Start": func(ctx context.Context, s *harness.Shim) error {
			return errorOf(s.Start(ctx, &taskapi.StartRequest{ID: id}))
		},
		"Delete": func(ctx context.Context, s *harness.Shim) error {
			return errorOf(s.Delete(ctx, &taskapi.DeleteRequest{ID: id}))
		},
	} {
		t.Run(method, func(t *testing.T) {
			point := "request." + method + "@" + id
			forEachPoison(t, func(t *testing.T, f *harness.Fixture, action string) {
				// Each of the calls is valid for a task that has not been started.
				task := f.Create(harness.Container{ID: id, Steps: "await go exit 42"}, nil)
				finishInnocents := beginInnocents(f)
				server := serverPid(f)

				f.Must(f.Arm(point, action))
				requireBlamed(f, call(within(f, time.Minute), f.Shim(id)))
				requireFired(f, action, server)
				server = awaitServer(f).Server.Pid
				finishInnocents()
				assert.Equal(t, server, serverPid(f), "the server went on crashing after the request had failed")

				f.Disarm(point)
				f.Must(task.Start(f.Ctx))
				endNow(f, "go")
				requireExit(f, task, 42)
			})
		})
	}
}

// Whatever the caller is told, the runtime has started the container, and it must not be killed on a guess.
func TestIsolationOfAStartPoisonedAfterTheRuntime(t *testing.T) {
	const point = "runtime.start.after@victim"
	forEachPoison(t, func(t *testing.T, f *harness.Fixture, action string) {
		task := f.Create(harness.Container{ID: "victim", Steps: "await go exit 42"}, nil)
		finishInnocents := beginInnocents(f)
		server := serverPid(f)

		f.Must(f.Arm(point, action))
		if _, err := f.Shim("victim").Start(within(f, time.Minute), &taskapi.StartRequest{ID: "victim"}); err != nil {
			requireBlamed(f, err)
		}
		requireFired(f, action, server)
		finishInnocents()

		f.Disarm(point)
		require.True(t, f.Alive(int(task.Pid())), "the container was killed")
		f.Eventually("the task is running", func() bool { return f.Status(task).Status == containerd.Running })
		endNow(f, "go")
		requireExit(f, task, 42)
	})
}

// containerd turns a failed Wait into exit code 255, so this request can never be failed.
func TestIsolationOfAPoisonedWait(t *testing.T) {
	const point = "request.Wait"
	forEachPoison(t, func(t *testing.T, f *harness.Fixture, action string) {
		task := f.Run(harness.Container{ID: "victim", Steps: "await go exit 42"}, nil)
		finishInnocents := beginInnocents(f)
		server, before := serverPid(f), timesReached(f, point)

		f.Must(f.Arm(point+"@victim", action))
		waiting := beginWait(f, task)
		if action == alwaysCrash {
			f.Eventually("the request has crashed three servers", func() bool { return timesReached(f, point) >= before+3 })
		}
		requireFired(f, action, server)
		finishInnocents()
		waiting.requirePending()
		requireRunning(f, task)

		f.Disarm(point + "@victim")
		ended := endNow(f, "go", task)
		exit := waiting.exit()
		ended.check(t, exit.At)
		assert.Equal(t, exit, requireExit(f, task, 42))
	})
}

// Clients get the real exit even if recording it crashes every server.
func TestIsolationOfAPoisonedExit(t *testing.T) {
	const point = "commit.exited.before@victim"
	forEachPoison(t, func(t *testing.T, f *harness.Fixture, action string) {
		task := f.Run(harness.Container{ID: "victim", Steps: "await go exit 42"}, nil)
		waiting := beginWait(f, task)
		finishInnocents := beginInnocents(f)
		server := serverPid(f)

		f.Must(f.Arm(point, action))
		ended := endNow(f, "go", task)
		exit := waiting.exit()
		assert.EqualValues(t, 42, exit.Code)
		ended.check(t, exit.At)
		requireFired(f, action, server)
		finishInnocents()

		f.Disarm(point)
		assert.Equal(t, exit, requireExit(f, task, 42))
	})
}

// Servers that crash for no request's fault are restarted more and more slowly.
func TestIsolationOfACrashLoopWithNoCause(t *testing.T) {
	const (
		point = "event.forward.before"
		// Without pauses a server crashes dozens of times a second. A slow machine only lowers the count.
		window, mostCrashes = 4 * time.Second, 20
	)
	f := parallelNode(t, harness.Options{RuntimeWrapper: holdInnocents})
	task := f.Run(harness.Container{ID: "victim", Steps: "await go exit 42"}, nil)
	finishInnocents := beginInnocents(f)
	for _, id := range []string{"victim", "running"} {
		f.AwaitEvent(topicStart, id, "")
	}
	f.AwaitEvent(topicCreate, "starting", "")
	before := timesReached(f, point)

	f.Must(f.Arm(point, alwaysCrash))
	ended := endNow(f, "go", task)
	f.Eventually("the server crashes again and again", func() bool { return timesReached(f, point) >= before+2 })
	before, began := timesReached(f, point), time.Now()
	time.Sleep(window)
	crashes := timesReached(f, point) - before
	f.Disarm(point)
	assert.LessOrEqual(t, crashes, int(mostCrashes*time.Since(began)/window), "crashes in %v", window)

	ended.check(t, requireExit(f, task, 42).At)
	finishInnocents()
	assert.Equal(t, "create start exit", strings.Join(story(harness.Distinct(eventsOf(f, "victim")))[:3], " "))
}
