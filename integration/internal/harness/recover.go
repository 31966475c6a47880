package harness

import (
	"fmt"
	"path/filepath"
	"slices"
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

// RebootKeepingState is Reboot for a node whose bundles and runtime state are on a disk.
func (f *Fixture) RebootKeepingState() {
	f.T.Helper()
	saved := filepath.Join(f.Dir, "state.tar")
	f.Output("tar", "--create", "--file", saved, "--directory", StateDir, "--exclude", "rootfs/*", "runc", "io.containerd.runtime.v2.task")
	f.Must(f.Reboot())
	f.Output("mkdir", "-p", StateDir)
	f.Output("tar", "--extract", "--file", saved, "--directory", StateDir)
}

// ShutDown ends the node as init does, and boots it again. Every process gets
// SIGTERM and must end of it. containerd goes first, so that it hears of no exit.
func (f *Fixture) ShutDown() {
	f.T.Helper()
	if f.ContainerdRunning() {
		f.Down(syscall.SIGTERM)
	}
	// init signals all at once. Here that takes time, so the shim must not be left until long after its containers.
	for _, p := range slices.Concat(f.Servers(), f.Keepers(), f.Processes()) {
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
