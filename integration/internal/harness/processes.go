package harness

import (
	"context"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/sandboxshim/sandboxshim/internal/build/version"
)

// A Process is a snapshot of a process in the node.
type Process struct {
	Pid, Parent int
	// State is the kernel's letter: R, S, D, T for stopped, Z for a zombie.
	State byte
	Name  string
	Args  []string
	// CPU is what the process has used, and ChildrensCPU what those that it has reaped used.
	CPU, ChildrensCPU time.Duration
}

func (p Process) String() string {
	return fmt.Sprintf("%d (%s, state %c, parent %d) %s", p.Pid, p.Name, p.State, p.Parent, strings.Join(p.Args, " "))
}

// ProcPath is where the caller finds a file of a process, such as "status".
func (n *Node) ProcPath(pid int, file string) string {
	return n.HostPath(fmt.Sprintf("/proc/%d/%s", pid, file))
}

// Process describes one process, if it exists.
func (n *Node) Process(pid int) (Process, bool) {
	raw, _ := os.ReadFile(n.ProcPath(pid, "stat"))
	stat := string(raw)
	open, end := strings.IndexByte(stat, '('), strings.LastIndexByte(stat, ')')
	if open < 0 || end < open {
		return Process{}, false
	}
	fields := strings.Fields(stat[end+1:])
	p := Process{Pid: pid, Name: stat[open+1 : end], State: fields[0][0]}
	p.Parent, _ = strconv.Atoi(fields[1])
	cpu := func(user, system string) time.Duration {
		userTicks, _ := strconv.Atoi(user)
		systemTicks, _ := strconv.Atoi(system)
		return time.Duration(userTicks+systemTicks) * 10 * time.Millisecond
	}
	p.CPU, p.ChildrensCPU = cpu(fields[11], fields[12]), cpu(fields[13], fields[14])
	if cmdline, _ := os.ReadFile(n.ProcPath(pid, "cmdline")); len(cmdline) > 0 {
		p.Args = strings.Split(strings.TrimSuffix(string(cmdline), "\x00"), "\x00")
	}
	return p, true
}

// Processes lists the node's processes, containers included, apart from its init.
func (n *Node) Processes() []Process {
	entries, _ := os.ReadDir(n.HostPath("/proc"))
	var list []Process
	for _, entry := range entries {
		if pid, err := strconv.Atoi(entry.Name()); err == nil && pid != 1 {
			if p, ok := n.Process(pid); ok {
				list = append(list, p)
			}
		}
	}
	return list
}

// Alive reports whether a process exists and has not exited.
func (n *Node) Alive(pid int) bool {
	p, ok := n.Process(pid)
	if !ok || p.State != 'Z' {
		return ok
	}
	// The main thread can be a zombie while others still hold the process's files.
	threads, _ := os.ReadDir(n.ProcPath(pid, "task"))
	return len(threads) > 1
}

// AwaitEnd waits until a process has exited.
func (n *Node) AwaitEnd(ctx context.Context, pid int) error {
	return Until(ctx, func() error {
		if n.Alive(pid) {
			p, _ := n.Process(pid)
			return fmt.Errorf("still running: %v", p)
		}
		return nil
	})
}

// Signal sends a signal to a process in the node, and can reach none outside.
func (n *Node) Signal(pid int, signal syscall.Signal) error {
	dir, err := os.Open(n.ProcPath(pid, ""))
	if err != nil {
		return err
	}
	defer dir.Close()
	return os.NewSyscallError("pidfd_send_signal", unix.PidfdSendSignal(int(dir.Fd()), signal, nil, 0))
}

// Keepers lists the running keepers.
func (n *Node) Keepers() []Process {
	return n.find(func(p Process) bool { return filepath.Base(p.Args[0]) == version.KeeperBinary })
}

// Servers lists the processes in serving mode. While keepers race to start one there may be several.
func (n *Node) Servers() []Process {
	return n.find(func(p Process) bool {
		name := filepath.Base(p.Args[0])
		return strings.HasPrefix(name, "containerd-shim-") && name != version.KeeperBinary && slices.Contains(p.Args[1:], "serve")
	})
}

// find leaves out a child between fork and exec, which still looks like its parent.
func (n *Node) find(matches func(Process) bool) []Process {
	all := n.Processes()
	return slices.DeleteFunc(slices.Clone(all), func(p Process) bool {
		return len(p.Args) == 0 || !matches(p) || slices.ContainsFunc(all, func(parent Process) bool {
			return parent.Pid == p.Parent && slices.Equal(parent.Args, p.Args) && n.threads(p.Pid) == 1
		})
	})
}

func (n *Node) threads(pid int) int {
	entries, _ := os.ReadDir(n.ProcPath(pid, "task"))
	return len(entries)
}

// KeeperPid finds the keeper of a pod, or of a task that is in none.
func (n *Node) KeeperPid(group string) (int, error) {
	for _, p := range n.Keepers() {
		if i := slices.Index(p.Args, "-id"); i >= 0 && i+1 < len(p.Args) && p.Args[i+1] == group {
			return p.Pid, nil
		}
	}
	return 0, fmt.Errorf("no keeper runs for %q", group)
}

// ServerPid waits until exactly one server runs, and returns its pid.
func (n *Node) ServerPid(ctx context.Context) (pid int, err error) {
	err = Until(ctx, func() error {
		servers := n.Servers()
		if len(servers) != 1 {
			return fmt.Errorf("want one server, have %v", servers)
		}
		pid = servers[0].Pid
		return nil
	})
	return pid, err
}

// KillServer waits for a server, kills it with SIGKILL, and returns once it is gone.
func (n *Node) KillServer(ctx context.Context) error {
	pid, err := n.ServerPid(ctx)
	if err != nil {
		return err
	}
	// It may have ended by itself just now.
	if err := n.Signal(pid, unix.SIGKILL); err != nil && n.Alive(pid) {
		return err
	}
	return n.AwaitEnd(ctx, pid)
}
