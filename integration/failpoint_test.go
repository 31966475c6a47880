package integration

import (
	"fmt"
	"slices"
	"strings"
	"syscall"
	"testing"

	containerd "github.com/containerd/containerd/v2/client"
	"github.com/containerd/containerd/v2/pkg/cio"
	"github.com/opencontainers/runtime-spec/specs-go"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sandboxshim/sandboxshim/integration/internal/harness"
	"github.com/sandboxshim/sandboxshim/ledger"
)

// A step is a call or an exit, with the checks that it happened as it should.
type step struct {
	name string
	do   func()
}

// countCalls is a runtime wrapper that marks "ID-VERB" for each call.
const countCalls = `echo >>"$shared/$id-$verb"`

// lifecycle takes a task through every call. Its last step checks that each took effect exactly once.
func lifecycle(f *harness.Fixture, id string) []step {
	var (
		task         containerd.Task
		exec, failed containerd.Process
		waiting      pendingWait
		exit         harness.Exit
		out, execOut harness.Buffer
	)
	steps := fmt.Sprintf("note USR1 %[1]s-usr1 note USR2 %[1]s-usr2 mark %[1]s-ran count 0 100 await %[1]s-end count 100 100 exit 42", id)
	container, err := f.NewContainer(f.Ctx, harness.Container{ID: id, Steps: steps, Spec: sharedPids})
	f.Must(err)
	doomed, err := f.NewContainer(f.Ctx, harness.Container{ID: id + "-doomed", Spec: missingExecutable})
	f.Must(err)

	return []step{
		{"failed Create", func() {
			require.ErrorContains(f.T, errorOf(doomed.NewTask(f.Ctx, cio.NullIO)), "/no-such-program")
			requireNoTrace(f, doomed.ID())
			requireNeverCreated(f, doomed.ID())
		}},
		{"Create", func() {
			task, err = container.NewTask(f.Ctx, f.Streams(nil, &out, nil))
			f.Must(err)
			waiting = beginWait(f, task)
			require.Equal(f.T, containerd.Created, f.Status(task).Status)
			f.Eventually("the record has the pid", func() bool { return f.Record(id).Pid == task.Pid() })
		}},
		{"Start", func() {
			f.Must(task.Start(f.Ctx))
			f.AwaitMark(id + "-ran")
			requireRunning(f, task)
			f.Eventually("the record has the start", func() bool { return !f.Record(id).StartedAt.IsZero() })
		}},
		{"Exec", func() {
			steps := fmt.Sprintf("echo exec mark %[1]s-exec-ran await %[1]s-exec-end exit 43", id)
			exec, err = task.Exec(f.Ctx, "exec", harness.ProcessSpec(steps), f.Streams(nil, &execOut, nil))
			f.Must(err)
		}},
		{"Start of an exec", func() {
			f.Must(exec.Start(f.Ctx))
			f.AwaitMark(id + "-exec-ran")
		}},
		{"Kill", func() {
			f.Must(task.Kill(f.Ctx, syscall.SIGUSR1))
			f.AwaitMark(id + "-usr1")
		}},
		{"Pause", func() {
			f.Must(task.Pause(f.Ctx))
			require.Equal(f.T, containerd.Paused, f.Status(task).Status)
		}},
		{"Resume", func() {
			f.Must(task.Resume(f.Ctx))
			requireRunning(f, task)
		}},
		{"Update", func() {
			limit := int64(256 << 20)
			f.Must(task.Update(f.Ctx, containerd.WithResources(&specs.LinuxResources{Memory: &specs.LinuxMemory{Limit: &limit}})))
		}},
		{"exit of an exec", func() { endNow(f, id+"-exec-end", exec).check(f.T, requireExecStopped(f, task, exec, 43).At) }},
		{"Delete of an exec", func() { requireExecExit(f, task, exec, 43) }},
		{"Kill of all", func() {
			f.Must(task.Kill(f.Ctx, syscall.SIGUSR2, containerd.WithKillAll))
			f.AwaitMark(id + "-usr2")
		}},
		{"failed Start of an exec", func() {
			failed, err = task.Exec(f.Ctx, "failed", &specs.Process{Args: []string{"/no-such-program"}, Cwd: "/"}, cio.NullIO)
			f.Must(err)
			require.ErrorContains(f.T, failed.Start(f.Ctx), "/no-such-program")
			f.Wait(failed)
		}},
		{"exit", func() {
			ended := endNow(f, id+"-end", task)
			exit = waiting.exit()
			ended.check(f.T, exit.At)
			requireRecorded(f, f.Record(id), task, exit)
		}},
		{"Delete", func() {
			require.Equal(f.T, exit, requireExit(f, task, 42))
			requireNoTrace(f, id)

			assert.Equal(f.T, []string{
				"create", "start", "exec-added exec", "exec-started exec", "paused", "resumed", "exit exec", "exec-added failed", "exit", "delete",
			}, story(harness.Distinct(eventsOf(f, id))))
			for what, want := range map[string]int{
				"ran": 1, "exec-ran": 1, "usr1": 1, "usr2": 1,
				"create": 1, "start": 1, "exec": 2, "pause": 1, "resume": 1, "update": 1, "doomed-create": 1,
			} {
				assert.Equal(f.T, want, f.Marks(id+"-"+what), what)
			}
			requireNumbered(f, []byte(out.String()), 200)
			assert.Equal(f.T, "exec\n", execOut.String())
		}},
	}
}

