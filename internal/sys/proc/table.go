package proc

import (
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

// statusLine returns the value of a field in a process's status, or "" if it is gone.
func statusLine(pid int, field string) string {
	status, _ := os.ReadFile(Path(pid, "status"))
	_, rest, _ := strings.Cut(string(status), "\n"+field+":")
	line, _, _ := strings.Cut(rest, "\n")
	return strings.TrimSpace(line)
}

// statusNumbers returns the numbers on a line of a process's status, or else a single -1.
func statusNumbers(pid int, field string) (numbers []int) {
	for word := range strings.FieldsSeq(statusLine(pid, field)) {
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
	cmdline, _ := os.ReadFile(Path(pid, "cmdline"))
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

// Executable returns the path from which a process was started. Another file may be there by now.
func Executable(pid int) (string, error) {
	path, err := os.Readlink(Path(pid, "exe"))
	return strings.TrimSuffix(path, " (deleted)"), err
}

// Environment has a NAME=value for each variable, and may have empty entries.
type Environment []string

// Environ returns the environment that a process was started with.
func Environ(pid int) (Environment, error) {
	environ, err := os.ReadFile(Path(pid, "environ"))
	return strings.Split(string(environ), "\x00"), err
}

// Erased reports whether the process has overwritten its environment, as k3s does when it changes its title.
func (e Environment) Erased() bool { return len(e) > 1 && e[0] == "" }

// Get returns the value of a variable, or "".
func (e Environment) Get(name string) string {
	for _, entry := range e {
		if value, ok := strings.CutPrefix(entry, name+"="); ok {
			return value
		}
	}
	return ""
}

// Getenv returns a variable of Environ, or "".
func Getenv(pid int, name string) string {
	env, _ := Environ(pid)
	return env.Get(name)
}
