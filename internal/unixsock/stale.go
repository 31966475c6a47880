package unixsock

import (
	"errors"
	"os"
	"path/filepath"

	"golang.org/x/sys/unix"
)

// WithoutStale removes a socket that nobody listens on, then calls f. A
// lock keeps it from taking another's new socket for stale between bind and listen.
func WithoutStale(path string, f func() error) error {
	dir, err := os.Open(filepath.Dir(path))
	if err != nil {
		return err
	}
	defer dir.Close()
	for err = unix.EINTR; errors.Is(err, unix.EINTR); {
		err = unix.Flock(int(dir.Fd()), unix.LOCK_EX)
	}
	if err != nil {
		return &os.PathError{Op: "lock", Path: dir.Name(), Err: err}
	}
	if conn, err := Dial(path); err == nil {
		_ = conn.Close()
	} else if errors.Is(err, unix.ECONNREFUSED) {
		_ = os.Remove(path)
	}
	return f()
}
