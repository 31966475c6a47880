package integration

import (
	"context"
	"errors"
	"os"
	"path/filepath"
	"syscall"
	"testing"
	"time"

	containerd "github.com/containerd/containerd/v2/client"
	"github.com/containerd/containerd/v2/pkg/cio"
	"github.com/containerd/errdefs"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sandboxshim/sandboxshim/integration/internal/harness"
	"github.com/sandboxshim/sandboxshim/ledger"
	"github.com/sandboxshim/sandboxshim/reattach"
)

func reattacher(f *harness.Fixture) *reattach.Client {
	return reattach.New(f.Client, reattach.Options{Grace: harness.Patience(), DrainTimeout: harness.Patience()})
}

func findRun(f *harness.Fixture, id string) *reattach.Run {
	f.T.Helper()
	run, err := reattacher(f).Find(f.Ctx, id)
	f.Must(err)
	return run
}

func containerNamed(f *harness.Fixture, id string) containerd.Container {
	f.T.Helper()
	container, err := f.Client.LoadContainer(f.Ctx, id)
	f.Must(err)
	return container
}

func trackRun(f *harness.Fixture, client *reattach.Client, task containerd.Task) *reattach.Run {
	f.T.Helper()
	run, err := client.Track(f.Ctx, containerNamed(f, task.ID()), task)
	f.Must(err)
	return run
}

// beginReattach starts a wait, and returns the function that collects its exit.
func beginReattach(f *harness.Fixture, wait func(context.Context) (reattach.Exit, error)) func() harness.Exit {
	var exit reattach.Exit
	result := inBackground(func() (err error) {
		exit, err = wait(f.Ctx)
		return err
	})
	return func() harness.Exit {
		f.T.Helper()
		f.Must(result())
		return harness.NewExit(exit.Code, exit.At)
	}
}

func requireContainerGone(f *harness.Fixture, id string) {
	f.T.Helper()
	_, err := f.Client.LoadContainer(f.Ctx, id)
	require.ErrorIs(f.T, err, errdefs.ErrNotFound)
	_, err = f.Client.SnapshotService("").Stat(f.Ctx, id)
	require.ErrorIs(f.T, err, errdefs.ErrNotFound)
}

func TestReattachTellsTheTruthWhereThePlainClientSays255(t *testing.T) {
	forEachStop(t, func(t *testing.T, f *harness.Fixture, stop syscall.Signal) {
		task := f.Run(harness.Container{ID: "sandbox", Steps: "await init exit 42"}, nil)
		exec := f.Exec(task, "exec", "await exec exit 43", nil)
		plain, err := task.Wait(f.Ctx)
		f.Must(err)
		taskExit := beginReattach(f, findRun(f, "sandbox").Wait)
		execExit := beginReattach(f, func(ctx context.Context) (reattach.Exit, error) {
			return reattacher(f).WaitExec(ctx, "sandbox", "exec")
		})

		f.Down(stop)
		lie := <-plain
		assert.EqualValues(t, 255, lie.ExitCode())
		assert.Zero(t, lie.ExitTime())
		require.True(t, f.Alive(int(task.Pid())))
		f.Up()

		f.Down(stop)
		endNow(f, "exec", exec)
		ended := endNow(f, "init", task)
		f.Up()
		exit, ofExec := taskExit(), execExit()
		ended.check(t, exit.At)
		assert.Equal(t, requireStopped(f, task, 42), exit)
		assert.Equal(t, requireExecStopped(f, task, exec, 43), ofExec)
	})
}

func TestReattachAnswersForItsOwnRunOnly(t *testing.T) {
	f := parallelNode(t, harness.Options{})
	client := reattacher(f)
	firstTask := f.Run(harness.Container{ID: "job", Steps: "await go exit 42"}, nil)
	container := containerNamed(f, "job")
	first, tracked := findRun(f, "job"), trackRun(f, client, firstTask)
	endNow(f, "go", firstTask)
	f.Wait(firstTask)
	firstExit := f.Delete(firstTask)

	exit, err := client.Wait(f.Ctx, "job")
	f.Must(err)
	assert.Equal(t, firstExit, harness.NewExit(exit.Code, exit.At), "another client has deleted the task")
	assert.Equal(t, f.Record("job"), *exit.Record)

	f.Must(os.Remove(filepath.Join(f.SharedDir(), "go")))
	secondTask, err := container.NewTask(f.Ctx, cio.NullIO)
	f.Must(err)
	f.Must(secondTask.Start(f.Ctx))
	second := beginReattach(f, findRun(f, "job").Wait)
	assert.Equal(t, firstExit, beginReattach(f, first.Wait)(), "a later task runs")
	_, err = first.WaitAndRemove(f.Ctx)
	require.ErrorIs(t, err, errdefs.ErrFailedPrecondition)
	f.Must(secondTask.Kill(f.Ctx, syscall.SIGKILL))
	secondExit := second()
	assert.Equal(t, f.Delete(secondTask), secondExit)

	f.Must(container.Delete(f.Ctx, containerd.WithSnapshotCleanup))
	_, err = client.Wait(f.Ctx, "job")
	require.ErrorIs(t, err, errdefs.ErrNotFound, "the ledger's runs are no container's")
	_, err = f.NewContainer(f.Ctx, harness.Container{ID: "job"})
	f.Must(err)
	_, err = client.Wait(f.Ctx, "job")
	require.ErrorIs(t, err, reattach.ErrNotStarted, "the ledger's runs are an earlier container's")

	late, err := client.Track(f.Ctx, container, firstTask)
	f.Must(err)
	for _, run := range []*reattach.Run{tracked, late} {
		assert.Equal(t, firstExit, beginReattach(f, run.WaitAndRemove)())
	}
	containerNamed(f, "job")
}

