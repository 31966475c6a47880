package integration

import (
	"bytes"
	"fmt"
	"io"
	"os"
	"syscall"
	"testing"
	"time"

	containerd "github.com/containerd/containerd/v2/client"
	"github.com/containerd/containerd/v2/pkg/cio"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sandboxshim/sandboxshim/integration/internal/harness"
)

func TestNullStdio(t *testing.T) {
	f := parallelNode(t, harness.Options{})
	steps := fmt.Sprintf("cat count 0 %d count-err 0 %[1]d exit 3", linesPerMiB)
	requireExit(f, f.Run(harness.Container{ID: "null", Steps: steps}, cio.NullIO), 3)
}

func TestFIFOsAreWholeAndEndBeforeDelete(t *testing.T) {
	f := parallelNode(t, harness.Options{})
	var stdout, stderr harness.Buffer
	steps := fmt.Sprintf("count 0 %d count-err 0 %d", 4*linesPerMiB, linesPerMiB)
	task := f.Run(harness.Container{ID: "chatty", Steps: steps}, f.Streams(nil, &stdout, &stderr))
	f.Wait(task)
	task.IO().Wait()
	requireNumbered(f, []byte(stdout.String()), 4*linesPerMiB)
	requireNumbered(f, []byte(stderr.String()), linesPerMiB)
	requireExit(f, task, 0)
}

func TestStdinStaysOpenUntilCloseIO(t *testing.T) {
	f := parallelNode(t, harness.Options{})
	host := f.Run(harness.Container{ID: "host", Steps: "pause"}, nil)
	for name, start := range map[string]func(*harness.Fixture, cio.Creator) containerd.Process{
		"init": func(f *harness.Fixture, stdio cio.Creator) containerd.Process {
			return f.Run(harness.Container{ID: "cat", Steps: "cat exit 3"}, stdio)
		},
		"exec": func(f *harness.Fixture, stdio cio.Creator) containerd.Process {
			return f.Exec(host, "cat", "cat exit 3", stdio)
		},
	} {
		t.Run(name, func(t *testing.T) {
			f := f.For(t)
			stdin, stdout := newFIFO(f, name+"-stdin"), newFIFO(f, name+"-stdout")
			reader := stdout.reader()
			cat := start(f, unattended(cio.Config{Stdin: stdin.path, Stdout: stdout.path}))

			for _, line := range []string{"first client\n", "second client\n"} {
				writer := stdin.writer()
				writeString(f, writer, line)
				f.Must(writer.Close())
				assert.Equal(t, line, string(readBytes(f, reader, len(line))))
				beginWait(f, cat).requirePending()
				f.Restart(syscall.SIGKILL)
			}

			f.Must(cat.CloseIO(f.Ctx, containerd.WithStdinCloser))
			assert.EqualValues(t, 3, f.Wait(cat).Code)
			assert.Empty(t, readAll(f, reader))
		})
	}
}

func TestLargeInputIsWhole(t *testing.T) {
	f := parallelNode(t, harness.Options{})
	stdin, stdout := newFIFO(f, "stdin"), newFIFO(f, "stdout")
	reader := stdout.reader()
	task := f.Run(harness.Container{ID: "cat", Steps: "cat"}, unattended(cio.Config{Stdin: stdin.path, Stdout: stdout.path}))
	writer := stdin.writer()
	// A client may say that it will close before it has written.
	f.Must(task.CloseIO(f.Ctx, containerd.WithStdinCloser))
	written := inBackground(func() error {
		defer writer.Close()
		return errorOf(writer.Write(harness.Numbered(0, 2*linesPerMiB)))
	})
	requireNumbered(f, readAll(f, reader), 2*linesPerMiB)
	f.Must(written())
	requireExit(f, task, 0)
}

func TestDeleteWaitsForAReaderThatIsDraining(t *testing.T) {
	f := parallelNode(t, harness.Options{})
	stdout := newFIFO(f, "stdout")
	task := f.Run(harness.Container{ID: "chatty", Steps: fmt.Sprint("count 0 ", 2*linesPerMiB)}, stdout.asStdout())
	f.Wait(task)

	reader := stdout.reader()
	output := readBytes(f, reader, 256<<10)
	deleted := inBackground(func() error { return errorOf(task.Delete(f.Ctx)) })
	output = append(output, readAll(f, slowReader{reader})...)
	f.Must(deleted())
	requireNumbered(f, output, 2*linesPerMiB)
}

type slowReader struct{ io.Reader }

func (r slowReader) Read(p []byte) (int, error) {
	time.Sleep(2 * time.Millisecond)
	return r.Reader.Read(p[:min(len(p), 8<<10)])
}

// The output reaches the next reader whole and in order, also after the exit.
func TestOutputSpoolsWhileNobodyReads(t *testing.T) {
	f := parallelNode(t, harness.Options{})
	const batch = 4 * linesPerMiB
	stdout, stderr := newFIFO(f, "stdout"), newFIFO(f, "stderr")
	steps := fmt.Sprintf("count 0 %[1]d count-err 0 %[1]d mark one await two count %[1]d %[1]d print end exit 42", batch)
	task := f.Run(harness.Container{ID: "unread", Steps: steps}, unattended(cio.Config{Stdout: stdout.path, Stderr: stderr.path}))
	f.AwaitMark("one")
	f.Eventually("the output is in the spool", func() bool { return spooled(f) > 7<<20 })

	// The first reader leaves in the middle of a line, and of the spool.
	first := stdout.reader()
	output := readBytes(f, first, 1<<20+5)
	f.Must(first.Close())
	f.Down(syscall.SIGKILL)
	f.Must(f.KillServer(f.Ctx))
	endNow(f, "two", task)
	f.Up()
	requireStopped(f, task, 42)

	output = append(output, readAll(f, stdout.reader())...)
	output, whole := bytes.CutSuffix(output, []byte("end"))
	assert.True(t, whole, "the last, short line is missing")
	requireNumbered(f, output, 2*batch)
	requireNumbered(f, readAll(f, stderr.reader()), batch)
	assert.Zero(t, spooled(f))
	requireExit(f, task, 42)
}

