package integration

import (
	"errors"
	"fmt"
	"io"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"time"

	taskapi "github.com/containerd/containerd/api/runtime/task/v3"
	containerd "github.com/containerd/containerd/v2/client"
	"github.com/containerd/containerd/v2/pkg/cio"
	"github.com/containerd/containerd/v2/pkg/oci"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"

	"github.com/sandboxshim/sandboxshim/integration/internal/harness"
	"github.com/sandboxshim/sandboxshim/internal/protocol/control"
)

// crashServer kills the server, and waits until another has taken the keepers on.
func crashServer(f *harness.Fixture) {
	f.T.Helper()
	f.Must(f.KillServer(f.Ctx))
	awaitServer(f)
}

// awaitServer waits until one server has every keeper, and returns its status.
func awaitServer(f *harness.Fixture) control.Status {
	f.T.Helper()
	var statuses []control.Status
	f.Eventually("one server has every keeper", func() bool {
		statuses, _ = control.Statuses(f.Ctx, f.Address())
		return len(statuses) == 1 && len(statuses[0].Keepers) == len(f.Keepers())
	})
	return statuses[0]
}

// banServer kills the server, and lets no other start until the function that it returns is called.
func banServer(f *harness.Fixture) (allow func()) {
	f.T.Helper()
	allow = banNextServer(f)
	f.Must(f.KillServer(f.Ctx))
	return allow
}

// banNextServer is banServer for a server that has yet to die.
func banNextServer(f *harness.Fixture) (allow func()) {
	f.T.Helper()
	f.Must(f.Mount("tmpfs", f.ServerDir(), "tmpfs", syscall.MS_RDONLY, ""))
	return func() {
		f.T.Helper()
		require.Empty(f.T, f.Servers())
		f.Must(f.Do(func() error { return syscall.Unmount(f.ServerDir(), syscall.MNT_DETACH) }))
	}
}

func TestWaitInFlightOutlastsServerCrashes(t *testing.T) {
	f := parallelNode(t, harness.Options{})
	task := f.Run(harness.Container{ID: "one", Steps: "await init exit 42"}, nil)
	other := f.Run(harness.Container{ID: "two", Steps: "pause"}, nil)
	exec := f.Exec(task, "exec", "await exec exit 43", nil)
	taskWait, execWait := beginWait(f, task), beginWait(f, exec)

	for i := range 20 {
		if i%2 == 0 {
			crashServer(f)
		} else {
			// Its successor is then killed while it recovers.
			f.Must(f.KillServer(f.Ctx))
		}
		requireRunning(f, task)
	}
	execWait.requirePending()
	endNow(f, "exec", exec).check(t, execWait.exit().At)
	taskWait.requirePending()
	ended := endNow(f, "init", task)
	f.Must(f.KillServer(f.Ctx))
	exit := taskWait.exit()
	ended.check(t, exit.At)
	requireExecStopped(f, task, exec, 43)
	assert.Equal(t, exit, requireExit(f, task, 42))
	requireRunning(f, other)
}

func TestReadsNeverFailWhileServersCrash(t *testing.T) {
	f := parallelNode(t, harness.Options{})
	task := f.Run(harness.Container{ID: "read", Steps: "pause"}, nil)
	shim := f.Shim("read")
	done := make(chan struct{})
	var readers errgroup.Group
	for _, read := range []func() (uint32, error){
		func() (uint32, error) {
			r, err := shim.State(f.Ctx, &taskapi.StateRequest{ID: "read"})
			return r.GetPid(), err
		},
		func() (uint32, error) {
			r, err := shim.Connect(f.Ctx, &taskapi.ConnectRequest{ID: "read"})
			return r.GetTaskPid(), err
		},
		func() (uint32, error) {
			r, err := task.Pids(f.Ctx)
			if err != nil || len(r) != 1 {
				return 0, err
			}
			return r[0].Pid, nil
		},
	} {
		readers.Go(func() error {
			for {
				if pid, err := read(); err != nil || pid != task.Pid() {
					return fmt.Errorf("got pid %d, error %w", pid, err)
				}
				select {
				case <-done:
					return nil
				case <-time.After(2 * time.Millisecond):
				}
			}
		})
	}
	for range 20 {
		f.Must(f.KillServer(f.Ctx))
	}
	close(done)
	f.Must(readers.Wait())
}

// streams is a task of each kind of stdio, all in use.
type streams struct {
	f                      *harness.Fixture
	fifo, logged, filed    containerd.Task
	cat, terminal          containerd.Task
	fifoOut, catOut, shown harness.Buffer
	catIn, typed           io.WriteCloser
	rounds                 int
}

