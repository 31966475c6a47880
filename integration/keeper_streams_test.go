package integration

// These tests also run under the stock shim. Each says where that differs.

import (
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"

	taskapi "github.com/containerd/containerd/api/runtime/task/v3"
	runcoptions "github.com/containerd/containerd/api/types/runc/options"
	containerd "github.com/containerd/containerd/v2/client"
	"github.com/containerd/containerd/v2/pkg/cio"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
	"google.golang.org/grpc/codes"
	"google.golang.org/protobuf/types/known/anypb"

	"github.com/sandboxshim/sandboxshim/integration/internal/harness"
)

// stockDrain is how long the stock shim's Delete lets the children of an exec go on writing.
const stockDrain = 10 * time.Second

// withNullStderr is unattended for the stock shim too, which refuses a stdout without a stderr.
func withNullStderr(config cio.Config) cio.Creator {
	config.Stderr = os.DevNull
	return unattended(config)
}

// execWithChild starts an exec that leaves a child in the background, and then does its own steps.
func execWithChild(f *harness.Fixture, task containerd.Task, id, child, steps string, stdio cio.Creator) containerd.Process {
	f.T.Helper()
	spec := harness.ProcessSpec("background")
	spec.Args = append(append(spec.Args, child), strings.Fields(steps)...)
	exec, err := task.Exec(f.Ctx, id, spec, stdio)
	f.Must(err)
	f.Must(exec.Start(f.Ctx))
	return exec
}

// awaitSplices waits until so many threads in the node sleep in a splice that waits for a socket.
func awaitSplices(f *harness.Fixture, count int) {
	f.T.Helper()
	f.Eventually("the splices block", func() bool {
		blocked := 0
		for _, p := range f.Processes() {
			if !slices.Contains(p.Args, "splice") {
				continue
			}
			threads, _ := filepath.Glob(f.ProcPath(p.Pid, "task/*/syscall"))
			for _, thread := range threads {
				if call, _ := os.ReadFile(thread); strings.HasPrefix(string(call), strconv.Itoa(unix.SYS_SPLICE)+" ") {
					blocked++
				}
			}
		}
		return blocked == count
	})
}

// The stock shim does not answer the exec's Delete for as long as the child lives.
func TestChildThatHoldsItsPipesLockHoldsNoCallUp(t *testing.T) {
	f := parallelNode(t, harness.Options{})
	task := f.Run(harness.Container{ID: "host", Steps: "pause"}, nil)
	stdout := newFIFO(f, "stdout")
	reader := stdout.reader()
	exec := execWithChild(f, task, "exec", "splice 1", "await go exit 3", withNullStderr(cio.Config{Stdout: stdout.path}))
	awaitSplices(f, 1)
	f.Must(f.Trigger("go"))
	require.EqualValues(t, 3, f.Wait(exec).Code)

	f.Restart(syscall.SIGKILL)
	requireRunning(f, task)
	assert.EqualValues(t, 4, f.Wait(f.Exec(task, "next", "exit 4", nil)).Code)
	deleted, err := exec.Delete(within(f, 3*stockDrain))
	f.Must(err)
	assert.EqualValues(t, 3, deleted.ExitCode())
	assert.Empty(t, readAll(f, reader))

	f.Must(task.Kill(within(f, deleteDeadline), syscall.SIGKILL))
	requireDeleted(f, "host", requireStopped(f, task, 137))
}

