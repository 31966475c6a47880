package integration

import (
	"io"
	"net/url"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"

	containerd "github.com/containerd/containerd/v2/client"
	"github.com/containerd/containerd/v2/pkg/cio"
	"github.com/containerd/containerd/v2/pkg/oci"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sandboxshim/sandboxshim/integration/internal/harness"
)

// openKeyboard returns a stdin that stays open until the test ends.
func openKeyboard(t *testing.T) (io.Reader, func(string)) {
	r, w, err := os.Pipe()
	require.NoError(t, err)
	t.Cleanup(func() { _, _ = w.Close(), r.Close() })
	return r, func(text string) {
		_, err := w.WriteString(text)
		require.NoError(t, err)
	}
}

func TestParityTerminal(t *testing.T) {
	t.Parallel()
	run := onOneNode(t, harness.Options{})
	// The terminal echoes the input, merges both streams, and turns each newline into CRLF.
	const steps, transcript = "line warn err ttysize exit 3", "hello\r\nhello\r\nerr\r\n31 97\r\n"

	run("init", func(t *testing.T, f *harness.Fixture) {
		var out harness.Buffer
		stdin, press := openKeyboard(t)
		task := f.Run(harness.Container{ID: "init", Steps: steps, Spec: []oci.SpecOpts{oci.WithTTY}}, f.Streams(stdin, &out, nil, cio.WithTerminal))
		f.Must(task.Resize(f.Ctx, 97, 31))
		press("hello\n")
		assert.EqualValues(t, 3, f.Wait(task).Code)
		f.Delete(task)
		assert.Equal(t, transcript, out.String())
	})
	run("exec", func(t *testing.T, f *harness.Fixture) {
		var out harness.Buffer
		stdin, press := openKeyboard(t)
		spec := harness.ProcessSpec(steps)
		spec.Terminal = true
		process, err := f.Run(harness.Container{ID: "exec", Steps: "pause"}, nil).Exec(f.Ctx, "e", spec, f.Streams(stdin, &out, nil, cio.WithTerminal))
		f.Must(err)
		f.Must(process.Start(f.Ctx))
		f.Must(process.Resize(f.Ctx, 97, 31))
		press("hello\n")
		assert.EqualValues(t, 3, f.Wait(process).Code)
		f.Delete(process)
		assert.Equal(t, transcript, out.String())
	})
	run("all output arrives although Delete follows Wait at once", func(t *testing.T, f *harness.Fixture) {
		var out harness.Buffer
		task := f.Run(harness.Container{ID: "much", Steps: "count 0 20000", Spec: []oci.SpecOpts{oci.WithTTY}}, f.Streams(nil, &out, nil, cio.WithTerminal))
		f.Wait(task)
		f.Delete(task)
		assertNumbered(t, 20000, strings.ReplaceAll(out.String(), "\r\n", "\n"))
	})
	run("resize without a terminal succeeds", func(_ *testing.T, f *harness.Fixture) {
		f.Must(f.Run(harness.Container{ID: "plain", Steps: "pause"}, nil).Resize(f.Ctx, 80, 24))
	})
}

// assertNumbered keeps megabytes out of a failure's message.
func assertNumbered(t *testing.T, lines int, got string) {
	t.Helper()
	want := string(harness.Numbered(0, lines))
	assert.True(t, got == want, "want %d numbered lines in %d bytes, got %d bytes", lines, len(want), len(got))
}

