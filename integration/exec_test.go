package integration

import (
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	containerd "github.com/containerd/containerd/v2/client"
	"github.com/containerd/containerd/v2/pkg/cio"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"

	"github.com/sandboxshim/sandboxshim/integration/internal/harness"
)

func TestExecHasItsOwnStreamsAndExit(t *testing.T) {
	f := parallelNode(t, harness.Options{})
	var taskOut, stdout, stderr harness.Buffer
	task := f.Run(harness.Container{ID: "host", Steps: "pause"}, f.Streams(nil, &taskOut, &taskOut))
	spec := harness.ProcessSpec("env GREETING warn oops exit 17")
	spec.Env = []string{"GREETING=hello"}
	exec, err := task.Exec(f.Ctx, "exec", spec, f.Streams(nil, &stdout, &stderr))
	f.Must(err)
	assert.Equal(t, containerd.Created, f.Status(exec).Status)
	f.Must(exec.Start(f.Ctx))

	requireExecExit(f, task, exec, 17)
	assert.Equal(t, "hello\n", stdout.String())
	assert.Equal(t, "oops\n", stderr.String())
	assert.Empty(t, taskOut.String())
	assert.False(t, f.Record("host").Ended())

	again := f.Exec(task, "exec", "await go exit 18", nil)
	beginWait(f, again).requirePending()
	endNow(f, "go")
	requireExecExit(f, task, again, 18)
}

