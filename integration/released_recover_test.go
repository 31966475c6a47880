//go:build released

package integration

import (
	"syscall"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/sandboxshim/sandboxshim/integration/internal/harness"
)

func TestReleasedRecordsAreRecovered(t *testing.T) {
	t.Parallel()
	for name, c := range map[string]struct {
		reboot  func(*harness.Fixture)
		service uint32
	}{
		"shutdown":  {(*harness.Fixture).ShutDown, 7},
		"power cut": {func(f *harness.Fixture) { f.Must(f.Reboot()) }, 255},
	} {
		t.Run(name, func(t *testing.T) {
			f := releasedNode(t)
			f.Wait(f.Run(harness.Container{ID: "job", Steps: "exit 42"}, nil))
			f.Run(harness.Container{ID: "service", Steps: "trap TERM 7 mark ready pause"}, nil)
			f.AwaitMark("ready")
			c.reboot(f)
			installOverRelease(f)
			require.Equal(t, 2, f.Recover())
			f.Up()
			requireRecovered(f, "job", 42)
			requireRecovered(f, "service", c.service)
			requireSameJSON(f, "exits", "--json", "job")
			requireSameJSON(f, "exits", "--json", "service")
		})
	}
}

func TestFirstReleasedServerCannotTakeTasksBack(t *testing.T) {
	f := releasedNode(t)
	live := f.Run(harness.Container{ID: "live", Steps: "pause"}, nil)
	f.Wait(f.Run(harness.Container{ID: "job", Steps: "exit 42"}, nil))
	keeper := keeperPid(f, "job")
	f.Down(syscall.SIGKILL)
	f.Must(f.Signal(keeper, syscall.SIGKILL))
	awaitReaped(f, keeper)
	installOverRelease(f)

	_, err := f.RecoverCommand().Output()
	require.ErrorContains(t, err, "run sandboxctl upgrade")
	f.Output("sandboxctl", "upgrade")
	require.Equal(t, 1, f.Recover())
	f.Up()
	requireRunning(f, live)
	requireRecovered(f, "job", 42)
}