func TestParityFIFOs(t *testing.T) {
	t.Parallel()
	run := onOneNode(t, harness.Options{})

	run("stdin stays open between clients, until CloseIO", func(t *testing.T, f *harness.Fixture) {
		var out harness.Buffer
		task := f.Run(harness.Container{ID: "stdin", Steps: "cat exit 4"}, f.Streams(strings.NewReader("first\n"), &out, io.Discard))
		f.Eventually("the first client's line returns", func() bool { return out.String() == "first\n" })
		f.Must(os.WriteFile(task.IO().Config().Stdin, []byte("second\n"), 0))
		f.Eventually("the second client's line returns", func() bool { return out.String() == "first\nsecond\n" })
		assert.Equal(t, containerd.Running, f.Status(task).Status)
		f.Must(task.CloseIO(f.Ctx, containerd.WithStdinCloser))
		assert.EqualValues(t, 4, f.Wait(task).Code)
	})
	run("all output arrives although Delete follows Wait at once", func(t *testing.T, f *harness.Fixture) {
		var out, errs harness.Buffer
		task := f.Run(harness.Container{ID: "much", Steps: "count 0 100000 count-err 0 50000"}, f.Streams(nil, &out, &errs))
		f.Wait(task)
		f.Delete(task)
		assertNumbered(t, 100000, out.String())
		assertNumbered(t, 50000, errs.String())
	})
	run("null", func(t *testing.T, f *harness.Fixture) {
		assert.EqualValues(t, 5, f.Wait(f.Run(harness.Container{ID: "null", Steps: "cat count 0 100000 exit 5"}, nil)).Code)
	})
	run("unknown scheme", func(t *testing.T, f *harness.Fixture) {
		err := refusal(f, harness.Container{ID: "scheme", Steps: "pause"}, cio.LogURI(&url.URL{Scheme: "pigeon", Path: "/loft"}))
		assert.ErrorContains(t, err, "pigeon")
	})
}

func TestParityLogFile(t *testing.T) {
	t.Parallel()
	run := onOneNode(t, harness.Options{})
	finish := func(f *harness.Fixture, p containerd.Process) {
		f.Wait(p)
		f.Delete(p)
	}

	run("parents are created, both streams kept, and later runs appended", func(t *testing.T, f *harness.Fixture) {
		const name = "new dir/deeper/a+b.log"
		log := cio.LogFile(filepath.Join(f.SharedDir(), name))
		finish(f, f.Run(harness.Container{ID: "first", Steps: "echo out warn err"}, log))
		first := sharedText(f, name)
		assert.ElementsMatch(t, []string{"out", "err"}, strings.Fields(first))
		finish(f, f.Run(harness.Container{ID: "second", Steps: "count 0 50000"}, log))
		rest, kept := strings.CutPrefix(sharedText(f, name), first)
		assert.True(t, kept, "the first run's output is gone")
		assertNumbered(t, 50000, rest)
	})
	run("exec", func(t *testing.T, f *harness.Fixture) {
		task := f.Run(harness.Container{ID: "exec", Steps: "pause"}, nil)
		finish(f, f.Exec(task, "e", "print short", cio.LogFile(filepath.Join(f.SharedDir(), "exec.log"))))
		assert.Equal(t, "short", sharedText(f, "exec.log"))
	})
}

// installLogger installs a logging binary that runs script in a directory of the shared one, and returns its URI.
func installLogger(f *harness.Fixture, scheme, name, script string) *url.URL {
	f.T.Helper()
	dir := filepath.Join(f.SharedDir(), name)
	f.Must(os.Mkdir(dir, 0o755))
	path := filepath.Join(dir, "logger")
	f.Must(harness.InstallScript("cd "+dir+"\necho $$ >pid\n"+script, path))
	return &url.URL{Scheme: scheme, Path: path}
}

