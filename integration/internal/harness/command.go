package harness

import (
	"context"
	"fmt"
	"os"

	"golang.org/x/sys/unix"

	"github.com/sandboxshim/sandboxshim/shimtest"
)

// A Cmd is an exec.Cmd that runs in a node.
type Cmd = shimtest.Cmd

// Command is shimtest's, with more time on a slow machine.
func (n *Node) Command(ctx context.Context, program string, args ...string) *Cmd {
	cmd := n.Node.Command(ctx, program, args...)
	cmd.WaitDelay = Scaled(cmd.WaitDelay)
	return cmd
}

// Mount mounts in the node, on a directory that it creates if needed. Leaks does not report the mount.
func (n *Node) Mount(source, target, fstype string, flags uintptr, data string) error {
	err := n.Do(func() error {
		if _, err := os.Stat(target); err != nil {
			if err := os.MkdirAll(target, 0o755); err != nil {
				return err
			}
		}
		return unix.Mount(source, target, fstype, flags, data)
	})
	if err != nil {
		return fmt.Errorf("mount %s: %w", target, err)
	}
	mounts, err := n.Mounts()
	for _, m := range mounts {
		if m.Mountpoint == target {
			n.bootMounts[m.ID] = true
		}
	}
	return err
}