func TestShortOutputWaitsForALateReader(t *testing.T) {
	f := parallelNode(t, harness.Options{})
	stdout := newFIFO(f, "stdout")
	// What a reader leaves in the FIFO must not go with it.
	early := stdout.reader()
	task := f.Run(harness.Container{ID: "brief", Steps: "echo one echo two"}, stdout.asStdout())
	f.Wait(task)
	assert.Equal(t, "one\n", string(readBytes(f, early, 4)))
	f.Must(early.Close())
	f.Restart(syscall.SIGTERM)
	assert.Equal(t, "two\n", string(readAll(f, stdout.reader())))
}

// CRI's recovery opens an exited task's FIFOs in the background and deletes it WithProcessKill. Once
// that Kill returns, the client gives up the FIFOs that are not yet open.
func TestKillOfAnExitedTaskGivesItsReaderTimeToOpen(t *testing.T) {
	const allowance, lateness = time.Second, 100 * time.Millisecond
	f := parallelNode(t, harness.Options{})
	stdout := newFIFO(f, "stdout")
	task := f.Run(harness.Container{ID: "brief", Steps: "echo last"}, stdout.asStdout())
	f.Wait(task)
	f.Restart(syscall.SIGKILL)
	killAll := func() error { return task.Kill(f.Ctx, syscall.SIGKILL, containerd.WithKillAll) }
	f.Must(killAll()) // no reader ever comes

	var returned time.Time
	began := time.Now()
	killed := inBackground(func() error {
		defer func() { returned = time.Now() }()
		return killAll()
	})
	time.Sleep(lateness)
	opened := time.Now()
	assert.Equal(t, "last\n", string(readAll(f, stdout.reader())))
	f.Must(killed())
	assert.True(t, returned.After(opened) || returned.Sub(began) >= allowance, "Kill returned after %v", returned.Sub(began))
}

func TestFullSpoolBlocksAndLosesNothing(t *testing.T) {
	t.Parallel()
	for name, c := range map[string]struct {
		settings string
		mib      int
	}{
		"default":    {"", 64},
		"configured": {`spool_limit = "1MiB"`, 1},
	} {
		t.Run(name, func(t *testing.T) {
			f := parallelNode(t, harness.Options{Settings: c.settings})
			stdout := newFIFO(f, "stdout")
			lines := (c.mib + 4) * linesPerMiB
			task := f.Run(harness.Container{ID: "flood", Steps: fmt.Sprintf("count 0 %d mark done", lines)}, stdout.asStdout())
			limit := int64(c.mib << 20)
			f.Eventually("the spool fills", func() bool { return spooled(f) >= limit })
			beginWait(f, task).requirePending()
			f.Eventually("the spool stays at its limit", func() bool { return spooled(f) == limit })
			assert.Zero(t, f.Marks("done"))

			requireNumbered(f, readAll(f, stdout.reader()), lines)
			requireExit(f, task, 0)
		})
	}
}

func TestSlowReaderGetsBackPressure(t *testing.T) {
	f := parallelNode(t, harness.Options{})
	stdout := newFIFO(f, "stdout")
	reader := stdout.reader()
	task := f.Run(harness.Container{ID: "flood", Steps: fmt.Sprintf("count 0 %d mark done", 8*linesPerMiB)}, stdout.asStdout())
	output := readBytes(f, slowReader{reader}, 1<<20)

	requireHealthy(f, "neighbour")
	requireRunning(f, task)
	assert.Zero(t, f.Marks("done"))
	assert.Zero(t, spooled(f))
	requireNumbered(f, append(output, readAll(f, reader)...), 8*linesPerMiB)
	requireExit(f, task, 0)
}

func TestFullSpoolDiskBlocksAndLosesNothing(t *testing.T) {
	f := parallelNode(t, harness.Options{Settings: "spool_min_free = 1"})
	work := f.Root() + "/io.containerd.runtime.v2.task"
	f.Must(f.Mount("tmpfs", work, "tmpfs", 0, "size=1m"))
	stdout := newFIFO(f, "stdout")
	task := f.Run(harness.Container{ID: "flood", Steps: fmt.Sprint("count 0 ", 4*linesPerMiB)}, stdout.asStdout())
	f.Eventually("the disk fills", func() bool { return freeBlocks(f, work) == 0 })
	requireRunning(f, task)
	requireNumbered(f, readAll(f, stdout.reader()), 4*linesPerMiB)
	requireExit(f, task, 0)
}

func freeBlocks(f *harness.Fixture, dir string) uint64 {
	f.T.Helper()
	var stat syscall.Statfs_t
	f.Must(syscall.Statfs(f.HostPath(dir), &stat))
	return stat.Bfree
}

// fillDisk takes all the free space of a small file system in the node, until the function that it returns is called.
func fillDisk(f *harness.Fixture, dir string) (free func()) {
	f.T.Helper()
	require.Less(f.T, freeBlocks(f, dir), uint64(1<<14), "%s is not a small file system", dir)
	ballast := f.HostPath(dir + "/ballast")
	require.ErrorIs(f.T, os.WriteFile(ballast, make([]byte, (int(freeBlocks(f, dir))+1)*os.Getpagesize()), 0o600), syscall.ENOSPC)
	return func() { f.Must(os.Remove(ballast)) }
}
