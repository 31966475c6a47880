// Package shimlog carries the server's log to containerd's.
//
// containerd copies the log FIFO of every bundle to its own log, so any one
// will do. A line that no FIFO takes at once goes to stderr, which is a file in
// the server's directory.
package shimlog

import (
	"maps"
	"os"
	"slices"
	"sync"

	"golang.org/x/sys/unix"
)

const (
	// maxTries bounds the cost of a line while containerd is away.
	maxTries = 3
	// maxStderr bounds the file, which is usually in memory.
	maxStderr = 1 << 20
)

// Writer is an io.Writer that never blocks on a reader. The zero value is ready.
type Writer struct {
	mu    sync.Mutex
	fifos map[*string]struct{}
}

// Offer makes a log FIFO available until withdraw is called.
func (w *Writer) Offer(path string) (withdraw func()) {
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.fifos == nil {
		w.fifos = map[*string]struct{}{}
	}
	w.fifos[&path] = struct{}{}
	return func() {
		w.mu.Lock()
		defer w.mu.Unlock()
		delete(w.fifos, &path)
	}
}

func (w *Writer) Write(line []byte) (int, error) {
	w.mu.Lock()
	paths := slices.Collect(maps.Keys(w.fifos))
	w.mu.Unlock()

	for _, path := range paths[:min(len(paths), maxTries)] {
		fd, err := unix.Open(*path, unix.O_WRONLY|unix.O_APPEND|unix.O_NONBLOCK|unix.O_CLOEXEC, 0)
		if err != nil {
			continue
		}
		n, _ := unix.Write(fd, line)
		_ = unix.Close(fd)
		if n == len(line) {
			return n, nil
		}
	}
	if info, err := os.Stderr.Stat(); err == nil && info.Size() > maxStderr {
		_ = os.Stderr.Truncate(0)
	}
	// A full disk is no reason for the logger to complain to the same file.
	_, _ = os.Stderr.Write(line)
	return len(line), nil
}
