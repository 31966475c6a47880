package unixsock

import (
	"errors"
	"os"
	"path/filepath"

	"golang.org/x/sys/unix"

	"github.com/sandboxshim/sandboxshim/internal/sys/filelock"
)

// WithoutStale removes a socket that nobody listens on, then calls f. A
// lock keeps it from taking another's new socket for stale between bind and listen.
func WithoutStale(path string, f func() error) error {
	unlock, err := filelock.LockPath(filepath.Dir(path))
	if err != nil {
		return err
	}
	defer unlock()
	if conn, err := Dial(path); err == nil {
		_ = conn.Close()
	} else if errors.Is(err, unix.ECONNREFUSED) {
		_ = os.Remove(path)
	}
	return f()
}

// RemoveStale removes a socket if nobody listens on it.
func RemoveStale(path string) { _ = WithoutStale(path, func() error { return nil }) }
