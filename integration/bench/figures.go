package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"os"
	"path/filepath"
	"regexp"
	"syscall"
	"time"

	"github.com/containerd/containerd/api/services/tasks/v1"
	containerd "github.com/containerd/containerd/v2/client"
	"github.com/containerd/containerd/v2/pkg/cio"

	"github.com/sandboxshim/sandboxshim/integration/internal/harness"
)

// A sampler takes one sample, in its figure's unit.
type sampler func(*subject, context.Context) (float64, error)

type figure struct {
	name string
	// title may hold {containers}, {output}, {probes} and {stats}.
	title   string
	unit    string
	samples int
	sample  sampler
	// target bounds the ratio of the medians, or our p99 if the stock shim has no such figure.
	target   float64
	oursOnly bool
	// crowded figures need the idle containers.
	crowded bool
	// floor does the same work with no shim and no containerd.
	floor      sampler
	floorTitle string
	// againstFloor makes target a bound on the ratio to the floor, not to the stock shim.
	againstFloor bool
}

// The crowded figures come last, and of those the ones that leave the containers used or restart something.
var figures = []figure{
	{
		name: "lifecycle", title: "Create, Start, Wait and Delete of a task that exits at once", unit: "ms", samples: 100, target: 0.70,
		sample: (*subject).lifecycle, floor: (*subject).bareLifecycle, floorTitle: "runc's create, start and delete alone",
	},
	{name: "kill", title: "Kill to Wait returning", unit: "ms", samples: 100, target: 0.40, sample: (*subject).kill},
	{
		name: "busy-kill", title: "Kill to Wait returning, while a neighbour runs `dd conv=fsync`", unit: "ms", samples: 20, target: 1.2,
		sample: (*subject).busyKill, floor: (*subject).bareFlush, floorTitle: "a flush of one sector", againstFloor: true,
	},
	{
		name: "exec", title: "Exec, Start, Wait and Delete of a process that exits at once", unit: "ms", samples: 200, target: 1,
		sample: (*subject).exec, floor: (*subject).bareExec, floorTitle: "runc's exec alone",
	},
	{name: "probe", title: "CPU of the shim's own processes for an exec probe", unit: "ms", samples: 21, target: 0.75, sample: (*subject).probeCPU},
	{
		name: "stdout", title: "{output} MiB through stdout, first byte to last", unit: "ms", samples: 15, target: 0.55,
		sample: (*subject).stdout, floor: (*subject).barePipe, floorTitle: "a bare pipe",
	},
	{name: "state", title: "State", unit: "ms", samples: 3000, target: 1.25, sample: (*subject).state},
	{
		name: "memory", title: "PSS for each of {containers} idle containers", unit: "KiB", samples: 5, target: 0.24, crowded: true,
		sample: (*subject).memory, floor: bareGo(0), floorTitle: "an empty Go program",
	},
	{
		name: "working", title: "PSS for each of {containers} containers after {stats} Stats calls and {probes} exec probes each",
		unit: "KiB", samples: 5, target: 0.28, crowded: true, sample: (*subject).workingMemory,
		floor: bareGo(10), floorTitle: "an empty Go program after 10 garbage collections",
	},
	{
		name: "recovery", title: "SIGKILL of the server to an answer to Stats, with {containers} tasks", unit: "ms", samples: 20, target: 250,
		crowded: true, oursOnly: true, sample: (*subject).recovery,
	},
	{name: "startup", title: "containerd's start-up with {containers} tasks", unit: "ms", samples: 10, target: 0.30, crowded: true, sample: (*subject).startup},
}

const killedCode = 128 + uint32(syscall.SIGKILL)

func milliseconds(d time.Duration) float64 { return d.Seconds() * 1000 }

func (s *subject) lifecycle(ctx context.Context) (float64, error) {
	container, err := s.newContainer(ctx, "exit 0")
	if err != nil {
		return 0, err
	}
	began := time.Now()
	task, exited, err := startTask(ctx, container, cio.NullIO)
	if err != nil {
		return 0, err
	}
	if err := finish(ctx, task, <-exited, 0); err != nil {
		return 0, err
	}
	took := time.Since(began)
	return milliseconds(took), container.Delete(ctx, containerd.WithSnapshotCleanup)
}

func (s *subject) kill(ctx context.Context) (float64, error) { return s.timeKill(ctx, atOnce) }

func (s *subject) busyKill(ctx context.Context) (float64, error) {
	return s.timeKill(ctx, s.onBusyDisk)
}