// With output in the locked pipe, the shim's own read blocks. That must not spread to the reader.
func TestLockedPipeWithOutputDoesNotBlockItsReader(t *testing.T) {
	f := parallelNode(t, harness.Options{})
	task := f.Run(harness.Container{ID: "host", Steps: "pause"}, nil)
	// Which of two pipes the kernel locks first depends on their addresses, so there are several.
	var readers []int
	var execs []containerd.Process
	for i := range 8 {
		stdout := newFIFO(f, fmt.Sprint("stdout", i))
		reader, err := unix.Open(stdout.path, unix.O_RDONLY|unix.O_NONBLOCK|unix.O_CLOEXEC, 0)
		f.Must(err)
		readers = append(readers, reader)
		execs = append(execs, execWithChild(f, task, fmt.Sprint("e", i), "await write echo stuck splice 1", "await go exit 3", withNullStderr(cio.Config{Stdout: stdout.path})))
	}
	shim := shimPidOf(f, "host")
	suspend(f, shim)
	f.Must(f.Trigger("write"))
	awaitSplices(f, len(execs))
	f.Must(f.Signal(shim, syscall.SIGCONT))
	f.Must(f.Trigger("go"))
	for _, exec := range execs {
		require.EqualValues(t, 3, f.Wait(exec).Code)
	}

	left := make(chan struct{})
	go func() {
		defer close(left)
		for _, reader := range readers {
			_, _ = unix.Read(reader, make([]byte, 1))
			_ = unix.Close(reader)
		}
	}()
	select {
	case <-left:
	case <-time.After(harness.Patience()):
		t.Error("a reader is blocked in the kernel")
	}
	f.Must(task.Kill(within(f, deleteDeadline), syscall.SIGKILL))
	requireDeleted(f, "host", requireStopped(f, task, 137))
}

// limitShimPids returns options that put the shim in a cgroup with that pids.max.
func limitShimPids(f *harness.Fixture, limit int) *runcoptions.Options {
	f.T.Helper()
	const name = "/limited"
	dir := f.HostPath("/sys/fs/cgroup/pids" + name)
	if f.CgroupV2() {
		dir = f.HostPath("/sys/fs/cgroup" + name)
		f.Must(os.WriteFile(f.HostPath("/sys/fs/cgroup/cgroup.subtree_control"), []byte("+pids"), 0))
	}
	f.Must(os.Mkdir(dir, 0o755))
	f.Must(os.WriteFile(dir+"/pids.max", []byte(strconv.Itoa(limit)), 0))
	return &runcoptions.Options{ShimCgroup: name}
}

// The keeper's threads do not grow with the number of streams that have lost their readers.
func TestStreamsWithoutReadersFitIntoPidsMax(t *testing.T) {
	f := parallelNode(t, harness.Options{})
	task := f.Run(harness.Container{ID: "host", Steps: "pause", RuntimeOptions: limitShimPids(f, 64)}, nil)
	shim := shimPidOf(f, "host")
	const execs = 32
	var streams []fifo
	var readers []*os.File
	for i := range execs {
		stdout, stderr := newFIFO(f, fmt.Sprint("stdout", i)), newFIFO(f, fmt.Sprint("stderr", i))
		streams, readers = append(streams, stdout, stderr), append(readers, stdout.reader(), stderr.reader())
		f.Exec(task, fmt.Sprint("e", i), "await go echo late warn late mark wrote pause", unattended(cio.Config{Stdout: stdout.path, Stderr: stderr.path}))
	}
	for _, reader := range readers {
		f.Must(reader.Close())
	}
	f.Must(f.Trigger("go"))
	f.Eventually("every exec has written", func() bool { return f.Marks("wrote") == execs })

	assert.EqualValues(t, 4, f.Wait(f.Exec(task, "next", "exit 4", nil)).Code)
	threads, err := os.ReadDir(f.ProcPath(shim, "task"))
	f.Must(err)
	assert.Less(t, len(threads), execs)
	for _, stream := range streams {
		require.Equal(t, "late\n", string(readBytes(f, stream.reader(), len("late\n"))))
	}
}

