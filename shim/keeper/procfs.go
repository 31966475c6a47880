package keeper

import (
	"bytes"
	"fmt"
	"os"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/sandboxshim/sandboxshim/internal/rendezvous"
)

// Positions in /proc/PID/stat, counted from the field after the name.
const (
	statState   = 0
	statFlags   = 6
	statPending = 28

	flagExiting = 0x4 // the kernel's PF_EXITING
)

func procPath(pid int, entry string) string { return "/proc/" + strconv.Itoa(pid) + "/" + entry }

// readStat returns the fields of a stat file that follow the name, or nil.
func readStat(path string) []string {
	stat, _ := os.ReadFile(path)
	fields := strings.Fields(string(stat[bytes.LastIndexByte(stat, ')')+1:]))
	if len(fields) <= statPending {
		return nil
	}
	return fields
}

// isDying reports whether a process is exiting, or has been killed.
func isDying(pid int) bool {
	stat := readStat(procPath(pid, "stat"))
	if stat == nil {
		return false
	}
	flags, _ := strconv.ParseUint(stat[statFlags], 10, 64)
	pending, _ := strconv.ParseUint(stat[statPending], 10, 64)
	return flags&flagExiting != 0 || pending&(1<<(unix.SIGKILL-1)) != 0
}

// threadStates has a letter for each thread of a process, as ps shows it.
type threadStates string

func readThreadStates(pid int) (states threadStates) {
	threads, _ := os.ReadDir(procPath(pid, "task"))
	for _, thread := range threads {
		if stat := readStat(procPath(pid, "task/"+thread.Name()+"/stat")); stat != nil {
			states += threadStates(stat[statState])
		}
	}
	return states
}

func (s threadStates) runnable() bool { return strings.Contains(string(s), "R") }
func (s threadStates) stopped() bool  { return strings.Contains(string(s), "T") }

// stuck reports whether the process waits in the kernel, where no signal reaches it.
func (s threadStates) stuck() bool { return strings.Contains(string(s), "D") && !s.runnable() }

// openServerExecutable opens the executable of process pid, if that process is
// this user's and holds the lock of dir.
func openServerExecutable(pid int, dir rendezvous.Dir) (*os.File, error) {
	// Like a pidfd, the open directory stays with its process if the pid is reused.
	process, err := os.Open(procPath(pid, ""))
	if err != nil {
		return nil, err
	}
	defer process.Close()
	entry := func(name string) string { return "/proc/self/fd/" + strconv.Itoa(int(process.Fd())) + "/" + name }

	// The directory's owner would not do: it is root for any process that is not dumpable.
	status, _ := os.ReadFile(entry("status"))
	if !bytes.Contains(status, fmt.Appendf(nil, "\nUid:\t%d\t%d\t", os.Getuid(), os.Geteuid())) {
		return nil, fmt.Errorf("process %d is not this user's", pid)
	}
	lockFD := strconv.Itoa(rendezvous.LockFD)
	held, heldErr := os.Stat(entry("fd/" + lockFD))
	wanted, wantedErr := os.Lstat(string(dir))
	locks, _ := os.ReadFile(entry("fdinfo/" + lockFD))
	if heldErr != nil || wantedErr != nil || !os.SameFile(held, wanted) || !bytes.Contains(locks, []byte("FLOCK  ADVISORY  WRITE")) {
		return nil, fmt.Errorf("process %d does not hold the lock of %s", pid, dir)
	}
	return os.OpenFile(entry("exe"), unix.O_PATH, 0)
}
