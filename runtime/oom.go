package runtime

import (
	"fmt"
	"os"
	"path/filepath"

	"golang.org/x/sys/unix"

	"github.com/sandboxshim/sandboxshim/internal/sys/inotify"
)

// WatchMemory calls notify, which must not block, whenever the cgroup may have
// had an OOM kill or be about to. Usage tells whether it did.
func (c Cgroup) WatchMemory(notify func()) (stop func(), err error) {
	path := c.UsageFiles()[oomFile]
	if c.Unified != "" {
		return inotify.Watch(path, unix.IN_MODIFY, notify)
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
