package main

import (
	"fmt"
	"io"
	"strconv"
	"syscall"
	"testing"

	containerd "github.com/containerd/containerd/v2/client"
	"github.com/containerd/errdefs"
	"github.com/stretchr/testify/require"

	"github.com/sandboxshim/sandboxshim/integration/internal/harness"
)

// A survivor is a process that must come to no harm. It writes before and after the shortage.
type survivor struct {
	containerd.Process
	stdout *harness.Buffer
}

const survivorSteps = "count 0 100 await end count 100 100 exit 42"

func requireUnharmed(f *harness.Fixture, survivors []survivor) {
	f.T.Helper()
	for _, s := range survivors {
		require.Equal(f.T, containerd.Running, f.Status(s).Status, s.ID())
	}
	f.Must(f.Trigger("end"))
	for _, s := range survivors {
		exit := f.Wait(s)
		require.EqualValues(f.T, 42, exit.Code, s.ID())
		if _, isTask := s.Process.(containerd.Task); isTask {
			record := f.Record(s.ID())
			require.True(f.T, record.Authoritative(), "the record is %+v", record)
			require.Equal(f.T, exit, harness.NewExit(*record.ExitCode, record.ExitedAt))
		}
		s.IO().Wait()
		require.Equal(f.T, exit, f.Delete(s))
		require.Equal(f.T, string(harness.Numbered(0, 200)), s.stdout.String(), s.ID())
	}
}

// limitDescriptors leaves a process that many more than it has open.
func limitDescriptors(f *harness.Fixture, pid, headroom int) {
	f.T.Helper()
	u, err := usageOf(f.Node, harness.Process{Pid: pid})
	f.Must(err)
	f.Output("prlimit", "--pid", strconv.Itoa(pid), fmt.Sprintf("--nofile=%d:", u.descriptors+headroom))
}

func startSurvivor(f *harness.Fixture, id, pod string) (survivor, error) {
	container, err := f.NewContainer(f.Ctx, harness.Container{ID: id, Steps: survivorSteps, Pod: pod})
	f.Must(err)
	stdout := new(harness.Buffer)
	task, err := container.NewTask(f.Ctx, f.Streams(nil, stdout, io.Discard))
	if err == nil {
		f.Must(task.Start(f.Ctx))
	}
	return survivor{task, stdout}, err
}

// startUntilRefused returns those that started, and checks that the refusal names its cause.
func startUntilRefused(f *harness.Fixture, headroom int, start func(id string) (survivor, error)) (started []survivor, refusedID string) {
	f.T.Helper()
	// Each needs a descriptor at least.
	for i := range headroom + 1 {
		id := fmt.Sprint("more-", i)
		s, err := start(id)
		if err != nil {
			require.ErrorContains(f.T, err, "too many open files")
			require.ErrorContains(f.T, err, "LimitNOFILE")
			require.ErrorIs(f.T, err, errdefs.ErrResourceExhausted)
			return started, id
		}
		started = append(started, s)
	}
	require.FailNow(f.T, "nothing was refused")
	return nil, ""
}

func requireNoTask(f *harness.Fixture, id string) {
	f.T.Helper()
	records, err := f.Records(id)
	f.Must(err)
	require.Empty(f.T, records)
	for _, leak := range f.TaskLeaks() {
		require.NotContains(f.T, leak, id)
	}
}

func TestServerOutOfDescriptors(t *testing.T) {
	// A little more than the server keeps in reserve.
	const headroom = 70
	f := parallelNode(t)
	first, err := startSurvivor(f, "first", "")
	f.Must(err)
	server, err := f.ServerPid(f.Ctx)
	f.Must(err)
	limitDescriptors(f, server, headroom)

	more, refused := startUntilRefused(f, headroom, func(id string) (survivor, error) { return startSurvivor(f, id, "") })
	require.NotEmpty(t, more)
	requireNoTask(f, refused)
	// Health probes and metrics go on.
	task := first.Process.(containerd.Task)
	f.Must(runExec(f.Ctx, f.Node, task, int(withPipes)))
	_, err = task.Metrics(f.Ctx)
	f.Must(err)
	requireUnharmed(f, append(more, first))

	// With those gone there is room again.
	last, err := startSurvivor(f, "last", "")
	f.Must(err)
	require.EqualValues(t, 42, f.Wait(last).Code)
}

func TestKeeperOutOfDescriptors(t *testing.T) {
	// A little more than a keeper keeps in reserve.
	const headroom = 60
	f := parallelNode(t)
	host := f.Run(harness.Container{ID: "host", Steps: "pause", Pod: "pod"}, nil)
	member, err := startSurvivor(f, "member", "pod")
	f.Must(err)
	keeper, err := f.KeeperPid("pod")
	f.Must(err)
	limitDescriptors(f, keeper, headroom)

	execs, _ := startUntilRefused(f, headroom, func(id string) (survivor, error) {
		stdout := new(harness.Buffer)
		exec, err := host.Exec(f.Ctx, id, harness.ProcessSpec(survivorSteps), f.Streams(nil, stdout, io.Discard))
		if err == nil {
			err = exec.Start(f.Ctx)
		}
		return survivor{exec, stdout}, err
	})
	require.NotEmpty(t, execs)
	_, err = startSurvivor(f, "latecomer", "pod")
	require.ErrorContains(t, err, "too many open files")
	requireNoTask(f, "latecomer")

	// The reserve must also do for a new server and new connections.
	f.Must(f.KillServer(f.Ctx))
	f.Restart(syscall.SIGKILL)
	requireUnharmed(f, append(execs, member))

	f.Must(runExec(f.Ctx, f.Node, host, int(withPipes)))
	require.True(t, f.Alive(keeper))
}
