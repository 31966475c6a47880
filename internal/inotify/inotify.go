// Package inotify watches files through one inotify instance for the whole
// process, since a user has only 128 instances by default.
package inotify

import (
	"encoding/binary"
	"os"
	"sync"

	"golang.org/x/sys/unix"
)

// alwaysReported are the events that end a watch.
const alwaysReported = unix.IN_IGNORED | unix.IN_UNMOUNT

type watcher struct {
	mask   uint32
	notify func()
}

var instance struct {
	mu sync.Mutex
	fd int
	// watchers is keyed by watch descriptor, which all watchers of one file share.
	watchers map[int32]map[*watcher]struct{}
}

// Watch calls notify after each event in mask on the file at path, when the
// watch ends with its file, and when events were lost. A call is a reason to
// look at the file, and proves nothing. All calls come from one goroutine, so
// notify must not block. One that is under way may outlast stop.
//
// The kernel holds IN_DELETE_SELF back while a file is open or a socket is bound
// to it. IN_ATTRIB reports the unlink at once.
func Watch(path string, mask uint32, notify func()) (stop func(), err error) {
	instance.mu.Lock()
	defer instance.mu.Unlock()
	if instance.watchers == nil {
		if instance.fd, err = unix.InotifyInit1(unix.IN_NONBLOCK | unix.IN_CLOEXEC); err != nil {
			return nil, os.NewSyscallError("inotify_init1", err)
		}
		instance.watchers = map[int32]map[*watcher]struct{}{}
		go dispatch(os.NewFile(uintptr(instance.fd), "inotify"))
	}
	added, err := unix.InotifyAddWatch(instance.fd, path, mask|unix.IN_MASK_ADD)
	if err != nil {
		return nil, &os.PathError{Op: "watch", Path: path, Err: err}
	}
	wd, w := int32(added), &watcher{mask: mask | alwaysReported, notify: notify}
	if instance.watchers[wd] == nil {
		instance.watchers[wd] = map[*watcher]struct{}{}
	}
	instance.watchers[wd][w] = struct{}{}
	return sync.OnceFunc(func() {
		instance.mu.Lock()
		defer instance.mu.Unlock()
		if delete(instance.watchers[wd], w); len(instance.watchers[wd]) == 0 {
			delete(instance.watchers, wd)
			_, _ = unix.InotifyRmWatch(instance.fd, uint32(wd))
		}
	}), nil
}

func dispatch(events *os.File) {
	buf := make([]byte, 4096)
	for {
		n, err := events.Read(buf)
		if err != nil {
			return
		}
		for rest := buf[:n]; len(rest) > 0; {
			var event unix.InotifyEvent
			_, _ = binary.Decode(rest, binary.NativeEndian, &event) // The kernel returns whole events.
			rest = rest[unix.SizeofInotifyEvent+event.Len:]
			for _, w := range watchersOf(event) {
				w.notify()
			}
		}
	}
}

func watchersOf(event unix.InotifyEvent) (concerned []*watcher) {
	instance.mu.Lock()
	defer instance.mu.Unlock()
	if event.Mask&unix.IN_Q_OVERFLOW != 0 {
		for _, watchers := range instance.watchers {
			for w := range watchers {
				concerned = append(concerned, w)
			}
		}
	}
	for w := range instance.watchers[event.Wd] {
		if w.mask&event.Mask != 0 {
			concerned = append(concerned, w)
		}
	}
	return concerned
}
