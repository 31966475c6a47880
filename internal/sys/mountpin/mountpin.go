// Package mountpin keeps a file system from being unmounted.
package mountpin

import (
	"path/filepath"
	"sync"

	"golang.org/x/sys/unix"
)

// Hold keeps path open, or the nearest directory above it that exists, until release is called.
// Neither call waits for the file system, which may hang. An empty path holds nothing.
func Hold(path string) (release func()) {
	if path == "" {
		return func() {}
	}
	opened := make(chan int, 1)
	go func() { opened <- openNearest(path) }()
	return sync.OnceFunc(func() {
		go func() { _ = unix.Close(<-opened) }()
	})
}

// openNearest returns -1 if it fails. The descriptor does not keep the file system from being frozen or made read-only.
func openNearest(path string) int {
	for ; ; path = filepath.Dir(path) {
		if fd, err := unix.Open(path, unix.O_PATH|unix.O_DIRECTORY|unix.O_CLOEXEC, 0); err == nil || path == filepath.Dir(path) {
			return fd
		}
	}
}
