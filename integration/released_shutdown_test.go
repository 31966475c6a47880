//go:build released

package integration

import (
	"path/filepath"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sandboxshim/sandboxshim/integration/internal/harness"
)

// The new server does for a released keeper what that cannot: it keeps the ledger mounted, and doubts a 0.
func TestReleasedPodsAreSafeInAShutdown(t *testing.T) {
	f := releasedNode(t)
	root := moveRootToVolume(f)
	f.Run(harness.Container{ID: "job", Steps: cutShort}, nil)
	f.Run(harness.Container{ID: "service", Steps: "trap TERM 7 mark failing pause"}, nil)
	f.AwaitMark("ready")
	f.AwaitMark("failing")
	upgradeFromRelease(f)
	requireReleasedKeeper(f, "job", true)
	f.Eventually("the server notes the mount", func() bool {
		notes, _ := filepath.Glob(filepath.Join(f.ServerDir(), "*", "mounts"))
		return len(notes) == 1
	})
	f.Down(syscall.SIGTERM)
	assert.ErrorIs(t, root.unmount(0), syscall.EBUSY)
	f.ShutDown()

	root.moveBack()
	require.Equal(t, 2, f.Recover())
	f.Up()
	requireEndedByShutdown(f, "job")
	requireRecovered(f, "job", 255)
	requireRecovered(f, "service", 7)
	assert.Regexp(t, `"id":"job".*"authoritative":false`, releasedCtl(f, "exits", "--json", "job"))
}
