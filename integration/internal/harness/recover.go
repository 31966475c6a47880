package harness

import (
	"fmt"
	"strings"
	"syscall"
)

// RecoverCommand prepares sandboxctl recover for the node's containerd, with time enough for a busy machine.
func (f *Fixture) RecoverCommand(flags ...string) *Cmd {
	return f.Command(f.Ctx, "sandboxctl", append([]string{"--address", f.Address(), "--root", f.Root(), "recover", "--timeout", Patience().String()}, flags...)...)
}

// Recover runs sandboxctl recover, which must succeed, and returns the number of tasks that it has put back.
func (f *Fixture) Recover() (count int) {
	f.T.Helper()
	out, err := f.RecoverCommand().Output()
	f.Must(err)
	if _, err := fmt.Sscanf(string(out), "stopped tasks put back: %d", &count); err != nil {
		f.T.Fatalf("sandboxctl recover printed %q", out)
	}
	return count
}

// ShutDown ends the node as init does, and boots it again. Every process gets
// SIGTERM and must end of it. containerd goes first, so that it hears of no exit.
func (f *Fixture) ShutDown() {
	f.T.Helper()
	if f.ContainerdRunning() {
		f.Down(syscall.SIGTERM)
	}
	for _, p := range f.Processes() {
		_ = f.Signal(p.Pid, syscall.SIGTERM) // It may have ended by itself.
	}
	f.Must(Until(f.Ctx, func() error {
		var left []string
		for _, p := range f.Processes() {
			left = append(left, p.String())
		}
		if len(left) > 0 {
			return fmt.Errorf("the shutdown waits for %s", strings.Join(left, ", "))
		}
		return nil
	}))
	f.Must(f.Reboot())
}
