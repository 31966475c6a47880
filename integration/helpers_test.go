package integration

import (
	"context"
	"errors"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/containerd/containerd/api/events"
	"github.com/containerd/containerd/api/services/tasks/v1"
	tasktypes "github.com/containerd/containerd/api/types/task"
	containerd "github.com/containerd/containerd/v2/client"
	"github.com/containerd/containerd/v2/pkg/oci"
	"github.com/opencontainers/runtime-spec/specs-go"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sandboxshim/sandboxshim/integration/internal/harness"
	"github.com/sandboxshim/sandboxshim/ledger"
)

// Topics of task events.
const (
	topicCreate      = "/tasks/create"
	topicStart       = "/tasks/start"
	topicExit        = "/tasks/exit"
	topicDelete      = "/tasks/delete"
	topicExecAdded   = "/tasks/exec-added"
	topicExecStarted = "/tasks/exec-started"
	topicPaused      = "/tasks/paused"
	topicResumed     = "/tasks/resumed"
	topicOOM         = "/tasks/oom"
)

// sharedPids puts a container in the node's pid namespace. There its init is
// not pid 1, which the kernel shields from signals and whose end kills the rest.
var sharedPids = []oci.SpecOpts{oci.WithHostNamespace(specs.PIDNamespace)}

// parallelNode gives a test its own node, and runs it beside the others.
func parallelNode(t *testing.T, options harness.Options) *harness.Fixture {
	t.Helper()
	t.Parallel()
	return harness.New(t, options)
}

// forEachStop runs a test for a clean stop of containerd and for a crash.
func forEachStop(t *testing.T, test func(t *testing.T, f *harness.Fixture, stop syscall.Signal)) {
	t.Parallel()
	for name, signal := range map[string]syscall.Signal{"SIGTERM": syscall.SIGTERM, "SIGKILL": syscall.SIGKILL} {
		t.Run(name, func(t *testing.T) { test(t, parallelNode(t, harness.Options{}), signal) })
	}
}

// requireExit checks that Wait, State, the ledger, the event and Delete all give
// a task the code and one time. It deletes the task.
func requireExit(f *harness.Fixture, task containerd.Task, code uint32) harness.Exit {
	f.T.Helper()
	exit := requireStopped(f, task, code)
	var latest ledger.Record
	// Only a stalled disk lets the exit be told first.
	f.Eventually("the stalled write ends", func() bool {
		records, err := f.Records(task.ID())
		f.Must(err)
		if len(records) > 0 {
			latest = records[len(records)-1]
		}
		return latest.Ended() || !strings.Contains(f.Logs(), "the disk has stalled")
	})
	requireRecorded(f, latest, task, exit)
	requireExitEvent(f, task.ID(), "", task.Pid(), exit)
	require.Equal(f.T, exit, f.Delete(task), "Delete")
	return exit
}

// requireExecExit is requireExit for an exec, which has no record.
func requireExecExit(f *harness.Fixture, task containerd.Task, exec containerd.Process, code uint32) harness.Exit {
	f.T.Helper()
	exit := requireExecStopped(f, task, exec, code)
	requireExitEvent(f, task.ID(), exec.ID(), exec.Pid(), exit)
	require.Equal(f.T, exit, f.Delete(exec), "Delete")
	return exit
}

// requireStopped checks that Wait and State give a task the code and one real time.
func requireStopped(f *harness.Fixture, task containerd.Task, code uint32) harness.Exit {
	f.T.Helper()
	return requireExecStopped(f, task, task, code)
}

