package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync"
	"syscall"
	"time"

	"github.com/urfave/cli/v3"

	"github.com/sandboxshim/sandboxshim/internal/build/version"
	"github.com/sandboxshim/sandboxshim/internal/node/daemon"
	"github.com/sandboxshim/sandboxshim/internal/node/discovery"
	"github.com/sandboxshim/sandboxshim/internal/safetext"
)

const (
	// recoverTimeout is the longest that a boot is held up by default.
	recoverTimeout = 5 * time.Second
	// recoverGrace lets the shim end by itself, with its own account, after the timeout.
	recoverGrace = time.Second
)

func recoverCommand() *cli.Command {
	return &cli.Command{
		Name:  "recover",
		Usage: "give containerd the exits of tasks whose keeper is gone, as after a reboot",
		Description: "Run it before each start of containerd. It puts a stopped task back for every task that still existed.\n" +
			"Without --address and --root it takes them from containerd's configuration.",
		Flags: []cli.Flag{
			&cli.StringFlag{Name: "config", Usage: "containerd's configuration `FILE`", Value: discovery.DefaultConfig, TakesFile: true},
			&cli.BoolFlag{Name: "docker", Usage: "recover the containerd that dockerd starts itself; --config is then its daemon.json"},
			&cli.DurationFlag{Name: "timeout", Usage: "give up after `DURATION`", Value: recoverTimeout},
		},
		Action: runRecover,
	}
}

func runRecover(ctx context.Context, cmd *cli.Command) error {
	if err := atMostArguments(cmd, 0); err != nil {
		return err
	}
	limit := cmd.Duration("timeout")
	if limit <= 0 {
		return errors.New("--timeout must be more than zero")
	}
	at, err := targetOf(cmd).places()
	if errors.Is(err, errNotDockersOwn) {
		fmt.Fprintln(cmd.Root().Writer, "nothing was done:", safetext.Printable(err.Error()))
		return nil
	} else if err != nil {
		return err
	}
	if _, err := daemon.Probe(ctx, at.Address); err == nil {
		// systemd runs this whenever something asks for containerd, so it is no failure.
		fmt.Fprintf(cmd.Root().Writer, "nothing was done: containerd is already running at %s, and recover must come before it\n", safetext.Printable(at.Address))
		return nil
	}
	// Neither daemon changes the mode of a directory that it finds.
	mode := os.FileMode(0o711)
	if cmd.Bool("docker") {
		mode = 0o700
	}
	if err := os.MkdirAll(filepath.Dir(at.Address), mode); err != nil {
		return fmt.Errorf("make the directory of containerd's socket: %w", err)
	}
	tooLate, failure := recoverWithShim(cmd, at, limit)
	if tooLate {
		return failure
	}
	if err := leaveRecoverNote(at, failure); err != nil {
		warn(cmd, fmt.Errorf("doctor will not know of this run: %w", err))
	}
	return failure
}

// recoverWithShim reports tooLate if containerd has started, although it does not listen yet.
func recoverWithShim(cmd *cli.Command, at discovery.Places, limit time.Duration) (tooLate bool, err error) {
	self, _ := os.Executable()
	// The search is containerd's, so that the server is the one that containerd would start.
	shim := findShim(os.Getenv("PATH"), self)
	if shim == "" {
		return false, fmt.Errorf("%s is neither on PATH nor beside %s: install it", version.ShimBinary, self)
	}

	// The shim does the work, and gets pipes rather than our own output. If it gets
	// stuck in the kernel, nobody who waits for this command waits for that.
	work := exec.Command(shim, "-address", at.Address, "-ttrpc-address", at.TTRPCAddress, "-root", at.Root, "-timeout", limit.String(), "recover")
	var stdout, stderr transcript
	work.Dir, work.Stdout, work.Stderr = "/", &stdout, &stderr
	// Whatever ends this command ends the work too. Until it has ended, containerd waits.
	work.SysProcAttr = &syscall.SysProcAttr{Pdeathsig: syscall.SIGTERM}
	if err := work.Start(); err != nil {
		return false, err
	}
	ended := make(chan error, 1)
	go func() { ended <- work.Wait() }()
	stuck := false
	select {
	case err = <-ended:
	case <-time.After(limit + recoverGrace):
		_ = work.Process.Kill()
		stuck = true
	}
	for _, line := range stdout.lines() {
		fmt.Fprintln(cmd.Root().Writer, safetext.Printable(line))
		tooLate = tooLate || strings.HasPrefix(line, "nothing was done:")
	}
	problems := stderr.lines()
	switch last := len(problems) - 1; {
	case stuck:
		err = fmt.Errorf("gave up after %v, and process %d is stuck: check the disk of %s", limit, work.Process.Pid, at.Root)
	case err != nil && last >= 0:
		// The shim's last line says why it failed.
		problems, err = problems[:last], errors.New(strings.TrimPrefix(problems[last], version.RuntimeName+": "))
	case err != nil:
		err = fmt.Errorf("%s: %w", shim, err)
	}
	for _, line := range problems {
		warn(cmd, line)
	}
	return tooLate, err
}

// A transcript collects a program's output, and may be read while that runs.
type transcript struct {
	mu   sync.Mutex
	text strings.Builder
}

func (t *transcript) Write(p []byte) (int, error) {
	t.mu.Lock()
	defer t.mu.Unlock()
	return t.text.Write(p)
}

func (t *transcript) lines() []string {
	t.mu.Lock()
	defer t.mu.Unlock()
	return strings.FieldsFunc(t.text.String(), func(r rune) bool { return r == '\n' })
}
