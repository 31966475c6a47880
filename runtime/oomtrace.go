package runtime

import (
	"bytes"
	"errors"
	"fmt"
	"path/filepath"
	"strconv"
	"time"

	"golang.org/x/sys/unix"
)

// systemd removes an empty cgroup at once, often before anybody has read its
// count of OOM kills. This file finds the traces that such a kill leaves elsewhere.

// initialPidNamespace is the inode that the kernel gives its first pid namespace.
const initialPidNamespace = 0xEFFFFFFC

// LoggedOOMKill reports whether the kernel's log names pid as a victim of the OOM
// killer since a time. It fails if the log is closed to us, or has other pids than ours.
// The time needs a monotonic reading, or a step of the wall clock moves it.
func LoggedOOMKill(pid int, since time.Time) (bool, error) {
	var ns unix.Stat_t
	if err := unix.Stat("/proc/self/ns/pid", &ns); err != nil || ns.Ino != initialPidNamespace {
		return false, errors.New("not in the initial pid namespace")
	}
	fd, err := unix.Open("/dev/kmsg", unix.O_RDONLY|unix.O_NONBLOCK|unix.O_CLOEXEC, 0)
	if err != nil {
		return false, err
	}
	defer unix.Close(fd)

	var now unix.Timespec
	_ = unix.ClockGettime(unix.CLOCK_MONOTONIC, &now)
	uptime := time.Duration(now.Nano())
	// The log's clock is not disciplined by NTP, so it drifts from ours.
	earliest := uptime - time.Since(since) - time.Second - uptime/1000
	victim := fmt.Appendf(nil, ": Killed process %d (", pid)
	for buf := make([]byte, 8192); ; {
		n, err := unix.Read(fd, buf)
		switch {
		case errors.Is(err, unix.EPIPE), errors.Is(err, unix.EINTR): // EPIPE: the log overtook us
			continue
		case errors.Is(err, unix.EAGAIN):
			return false, nil
		case err != nil || n == 0:
			return false, errors.Join(errors.New("cannot read the kernel's log"), err)
		}
		// A record is "PRIORITY,SEQUENCE,MICROSECONDS,FLAGS;TEXT". Only the kernel can use priority 3.
		if fields := bytes.SplitN(buf[:n], []byte(","), 4); len(fields) == 4 && string(fields[0]) == "3" && bytes.Contains(fields[3], victim) {
			if at, _ := strconv.ParseInt(string(fields[2]), 10, 64); time.Duration(at)*time.Microsecond >= earliest {
				return true, nil
			}
		}
	}
}

// ParentOOMKills counts the OOM kills in the cgroup and its siblings, removed ones
// included. Only cgroup v2 has that figure.
func (c Cgroup) ParentOOMKills() uint64 {
	if c.Unified == "" {
		return 0
	}
	parent := filepath.Dir(c.Unified)
	// crun makes a cgroup below the container's scope, which systemd removes as well.
	if filepath.Ext(parent) == ".scope" {
		parent = filepath.Dir(parent)
	}
	kills, _ := Cgroup{Unified: parent}.OOMKills()
	return kills
}