// requireExecStopped does the same for any process of a task.
func requireExecStopped(f *harness.Fixture, task containerd.Task, p containerd.Process, code uint32) harness.Exit {
	f.T.Helper()
	exit := f.Wait(p)
	require.Equal(f.T, code, exit.Code, "Wait of %s", p.ID())
	require.WithinRange(f.T, exit.At, time.Now().Add(-harness.Scaled(time.Hour)), time.Now())

	// The client's Status leaves out an exec's time.
	request := &tasks.GetRequest{ContainerID: task.ID()}
	if p != task {
		request.ExecID = p.ID()
	}
	state, err := f.Client.TaskService().Get(f.Ctx, request)
	f.Must(err)
	require.Equal(f.T, tasktypes.Status_STOPPED, state.Process.Status)
	require.Equal(f.T, exit, harness.NewExit(state.Process.ExitStatus, state.Process.ExitedAt.AsTime()), "State")
	return exit
}

func requireRecorded(f *harness.Fixture, record ledger.Record, task containerd.Task, exit harness.Exit) {
	f.T.Helper()
	require.True(f.T, record.Authoritative(), "the record is %+v", record)
	require.Equal(f.T, exit, recordedExit(f, record), "the ledger")
	require.Equal(f.T, task.Pid(), record.Pid)
}

func recordedExit(f *harness.Fixture, record ledger.Record) harness.Exit {
	f.T.Helper()
	require.NotNil(f.T, record.ExitCode, "the record is %+v", record)
	return harness.NewExit(*record.ExitCode, record.ExitedAt)
}

// requireExitEvent waits for a process's exit event, and checks that every copy of it has that exit.
func requireExitEvent(f *harness.Fixture, id, execID string, pid uint32, exit harness.Exit) {
	f.T.Helper()
	var told []harness.Exit
	f.Eventually("an exit event of "+id+" "+execID, func() bool {
		for _, event := range f.Events.Of(id) {
			if e, ok := event.Payload.(*events.TaskExit); ok && event.ExecID == execID && e.Pid == pid {
				told = append(told, harness.NewExit(e.ExitStatus, e.ExitedAt.AsTime()))
			}
		}
		return len(told) > 0
	})
	require.Equal(f.T, []harness.Exit{exit}, slices.Compact(told), "the exit event")
}

// requireRunning checks that a process has the pid that it started with, and that containerd knows.
func requireRunning(f *harness.Fixture, task containerd.Task) {
	f.T.Helper()
	require.True(f.T, f.Alive(int(task.Pid())), "the process of %s is gone", task.ID())
	loaded, err := loadTask(f, task.ID())
	f.Must(err)
	require.Equal(f.T, task.Pid(), loaded.Pid())
	require.Equal(f.T, containerd.Running, f.Status(loaded).Status)
}

func loadTask(f *harness.Fixture, id string) (containerd.Task, error) {
	container, err := f.Client.LoadContainer(f.Ctx, id)
	if err != nil {
		return nil, err
	}
	return container.Task(f.Ctx, nil)
}

// requireHealthy checks that the node can run a task from start to end.
func requireHealthy(f *harness.Fixture, id string) {
	f.T.Helper()
	var out harness.Buffer
	requireExit(f, f.Run(harness.Container{ID: id, Steps: "echo fine exit 7"}, f.Streams(nil, &out, nil)), 7)
	require.Equal(f.T, "fine\n", out.String())
}

// requireNoTrace waits until no process, mount, cgroup or runtime state bears a task's ID.
func requireNoTrace(f *harness.Fixture, id string) {
	f.T.Helper()
	f.Must(harness.Until(f.Ctx, func() error {
		for _, leak := range f.Leaks() {
			if slices.Contains(strings.FieldsFunc(leak, func(r rune) bool { return r == '/' || r == ' ' }), id) {
				return errors.New("left behind: " + leak)
			}
		}
		return nil
	}))
}

// story lists the events of a container so far: "start", or "exit e1" for an exec.
func story(list []harness.Event) []string {
	var lines []string
	for _, event := range list {
		lines = append(lines, strings.TrimSpace(strings.TrimPrefix(event.Topic, "/tasks/")+" "+event.ExecID))
	}
	return lines
}

// eventsOf returns all the events of a container that containerd has published so far.
func eventsOf(f *harness.Fixture, id string) []harness.Event {
	f.T.Helper()
	f.Must(f.SyncEvents(f.Ctx))
	return f.Events.Of(id)
}

