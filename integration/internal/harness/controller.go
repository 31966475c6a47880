package harness

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"os"
	"strconv"
	"strings"
	"sync"
	"time"
)

// ControllerPath is the program in integration/controller, built with the current client.
func ControllerPath() string { return helper("controller") }

// A Controller is a run of that program.
type Controller struct {
	// Wait waits for the program to end, and quotes its stderr if it has failed.
	Wait   func() error
	cmd    *Cmd
	stdout *bufio.Scanner
}

// StartController returns once the program has called Wait for each process that args name.
func (n *Node) StartController(ctx context.Context, program string, args ...string) (*Controller, error) {
	cmd := n.Command(ctx, program, args...)
	var stderr Buffer
	cmd.Stderr = &stderr
	stdout, err := cmd.StdoutPipe()
	if err != nil {
		return nil, err
	}
	if err := cmd.Start(); err != nil {
		return nil, err
	}
	c := &Controller{cmd: cmd, stdout: bufio.NewScanner(stdout), Wait: sync.OnceValue(func() error {
		if err := cmd.Wait(); err != nil {
			return fmt.Errorf("the controller: %w: %s", err, &stderr)
		}
		return nil
	})}
	if !c.stdout.Scan() {
		return nil, errors.Join(errors.New("the controller did not attach"), c.Wait())
	}
	return c, nil
}

// Controller is StartController for a test.
func (f *Fixture) Controller(program string, args ...string) *Controller {
	f.T.Helper()
	c, err := f.StartController(f.Ctx, program, args...)
	f.Must(err)
	f.T.Cleanup(c.Close)
	return c
}

// Next returns the status that the next of its Waits has delivered.
func (c *Controller) Next() (Exit, error) {
	if !c.stdout.Scan() {
		return Exit{}, errors.Join(errors.New("the controller has ended"), c.Wait())
	}
	fields := strings.SplitN(c.stdout.Text(), " ", 4)
	code, codeErr := strconv.ParseUint(fields[1], 10, 32)
	at, timeErr := time.Parse(time.RFC3339Nano, fields[2])
	if fields[3] != "<nil>" {
		return NewExit(uint32(code), at), errors.New(fields[3])
	}
	return NewExit(uint32(code), at), errors.Join(codeErr, timeErr)
}

// Process is the program as the host sees it.
func (c *Controller) Process() *os.Process { return c.cmd.Process }

// Close kills the program if it still runs.
func (c *Controller) Close() {
	_ = c.cmd.Process.Kill()
	_ = c.Wait()
}