func TestReattachFindsAConfiguredLedger(t *testing.T) {
	f := parallelNode(t, harness.Options{})
	dir := filepath.Join(f.Dir, "elsewhere")
	writeSettings(f, "ledger_dir = '"+dir+"'\n")
	task := f.Run(harness.Container{ID: "job", Steps: "exit 42"}, nil)
	f.Wait(task)
	want := f.Delete(task)
	require.DirExists(t, dir)
	assert.Equal(t, want, beginReattach(f, findRun(f, "job").Wait)())
}

func TestReattachSaysThatTheShimWasLost(t *testing.T) {
	f := parallelNode(t, harness.Options{})
	f.Run(harness.Container{ID: "job", Steps: "pause"}, nil)
	run := findRun(f, "job")
	result := inBackground(func() error { return errorOf(run.WaitAndRemove(f.Ctx)) })
	f.Must(f.Signal(keeperPid(f, "job"), syscall.SIGKILL))

	var failure *reattach.NoResultError
	require.ErrorAs(t, result(), &failure)
	require.ErrorIs(t, failure, reattach.ErrLost)
	assert.Equal(t, ledger.SourceShimLost, failure.Record.Source)
	containerNamed(f, "job")
}

func TestReattachErrorsAreNotExits(t *testing.T) {
	f := parallelNode(t, harness.Options{})
	client := reattacher(f)
	task := f.Run(harness.Container{ID: "job", Steps: "pause"}, nil)
	require.ErrorIs(t, errorOf(client.Wait(f.Ctx, "absent")), errdefs.ErrNotFound)
	require.ErrorIs(t, errorOf(client.WaitExec(f.Ctx, "job", "absent")), errdefs.ErrNotFound)

	run := findRun(f, "job")
	ctx, cancel := context.WithCancel(f.Ctx)
	time.AfterFunc(100*time.Millisecond, cancel)
	require.ErrorIs(t, errorOf(run.Wait(ctx)), context.Canceled)

	spec := harness.ProcessSpec("")
	spec.Args = []string{"/absent"}
	stock := f.Run(harness.Container{ID: "stock", Runtime: harness.StockRuntime, Steps: "pause"}, nil)
	for _, parent := range []containerd.Task{task, stock} {
		exec, err := parent.Exec(f.Ctx, "broken", spec, cio.NullIO)
		f.Must(err)
		require.Error(t, exec.Start(f.Ctx))
		require.ErrorIs(t, errorOf(client.WaitExec(f.Ctx, parent.ID(), "broken")), reattach.ErrNotStarted)
	}

	own, err := f.NewClient()
	f.Must(err)
	run, err = reattach.New(own, reattach.Options{}).Find(f.Ctx, "job")
	f.Must(err)
	result := inBackground(func() error { return errorOf(run.Wait(f.Ctx)) })
	f.Must(own.Close())
	require.ErrorContains(t, result(), "client is closed")
	requireRunning(f, task)
}

func TestReattachEarlyReportKeepsTheResult(t *testing.T) {
	f := parallelNode(t, harness.Options{})
	errDriver := errors.New("driver: container exited")
	var out harness.Buffer
	task := f.Run(harness.Container{ID: "job", Steps: "await go count 0 50000 exit 3"}, f.Streams(nil, &out, nil))

	hasty := trackRun(f, reattach.New(f.Client, reattach.Options{Grace: 100 * time.Millisecond}), task)
	hasty.ReportEnded(errDriver)
	_, err := hasty.WaitAndRemove(f.Ctx)
	require.ErrorIs(t, err, reattach.ErrOverdue)
	require.ErrorIs(t, err, errDriver)
	requireRunning(f, task)

	run := trackRun(f, reattacher(f), task)
	run.ReportEnded(errDriver)
	exit := beginReattach(f, run.WaitAndRemove)
	f.Must(f.Trigger("go"))
	assert.EqualValues(t, 3, exit().Code)
	requireNumbered(f, []byte(out.String()), 50000)
	requireContainerGone(f, "job")
}

