// Package proc looks at processes that are not our children, whose pids may be
// reused at any moment.
package proc

import (
	"errors"
	"fmt"
	"strconv"
	"time"

	"golang.org/x/sys/unix"
)

// ErrGone reports a process that has been reaped.
var ErrGone = errors.New("the process is gone")

// Path returns the path of an entry in a process's directory.
func Path(pid int, entry string) string { return "/proc/" + strconv.Itoa(pid) + "/" + entry }

// Identity names one process for the rest of this boot.
type Identity struct {
	Pid        int    `json:"pid"`
	StartTicks uint64 `json:"start_ticks"`
	// Namespace is the inode of the pid namespace in which Pid is valid.
	Namespace uint64 `json:"namespace"`
}

// Identify returns the identity of the process that has this pid now.
func Identify(pid int) (Identity, error) {
	s, err := readStat(Path(pid, "stat"))
	return Identity{Pid: pid, StartTicks: s.startTicks, Namespace: ownNamespace()}, err
}

// Visible reports whether the caller is in the namespace where the pid is valid.
func (id Identity) Visible() bool { return id.Namespace == ownNamespace() }

func ownNamespace() uint64 {
	var st unix.Stat_t
	_ = unix.Stat("/proc/self/ns/pid", &st)
	return st.Ino
}

// Handle is a pidfd.
type Handle struct {
	id Identity
	fd int
}

// Open returns a handle on the process, or ErrGone.
func (id Identity) Open() (*Handle, error) {
	if !id.Visible() {
		return nil, fmt.Errorf("process %d is in another pid namespace", id.Pid)
	}
	fd, err := unix.PidfdOpen(id.Pid, 0)
	// The last two mean that the number is now a thread's.
	if errors.Is(err, unix.ESRCH) || errors.Is(err, unix.EINVAL) || errors.Is(err, unix.ENOENT) {
		return nil, ErrGone
	} else if err != nil {
		return nil, fmt.Errorf("open process %d: %w", id.Pid, err)
	}
	if _, err := id.stat(); err != nil {
		_ = unix.Close(fd)
		return nil, err
	}
	return &Handle{id: id, fd: fd}, nil
}

// Ends reports whether the process is known to have ended, or does within limit.
func (id Identity) Ends(limit time.Duration) bool {
	h, err := id.Open()
	if err != nil {
		return errors.Is(err, ErrGone)
	}
	defer h.Close()
	return h.Ends(limit)
}

// Close releases the handle.
func (h *Handle) Close() { _ = unix.Close(h.fd) }

// Kill sends SIGKILL.
func (h *Handle) Kill() error { return unix.PidfdSendSignal(h.fd, unix.SIGKILL, nil, 0) }

// Ends reports whether the process has ended, or does within limit.
func (h *Handle) Ends(limit time.Duration) bool {
	for deadline := time.Now().Add(limit); ; {
		n, err := unix.Poll([]unix.PollFd{{Fd: int32(h.fd), Events: unix.POLLIN}}, int(max(time.Until(deadline), 0).Milliseconds()))
		if !errors.Is(err, unix.EINTR) {
			return n > 0
		}
	}
}

// Status returns the wait status of a process that has ended, if the kernel
// still tells: of a zombie always, of a reaped one from Linux 6.15.
func (h *Handle) Status() (unix.WaitStatus, bool) {
	if s, err := h.id.stat(); err == nil && s.zombie() && h.Ends(0) {
		return s.status, true
	}
	info := unix.PidfdInfo{Mask: unix.PIDFD_INFO_EXIT}
	if err := unix.IoctlPidfdInfo(h.fd, &info); err != nil || info.Mask&unix.PIDFD_INFO_EXIT == 0 {
		return 0, false
	}
	return unix.WaitStatus(info.Exit_code), true
}

// Doomed reports whether the process has ended or has been sent SIGKILL.
func (id Identity) Doomed() bool {
	pending, pendingErr := strconv.ParseUint(statusLine(id.Pid, "ShdPnd"), 16, 64)
	s, statErr := id.stat()
	return pendingErr != nil || statErr != nil || s.zombie() || pending&sigkill != 0
}

// Halted reports whether the process is known to be stopped by a signal, or to have lost its main thread.
func (id Identity) Halted() bool {
	s, _ := id.stat()
	return s.state == "T" || s.zombie()
}

// HoldsItsFiles reports whether the process lives, and has not begun to exit. The kernel
// closes a process's files before anything else shows that it has ended.
func (id Identity) HoldsItsFiles() bool {
	s, err := id.stat()
	return err == nil && id.Visible() && !s.exiting
}

func (id Identity) stat() (stat, error) {
	s, err := readStat(Path(id.Pid, "stat"))
	if err == nil && s.startTicks != id.StartTicks {
		err = ErrGone
	}
	return s, err
}
