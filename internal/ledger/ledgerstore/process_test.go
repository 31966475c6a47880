package ledgerstore

import (
	"bytes"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"
	"golang.org/x/sys/unix"

	"github.com/sandboxshim/sandboxshim/internal/ledger/ledgerfile"
	"github.com/sandboxshim/sandboxshim/ledger"
)

const childDir = "LEDGER_TEST_DIR"

// child runs the current test again in a process that finds dir in childDir.
func child(t *testing.T, dir string) *exec.Cmd {
	cmd := exec.CommandContext(t.Context(), os.Args[0], "-test.run=^"+t.Name()+"$")
	cmd.Env = append(os.Environ(), childDir+"="+dir)
	return cmd
}

func TestProcessesRaceToFinishWhileOneReads(t *testing.T) {
	const writers, runs = 3, 40
	if dir := os.Getenv(childDir); dir != "" {
		s := New(dir)
		for i := range runs {
			r := newRun(t, "job")
			r.RunID = fmt.Sprintf("%032x", i)
			require.NoError(t, s.Reserve(r))
			require.NoError(t, s.Update(started(r)))
			stored := mustFinish(t, s, ended(r, uint32(os.Getpid()), time.Now()))
			require.Empty(t, s.Maintain(Retention{MaxAge: time.Nanosecond}))
			fmt.Println(stored.RunID, *stored.ExitCode)
		}
		return
	}

	s := New(t.TempDir())
	outputs := make([][]byte, writers)
	var group errgroup.Group
	for i := range outputs {
		group.Go(func() (err error) {
			outputs[i], err = child(t, string(s.dir)).Output()
			return err
		})
	}
	done := make(chan error, 1)
	go func() { done <- group.Wait() }()
	for len(done) == 0 {
		require.Empty(t, list(t, s, ledger.Query{}).Problems)
	}
	require.NoError(t, <-done, "%s", outputs)
	records := list(t, s, ledger.Query{}).Records
	require.Len(t, records, runs)
	for _, r := range records {
		for _, output := range outputs {
			assert.Contains(t, string(output), fmt.Sprintln(r.RunID, *r.ExitCode), "every writer is told the exit that won")
		}
	}
}

func TestKilledWriterLosesNoFinishedRun(t *testing.T) {
	if dir := os.Getenv(childDir); dir != "" {
		for s := New(dir); ; {
			r := newRun(t, "job")
			require.NoError(t, s.Reserve(r))
			fmt.Println(mustFinish(t, s, ended(r, 42, time.Now())).RunID)
			require.NoError(t, s.Release(r))
		}
	}

	s := New(t.TempDir())
	for round := range 10 {
		cmd := child(t, string(s.dir))
		stdout, err := cmd.StdoutPipe()
		require.NoError(t, err)
		require.NoError(t, cmd.Start())
		var told bytes.Buffer
		first := make([]byte, 33)
		n, err := stdout.Read(first)
		require.NoError(t, err)
		told.Write(first[:n])
		time.Sleep(time.Duration(round) * 300 * time.Microsecond) // Moves the kill through the next run.
		require.NoError(t, cmd.Process.Kill())
		_, err = told.ReadFrom(stdout)
		require.NoError(t, err)
		require.ErrorContains(t, cmd.Wait(), "killed")

		for runID := range strings.FieldsSeq(told.String()) {
			assert.True(t, mustGet(t, s, ledger.Record{Namespace: "default", ID: "job", RunID: runID}).Authoritative())
		}
		require.Empty(t, s.Maintain(Retention{}))
	}
}

func TestFullDiskLosesNoExit(t *testing.T) {
	dir := os.Getenv(childDir)
	if dir == "" {
		cmd := child(t, t.TempDir())
		cmd.SysProcAttr = &syscall.SysProcAttr{Unshareflags: syscall.CLONE_NEWNS}
		output, err := cmd.CombinedOutput()
		require.NoError(t, err, "this test mounts a tmpfs, and needs root\n%s", output)
		return
	}

	// Each number of inodes makes Reserve fail at another step. With the last, blocks run out first.
	for _, inodes := range []int{21, 22, 23, 24, 25, 1000} {
		disk := filepath.Join(dir, strconv.Itoa(inodes))
		require.NoError(t, os.Mkdir(disk, 0o700))
		require.NoError(t, unix.Mount("tmpfs", disk, "tmpfs", 0, fmt.Sprint("size=256k,nr_inodes=", inodes)))
		s := New(disk)
		require.NoError(t, s.provideForgotten(s.dir, ledgerfile.Forgotten{})) // The shim's first record brings it.
		var reserved []ledger.Record
		for {
			r := newRun(t, fmt.Sprint("job", len(reserved)))
			before := filesIn(t, disk)
			if err := s.Reserve(r); err != nil {
				require.ErrorIs(t, err, unix.ENOSPC)
				require.Equal(t, before, filesIn(t, disk))
				break
			}
			reserved = append(reserved, r)
		}
		require.NotEmpty(t, reserved)
		for _, r := range reserved {
			require.NoError(t, s.Update(started(r)))
			want := ended(r, 42, time.Now())
			require.Equal(t, want, mustFinish(t, s, want))
		}
		for _, r := range reserved {
			require.NoError(t, s.Release(r))
		}
		require.Empty(t, s.Maintain(Retention{MaxAge: time.Nanosecond}))
		require.NoError(t, s.Reserve(newRun(t, "job0")), "retention has made room")
	}
}

func TestFinishQueuesBehindAnotherWriter(t *testing.T) {
	for _, replaced := range []bool{false, true} {
		s, r := New(t.TempDir()), newRun(t, "job")
		require.NoError(t, s.Reserve(r))
		first, told := ended(r, 1, time.Now()), make(chan ledger.Record, 1)
		var stat unix.Stat_t
		require.NoError(t, unix.Stat(s.path(r), &stat))
		queued := regexp.MustCompile(fmt.Sprintf(`-> FLOCK .*:%d `, stat.Ino))

		require.NoError(t, s.locked(ledgerfile.KeyOf(r), func(file *os.File) error {
			go func() {
				stored, err := s.Finish(ended(r, 2, time.Now()))
				assert.NoError(t, err)
				told <- stored
			}()
			require.Eventually(t, func() bool {
				locks, _ := os.ReadFile("/proc/locks")
				return queued.Match(locks) || len(told) > 0
			}, time.Minute, time.Millisecond)
			if replaced {
				return errors.Join(os.Remove(file.Name()), s.create(first, false))
			}
			_, err := s.patch(file, first)
			return err
		}))
		assert.Equal(t, first, <-told)
		assert.Equal(t, first, mustGet(t, s, r))
	}
}
