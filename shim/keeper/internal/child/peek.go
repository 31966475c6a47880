package child

import (
	"time"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/sandboxshim/sandboxshim/internal/sys/uptime"
)

// Values of si_code for SIGCHLD.
const (
	codeExited = 1
	codeDumped = 3
)

// childInfo is the start of siginfo_t for SIGCHLD, which unix.Siginfo leaves opaque.
type childInfo struct {
	_      [3]int32
	_      [0]uintptr // the union is aligned for pointers
	pid    int32
	_      uint32
	status int32
}

// peek returns a child's exit and leaves it unreaped. The pid is zero if no
// matching child has exited, and it fails if there is no matching child.
func peek(idType, id int) (Exit, error) {
	var info unix.Siginfo
	var usage unix.Rusage
	if err := unix.Waitid(idType, id, &info, unix.WEXITED|unix.WNOHANG|unix.WNOWAIT, &usage); err != nil {
		return Exit{}, err
	}
	child := (*childInfo)(unsafe.Pointer(&info))
	status := unix.WaitStatus(child.status)
	switch info.Code {
	case codeExited:
		status <<= 8
	case codeDumped:
		status |= 0x80
	}
	return Exit{
		Pid:     int(child.pid),
		Status:  status,
		At:      time.Now(),
		Uptime:  uptime.Now(),
		CPUTime: time.Duration(usage.Utime.Nano() + usage.Stime.Nano()),
		MaxRSS:  uint64(usage.Maxrss) << 10,
	}, nil
}
