package stdio

import (
	"errors"
	"os"

	"golang.org/x/sys/unix"

	"github.com/sandboxshim/sandboxshim/shim/keeper/internal/limits"
)

// openOutput opens a FIFO or file for writing, without waiting for a reader.
func openOutput(path string) (f *os.File, isFIFO bool, err error) {
	info, err := os.Stat(path)
	if err != nil {
		return nil, false, err
	}
	if info.Mode()&os.ModeNamedPipe == 0 {
		f, err = os.OpenFile(path, os.O_WRONLY|os.O_APPEND|unix.O_NOCTTY, 0)
		return f, false, err
	}
	f, err = os.OpenFile(path, os.O_WRONLY|unix.O_NONBLOCK, 0)
	if errors.Is(err, unix.ENXIO) {
		// Holding both ends wakes no reader into an early end of file.
		var both *os.File
		if both, err = os.OpenFile(path, os.O_RDWR|unix.O_NONBLOCK, 0); err == nil {
			f, err = os.OpenFile(path, os.O_WRONLY|unix.O_NONBLOCK, 0)
			_ = both.Close()
		}
	}
	return f, true, err
}

// retryingWriter retries a file that cannot be written, as on a full disk. The
// process meets back-pressure meanwhile, and loses nothing.
type retryingWriter struct {
	file     *os.File
	released <-chan struct{}
	progress *progress
}

func (w retryingWriter) Write(p []byte) (int, error) {
	var written int
	for {
		n, err := w.file.Write(p[written:])
		if written += n; n > 0 {
			w.progress.note()
		}
		if err == nil || closed(w.released) {
			return written, err
		}
		pause(limits.StreamRetry, w.released)
	}
}
