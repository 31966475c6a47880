package integration

import (
	"context"
	"os"
	"path/filepath"
	"slices"
	"syscall"
	"testing"

	"github.com/containerd/containerd/v2/pkg/cio"
	"github.com/stretchr/testify/assert"
	"golang.org/x/sys/unix"

	"github.com/sandboxshim/sandboxshim/integration/internal/harness"
	"github.com/sandboxshim/sandboxshim/internal/build/version"
)

// containerd kills the start command of a Create that is canceled, as at its own SIGTERM, and runs no delete command.
func TestKilledStartCommandLeavesNoSocket(t *testing.T) {
	t.Parallel()
	for name, keeperStarts := range map[string]bool{"before there is a keeper": false, "as the keeper starts": true} {
		t.Run(name, func(t *testing.T) {
			f := parallelNode(t, harness.Options{PrivateShim: true})
			// A lease holds up whoever executes the file.
			keeper, err := os.Open(filepath.Join(f.BinDir(), version.KeeperBinary))
			f.Must(err)
			defer keeper.Close()
			f.Eventually("the lease is granted", func() bool { return errorOf(unix.FcntlInt(keeper.Fd(), unix.F_SETLEASE, unix.F_WRLCK)) == nil })

			container, err := f.NewContainer(f.Ctx, harness.Container{ID: "canceled", Steps: "pause"})
			f.Must(err)
			ctx, cancel := context.WithCancel(f.Ctx)
			defer cancel()
			created := inBackground(func() error { return errorOf(container.NewTask(ctx, cio.NullIO)) })
			f.Eventually("the start command executes the keeper", func() bool {
				lease, _ := unix.FcntlInt(keeper.Fd(), unix.F_GETLEASE, 0)
				return lease != unix.F_WRLCK
			})
			starting := func() []harness.Process {
				return slices.DeleteFunc(f.Processes(), func(p harness.Process) bool { return !slices.Contains(p.Args, "start") })
			}
			cancel()
			assert.Error(t, created())
			f.Eventually("only the command's child is left", func() bool { return len(starting()) == 1 })
			if child := starting()[0].Pid; !keeperStarts {
				f.Must(f.Signal(child, syscall.SIGKILL))
				f.Must(f.AwaitEnd(f.Ctx, child))
			}
			f.Must(keeper.Close())
			f.Must(f.AwaitNoLeaks(f.Ctx))
		})
	}
}
