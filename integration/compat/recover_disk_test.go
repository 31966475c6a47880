//go:build compat

package compat

import (
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sandboxshim/sandboxshim/integration/internal/harness"
	"github.com/sandboxshim/sandboxshim/internal/node/bundle"
	"github.com/sandboxshim/sandboxshim/internal/protocol/wire"
)

// Both containers end while dockerd is down. Their bundles and runc's state outlast the reboot that follows.
func TestDockerAfterARebootThatKeepsTheState(t *testing.T) {
	withEachDocker(t, func(t *testing.T, f *harness.Fixture, dockerd string) {
		const lines = 150_000
		d := harness.NewDocker(f, dockerd, nil)
		job := d.Docker(d.RunArgs("job", "-d", "await go count 0 150000 exit 0")...)
		d.Docker(d.RunArgs("service", "-d --restart=always", "mark service await stop exit 1")...)
		f.AwaitMark("service")
		pids := []int{d.Inspect("job").Pid, d.Inspect("service").Pid}
		d.StopDockerd(syscall.SIGKILL)
		f.Must(f.Trigger("stop"))
		endDuringOutage(f, syscall.SIGKILL, pids...)
		f.Eventually("the exits and the output are on disk", func() bool {
			info, err := os.Stat(filepath.Join(f.Root(), bundle.TaskPlugin, "moby", job, wire.UnreadStdout))
			exits := f.Output("sandboxctl", "--root", f.Root(), "exits", "--all-namespaces", "--json")
			return err == nil && info.Size() == lines*harness.LineSize && strings.Count(exits, "\n") == len(pids)
		})
		f.RebootKeepingState()
		require.Equal(t, 2, f.Recover())
		f.Must(os.Remove(filepath.Join(f.SharedDir(), "stop")))
		f.Up()
		d.StartDockerd()

		awaitStarts(f, "service", 2)
		assert.Equal(t, "exited", d.Inspect("job").Status)
		assert.Zero(t, d.Inspect("job").ExitCode)
		// A starting dockerd serves while it is still logging the last megabyte that it has read.
		f.Eventually("the log has all the output", func() bool { return d.Docker("logs", "job")+"\n" == string(harness.Numbered(0, lines)) })
	})
}