// awaitIdle waits until the server has delivered its events.
func awaitIdle(f *harness.Fixture) {
	f.T.Helper()
	f.Eventually("the server is idle", func() bool { return awaitServer(f).UndeliveredEvents == 0 })
}

// pointsOf returns the failpoints that an action reaches, each once.
func pointsOf(f *harness.Fixture, action func()) (points []string) {
	f.T.Helper()
	from := len(f.Trace())
	action()
	awaitIdle(f)
	f.Eventually("every step that began has ended", func() bool {
		trace := strings.Join(f.Trace()[from:], " ")
		return strings.Count(trace, ".before") == strings.Count(trace, ".after")
	})
	for _, point := range f.Trace()[from:] {
		if !slices.Contains(points, point) {
			points = append(points, point)
		}
	}
	return points
}

// isWorkersPoint reports whether a point is reached by the disk worker, and not by the server.
func isWorkersPoint(point string) bool {
	return strings.HasPrefix(point, "ledger.link.") || strings.HasPrefix(point, "ledger.flush.")
}

// workerPid returns the pid of the disk worker, which it gives a reason to run.
func workerPid(f *harness.Fixture, running containerd.Task) int {
	f.T.Helper()
	exec, err := running.Exec(f.Ctx, "wake-the-worker", harness.ProcessSpec("exit 0"), cio.NullIO)
	f.Must(err)
	f.Delete(exec)
	pid, err := f.WorkerPid(f.Ctx)
	f.Must(err)
	return pid
}

// Wherever the server is killed inside a call or while it records an exit, the work completes, and only once.
func TestServerCrashAtEachFailpoint(t *testing.T) {
	f := parallelNode(t, harness.Options{RuntimeWrapper: countCalls})
	// Each round has its own time limit, and the bystander's Wait spans them all.
	f.Ctx = f.Context(t.Context())
	bystander := f.Run(harness.Container{ID: "bystander", Steps: "await go exit 7"}, nil)
	waiting := beginWait(f, bystander)
	awaitIdle(f)

	// Clean runs tell which points each step reaches. A point that only one of
	// them reaches there is background work, which no step can be relied on to bring about.
	points := map[string][]string{}
	for _, s := range lifecycle(f, "first") {
		points[s.name] = pointsOf(f, s.do)
	}
	rounds := 0
	for _, s := range lifecycle(f, "second") {
		again := pointsOf(f, s.do)
		points[s.name] = slices.DeleteFunc(points[s.name], func(point string) bool { return !slices.Contains(again, point) })
		require.NotEmpty(t, points[s.name], "%s reaches no failpoint: is the shim built with -tags failpoints?", s.name)
		t.Logf("%s: %v", s.name, points[s.name])
		rounds = max(rounds, len(points[s.name]))
	}

	// Round n crashes every step at its nth point.
	for round := range rounds {
		passed := t.Run(fmt.Sprint("round ", round), func(t *testing.T) {
			f := f.For(t)
			for _, s := range lifecycle(f, fmt.Sprint("round", round)) {
				if round >= len(points[s.name]) {
					s.do()
					continue
				}
				awaitIdle(f)
				point, victim := points[s.name][round], serverPid(f)
				if isWorkersPoint(point) {
					victim = workerPid(f, bystander)
				}
				t.Logf("crashing %s at %s", s.name, point)
				f.Must(f.Arm(point, "crash"))
				s.do()
				f.Eventually(point+" fires", func() bool { return !f.Armed(point) && !f.Alive(victim) })
			}
		})
		require.True(t, passed)
	}

	endNow(f, "go", bystander).check(t, waiting.exit().At)
	requireExit(f, bystander, 7)
}