func TestReattachWithAnotherRuntime(t *testing.T) {
	f := parallelNode(t, harness.Options{})
	f.Run(harness.Container{ID: "kept", Runtime: harness.StockRuntime, Steps: "await kept exit 42"}, nil)
	doomed := f.Run(harness.Container{ID: "doomed", Runtime: harness.StockRuntime, Steps: "await doomed exit 42"}, nil)
	kept, lost := beginReattach(f, findRun(f, "kept").WaitAndRemove), findRun(f, "doomed")

	f.Down(syscall.SIGTERM)
	endNow(f, "doomed", doomed)
	f.Up()
	require.ErrorIs(t, errorOf(lost.Wait(f.Ctx)), reattach.ErrLost, "the stock shim loses an exit during an outage")
	f.Must(f.Trigger("kept"))
	assert.EqualValues(t, 42, kept().Code)
	requireContainerGone(f, "kept")
	assert.NoDirExists(t, f.LedgerDir())
}

func TestReattachRecoverSortsANamespace(t *testing.T) {
	f := parallelNode(t, harness.Options{})
	// FIFOs whose reader has gone, as a controller's are after its restart.
	orphaned := func(name string) cio.Creator {
		path := filepath.Join(f.Dir, name+".fifo")
		f.Must(syscall.Mkfifo(path, 0o600))
		return unattended(cio.Config{Stdout: path})
	}
	f.Run(harness.Container{ID: "running", Steps: "echo before mark said await go echo after exit 5"}, orphaned("running"))
	f.AwaitMark("said")
	f.Must(f.Run(harness.Container{ID: "paused", Steps: "pause"}, cio.LogFile(filepath.Join(f.Dir, "paused.log"))).Pause(f.Ctx))
	f.Run(harness.Container{ID: "stock", Runtime: harness.StockRuntime, Steps: "pause"}, nil)
	f.Wait(f.Run(harness.Container{ID: "exited", Steps: "echo kept exit 6"}, orphaned("exited")))
	f.Wait(f.Run(harness.Container{ID: "silent", Steps: "exit 7"}, orphaned("silent")))
	deleted := f.Run(harness.Container{ID: "deleted", Steps: "exit 8"}, nil)
	f.Wait(deleted)
	f.Delete(deleted)
	f.Run(harness.Container{ID: "lost", Steps: "pause"}, nil)
	f.Must(f.Signal(keeperPid(f, "lost"), syscall.SIGKILL))
	f.AwaitEvent("/tasks/delete", "lost", "")
	f.Create(harness.Container{ID: "created", Steps: "pause"}, nil)
	f.Must(errorOf(f.NewContainer(f.Ctx, harness.Container{ID: "bare"})))
	f.Must(errorOf(f.NewContainer(f.Ctx, harness.Container{ID: "bare-stock", Runtime: harness.StockRuntime})))
	f.Restart(syscall.SIGKILL)

	output := map[string]*harness.Buffer{"running": {}, "exited": {}, "silent": {}}
	inventory, err := reattacher(f).Recover(f.Ctx, func(c containerd.Container) cio.Attach {
		if !assert.Contains(t, output, c.ID(), "it has no FIFOs") {
			return nil
		}
		return cio.NewAttach(cio.WithStreams(nil, output[c.ID()], nil))
	})
	f.Must(err)
	entries := map[string]reattach.Entry{}
	ids := func(list []reattach.Entry) (ids []string) {
		for _, e := range list {
			entries[e.Container.ID()], ids = e, append(ids, e.Container.ID())
		}
		return ids
	}
	require.ElementsMatch(t, []string{"running", "paused", "stock"}, ids(inventory.Running))
	require.ElementsMatch(t, []string{"exited", "silent", "deleted"}, ids(inventory.Exited))
	require.ElementsMatch(t, []string{"created", "bare"}, ids(inventory.NeverStarted))
	for id, e := range entries {
		require.NoError(t, e.Err, id)
	}
	require.ElementsMatch(t, []string{"lost", "bare-stock"}, ids(inventory.Lost))
	require.ErrorContains(t, entries["lost"].Err, "shim was lost")
	assert.EqualValues(t, 8, entries["deleted"].Exit.Code)
	f.Must(entries["created"].Run.Task().Start(f.Ctx))
	f.Must(entries["paused"].Run.Task().Resume(f.Ctx))

	f.Must(f.Trigger("go"))
	for id, code := range map[string]uint32{"running": 5, "exited": 6, "silent": 7, "deleted": 8} {
		assert.Equal(t, code, beginReattach(f, entries[id].Run.WaitAndRemove)().Code, id)
		requireContainerGone(f, id)
	}
	assert.Equal(t, "before\nafter\n", output["running"].String())
	assert.Equal(t, "kept\n", output["exited"].String())
}