func startStreams(f *harness.Fixture) *streams {
	f.T.Helper()
	s := &streams{f: f}
	// The word at the end shows that the stream was not cut short.
	steps := harness.Stream("stop") + " print end exit 42"
	s.fifo = f.Run(harness.Container{ID: "fifo", Steps: steps}, f.Streams(nil, &s.fifoOut, nil))
	s.logged = f.Run(harness.Container{ID: "logged", Steps: steps}, fileLogger(f, "logged"))
	s.filed = f.Run(harness.Container{ID: "filed", Steps: steps}, cio.LogFile(filepath.Join(f.SharedDir(), "filed")))
	var in *io.PipeReader
	in, s.catIn = io.Pipe()
	s.cat = f.Run(harness.Container{ID: "cat", Steps: "cat exit 42"}, f.Streams(in, &s.catOut, nil))
	in, s.typed = io.Pipe()
	s.terminal = f.Run(harness.Container{ID: "terminal", Steps: "cat ttysize exit 42", Spec: []oci.SpecOpts{oci.WithTTY}},
		f.Streams(in, &s.shown, nil, cio.WithTerminal))
	return s
}

// exercise checks that every stream moves.
func (s *streams) exercise() {
	f := s.f
	f.T.Helper()
	lengths := func() [3]int {
		return [3]int{s.fifoOut.Len(), len(sharedFile(f, "logged")), len(sharedFile(f, "filed"))}
	}
	before := lengths()
	line := string(harness.Numbered(s.rounds, 1))
	s.rounds++
	writeString(f, s.catIn, line)
	writeString(f, s.typed, line)
	awaitOutput(f, &s.catOut, line)
	awaitOutput(f, &s.shown, onTerminal(line))
	f.Eventually("output goes on", func() bool {
		now := lengths()
		return now[0] > before[0] && now[1] > before[1] && now[2] > before[2]
	})
}

// onTerminal is how a line that is typed to cat looks: the echo, and then the copy.
func onTerminal(line string) string { return strings.Repeat(strings.ReplaceAll(line, "\n", "\r\n"), 2) }

// finish ends the tasks, and checks their exits and all their output.
func (s *streams) finish() {
	f := s.f
	f.T.Helper()
	f.Must(s.terminal.Resize(f.Ctx, 132, 43))
	writeString(f, s.typed, "\x04")
	f.Must(s.catIn.Close())
	f.Must(s.cat.CloseIO(f.Ctx, containerd.WithStdinCloser))
	f.Must(f.Trigger("stop"))
	for _, task := range []containerd.Task{s.fifo, s.logged, s.filed, s.cat, s.terminal} {
		requireExit(f, task, 42)
	}
	f.Must(s.typed.Close())

	for _, output := range []string{s.fifoOut.String(), sharedFile(f, "logged"), sharedFile(f, "filed")} {
		numbered, whole := strings.CutSuffix(output, "end")
		require.True(f.T, whole, "the end of the output is missing")
		requireNumbered(f, []byte(numbered), len(numbered)/harness.LineSize)
	}
	requireNumbered(f, []byte(s.catOut.String()), s.rounds)
	var screen string
	for i := range s.rounds {
		screen += onTerminal(string(harness.Numbered(i, 1)))
	}
	require.Equal(f.T, screen+"43 132\r\n", s.shown.String())
}

// FIFOs, stdin, terminals, log files and loggers have no gap and no repeat.
func TestStreamsGoOnThroughServerCrashes(t *testing.T) {
	f := parallelNode(t, harness.Options{})
	s := startStreams(f)
	crash := func() {
		for range 4 {
			crashServer(f)
			s.exercise()
		}
	}
	crash()
	f.Down(syscall.SIGKILL)
	crash()
	allow := banServer(f)
	s.exercise()
	allow()
	f.Up()
	s.finish()
}

// The keeper alone keeps the real code and time.
func TestExitWhileContainerdAndServerAreDead(t *testing.T) {
	f := parallelNode(t, harness.Options{})
	task := f.Run(harness.Container{ID: "ends", Steps: "await go exit 42"}, nil)
	host := f.Run(harness.Container{ID: "goes-on", Steps: "pause"}, nil)
	exec := f.Exec(host, "exec", "await go exit 43", nil)

	f.Down(syscall.SIGKILL)
	allow := banServer(f)
	ended := endNow(f, "go", task, exec)
	allow()
	f.Up()

	ended.check(t, requireExit(f, task, 42).At)
	ended.check(t, requireExecExit(f, host, exec, 43).At)
	requireRunning(f, host)
}