// A small spec waits for its Start in the keeper, and a large one in a file.
func TestExecKeepsItsSpecWhileTheServerAndTheRuntimeChange(t *testing.T) {
	t.Parallel()
	for _, size := range []int{10, 100_000} {
		t.Run(fmt.Sprint(size), func(t *testing.T) {
			elsewhere := t.TempDir()
			f := parallelNode(t, harness.Options{Path: []string{elsewhere}})
			task := f.Run(harness.Container{ID: "host", Steps: "pause"}, nil)
			var stdout harness.Buffer
			spec, value := harness.ProcessSpec("env VALUE exit 17"), `"é<\`+strings.Repeat("x", size)
			spec.Env = []string{"VALUE=" + value}
			exec, err := task.Exec(f.Ctx, "exec", spec, f.Streams(nil, &stdout, &stdout))
			f.Must(err)
			if hasLedger() {
				crashServer(f)
			}
			f.Must(os.Rename(filepath.Join(f.BinDir(), "runc"), filepath.Join(elsewhere, "runc")))

			f.Must(exec.Start(f.Ctx))
			requireExecExit(f, task, exec, 17)
			assert.Equal(t, value+"\n", stdout.String())
			specs, _ := filepath.Glob(f.HostPath(f.Bundle("host")) + "/sandbox-shim/[0-9]*.json")
			assert.Empty(t, specs)
		})
	}
}

func TestExecBeforeTheTaskStarts(t *testing.T) {
	f := parallelNode(t, harness.Options{})
	task := f.Create(harness.Container{ID: "created", Steps: "exit 1"}, nil)
	requireExecExit(f, task, f.Exec(task, "early", "exit 2", nil), 2)
	f.Must(task.Start(f.Ctx))
	requireExit(f, task, 1)
}

func TestFailedExecStartReleasesWait(t *testing.T) {
	f := parallelNode(t, harness.Options{})
	task := f.Run(harness.Container{ID: "host", Steps: "pause"}, nil)
	spec := harness.ProcessSpec("")
	spec.Args = []string{"/no-such-program"}
	exec, err := task.Exec(f.Ctx, "doomed", spec, f.Streams(nil, &harness.Buffer{}, &harness.Buffer{}))
	f.Must(err)
	waiting := beginWait(f, exec)

	err = exec.Start(f.Ctx)
	require.ErrorContains(t, err, "OCI runtime exec failed: ")
	require.ErrorContains(t, err, "/no-such-program")
	exit := waiting.exit()
	assert.NotZero(t, exit.Code)
	assert.WithinDuration(t, time.Now(), exit.At, harness.Patience())
	f.Delete(exec)
	requireRunning(f, task)
	assert.NotContains(t, story(eventsOf(f, "host")), "exit doomed")
}

// An exec that exits at once keeps its code and output, and its events come in order.
func TestInstantExecs(t *testing.T) {
	f := parallelNode(t, harness.Options{})
	task := f.Run(harness.Container{ID: "host", Steps: "pause"}, nil)
	const count = 64
	var group errgroup.Group
	group.SetLimit(8)
	for i := range count {
		group.Go(func() error {
			var out harness.Buffer
			exec, err := task.Exec(f.Ctx, fmt.Sprint("e", i), harness.ProcessSpec(fmt.Sprintf("print %d exit %[1]d", i)), f.Streams(nil, &out, nil))
			if err != nil {
				return err
			}
			if err := exec.Start(f.Ctx); err != nil {
				return err
			}
			exit, err := harness.Wait(f.Ctx, exec)
			if err != nil {
				return err
			}
			assert.EqualValues(t, i, exit.Code)
			exec.IO().Wait()
			assert.Equal(t, fmt.Sprint(i), out.String())
			return errorOf(exec.Delete(f.Ctx))
		})
	}
	f.Must(group.Wait())
	f.Must(task.Kill(f.Ctx, syscall.SIGKILL))
	requireExit(f, task, 137)

	told := eventsOf(f, "host")
	for i := range count {
		id := fmt.Sprint("e", i)
		own := slices.DeleteFunc(slices.Clone(told), func(e harness.Event) bool { return e.ExecID != id })
		require.Equal(t, []string{"exec-added " + id, "exec-started " + id, "exit " + id}, story(own))
	}
}

func TestInitExitFollowsExecsThatAreStillStarting(t *testing.T) {
	f := parallelNode(t, harness.Options{})
	task := f.Run(harness.Container{ID: "host", Steps: "await go exit 5"}, nil)
	exec, err := task.Exec(f.Ctx, "slow", harness.ProcessSpec("mark up pause"), cio.NullIO)
	f.Must(err)
	// The exec runs, but the shim does not know until the runtime returns.
	f.Must(f.WrapRuntime(`[ "$verb" = exec ] && { "$runtime" "$@" || exit; ` + awaitShared("return") + `; exit; }`))
	started := inBackground(func() error { return exec.Start(f.Ctx) })
	f.AwaitMark("up")
	f.Must(f.Trigger("go"))
	f.Eventually("init is on its way out", func() bool {
		p, _ := f.Process(int(task.Pid()))
		return len(p.Args) == 0
	})
	f.Must(f.Trigger("return"))

	f.Must(started())
	requireExecStopped(f, task, exec, 137)
	requireExit(f, task, 5)
	assert.Equal(t, []string{"create", "start", "exec-added slow", "exec-started slow", "exit slow", "exit", "delete"}, story(eventsOf(f, "host")))
}

// awaitShared is a shell command that waits for a trigger.
func awaitShared(name string) string {
	return `until [ -e "$shared/` + name + `" ]; do sleep 0.05; done`
}

// Wait returns at the exec's exit. Delete gives the child 10 s, as the stock shim does, and then ends the output.
func TestExecChildThatKeepsStdout(t *testing.T) {
	f := parallelNode(t, harness.Options{})
	task := f.Run(harness.Container{ID: "host", Steps: "pause"}, nil)
	stdout := newFIFO(f, "stdout")
	reader := stdout.reader()
	spec := harness.ProcessSpec("echo parent")
	spec.Args = append(spec.Args, "background", "await go echo child mark wrote pause", "exit", "3")
	exec, err := task.Exec(f.Ctx, "exec", spec, stdout.asStdout())
	f.Must(err)
	f.Must(exec.Start(f.Ctx))

	exit := requireExecStopped(f, task, exec, 3)
	f.Must(f.Trigger("go"))
	f.AwaitMark("wrote")
	deleted, err := exec.Delete(within(f, 3*stockDrain))
	f.Must(err)
	assert.Equal(t, exit, harness.NewExit(deleted.ExitCode(), deleted.ExitTime()))
	assert.Equal(t, "parent\nchild\n", string(readAll(f, reader)))
	requireRunning(f, task)
}
