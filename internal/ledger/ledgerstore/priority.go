package ledgerstore

import (
	"runtime"

	"golang.org/x/sys/unix"
)

// From linux/ioprio.h. A "process" of 0 is the calling thread.
const (
	ioprioWhoProcess = 1
	ioprioClassShift = 13
	ioprioRealTime   = 1<<ioprioClassShift | 7 // the lowest level of that class
)

// aheadOfQueue calls flush with an I/O priority that the schedulers mq-deadline and bfq
// serve before ordinary writes. Without the privilege for that, flush takes its turn.
func aheadOfQueue(flush func() error) error {
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	defer setIOPriority(ioPriority())
	setIOPriority(ioprioRealTime)
	return flush()
}

func ioPriority() uintptr {
	priority, _, _ := unix.RawSyscall(unix.SYS_IOPRIO_GET, ioprioWhoProcess, 0, 0)
	if priority>>ioprioClassShift == 0 {
		return 0 // For a thread with no class, Linux 5.10 reports a level that it refuses to set.
	}
	return priority
}

func setIOPriority(priority uintptr) {
	_, _, _ = unix.RawSyscall(unix.SYS_IOPRIO_SET, ioprioWhoProcess, 0, priority)
}
