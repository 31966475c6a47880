//go:build released

package integration

import (
	"fmt"
	"os"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/sandboxshim/sandboxshim/integration/internal/harness"
)

func TestReleasedKeeperOutlastsASuccessorThatHangs(t *testing.T) {
	f := releasedNode(t)
	task := f.Run(harness.Container{ID: "steady", Steps: "pause"}, nil)
	upgradeFromRelease(f)
	killServerUnderAHungSuccessor(f, task, "exec sleep 3600")
}

func TestReleasedKeeperUndoesACreateWithATerminalAtOnce(t *testing.T) {
	f := releasedNode(t)
	f.Run(harness.Container{ID: "first", Pod: "pod", Steps: "pause"}, nil)
	upgradeFromRelease(f)
	cutOffACreateWithATerminal(f)
}

func TestLatestReleasedWithheldExitOutlastsAnUpgrade(t *testing.T) {
	const lines = 3000
	n := parallelCRI(t, harness.Options{PrivateShim: true, ShimDir: releasedPath(t, "bin")})
	f, id := n.Fixture, n.RunPod("pod", fmt.Sprintf("await go count 0 %d exit 42", lines))[0]
	f.Down(syscall.SIGKILL)
	f.Must(f.Trigger("go"))
	f.Eventually("the exit is recorded", func() bool { return f.Record(id).Ended() })
	upgradeFromRelease(f)

	n.Up()
	requireCRIExit(n, id, 42)
	log, err := os.ReadFile(n.ContainerStatus(id).LogPath)
	f.Must(err)
	assert.Contains(t, string(log), string(harness.Numbered(lines-1, 1)))
}
