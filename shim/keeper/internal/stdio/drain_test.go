package stdio

import (
	"bytes"
	"errors"
	"io"
	"os"
	"os/signal"
	"path/filepath"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/sandboxshim/sandboxshim/internal/protocol/wire"
	"github.com/sandboxshim/sandboxshim/shim/keeper/internal/child"
	"github.com/sandboxshim/sandboxshim/shim/keeper/internal/limits"
)

// assertDrainsEarly checks that Drain does not sit out the limit for undelivered output.
func assertDrainsEarly(t *testing.T, s *Set) {
	t.Helper()
	began := time.Now()
	s.Drain()
	assert.Less(t, time.Since(began), limits.Drain)
}

func TestDrainLeavesShortOutputInTheFIFOOfAnIdleReader(t *testing.T) {
	// A pipe has 16 slots, and the lines must share them as they do under the runc shim.
	for name, lines := range map[string]int{"one line": 1, "more lines than slots": 100} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			s := newStream(t, 1<<20)
			idle := s.reader(t)
			for range lines {
				_, err := s.process.WriteString("line\n")
				require.NoError(t, err)
				s.Flush(false, time.Millisecond, time.Minute) // so that each line travels alone
			}
			require.NoError(t, s.process.Close())
			assertDrainsEarly(t, s.Set)

			got, err := io.ReadAll(idle)
			require.NoError(t, err)
			assert.Equal(t, strings.Repeat("line\n", lines), string(got))
		})
	}
}

// CRI removes a container's FIFOs when containerd is stopped in the middle of its start.
func TestFlushExpectsNoReaderOfARemovedFIFO(t *testing.T) {
	s := newStream(t, 1<<20)
	_, err := s.process.WriteString("unread\n")
	require.NoError(t, err)
	require.Eventually(t, func() bool { return s.Spooled() > 0 }, time.Minute, time.Millisecond)
	flushWaits := func() bool {
		exists, _ := s.backlog(true)
		return exists
	}
	assert.True(t, flushWaits(), "a reader can still open the FIFO")

	require.NoError(t, os.Remove(s.fifo))
	assert.False(t, flushWaits(), "no reader can open the FIFO")

	// A reader that has it open all the same is still waited for. This one reads nothing.
	fd, err := reopen(s.outputs[0].destination, unix.O_RDONLY|unix.O_NONBLOCK)
	require.NoError(t, err)
	defer unix.Close(fd)
	require.Eventually(t, flushWaits, time.Minute, time.Millisecond)
}

func TestReaderThatComesAfterASpoolWasLimitedGetsAllOfIt(t *testing.T) {
	s := newStream(t, 4<<20)
	want := noise(3 << 20)
	_, err := s.process.Write(want)
	require.NoError(t, errors.Join(err, s.process.Close()))
	s.LimitSpools(0)

	got, err := io.ReadAll(s.reader(t))
	require.NoError(t, err)
	assert.True(t, bytes.Equal(want, got), "got %d of %d bytes", len(got), len(want))
}

func TestStalledLoggerGetsSIGTERMAndThenTheRest(t *testing.T) {
	dir := t.TempDir()
	fifo := filepath.Join(dir, "stdout")
	require.NoError(t, unix.Mkfifo(fifo, 0o600))
	const readsOnlyAfterSIGTERM = `trap 'exec cat <&3 >log' TERM; exec 5>&-; while :; do sleep 0.1; done`
	s, err := Open(wire.Stdio{
		Stdout: fifo, UID: uint32(os.Getuid()), GID: uint32(os.Getgid()),
		Logger: wire.Logger{Path: "/bin/sh", Args: []string{"-c", readsOnlyAfterSIGTERM}, Env: os.Environ()},
	}, dir, startReaper(t), nil)
	require.NoError(t, err)
	defer s.Close()
	fd, err := unix.Dup(int(s.Files[1].Fd()))
	require.NoError(t, err)
	process := os.NewFile(uintptr(fd), "stdout")
	require.NoError(t, s.Start())

	want := noise(20 * os.Getpagesize()) // more than the FIFO holds
	_, err = process.Write(want)
	require.NoError(t, errors.Join(err, process.Close()))
	assertDrainsEarly(t, s)

	got, err := os.ReadFile(filepath.Join(dir, "log"))
	require.NoError(t, err)
	assert.True(t, bytes.Equal(want, got), "got %d of %d bytes", len(got), len(want))
}

func startReaper(t *testing.T) *child.Reaper {
	t.Helper()
	reaper, err := child.NewReaper()
	require.NoError(t, err)
	exits := make(chan os.Signal, 1)
	signal.Notify(exits, unix.SIGCHLD)
	var reaping sync.WaitGroup
	reaping.Go(func() {
		for range exits {
			reaper.Reap()
		}
	})
	t.Cleanup(func() {
		signal.Stop(exits)
		close(exits)
		reaping.Wait()
	})
	return reaper
}
