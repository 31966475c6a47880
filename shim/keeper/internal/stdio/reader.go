package stdio

import (
	"errors"
	"os"
	"strconv"
	"time"

	"golang.org/x/sys/unix"

	"github.com/sandboxshim/sandboxshim/internal/sys/inotify"
	"github.com/sandboxshim/sandboxshim/shim/keeper/internal/limits"
)

// maxBlockedOpens is the number of threads that a keeper spends on waiting for
// readers. It covers both streams of four containers.
const maxBlockedOpens = 8

var blockedOpens = make(chan struct{}, maxBlockedOpens)

// watchForReader calls notify, perhaps more than once, when a FIFO may have got a
// reader. Call stop before closing the FIFO.
//
// The kernel has two ways to tell, and both use something scarce. A blocking open
// takes a thread, which counts against the keeper's pids.max. An inotify instance
// can watch any number of FIFOs, but a user has only 128 by default, and containerd
// needs one to start. So the first few streams get a thread each, and only a
// keeper with more than those takes an instance.
func watchForReader(fifo *os.File, notify func()) (stop func()) {
	select {
	case blockedOpens <- struct{}{}:
		return watchByOpening(fifo, notify)
	default:
	}
	stop, err := inotify.Watch(procPath(fifo), unix.IN_OPEN|inotify.End, notify)
	if err != nil {
		retry := time.AfterFunc(limits.StreamRetry, notify)
		return func() { retry.Stop() }
	}
	if hasReader(fifo) { // it came before the watch
		notify()
	}
	return stop
}

// watchByOpening opens the FIFO for writing, which blocks until it has a reader.
func watchByOpening(fifo *os.File, notify func()) (stop func()) {
	opened, stopped := make(chan struct{}), make(chan struct{})
	go func() {
		if fd, err := reopen(fifo, unix.O_WRONLY); err == nil {
			_ = unix.Close(fd)
		} else {
			pause(limits.StreamRetry, stopped)
		}
		<-blockedOpens
		close(opened)
		notify()
	}()
	return func() {
		close(stopped)
		// Only a reader ends the open, so be one for a moment.
		for !closed(opened) {
			if fd, err := reopen(fifo, unix.O_RDONLY|unix.O_NONBLOCK); err == nil {
				<-opened
				_ = unix.Close(fd)
			} else {
				pause(limits.StreamRetry, opened)
			}
		}
	}
}

// hasReader reports whether a FIFO that is open for writing has a reader.
func hasReader(fifo *os.File) bool { return !holds(fifo, unix.POLLERR) }

// reopen opens a FIFO again, even if its path is gone or names another.
func reopen(f *os.File, flags int) (int, error) {
	for {
		fd, err := unix.Open(procPath(f), flags|unix.O_CLOEXEC, 0)
		if !errors.Is(err, unix.EINTR) {
			return fd, err
		}
	}
}

func procPath(f *os.File) string { return "/proc/self/fd/" + strconv.Itoa(descriptor(f)) }
