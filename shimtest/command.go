package shimtest

import (
	"bytes"
	"context"
	"fmt"
	"os"
	"os/exec"
	"runtime"
	"slices"
	"strconv"
	"strings"
	"time"

	"golang.org/x/sys/unix"
)

// A Cmd is an exec.Cmd that runs in a node. Once started it must be waited for, or the node cannot end.
type Cmd struct {
	*exec.Cmd
	node *Node
	name string
}

// Command prepares a program, found on the node's PATH, to run in the node with Environ.
func (n *Node) Command(ctx context.Context, program string, args ...string) *Cmd {
	cmd := exec.CommandContext(ctx, n.helper("nodeinit"), append([]string{"enter", strconv.Itoa(n.initPid), program}, args...)...)
	cmd.Env = slices.Clone(n.Environ)
	cmd.Dir = n.Dir
	// A child that the program leaves behind may hold its output open.
	cmd.WaitDelay = 10 * time.Second
	return &Cmd{cmd, n, strings.Join(append([]string{program}, args...), " ")}
}

// Start starts the program. Process.Pid is then its pid on the host.
func (c *Cmd) Start() error { return c.node.inNamespaces(c.Cmd.Start, "pid") }

// Run starts the program and waits for it.
func (c *Cmd) Run() error {
	if err := c.Start(); err != nil {
		return err
	}
	return c.Wait()
}

// Output runs the program and returns its stdout. An error quotes its stderr.
func (c *Cmd) Output() ([]byte, error) {
	var stdout, stderr bytes.Buffer
	c.Stdout, c.Stderr = &stdout, &stderr
	if err := c.Run(); err != nil {
		return stdout.Bytes(), fmt.Errorf("%s: %w: %s", c.name, err, stderr.Bytes())
	}
	return stdout.Bytes(), nil
}

// CombinedOutput runs the program and returns its stdout and stderr.
func (c *Cmd) CombinedOutput() ([]byte, error) {
	var output bytes.Buffer
	c.Stdout, c.Stderr = &output, &output
	err := c.Run()
	return output.Bytes(), err
}

// Do calls f on a thread in the node's mount and network namespaces. The thread
// is discarded afterwards. Goroutines that f starts run outside the node.
func (n *Node) Do(f func() error) error { return n.inNamespaces(f, "net", "mnt") }

func (n *Node) inNamespaces(f func() error, kinds ...string) error {
	result := make(chan error, 1)
	go func() {
		runtime.LockOSThread()
		if unix.Gettid() == unix.Getpid() {
			// The main thread cannot be discarded. While it is held, the next try gets another.
			defer runtime.UnlockOSThread()
			result <- n.inNamespaces(f, kinds...)
			return
		}
		err := unix.Unshare(unix.CLONE_FS)
		for _, kind := range kinds {
			if err == nil {
				err = setns(fmt.Sprintf("/proc/%d/ns/%s", n.initPid, kind))
			}
		}
		if err == nil {
			err = f()
		}
		result <- err
	}()
	return <-result
}

func setns(path string) error {
	f, err := os.Open(path)
	if err != nil {
		return err
	}
	defer f.Close()
	return os.NewSyscallError("setns", unix.Setns(int(f.Fd()), 0))
}
