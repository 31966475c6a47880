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

// sigkill is SIGKILL's bit in a set of signals.
const sigkill = 1 << (unix.SIGKILL - 1)

// stat is what we use of the file of that name, which each process and each thread has.
type stat struct {
	// state is the letter that ps shows.
	state      string
	exiting    bool
	killed     bool
	startTicks uint64
	status     unix.WaitStatus
}

func (s stat) zombie() bool { return s.state == "Z" }

func readStat(path string) (stat, error) {
	// Field numbers as in proc_pid_stat(5). The second is a name that may hold anything.
	const state, flags, startTime, pendingSignals, exitCode = 3, 9, 22, 31, 52
	const exitingFlag = 0x4 // the kernel's PF_EXITING

	content, err := os.ReadFile(path)
	if errors.Is(err, os.ErrNotExist) || errors.Is(err, unix.ESRCH) {
		return stat{}, ErrGone
	} else if err != nil {
		return stat{}, err
	}
	fields := strings.Fields(string(content[bytes.LastIndexByte(content, ')')+1:]))
	if len(fields) <= exitCode-state {
		return stat{}, fmt.Errorf("%s has too few fields", path)
	}
	number := func(field int) uint64 {
		n, _ := strconv.ParseUint(fields[field-state], 10, 64)
		return n
	}
	return stat{
		state:      fields[0],
		exiting:    number(flags)&exitingFlag != 0,
		killed:     number(pendingSignals)&sigkill != 0,
		startTicks: number(startTime),
		status:     unix.WaitStatus(number(exitCode)),
	}, nil
}

// Dying reports whether a process is exiting, or has been killed.
func Dying(pid int) bool {
	s, _ := readStat(Path(pid, "stat"))
	return s.exiting || s.killed
}

// Live reports whether a process exists, and is neither dying nor stopped by a signal. It goes by the main thread.
func Live(pid int) bool {
	s, err := readStat(Path(pid, "stat"))
	return err == nil && !s.exiting && !s.killed && s.state != "T"
}

// CPUTime returns what a process has used so far. It counts threads that have ended, but no children.
func CPUTime(pid int) (time.Duration, error) {
	if pid <= 0 { // Zero would mean the caller.
		return 0, ErrGone
	}
	clock := int32(^pid<<3 | 2) // what clock_getcpuclockid(3) gives
	var used unix.Timespec
	if err := unix.ClockGettime(clock, &used); err != nil {
		return 0, fmt.Errorf("read the CPU clock of process %d: %w", pid, err)
	}
	return time.Duration(used.Nano()), nil
}

// ThreadStates has a letter for each thread of a process, as ps shows it.
type ThreadStates string

// Threads returns the states of a process's threads. One that is gone has none.
func Threads(pid int) (states ThreadStates) {
	threads, _ := os.ReadDir(Path(pid, "task"))
	for _, thread := range threads {
		s, _ := readStat(Path(pid, "task/"+thread.Name()+"/stat"))
		states += ThreadStates(s.state)
	}
	return states
}

// Runnable reports whether a thread runs or waits for a CPU.
func (s ThreadStates) Runnable() bool { return strings.Contains(string(s), "R") }

// Stopped reports whether a signal has stopped the process.
func (s ThreadStates) Stopped() bool { return strings.Contains(string(s), "T") }
