// Package proc looks at processes that are not our children, whose pids may be
// reused at any moment.
package proc

import (
	"bytes"
	"errors"
	"fmt"
	"os"
	"strconv"
	"strings"
	"time"

	"golang.org/x/sys/unix"
)

// ErrGone reports a process that has been reaped.
var ErrGone = errors.New("the process is gone")

// Identity names one process for the rest of this boot.
type Identity struct {
	Pid        int    `json:"pid"`
	StartTicks uint64 `json:"start_ticks"`
	// Namespace is the inode of the pid namespace in which Pid is valid.
	Namespace uint64 `json:"namespace"`
}

// Identify returns the identity of the process that has this pid now.
func Identify(pid int) (Identity, error) {
	s, err := readStat(pid)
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
	if s, err := h.id.stat(); err == nil && s.zombie && h.Ends(0) {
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
	status, err := os.ReadFile(fmt.Sprintf("/proc/%d/status", id.Pid))
	if s, statErr := id.stat(); err != nil || statErr != nil || s.zombie {
		return true
	}
	_, rest, _ := strings.Cut(string(status), "\nShdPnd:")
	mask, _, _ := strings.Cut(rest, "\n")
	pending, _ := strconv.ParseUint(strings.TrimSpace(mask), 16, 64)
	return pending&(1<<(unix.SIGKILL-1)) != 0
}

// Halted reports whether the process is known to be stopped by a signal, or to have lost its main thread.
func (id Identity) Halted() bool {
	s, _ := id.stat()
	return s.stopped || s.zombie
}

type stat struct {
	zombie     bool
	stopped    bool
	startTicks uint64
	status     unix.WaitStatus
}

func (id Identity) stat() (stat, error) {
	s, err := readStat(id.Pid)
	if err == nil && s.startTicks != id.StartTicks {
		err = ErrGone
	}
	return s, err
}

func readStat(pid int) (stat, error) {
	// Field numbers as in proc_pid_stat(5). The second is a name that may hold anything.
	const state, startTime, exitCode = 3, 22, 52

	content, err := os.ReadFile(fmt.Sprintf("/proc/%d/stat", pid))
	if errors.Is(err, os.ErrNotExist) || errors.Is(err, unix.ESRCH) {
		return stat{}, ErrGone
	} else if err != nil {
		return stat{}, err
	}
	fields := strings.Fields(string(content[bytes.LastIndexByte(content, ')')+1:]))
	if len(fields) <= exitCode-state {
		return stat{}, fmt.Errorf("/proc/%d/stat has too few fields", pid)
	}
	ticks, err := strconv.ParseUint(fields[startTime-state], 10, 64)
	code, _ := strconv.ParseUint(fields[exitCode-state], 10, 32)
	return stat{zombie: fields[0] == "Z", stopped: fields[0] == "T", startTicks: ticks, status: unix.WaitStatus(code)}, err
}
