//go:build released

package integration

import (
	"syscall"
	"testing"

	"github.com/sandboxshim/sandboxshim/integration/internal/harness"
)

func TestReleasedKeeperKeepsAnExitUntilTheBundleIsGone(t *testing.T) {
	f := releasedNode(t)
	task := f.Run(harness.Container{ID: "job", Steps: "exit 42"}, nil)
	upgradeFromRelease(f)
	requireReleasedKeeper(f, "job", true)
	requireExitOutlastsDelete(f, task, func() { f.Restart(syscall.SIGTERM) })
}
