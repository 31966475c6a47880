package main

import (
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"slices"
	"syscall"
	"testing"
	"time"

	"github.com/containerd/containerd/v2/pkg/cio"
	"github.com/containerd/containerd/v2/pkg/oci"
	"github.com/stretchr/testify/require"

	"github.com/sandboxshim/sandboxshim/integration/internal/harness"
	"github.com/sandboxshim/sandboxshim/internal/ledger/ledgerfile"
)

func parallelNode(t *testing.T) *harness.Fixture {
	t.Helper()
	t.Parallel()
	return harness.New(t, harness.Options{})
}

// holdings are what must not grow. Memory and threads are the Go runtime's to vary, and the benchmark's to show.
type holdings struct {
	KeeperDescriptors, ServerDescriptors int
	Files                                []string
	Bytes                                int64
}

func holdingsOf(f *harness.Fixture) (holdings, error) {
	keepers, server, err := shimUsage(f.Node)
	files, bytes := stateFiles(f.Node)
	return holdings{keepers.descriptors, server.descriptors, files, bytes}, err
}

// awaitFirstSweep waits for the one file that a new server adds unprompted.
func awaitFirstSweep(f *harness.Fixture) {
	f.T.Helper()
	f.Eventually("the server sweeps the ledger", func() bool {
		notes, _ := os.ReadFile(ledgerfile.Dir(f.LedgerDir()).Sweep())
		return len(notes) > 0
	})
}

func TestExecsLeaveNothingBehind(t *testing.T) {
	f := parallelNode(t)
	task, err := startIdle(f.Ctx, f.Node, "host", "")
	f.Must(err)
	run := func(from, to int) {
		f.Must(each(from, to, 2, func(i int) error { return runExec(f.Ctx, f.Node, task, i) }))
	}
	// The first of each kind may open what all later ones share.
	const round = int(execKinds)
	run(0, round)
	awaitFirstSweep(f)
	before, err := holdingsOf(f)
	f.Must(err)

	run(round, 7*round)
	f.Must(harness.Until(f.Ctx, func() error {
		after, err := holdingsOf(f)
		if after.KeeperDescriptors > before.KeeperDescriptors || after.ServerDescriptors > before.ServerDescriptors ||
			len(after.Files) > len(before.Files) || after.Bytes > before.Bytes {
			return errors.Join(fmt.Errorf("grew from\n%+v to\n%+v", before, after), err)
		}
		return err
	}))
}

func TestDeletedTasksFreeTheirDescriptors(t *testing.T) {
	f := parallelNode(t)
	f.Run(harness.Container{ID: "sandbox", Steps: "pause", Pod: "pod"}, nil)
	run := func(i int) {
		// Every other task shares the keeper that stays.
		c := harness.Container{ID: fmt.Sprint("c", i), Steps: "echo hello", Pod: []string{"pod", ""}[i%2]}
		task := f.Run(c, f.Streams(nil, io.Discard, io.Discard))
		f.Wait(task)
		f.Delete(task)
	}
	run(0)
	before, err := holdingsOf(f)
	f.Must(err)

	for i := 1; i <= 8; i++ {
		run(i)
	}
	f.Must(harness.Until(f.Ctx, func() error {
		after, err := holdingsOf(f)
		if after.KeeperDescriptors > before.KeeperDescriptors || after.ServerDescriptors > before.ServerDescriptors {
			return errors.Join(fmt.Errorf("grew from\n%+v to\n%+v", before, after), err)
		}
		return err
	}))
}

// populateVariously starts processes in each state that a shim might be tempted to poll or watch.
func populateVariously(f *harness.Fixture) {
	f.T.Helper()
	running, err := startIdle(f.Ctx, f.Node, "running", "")
	f.Must(err)
	_, err = f.Exec(running, "exec", "echo ready pause", f.Streams(nil, io.Discard, io.Discard)).Wait(f.Ctx)
	f.Must(err)

	stdin, typing := io.Pipe()
	f.T.Cleanup(func() { _ = typing.Close() })
	f.Run(harness.Container{ID: "terminal", Steps: "cat", Spec: []oci.SpecOpts{oci.WithTTY}}, f.Streams(stdin, io.Discard, nil, cio.WithTerminal))
	f.Must(f.Run(harness.Container{ID: "paused", Steps: "pause"}, nil).Pause(f.Ctx))
	f.Wait(f.Run(harness.Container{ID: "exited", Steps: "echo done"}, f.Streams(nil, io.Discard, io.Discard)))

	for _, id := range []string{"unread-1", "unread-2"} {
		fifo := filepath.Join(f.FIFODir(), id)
		f.Must(syscall.Mkfifo(fifo, 0o600))
		f.Run(harness.Container{ID: id, Steps: "count 0 20000 mark " + id + " pause"}, func(string) (cio.IO, error) {
			return cio.Load(cio.NewFIFOSet(cio.Config{Stdout: fifo}, nil))
		})
		f.AwaitMark(id)
	}
}

func TestContainersShareOneInotifyInstance(t *testing.T) {
	f := parallelNode(t)
	populateVariously(f)
	keepers, server, err := shimUsage(f.Node)
	f.Must(err)
	require.Positive(t, keepers.descriptors)
	require.Zero(t, keepers.inotify, "instances in keepers")
	require.LessOrEqual(t, server.inotify, 1, "instances in the server")
}

func TestIdleNodeDoesNotWake(t *testing.T) {
	// Each process must sleep this long once. The Go runtime itself wakes about once a minute.
	const quiet = 3 * time.Second
	f := parallelNode(t)
	populateVariously(f)
	awaitQuiet := func() {
		restless := append(f.Keepers(), f.Servers()...)
		require.Greater(t, len(restless), 6)
		wakeUps := func(p harness.Process) int {
			u, err := usageOf(f.Node, p)
			f.Must(err)
			require.Positive(t, u.wakeUps)
			return u.wakeUps
		}
		f.Must(harness.Until(f.Ctx, func() error {
			before := map[int]int{}
			for _, p := range restless {
				before[p.Pid] = wakeUps(p)
			}
			time.Sleep(quiet)
			if restless = slices.DeleteFunc(restless, func(p harness.Process) bool { return wakeUps(p) == before[p.Pid] }); len(restless) > 0 {
				return fmt.Errorf("these keep waking: %v", restless)
			}
			return nil
		}))
	}
	awaitQuiet()

	f.Must(f.KillServer(f.Ctx))
	_, err := f.ServerPid(f.Ctx)
	f.Must(err)
	awaitQuiet()
}
