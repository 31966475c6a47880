package stdio

import (
	"encoding/binary"
	"errors"
	"os"
	"slices"
	"strconv"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/sandboxshim/sandboxshim/shim/keeper/internal/limits"
)

// maxBlockedOpens is the number of threads that a keeper spends on waiting for
// readers. It covers both streams of four containers.
const maxBlockedOpens = 8

var (
	blockedOpens = make(chan struct{}, maxBlockedOpens)
	openEvents   openWatcher
)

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
	stop, err := openEvents.add(fifo, notify)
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

// openWatcher is an inotify instance that exists only while it watches something.
type openWatcher struct {
	mu       sync.Mutex
	instance *os.File
	// watches is keyed by watch descriptor, which streams to the same FIFO share.
	watches map[int][]*func()
}

func (w *openWatcher) add(fifo *os.File, notify func()) (stop func(), err error) {
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.instance == nil {
		fd, err := unix.InotifyInit1(unix.IN_NONBLOCK | unix.IN_CLOEXEC)
		if err != nil {
			return nil, err
		}
		w.instance, w.watches = os.NewFile(uintptr(fd), "inotify"), map[int][]*func(){}
		go w.dispatch(w.instance)
	}
	watch, err := unix.InotifyAddWatch(descriptor(w.instance), procPath(fifo), unix.IN_OPEN)
	if err != nil {
		w.closeIfUnused()
		return nil, err
	}
	w.watches[watch] = append(w.watches[watch], &notify)
	return func() { w.remove(watch, &notify) }, nil
}

func (w *openWatcher) remove(watch int, notify *func()) {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.watches[watch] = slices.DeleteFunc(w.watches[watch], func(other *func()) bool { return other == notify })
	if len(w.watches[watch]) == 0 {
		delete(w.watches, watch)
		_, _ = unix.InotifyRmWatch(descriptor(w.instance), uint32(watch))
		w.closeIfUnused()
	}
}

func (w *openWatcher) closeIfUnused() {
	if len(w.watches) == 0 {
		go w.instance.Close() // the kernel takes milliseconds over it
		w.instance, w.watches = nil, nil
	}
}

// dispatch runs until the instance is closed.
func (w *openWatcher) dispatch(instance *os.File) {
	// The events of a file, unlike those of a directory, carry no name.
	events := make([]byte, 16*unix.SizeofInotifyEvent)
	for {
		n, err := instance.Read(events)
		if err != nil {
			return
		}
		w.mu.Lock()
		for event := range slices.Chunk(events[:n], unix.SizeofInotifyEvent) {
			if binary.NativeEndian.Uint32(event[4:])&unix.IN_Q_OVERFLOW == 0 {
				w.notify(int(binary.NativeEndian.Uint32(event)))
				continue
			}
			for watch := range w.watches {
				w.notify(watch)
			}
		}
		w.mu.Unlock()
	}
}

func (w *openWatcher) notify(watch int) {
	for _, notify := range w.watches[watch] {
		(*notify)()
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
