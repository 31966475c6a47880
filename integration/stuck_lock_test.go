package integration

import (
	"fmt"
	"os"
	"slices"
	"strconv"
	"syscall"
	"testing"
	"time"

	containerd "github.com/containerd/containerd/v2/client"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/sandboxshim/sandboxshim/integration/internal/harness"
	"github.com/sandboxshim/sandboxshim/internal/sys/proc"
)

// wellBeforeBusy is less than the minute that a keeper gives a server which is short of CPU.
const wellBeforeBusy = 30 * time.Second

// The keepers kill the successor, and start the old version again.
func TestServerDiesWhileItsSuccessorHangs(t *testing.T) {
	t.Parallel()
	for name, hang := range map[string]string{
		"asleep":              "exec sleep 3600",
		"stopped":             "kill -STOP $$",
		"spinning":            "while :; do :; done",
		"waiting for a child": "sleep 3600; exit",
	} {
		t.Run(name, func(t *testing.T) {
			f := parallelNode(t, harness.Options{PrivateShim: true})
			task := f.Run(harness.Container{ID: "steady", Steps: "pause"}, nil)
			killServerUnderAHungSuccessor(f, task, hang)
		})
	}
}

// killServerUnderAHungSuccessor requires that a running task, and new ones, are served afterwards.
func killServerUnderAHungSuccessor(f *harness.Fixture, task containerd.Task, hang string) {
	f.T.Helper()
	server := serverPid(f)
	f.Must(harness.InstallScript(`echo >>"`+f.SharedDir()+`/hung"; `+hang, installedShim(f)))
	upgraded := inBackground(func() error { return f.Command(f.Ctx, "sandboxctl", "upgrade").Run() })
	f.AwaitMark("hung")
	f.Eventually("the successor is announced", func() bool {
		_, isSuccessor, _ := serverDirOf(f, f.Address()).Announced()
		return isSuccessor
	})
	f.Must(f.Signal(server, syscall.SIGKILL))
	reinstall(f)

	require.NoError(f.T, errorOf(task.Metrics(within(f, wellBeforeBusy))))
	awaitRecorded(f, requireOthersServed(f, task)...)
	require.Error(f.T, upgraded())
}

// The holder stands for a keeper that is stopped while it starts a server, or for its child between fork and exec.
func TestLockOfTheServerIsHeldByAnother(t *testing.T) {
	t.Parallel()
	for name, listens := range map[string]bool{"without the socket": false, "with the socket": true} {
		t.Run(name, func(t *testing.T) {
			f := parallelNode(t, harness.Options{})
			first := f.Run(harness.Container{ID: "first", Steps: "pause"}, nil)
			second := f.Run(harness.Container{ID: "second", Steps: "await go exit 42"}, nil)
			keepers := keeperPids(f)
			for _, pid := range keepers {
				suspend(f, pid)
			}
			f.Must(f.KillServer(f.Ctx))
			var lock, listener *os.File
			f.Must(harness.Until(f.Ctx, func() (err error) {
				lock, listener, err = serverDirOf(f, f.Address()).Claim()
				return err
			}))
			defer lock.Close()
			defer listener.Close()
			if !listens {
				f.Must(listener.Close())
			}
			for _, pid := range keepers {
				f.Must(f.Signal(pid, syscall.SIGCONT))
			}

			require.NoError(t, errorOf(first.Metrics(within(f, wellBeforeBusy))))
			awaitServer(f)
			awaitRecorded(f, requireOthersServed(f, first)...)
			endNow(f, "go")
			requireExit(f, second, 42)
		})
	}
}

// A new server serves within seconds, although the old one's lock, socket and connections stay open.
func TestChildOfADeadServerHoldsAllItsDescriptors(t *testing.T) {
	f := parallelNode(t, harness.Options{})
	task := f.Run(harness.Container{ID: "steady", Steps: "pause"}, nil)
	server := serverPid(f)
	suspend(f, server)
	copies := copyDescriptors(f, server)
	f.Must(f.Signal(server, syscall.SIGKILL))

	require.NoError(t, errorOf(task.Metrics(within(f, wellBeforeBusy))))
	awaitRecorded(f, requireOthersServed(f, task)...)
	for _, fd := range copies {
		f.Must(syscall.Close(fd))
	}
}

func TestStoppedWorkerEndsWithItsServer(t *testing.T) {
	f := parallelNode(t, harness.Options{})
	task := f.Run(harness.Container{ID: "steady", Steps: "pause"}, nil)
	worker, err := f.WorkerPid(f.Ctx)
	f.Must(err)
	server := serverPid(f)
	suspend(f, server) // or it might replace the worker itself
	suspend(f, worker)
	f.Must(f.Signal(server, syscall.SIGKILL))
	f.Must(f.AwaitEnd(f.Ctx, worker))
	awaitRecorded(f, requireOthersServed(f, task)...)
}

// copyDescriptors takes what a fork of a process would have.
func copyDescriptors(f *harness.Fixture, pid int) (copies []int) {
	f.T.Helper()
	namespace := stat(f, f.ProcPath(pid, "ns/pid"))
	all, err := proc.All()
	f.Must(err)
	outside := slices.IndexFunc(all, func(other int) bool {
		theirs, err := os.Stat(fmt.Sprintf("/proc/%d/ns/pid", other))
		return err == nil && os.SameFile(namespace, theirs) && proc.InnermostPid(other) == pid
	})
	require.NotEqual(f.T, -1, outside)
	pidfd, err := unix.PidfdOpen(all[outside], 0)
	f.Must(err)
	defer unix.Close(pidfd)
	entries, err := os.ReadDir(f.ProcPath(pid, "fd"))
	f.Must(err)
	for _, entry := range entries {
		theirs, _ := strconv.Atoi(entry.Name())
		ours, err := unix.PidfdGetfd(pidfd, theirs, 0)
		f.Must(err)
		copies = append(copies, ours)
	}
	return copies
}
