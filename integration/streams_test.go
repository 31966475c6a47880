package integration

import (
	"bytes"
	"io"
	"os"
	"path/filepath"
	"strings"
	"time"

	"github.com/containerd/containerd/v2/pkg/cio"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/sandboxshim/sandboxshim/integration/internal/harness"
)

const linesPerMiB = (1 << 20) / harness.LineSize

// A fifo is a stream's named pipe, which the test opens and closes when it chooses.
type fifo struct {
	f    *harness.Fixture
	path string
}

func newFIFO(f *harness.Fixture, name string) fifo {
	f.T.Helper()
	path := filepath.Join(f.FIFODir(), name)
	f.Must(unix.Mkfifo(path, 0o600))
	return fifo{f, path}
}

func (p fifo) open(flag int) *os.File {
	p.f.T.Helper()
	file, err := os.OpenFile(p.path, flag|unix.O_NONBLOCK, 0)
	p.f.Must(err)
	p.f.T.Cleanup(func() { _ = file.Close() })
	p.f.Must(file.SetDeadline(time.Now().Add(2 * harness.Patience())))
	return file
}

func (p fifo) reader() *os.File { return p.open(os.O_RDONLY) }
func (p fifo) writer() *os.File { return p.open(os.O_WRONLY) }

// asStdout gives a process this stream alone.
func (p fifo) asStdout() cio.Creator { return unattended(cio.Config{Stdout: p.path}) }

// unattended names a process's streams, and copies nothing.
func unattended(config cio.Config) cio.Creator {
	return func(string) (cio.IO, error) { return cio.Load(cio.NewFIFOSet(config, nil)) }
}

func readAll(f *harness.Fixture, r io.Reader) []byte {
	f.T.Helper()
	content, err := io.ReadAll(r)
	f.Must(err)
	return content
}

func readBytes(f *harness.Fixture, r io.Reader, n int) []byte {
	f.T.Helper()
	content := make([]byte, n)
	_, err := io.ReadFull(r, content)
	f.Must(err)
	return content
}

func writeString(f *harness.Fixture, w io.Writer, text string) {
	f.T.Helper()
	_, err := io.WriteString(w, text)
	f.Must(err)
}

func awaitOutput(f *harness.Fixture, out *harness.Buffer, text string) {
	f.T.Helper()
	f.Eventually("the output has "+text, func() bool { return strings.Contains(out.String(), text) })
}

// requireNumbered checks that output is the numbered lines from 0, with no gap and no repeat.
func requireNumbered(f *harness.Fixture, output []byte, lines int) {
	f.T.Helper()
	want := harness.Numbered(0, lines)
	if bytes.Equal(want, output) {
		return
	}
	for at := 0; at+harness.LineSize <= min(len(output), len(want)); at += harness.LineSize {
		if got := output[at : at+harness.LineSize]; !bytes.Equal(got, want[at:at+harness.LineSize]) {
			require.Failf(f.T, "the output is out of sequence", "line %d is %q", at/harness.LineSize, got)
		}
	}
	require.Equal(f.T, len(want), len(output), "bytes of output")
}

// logger returns stdio that goes to a logging binary. The script has stdout on
// descriptor 3 and the shared directory in $shared, and says that it is ready with "exec 5>&-".
func logger(f *harness.Fixture, name, script string) cio.Creator {
	f.T.Helper()
	path := filepath.Join(f.BinDir(), name)
	f.Must(harness.InstallScript("shared="+f.SharedDir()+"\n"+script, path))
	return cio.BinaryIO(path, nil)
}

// fileLogger returns stdio that a logging binary appends to a file in the shared directory.
func fileLogger(f *harness.Fixture, name string) cio.Creator {
	f.T.Helper()
	return logger(f, name, `trap '' TERM; exec cat <&3 >>"$shared/`+name+`" 5>&-`)
}

// spooled is the number of bytes that wait on disk, in all keepers.
func spooled(f *harness.Fixture) (total int64) {
	f.T.Helper()
	for _, keeper := range awaitServer(f).Keepers {
		total += keeper.SpooledBytes
	}
	return total
}
