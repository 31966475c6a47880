package runtime

import (
	"encoding/binary"
	"fmt"
	"os"
	"path/filepath"
	"sync"

	"golang.org/x/sys/unix"
)

// WatchMemory calls notify, which must not block, whenever the cgroup may have
// had an OOM kill or be about to. Usage tells whether it did.
func (c Cgroup) WatchMemory(notify func()) (stop func(), err error) {
	path := c.UsageFiles()[oomFile]
	if c.Unified != "" {
		return memoryEvents.watch(path, notify)
	}
	return watchOOMControl(path, notify)
}

func watchOOMControl(path string, notify func()) (stop func(), err error) {
	control, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	defer control.Close()
	fd, err := unix.Eventfd(0, unix.EFD_NONBLOCK|unix.EFD_CLOEXEC)
	if err != nil {
		return nil, os.NewSyscallError("eventfd", err)
	}
	events := os.NewFile(uintptr(fd), "oom")
	registration := fmt.Appendf(nil, "%d %d", fd, control.Fd())
	if err := os.WriteFile(filepath.Join(filepath.Dir(path), "cgroup.event_control"), registration, 0); err != nil {
		_ = events.Close()
		return nil, err
	}
	go func() {
		var count [8]byte
		for {
			if _, err := events.Read(count[:]); err != nil {
				return
			}
			notify()
		}
	}()
	return func() { _ = events.Close() }, nil
}

// memoryEvents serves every container: a user has only 128 inotify instances by default.
var memoryEvents fileWatcher

type fileWatcher struct {
	mu sync.Mutex
	fd int
	// Containers that share a cgroup share its watch descriptor.
	watches map[int]map[*func()]struct{}
}

func (w *fileWatcher) watch(path string, notify func()) (stop func(), err error) {
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.watches == nil {
		if w.fd, err = unix.InotifyInit1(unix.IN_NONBLOCK | unix.IN_CLOEXEC); err != nil {
			return nil, os.NewSyscallError("inotify_init1", err)
		}
		w.watches = map[int]map[*func()]struct{}{}
		go w.dispatch(os.NewFile(uintptr(w.fd), "inotify"))
	}
	wd, err := unix.InotifyAddWatch(w.fd, path, unix.IN_MODIFY)
	if err != nil {
		return nil, &os.PathError{Op: "watch", Path: path, Err: err}
	}
	if w.watches[wd] == nil {
		w.watches[wd] = map[*func()]struct{}{}
	}
	w.watches[wd][&notify] = struct{}{}
	return func() {
		w.mu.Lock()
		defer w.mu.Unlock()
		if delete(w.watches[wd], &notify); len(w.watches[wd]) == 0 {
			delete(w.watches, wd)
			_, _ = unix.InotifyRmWatch(w.fd, uint32(wd))
		}
	}, nil
}

func (w *fileWatcher) dispatch(events *os.File) {
	buf := make([]byte, 4096)
	for {
		n, err := events.Read(buf)
		if err != nil {
			return
		}
		w.mu.Lock()
		// Events on a watched file carry no name, so they all have one size.
		for offset := 0; offset < n; offset += unix.SizeofInotifyEvent {
			wd := int(int32(binary.NativeEndian.Uint32(buf[offset:])))
			w.notify(wd)
			if wd < 0 { // the queue overflowed
				for wd := range w.watches {
					w.notify(wd)
				}
			}
		}
		w.mu.Unlock()
	}
}

func (w *fileWatcher) notify(wd int) {
	for notify := range w.watches[wd] {
		(*notify)()
	}
}
