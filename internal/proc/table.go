package proc

import (
	"fmt"
	"os"
	"strconv"
	"strings"
)

// Parent returns the pid of a process's parent, or 0 if there is none to be seen.
func Parent(pid int) int { return max(statusNumbers(pid, "PPid")[0], 0) }

// User returns the real user ID of a process, or -1 if it is gone. A set-user-ID
// program does not change it.
func User(pid int) int { return statusNumbers(pid, "Uid")[0] }

// InnermostPid returns the pid that a process has in its own pid namespace, or -1 if it is gone.
func InnermostPid(pid int) int {
	pids := statusNumbers(pid, "NSpid")
	return pids[len(pids)-1]
}

// statusNumbers returns the numbers on a line of a process's status, or else a single -1.
func statusNumbers(pid int, field string) (numbers []int) {
	status, _ := os.ReadFile(fmt.Sprintf("/proc/%d/status", pid))
	_, rest, _ := strings.Cut(string(status), "\n"+field+":")
	line, _, _ := strings.Cut(rest, "\n")
	for word := range strings.FieldsSeq(line) {
		if number, err := strconv.Atoi(word); err == nil {
			numbers = append(numbers, number)
		}
	}
	if len(numbers) == 0 {
		return []int{-1}
	}
	return numbers
}

// Arguments returns the command line of a process. A zombie has none.
func Arguments(pid int) []string {
	cmdline, _ := os.ReadFile(fmt.Sprintf("/proc/%d/cmdline", pid))
	if len(cmdline) == 0 {
		return nil
	}
	return strings.Split(strings.TrimSuffix(string(cmdline), "\x00"), "\x00")
}

// All returns the pid of every process in the caller's pid namespace.
func All() ([]int, error) {
	entries, err := os.ReadDir("/proc")
	var pids []int
	for _, entry := range entries {
		if pid, err := strconv.Atoi(entry.Name()); err == nil {
			pids = append(pids, pid)
		}
	}
	return pids, err
}
