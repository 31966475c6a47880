// Package inotify watches files through one inotify instance for the whole process,
// and holds that only while it watches something. A user has only 128 by default.
//
// The keeper cannot link fsnotify, which also has no way to ask for IN_OPEN.
package inotify

import (
	"encoding/binary"
	"os"
	"slices"
	"sync"

	"golang.org/x/sys/unix"
)

// End is the mask of the events that end a watch with its file.
const End = unix.IN_IGNORED | unix.IN_UNMOUNT

type watcher struct {
	mask   uint32
	notify func()
}

type instance struct {
	fd     int
	events *os.File
	// watchers is keyed by watch descriptor, which all watchers of one file share.
	watchers map[int][]*watcher
}

var (
	// mu guards current, and the watchers of every instance.
	mu      sync.Mutex
	current *instance
)

// Watch calls notify after each event in mask on the file at path, and when events
// were lost. All calls come from one goroutine, so notify must not block. One that
// is under way may outlast stop.
//
// The kernel holds IN_DELETE_SELF back while a file is open or a socket is bound
// to it. IN_ATTRIB reports the unlink at once.
func Watch(path string, mask uint32, notify func()) (stop func(), _ error) {
	mu.Lock()
	defer mu.Unlock()
	if current == nil {
		fd, err := unix.InotifyInit1(unix.IN_NONBLOCK | unix.IN_CLOEXEC)
		if err != nil {
			return nil, os.NewSyscallError("inotify_init1", err)
		}
		current = &instance{fd: fd, events: os.NewFile(uintptr(fd), "inotify"), watchers: map[int][]*watcher{}}
		go current.dispatch()
	}
	in := current
	wd, err := unix.InotifyAddWatch(in.fd, path, mask|unix.IN_MASK_ADD)
	if err != nil {
		in.closeIfUnused()
		return nil, &os.PathError{Op: "watch", Path: path, Err: err}
	}
	w := &watcher{mask: mask, notify: notify}
	in.watchers[wd] = append(in.watchers[wd], w)
	return sync.OnceFunc(func() { in.remove(wd, w) }), nil
}

func (in *instance) remove(wd int, w *watcher) {
	mu.Lock()
	defer mu.Unlock()
	in.watchers[wd] = slices.DeleteFunc(in.watchers[wd], func(other *watcher) bool { return other == w })
	if len(in.watchers[wd]) == 0 {
		delete(in.watchers, wd)
		_, _ = unix.InotifyRmWatch(in.fd, uint32(wd))
		in.closeIfUnused()
	}
}

func (in *instance) closeIfUnused() {
	if len(in.watchers) == 0 {
		go in.events.Close() // The kernel takes milliseconds over it.
		current = nil
	}
}

// dispatch runs until the instance is closed.
func (in *instance) dispatch() {
	buf := make([]byte, unix.SizeofInotifyEvent+unix.NAME_MAX+1) // The longest event fits.
	for {
		n, err := in.events.Read(buf)
		if err != nil {
			return
		}
		for event := buf[:n]; len(event) > 0; {
			// The fields of a unix.InotifyEvent, without the reflection of binary.Decode.
			field := binary.NativeEndian.Uint32
			wd, mask, nameSize := field(event), field(event[4:]), field(event[12:])
			for _, w := range in.watchersOf(int(wd), mask) {
				w.notify()
			}
			event = event[unix.SizeofInotifyEvent+nameSize:]
		}
	}
}

func (in *instance) watchersOf(wd int, mask uint32) (concerned []*watcher) {
	mu.Lock()
	defer mu.Unlock()
	if mask&unix.IN_Q_OVERFLOW != 0 {
		for _, watchers := range in.watchers {
			concerned = append(concerned, watchers...)
		}
	}
	for _, w := range in.watchers[wd] {
		if w.mask&mask != 0 {
			concerned = append(concerned, w)
		}
	}
	return concerned
}