func TestUndeliveredEventsOutlastTheServer(t *testing.T) {
	f := parallelNode(t, harness.Options{})
	task := f.Run(harness.Container{ID: "told", Steps: "await go exit 42"}, nil)
	f.Exec(task, "exec", "pause", nil)
	f.AwaitEvent(topicExecStarted, "told", "exec")
	f.Down(syscall.SIGKILL)
	endNow(f, "go", task)
	f.Eventually("the events are queued", func() bool { return awaitServer(f).UndeliveredEvents >= 2 })
	crashServer(f)
	f.Up()

	f.AwaitEvent(topicExit, "told", "")
	assert.Equal(t, []string{"create", "start", "exec-added exec", "exec-started exec", "exit exec", "exit"},
		story(harness.Distinct(f.Events.Of("told"))))
}

func TestServerCrashWhileTheRuntimeRuns(t *testing.T) {
	f := parallelNode(t, harness.Options{
		RuntimeWrapper: `echo >>"$shared/$verb-called"; ` + awaitShared("$verb-allowed"),
	})
	// The new server must adopt the call that is under way, not make a second.
	interrupt := func(verb string, call func() error) {
		t.Helper()
		done := inBackground(call)
		f.AwaitMark(verb + "-called")
		crashServer(f)
		f.Must(f.Trigger(verb + "-allowed"))
		f.Must(done())
		assert.Equal(t, 1, f.Marks(verb+"-called"), verb)
	}
	f.Must(errors.Join(f.Trigger("features-allowed"), f.Trigger("state-allowed")))
	container, err := f.NewContainer(f.Ctx, harness.Container{ID: "adopted", Steps: "pause"})
	f.Must(err)

	var task containerd.Task
	interrupt("create", func() (err error) {
		task, err = container.NewTask(f.Ctx, cio.NullIO)
		return err
	})
	interrupt("start", func() error { return task.Start(f.Ctx) })
	exec, err := task.Exec(f.Ctx, "exec", harness.ProcessSpec("exit 3"), cio.NullIO)
	f.Must(err)
	interrupt("exec", func() error { return exec.Start(f.Ctx) })
	requireExecExit(f, task, exec, 3)
	interrupt("pause", func() error { return task.Pause(f.Ctx) })
	interrupt("resume", func() error { return task.Resume(f.Ctx) })
	interrupt("kill", func() error { return task.Kill(f.Ctx, syscall.SIGKILL, containerd.WithKillAll) })
	exit := requireStopped(f, task, 137)
	interrupt("delete", func() error {
		status, err := task.Delete(f.Ctx)
		if err == nil {
			assert.Equal(t, exit, harness.NewExit(status.ExitCode(), status.ExitTime()))
		}
		return err
	})
}

func TestStoppedServerCostsNoContainerAtRestart(t *testing.T) {
	f := parallelNode(t, harness.Options{})
	running := f.Run(harness.Container{ID: "running", Steps: "await later exit 1"}, nil)
	created := f.Create(harness.Container{ID: "created", Steps: "exit 2"}, nil)
	exited := f.Run(harness.Container{ID: "exited", Steps: "exit 3"}, nil)
	f.AwaitEvent(topicExit, "exited", "")
	ends := f.Run(harness.Container{ID: "ends", Steps: "await go exit 4"}, nil)
	shim := f.Shim("running")

	stopped := serverPid(f)
	suspend(f, stopped)
	f.Must(errorOf(shim.State(within(f, 2*time.Second), &taskapi.StateRequest{ID: "running"})))
	f.Down(syscall.SIGKILL)
	ended := endNow(f, "go", ends)
	f.Up()

	requireRunning(f, running)
	requireExit(f, exited, 3)
	ended.check(t, requireExit(f, ends, 4).At)
	f.Must(created.Start(f.Ctx))
	requireExit(f, created, 2)
	assert.False(t, f.Alive(stopped))
	endNow(f, "later")
	requireExit(f, running, 1)
}

func TestStoppedServerHoldsNoEventBack(t *testing.T) {
	f := parallelNode(t, harness.Options{})
	task := f.Run(harness.Container{ID: "told", Steps: "await go exit 42"}, nil)
	f.AwaitEvent(topicStart, "told", "")
	shim := f.Shim("told")
	f.Down(syscall.SIGKILL)
	endNow(f, "go", task)
	exit, err := shim.Wait(f.Ctx, &taskapi.WaitRequest{ID: "told"})
	f.Must(err)
	suspend(f, serverPid(f))

	// No call follows that would make the keeper notice.
	f.Up()
	requireExitEvent(f, "told", "", task.Pid(), harness.NewExit(42, exit.ExitedAt.AsTime()))
}