// nerdctl passes on to the process every signal that it gets, SIGPIPE included.
func TestParityClosedStdinDoesNotBreakTheClientsPipe(t *testing.T) {
	f := parallelNode(t, harness.Options{})
	task := f.Run(harness.Container{ID: "host", Steps: "pause"}, nil)
	stdin, stdout := newFIFO(f, "stdin"), newFIFO(f, "stdout")
	reader := stdout.reader()
	exec := f.Exec(task, "exec", "close-stdin mark closed await go echo done", withNullStderr(cio.Config{Stdin: stdin.path, Stdout: stdout.path}))
	writer := stdin.writer()
	f.AwaitMark("closed")

	f.Must(writer.SetWriteDeadline(time.Now().Add(time.Second)))
	require.ErrorIs(t, errorOf(writer.Write(make([]byte, 2<<20))), os.ErrDeadlineExceeded)
	f.Must(f.Trigger("go"))
	assert.Equal(t, "done\n", string(readAll(f, reader)))
	assert.Zero(t, f.Wait(exec).Code)

	// The client is not left blocked for good.
	f.Delete(exec)
	f.Must(writer.SetWriteDeadline(time.Now().Add(harness.Patience())))
	require.ErrorIs(t, errorOf(writer.Write(make([]byte, 2<<20))), unix.EPIPE)
}

func TestParityExecChildMayWriteForTenSecondsOfDelete(t *testing.T) {
	f := parallelNode(t, harness.Options{})
	task := f.Run(harness.Container{ID: "host", Steps: "pause"}, nil)
	var checks []func() error
	for name, readerStays := range map[string]bool{"read": true, "unread": false} {
		stdout := newFIFO(f, name)
		reader := stdout.reader()
		exec := execWithChild(f, task, name, "mark "+name+" stream 100ms "+name+"-never", "await "+name, withNullStderr(cio.Config{Stdout: stdout.path}))
		f.Wait(exec)
		children := slices.DeleteFunc(f.Processes(), func(p harness.Process) bool { return !slices.Contains(p.Args, name+"-never") })
		require.Len(t, children, 1)
		if readerStays {
			go func() { _, _ = io.Copy(io.Discard, reader) }()
		} else {
			f.Must(reader.Close())
		}

		began := time.Now()
		checks = append(checks, inBackground(func() error { return errorOf(exec.Delete(f.Ctx)) }), inBackground(func() error {
			err := f.AwaitEnd(f.Ctx, children[0].Pid)
			if lived := time.Since(began); lived < stockDrain {
				err = errors.Join(err, fmt.Errorf("the child whose output is %s ended after %v", name, lived))
			}
			return err
		}))
	}
	for _, check := range checks {
		assert.NoError(t, check())
	}
}

func TestParityLoggerStartsInTheBundle(t *testing.T) {
	f := parallelNode(t, harness.Options{})
	task := f.Run(harness.Container{ID: "logged", Steps: "pause"}, logger(f, "init-logger", `pwd >"$shared/init"; exec cat <&3 5>&-`))
	f.Exec(task, "exec", "pause", logger(f, "exec-logger", `pwd >"$shared/exec"; exec cat <&3 5>&-`))
	assert.Equal(t, f.Bundle("logged")+"\n", sharedFile(f, "init"))
	assert.Equal(t, f.Bundle("logged")+"\n", sharedFile(f, "exec"))
}

// The ttrpc client of containerd 1.7.24 sends such a request. Later ones refuse to, so this writes the frame itself.
func TestParityOversizedRequestIsRefusedAndTheConnectionLives(t *testing.T) {
	f := parallelNode(t, harness.Options{})
	task := f.Run(harness.Container{ID: "host", Steps: "pause"}, nil)
	socket, err := f.ShimSocket("host")
	f.Must(err)
	conn := dialRaw(f, socket)
	conn.request("Exec", &taskapi.ExecProcessRequest{ID: "host", ExecID: "huge", Spec: &anypb.Any{Value: make([]byte, 5<<20)}})
	assert.Equal(t, codes.ResourceExhausted, conn.responseCode())
	conn.request("State", &taskapi.StateRequest{ID: "host"})
	assert.Equal(t, codes.OK, conn.responseCode())
	f.Must(conn.Close())
	requireRunning(f, task)
}