func TestParityLoggingBinary(t *testing.T) {
	t.Parallel()
	run := onOneNode(t, harness.Options{})
	const copyBoth = "trap '' TERM; cat <&4 >err & cat <&3 >out; wait"

	run("arguments, environment and descriptors", func(t *testing.T, f *harness.Fixture) {
		uri := installLogger(f, "binary", "plain", `printf '%s\n' "$@" >args; cat /proc/$$/environ >env; exec 5>&-; `+copyBoth)
		uri.RawQuery = url.Values{"--tag": {"a b&c"}}.Encode()
		task := f.Run(harness.Container{ID: "plain", Steps: "count 0 50000 warn err"}, cio.LogURI(uri))
		f.Wait(task)
		f.Delete(task)
		assert.Equal(t, "--tag\na b&c\n", sharedText(f, "plain/args"))
		assert.ElementsMatch(t, []string{"CONTAINER_ID=plain", "CONTAINER_NAMESPACE=test", ""}, strings.Split(sharedText(f, "plain/env"), "\x00"))
		assertNumbered(t, 50000, sharedText(f, "plain/out"))
		assert.Equal(t, "err\n", sharedText(f, "plain/err"))
	})
	run("with a terminal", func(_ *testing.T, f *harness.Fixture) {
		uri := installLogger(f, "binary", "tty", "exec 5>&-; "+copyBoth)
		f.Run(harness.Container{ID: "tty", Steps: "echo out warn err pause", Spec: []oci.SpecOpts{oci.WithTTY}}, cio.TerminalLogURI(uri))
		f.Eventually("the logger has both lines", func() bool { return sharedText(f, "tty/out") == "out\r\nerr\r\n" })
	})
	run("an exec's logger", func(t *testing.T, f *harness.Fixture) {
		uri := installLogger(f, "binary", "exec", "exec 5>&-; "+copyBoth)
		process := f.Exec(f.Run(harness.Container{ID: "exec", Steps: "pause"}, nil), "e", "echo out", cio.LogURI(uri))
		f.Wait(process)
		f.Delete(process)
		assert.Equal(t, "out\n", sharedText(f, "exec/out"))
	})
	run("binary-v2 is ready after a byte", func(t *testing.T, f *harness.Fixture) {
		task := f.Run(harness.Container{ID: "v2", Steps: "echo out"}, cio.LogURI(installLogger(f, "binary-v2", "v2", "echo >&5; "+copyBoth)))
		f.Wait(task)
		f.Delete(task)
		assert.Equal(t, "out\n", sharedText(f, "v2/out"))
	})
	run("binary-v2 is not ready at EOF", func(t *testing.T, f *harness.Fixture) {
		err := refusal(f, harness.Container{ID: "mute", Steps: "pause"}, cio.LogURI(installLogger(f, "binary-v2", "mute", "exit 1")))
		assert.ErrorContains(t, err, "ready")
	})
	run("a missing logger", func(t *testing.T, f *harness.Fixture) {
		err := refusal(f, harness.Container{ID: "missing", Steps: "pause"}, cio.LogURI(&url.URL{Scheme: "binary", Path: "/no/logger"}))
		assert.ErrorContains(t, err, "/no/logger")
	})
}

func TestParityLoggerThatIgnoresSIGTERMIsKilled(t *testing.T) {
	t.Parallel()
	f := harness.New(t, harness.Options{})
	uri := installLogger(f, "binary", "deaf", "WORKLOAD_SHARED=$PWD exec "+harness.Workload()+" note TERM term mark listening pause 5>&-")
	task := f.Run(harness.Container{ID: "deaf", Steps: "exit 0"}, cio.LogURI(uri))
	f.AwaitMark("deaf/listening")
	f.Wait(task)
	assert.Zero(t, f.Marks("deaf/term"), "SIGTERM came before Delete")
	f.Delete(task)
	f.AwaitMark("deaf/term")
	pid, err := strconv.Atoi(strings.TrimSpace(sharedText(f, "deaf/pid")))
	f.Must(err)
	f.Must(f.AwaitEnd(f.Ctx, pid))
}

// nerdctl and its logger stop reading when Wait returns. Only a lower bound on time holds on a loaded machine.
func TestParityWaitGivesAReaderTimeForTheLastOutput(t *testing.T) {
	t.Parallel()
	f := harness.New(t, harness.Options{})
	path := filepath.Join(f.FIFODir(), "stdout")
	f.Must(syscall.Mkfifo(path, 0o600))
	reader, err := os.OpenFile(path, os.O_RDONLY|syscall.O_NONBLOCK, 0)
	f.Must(err)
	defer reader.Close()
	task := f.Run(harness.Container{ID: "task", Steps: "count 0 100 exit 3"}, func(string) (cio.IO, error) {
		return cio.Load(cio.NewFIFOSet(cio.Config{Stdout: path}, nil))
	})

	exit := f.Wait(task)
	assert.GreaterOrEqual(t, time.Since(exit.At), 200*time.Millisecond, "Wait returned with the output unread")
	assert.EqualValues(t, 3, exit.Code)
	out, err := io.ReadAll(reader)
	f.Must(err)
	assertNumbered(t, 100, string(out))
}