// A span is a stretch of time in which something happened.
type span struct{ from, to time.Time }

func (s span) check(t testing.TB, at time.Time) {
	t.Helper()
	assert.WithinRange(t, at, s.from, s.to)
}

// endNow triggers the end of processes, and waits until their parents have reaped them.
func endNow(f *harness.Fixture, trigger string, processes ...containerd.Process) span {
	f.T.Helper()
	from := time.Now()
	f.Must(f.Trigger(trigger))
	for _, p := range processes {
		awaitReaped(f, int(p.Pid()))
	}
	return span{from, time.Now()}
}

func awaitReaped(f *harness.Fixture, pid int) {
	f.T.Helper()
	f.Eventually("the process is reaped", func() bool {
		_, exists := f.Process(pid)
		return !exists
	})
}

// A pendingWait is a Wait call in flight.
type pendingWait struct {
	f      *harness.Fixture
	result <-chan containerd.ExitStatus
}

func beginWait(f *harness.Fixture, p containerd.Process) pendingWait {
	f.T.Helper()
	result, err := p.Wait(f.Ctx)
	f.Must(err)
	// The client sends Wait in the background. A round trip lets it get ahead of the test's next step.
	f.Status(p)
	return pendingWait{f, result}
}

func (w pendingWait) requirePending() {
	w.f.T.Helper()
	select {
	case status := <-w.result:
		require.Failf(w.f.T, "Wait returned early", "code %d at %v, error %v", status.ExitCode(), status.ExitTime(), status.Error())
	case <-time.After(100 * time.Millisecond):
	}
}

func (w pendingWait) exit() harness.Exit {
	w.f.T.Helper()
	select {
	case status := <-w.result:
		w.f.Must(status.Error())
		return harness.NewExit(status.ExitCode(), status.ExitTime())
	case <-time.After(harness.Patience()):
		require.FailNow(w.f.T, "Wait did not return")
		return harness.Exit{}
	}
}

// within returns a context with a caller's deadline, stretched for slow machines.
func within(f *harness.Fixture, limit time.Duration) context.Context {
	ctx, cancel := context.WithTimeout(f.Ctx, harness.Scaled(limit))
	f.T.Cleanup(cancel)
	return ctx
}

// inBackground starts a call, and returns a function that waits for its result.
func inBackground(call func() error) func() error {
	result := make(chan error, 1)
	go func() { result <- call() }()
	return func() error { return <-result }
}

func keeperPid(f *harness.Fixture, group string) int {
	f.T.Helper()
	pid, err := f.KeeperPid(group)
	f.Must(err)
	return pid
}

func serverPid(f *harness.Fixture) int {
	f.T.Helper()
	pid, err := f.ServerPid(f.Ctx)
	f.Must(err)
	return pid
}

// suspend stops a process, and waits until it has stopped.
func suspend(f *harness.Fixture, pid int) {
	f.T.Helper()
	f.Must(f.Signal(pid, syscall.SIGSTOP))
	awaitSuspended(f, pid)
}

func awaitSuspended(f *harness.Fixture, pid int) {
	f.T.Helper()
	f.Eventually("the process stops", func() bool {
		p, exists := f.Process(pid)
		return !exists || p.State == 'T'
	})
}

func writeSettings(f *harness.Fixture, content string) {
	f.T.Helper()
	f.Must(os.WriteFile(f.SettingsPath(), []byte(content), 0o644))
}

// sharedFile returns the content of a file in the shared directory, or nothing.
func sharedFile(f *harness.Fixture, name string) string {
	content, _ := os.ReadFile(filepath.Join(f.SharedDir(), name))
	return string(content)
}

// awaitLog waits until containerd's log or the server's has a text.
func awaitLog(f *harness.Fixture, text string) {
	f.T.Helper()
	f.Eventually("a log says "+text, func() bool {
		return strings.Contains(f.Logs(), text)
	})
}
