// Package uptime is the clock by which the shim's processes order what happens in one boot.
//
// The wall clock can be set to any time at any moment, and Go's monotonic readings
// mean nothing to another process. CLOCK_BOOTTIME has neither fault, and the kernel
// gives the start of each process by it.
package uptime

import (
	"time"
	"unsafe"

	"golang.org/x/sys/unix"
)

// Instant is the time since the machine booted, in nanoseconds. Zero stands for
// a moment that is not known, and is earlier than any other.
type Instant int64

// Now returns the present.
func Now() Instant {
	var now unix.Timespec
	// Every supported kernel has this clock. unix.ClockGettime would wake Go's monitor thread, which costs more than the call.
	_, _, _ = unix.RawSyscall(unix.SYS_CLOCK_GETTIME, unix.CLOCK_BOOTTIME, uintptr(unsafe.Pointer(&now)), 0)
	return Instant(now.Nano())
}

// OfTicks converts the start of a process, as /proc/PID/stat gives it.
func OfTicks(ticks uint64) Instant {
	const tick = 10 * time.Millisecond // USER_HZ is 100 on every architecture that Go supports.
	return Instant(time.Duration(ticks) * tick)
}

// Add returns the instant that is d later.
func (i Instant) Add(d time.Duration) Instant { return i + Instant(d) }

// Sub returns the time from an earlier instant to i.
func (i Instant) Sub(earlier Instant) time.Duration { return time.Duration(i - earlier) }