// Whichever server dies during the handover, one goes on serving, and a second try works.
func TestServerCrashAtEachFailpointOfAnUpgrade(t *testing.T) {
	f := parallelNode(t, harness.Options{PrivateShim: true})
	task := f.Run(harness.Container{ID: "steady", Steps: "await go exit 42"}, nil)
	waiting := beginWait(f, task)
	awaitIdle(f)
	from := len(f.Trace())
	f.Output("sandboxctl", "upgrade")
	points := slices.DeleteFunc(f.Trace()[from:], func(point string) bool { return !strings.HasPrefix(point, "upgrade.") })
	require.NotEmpty(t, points)

	for _, point := range points {
		reinstall(f)
		f.Must(f.Arm(point, "crash"))
		// It may fail or succeed, but some server goes on, and the next try works.
		out, err := f.Command(f.Ctx, "sandboxctl", "upgrade").CombinedOutput()
		t.Logf("crash at %s: %v: %s", point, err, out)
		require.False(t, f.Armed(point))
		requireExecExit(f, task, f.Exec(task, point, "exit 1", nil), 1)
		f.Output("sandboxctl", "upgrade")
		requireServerRuns(f, stat(f, installedShim(f)))
	}
	endNow(f, "go", task).check(t, waiting.exit().At)
	requireExit(f, task, 42)
}

// haltAt waits until a server or its worker stops at an armed failpoint. It reports false if the
// server was replaced first, or a call has its result without it having got there.
func haltAt(f *harness.Fixture, server int, point string, result <-chan error) (halted bool) {
	f.T.Helper()
	f.Eventually("the server stops at "+point, func() bool {
		p, _ := f.Process(server)
		// A stopped worker is replaced too soon to be seen for sure.
		halted = p.State == 'T' || isWorkersPoint(point) && !f.Armed(point)
		return halted || !f.Alive(server) || len(result) > 0 && f.Disarm(point)
	})
	return halted
}

func TestCallThatKeepsKillingTheServerFails(t *testing.T) {
	f := parallelNode(t, harness.Options{})
	neighbour := f.Run(harness.Container{ID: "neighbour", Pod: "pod", Steps: "await go exit 7"}, nil)
	waiting := beginWait(f, neighbour)
	container, err := f.NewContainer(f.Ctx, harness.Container{ID: "poison", Pod: "pod", Steps: "mark ran"})
	f.Must(err)

	const point = "runtime.create.after"
	f.Must(f.Arm(point, "crash-always"))
	require.ErrorContains(t, errorOf(container.NewTask(f.Ctx, cio.NullIO)), "the server crashed whenever it handled this request")
	f.Disarm(point)

	requireNoTrace(f, "poison")
	requireNeverCreated(f, "poison")
	assert.Zero(t, f.Marks("ran"))
	endNow(f, "go", neighbour).check(t, waiting.exit().At)
}

// Nothing is orphaned, whichever step the keeper's death interrupts.
func TestKeeperKilledAtEachFailpoint(t *testing.T) {
	f := parallelNode(t, harness.Options{})
	bystander := f.Run(harness.Container{ID: "bystander", Steps: "pause"}, nil)
	run := func(id string) (harness.Exit, error) {
		return runToEnd(f.Context(t.Context()), f.Node, harness.Container{ID: id, Steps: "exit 42", Spec: sharedPids})
	}
	awaitIdle(f)
	points := pointsOf(f, func() { f.Must(errorOf(run("clean"))) })
	// Little happens between one step's end and the next one's beginning.
	points = slices.DeleteFunc(points, func(point string) bool { return strings.HasSuffix(point, ".before") })
	require.NotEmpty(t, points)

	for i, point := range points {
		t.Run(point, func(t *testing.T) {
			f, id := f.For(t), fmt.Sprint("lost-", i)
			awaitIdle(f)
			server := serverPid(f)
			f.Must(f.Arm(point, "stop"))
			var told harness.Exit
			result := make(chan error, 1)
			go func() {
				var err error
				told, err = run(id)
				result <- err
			}()
			// Without a keeper, the task has outrun the point, and there is nothing to kill.
			if haltAt(f, server, point, result) {
				if keeper, err := f.KeeperPid(id); err == nil && f.Signal(keeper, syscall.SIGKILL) == nil {
					f.Must(f.AwaitEnd(f.Ctx, keeper))
				}
				if err := f.Signal(server, syscall.SIGCONT); err != nil {
					require.False(t, f.Alive(server), err)
				}
			}
			t.Log("the client got:", <-result)

			requireNoTrace(f, id)
			f.Must(harness.Until(f.Ctx, func() error {
				if processes := f.Processes(); len(processes) > len([]string{"containerd", "server", "its disk worker", "bystander", "its keeper"}) {
					return fmt.Errorf("too many processes: %v", processes)
				}
				records, err := f.Records(id)
				if err == nil && slices.ContainsFunc(records, func(r ledger.Record) bool { return !r.Ended() }) {
					return fmt.Errorf("the run has not ended: %+v", records)
				}
				return err
			}))
			if told.Code == 42 {
				assert.Equal(t, told, recordedExit(f, f.Record(id)))
			}
			requireRunning(f, bystander)
		})
	}
}