func (s *subject) timeKill(ctx context.Context, timed timer) (float64, error) {
	name := s.newID()
	container, err := s.newContainer(ctx, "mark "+name+" pause")
	if err != nil {
		return 0, err
	}
	task, exited, err := startTask(ctx, container, cio.NullIO)
	if err != nil {
		return 0, err
	}
	if err := harness.Until(ctx, func() error {
		if s.Marks(name) == 0 {
			return errors.New("the workload has not begun")
		}
		return nil
	}); err != nil {
		return 0, err
	}
	var status containerd.ExitStatus
	took, err := timed(ctx, func() error {
		err := task.Kill(ctx, syscall.SIGKILL)
		if err == nil {
			status = <-exited
		}
		return err
	})
	if err != nil {
		return 0, err
	}
	return took, errors.Join(finish(ctx, task, status, killedCode), container.Delete(ctx, containerd.WithSnapshotCleanup))
}

func (s *subject) exec(ctx context.Context) (float64, error) {
	began := time.Now()
	err := s.runExec(ctx, s.residents[0], "exit 0", cio.NullIO)
	return milliseconds(time.Since(began)), err
}

func (s *subject) state(ctx context.Context) (float64, error) {
	began := time.Now()
	_, err := s.residents[0].Status(ctx)
	return milliseconds(time.Since(began)), err
}

// A stopwatch is a reader of output that notes when it came.
type stopwatch struct {
	first, last time.Time
	bytes       int
}

func (w *stopwatch) Write(p []byte) (int, error) {
	w.last = time.Now()
	if w.bytes == 0 {
		w.first = w.last
	}
	w.bytes += len(p)
	return len(p), nil
}

func (w *stopwatch) result(wantMiB int) (float64, error) {
	if w.bytes != wantMiB<<20 {
		return 0, fmt.Errorf("read %d bytes of %d", w.bytes, wantMiB<<20)
	}
	return milliseconds(w.last.Sub(w.first)), nil
}

// payload makes a file of zeros. The workload has read all of it before its first byte starts the stopwatch.
func (s *subject) payload() (string, error) {
	path := filepath.Join(s.SharedDir(), "payload")
	f, err := os.OpenFile(path, os.O_WRONLY|os.O_CREATE, 0o644)
	if err != nil {
		return "", err
	}
	return path, errors.Join(f.Truncate(int64(s.outputMiB)<<20), f.Close())
}

func (s *subject) stdout(ctx context.Context) (float64, error) {
	path, err := s.payload()
	if err != nil {
		return 0, err
	}
	container, err := s.newContainer(ctx, "show /shared/"+filepath.Base(path))
	if err != nil {
		return 0, err
	}
	var reader stopwatch
	task, exited, err := startTask(ctx, container, s.Streams(nil, &reader, io.Discard))
	if err != nil {
		return 0, err
	}
	status := <-exited
	task.IO().Wait()
	if err := errors.Join(finish(ctx, task, status, 0), container.Delete(ctx, containerd.WithSnapshotCleanup)); err != nil {
		return 0, err
	}
	return reader.result(s.outputMiB)
}

// recovery uses Stats because only the server can answer it. The keeper answers State by itself.
func (s *subject) recovery(ctx context.Context) (float64, error) {
	// The server that is killed has every task, and has been up for a while.
	for _, task := range s.residents {
		if _, err := task.Metrics(ctx); err != nil {
			return 0, err
		}
	}
	time.Sleep(time.Second)
	pid, err := s.ServerPid(ctx)
	if err != nil {
		return 0, err
	}
	task := s.residents[rand.IntN(len(s.residents))]
	began := time.Now()
	if err := s.Signal(pid, syscall.SIGKILL); err != nil {
		return 0, err
	}
	_, err = task.Metrics(ctx)
	return milliseconds(time.Since(began)), err
}

var bootedLine = regexp.MustCompile(`containerd successfully booted in ([0-9.]+s)`)

// startup takes containerd's own figure, which no polling blurs.
func (s *subject) startup(ctx context.Context) (float64, error) {
	if err := errors.Join(s.StopContainerd(syscall.SIGTERM), os.Truncate(s.ContainerdLog(), 0), s.StartContainerd(ctx)); err != nil {
		return 0, err
	}
	var took time.Duration
	if err := harness.Until(ctx, func() error {
		log, err := os.ReadFile(s.ContainerdLog())
		match := bootedLine.FindSubmatch(log)
		if match == nil {
			return errors.Join(errors.New("containerd has not logged its start-up time"), err)
		}
		took, err = time.ParseDuration(string(match[1]))
		return err
	}); err != nil {
		return 0, err
	}
	list, err := s.Client.TaskService().List(ctx, &tasks.ListTasksRequest{})
	if err == nil && len(list.Tasks) != len(s.residents) {
		err = fmt.Errorf("containerd has %d of %d tasks", len(list.Tasks), len(s.residents))
	}
	return milliseconds(took), err
}
