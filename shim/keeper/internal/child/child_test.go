package child

import (
	"fmt"
	"os"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
)

// These tests reap by hand, at the moment that each is about.

func shell(t *testing.T, r *Reaper, script string) *Child {
	t.Helper()
	c, err := r.Start("/bin/sh", []string{"sh", "-c", script}, &syscall.ProcAttr{Dir: t.TempDir(), Env: os.Environ()}, nil)
	require.NoError(t, err)
	return c
}

func awaitZombie(t *testing.T, pid int) {
	t.Helper()
	err := error(unix.EINTR)
	for err == unix.EINTR { //nolint:errorlint // straight from the system call
		err = unix.Waitid(unix.P_PID, pid, new(unix.Siginfo), unix.WEXITED|unix.WNOWAIT, nil)
	}
	require.NoError(t, err)
}

// orphan starts a process as a runtime does: from a parent that then exits.
func orphan(t *testing.T, r *Reaper) int {
	t.Helper()
	pidFile := t.TempDir() + "/pid"
	parent := shell(t, r, "sleep 1000 & echo $! >"+pidFile)
	awaitZombie(t, parent.Pid)
	r.Reap()
	return readPid(t, pidFile)
}

func readPid(t *testing.T, path string) int {
	t.Helper()
	content, err := os.ReadFile(path)
	require.NoError(t, err)
	pid, err := strconv.Atoi(strings.TrimSpace(string(content)))
	require.NoError(t, err)
	return pid
}

func newReaper(t *testing.T) *Reaper {
	t.Helper()
	r, err := NewReaper()
	require.NoError(t, err)
	return r
}

func TestStatusIsTheKernels(t *testing.T) {
	r := newReaper(t)
	for script, want := range map[string]unix.WaitStatus{"exit 0": 0, "exit 137": 137 << 8, "exit 255": 255 << 8, "kill -9 $$": 9} {
		c := shell(t, r, script)
		awaitZombie(t, c.Pid)
		r.Reap()
		<-c.Done
		assert.Equal(t, want, c.Exit.Status, script)
		assert.Positive(t, c.Exit.MaxRSS)
		assert.ErrorIs(t, c.Signal(unix.SIGKILL), ErrExited)
	}
}

func TestExitIsObservedBeforeTheReaping(t *testing.T) {
	r := newReaper(t)
	w := r.Watch()
	defer w.Close()
	pid := orphan(t, r)
	stillThere := os.ErrInvalid
	c, err := w.Adopt(pid, time.Time{}, func(Exit) { _, stillThere = os.Stat(fmt.Sprint("/proc/", pid)) })
	require.NoError(t, err)

	require.NoError(t, c.Signal(unix.SIGTERM))
	awaitZombie(t, pid)
	r.Reap()
	require.NoError(t, stillThere)
	assert.Equal(t, unix.SIGTERM, c.Exit.Status.Signal())
	assert.NoDirExists(t, fmt.Sprint("/proc/", pid))
}

func TestExitBeforeAdoptionGoesOnlyToAWatchThatSawIt(t *testing.T) {
	r := newReaper(t)
	early := r.Watch()
	defer early.Close()
	pid := orphan(t, r)
	require.NoError(t, unix.Kill(pid, unix.SIGKILL))
	awaitZombie(t, pid)
	r.Reap()

	late := r.Watch()
	defer late.Close()
	// The process is gone, so the deadline is not waited for.
	_, err := late.Adopt(pid, time.Now().Add(time.Hour), func(Exit) { t.Error("a later launch got an earlier process's exit") })
	require.Error(t, err)

	var seen Exit
	c, err := early.Adopt(pid, time.Time{}, func(e Exit) { seen = e })
	require.NoError(t, err)
	assert.Equal(t, unix.SIGKILL, seen.Status.Signal())
	assert.ErrorIs(t, c.Signal(unix.SIGKILL), ErrExited)
}

func TestProcessIsAdoptedWhenItsParentLeavesLate(t *testing.T) {
	r := newReaper(t)
	w := r.Watch()
	defer w.Close()
	pidPipe := t.TempDir() + "/pid"
	require.NoError(t, unix.Mkfifo(pidPipe, 0o600))
	helper := shell(t, r, "sleep 1000 & echo $! >"+pidPipe+"; exec sleep 0.2")
	pid := readPid(t, pidPipe)

	c, err := w.Adopt(pid, time.Now().Add(time.Minute), nil)
	require.NoError(t, err)
	require.NoError(t, c.Signal(unix.SIGTERM))
	awaitZombie(t, pid)
	awaitZombie(t, helper.Pid)
	r.Reap()
	assert.Equal(t, unix.SIGTERM, c.Exit.Status.Signal())
}

func TestBystandersAreNotAdopted(t *testing.T) {
	r := newReaper(t)
	w := r.Watch()
	defer w.Close()
	known := shell(t, r, "exec sleep 1000")
	for _, pid := range []int{os.Getppid(), known.Pid} {
		_, err := w.Adopt(pid, time.Time{}, nil)
		assert.ErrorContains(t, err, "not a new child")
	}
	require.NoError(t, known.Signal(unix.SIGKILL))
	awaitZombie(t, known.Pid)
	r.Reap()
}
