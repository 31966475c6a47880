//go:build compat

package compat

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"os"
	"regexp"
	"strconv"
	"strings"
	"syscall"
	"time"

	"github.com/containerd/console"

	"github.com/sandboxshim/sandboxshim/integration/internal/harness"
)

// A command is one run of a client. Its stdin stays open until it is closed.
type command struct {
	site           *site
	cmd            *harness.Cmd
	stdin          io.WriteCloser
	stdout, stderr harness.Buffer
	done           chan struct{}
}

// launch starts a client on pipes, or with stdin and stdout on a terminal.
func (s *site) launch(cmd *harness.Cmd, tty bool) *command {
	s.T.Helper()
	c := &command{site: s, cmd: cmd, done: make(chan struct{})}
	cmd.Stdout, cmd.Stderr = &c.stdout, &c.stderr
	drain := func() {}
	if tty {
		master, path, err := console.NewPty()
		s.Must(err)
		s.Must(master.Resize(console.WinSize{Height: 24, Width: 80}))
		// Otherwise this terminal would echo what is typed before the client has made it raw.
		s.Must(master.SetRaw())
		slave, err := os.OpenFile(path, os.O_RDWR|syscall.O_NOCTTY, 0)
		s.Must(err)
		defer slave.Close()
		cmd.Stdin, cmd.Stdout, c.stdin = slave, slave, master
		cmd.SysProcAttr = &syscall.SysProcAttr{Setsid: true, Setctty: true}
		drain = func() { _, _ = io.Copy(&c.stdout, master) }
	} else {
		var err error
		c.stdin, err = cmd.StdinPipe()
		s.Must(err)
	}
	s.Must(cmd.Start())
	go func() {
		defer close(c.done)
		drain()
		_, _ = cmd.Wait(), c.stdin.Close()
	}()
	s.T.Cleanup(func() { _ = cmd.Process.Kill() })
	return c
}

func (c *command) ended() bool {
	select {
	case <-c.done:
		return true
	default:
		return false
	}
}

// wait returns the exit code. A command that hangs is killed.
func (c *command) wait() (int, error) {
	select {
	case <-c.done:
		return c.cmd.ProcessState.ExitCode(), nil
	case <-time.After(c.site.patience()):
		_ = c.cmd.Process.Kill()
		return 0, errors.New("the command hangs")
	}
}

// result returns the stdout of a command that is to succeed.
func (c *command) result() (string, error) {
	code, err := c.wait()
	if err == nil && code != 0 {
		err = c.failure()
	}
	return c.stdout.String(), err
}

func (c *command) succeeds() error {
	_, err := c.result()
	return err
}

// failure describes a command that has ended.
func (c *command) failure() error {
	// Docker reports on stdout that an exec could not be started.
	message := cmp.Or(errorLine.ReplaceAllString(c.stderr.String(), ""), abridge(c.stdout.String()))
	return fmt.Errorf("%v: %s", c.cmd.ProcessState, strings.TrimSpace(message))
}

// quotedCode matches what the clients say that do not pass an exit code on as their own.
var quotedCode = regexp.MustCompile(`exit code (\d+)`)

// status is the exit code that the command reports for its process, or "still runs".
func (c *command) status() (string, error) {
	if !c.ended() {
		return "still runs", nil
	}
	code := c.cmd.ProcessState.ExitCode()
	if code != 1 {
		return strconv.Itoa(code), nil
	}
	if match := quotedCode.FindStringSubmatch(c.stderr.String()); match != nil {
		return match[1], nil
	}
	return "", lasting{c.failure()}
}

// output is what the container wrote. The client's own messages are left out.
func (c *command) output() output {
	return output{c.stdout.String(), strings.Join(errorLine.FindAllString(c.stderr.String(), -1), "")}
}
