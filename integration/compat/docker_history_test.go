//go:build compat

package compat

import (
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/sandboxshim/sandboxshim/integration/internal/harness"
)

func TestDockerNameFindsARemovedContainer(t *testing.T) {
	withEachDocker(t, func(t *testing.T, f *harness.Fixture, dockerd string) {
		d := harness.NewDocker(f, dockerd, nil)
		id := d.Docker(d.RunArgs("web", "-d", "note TERM heard mark ready pause")...)
		d.AwaitMark("ready")
		d.Docker("stop", "--time", "1", "web")
		d.Docker("rm", "web")
		assert.Regexp(t, id+" +web .* 137 +killed after SIGTERM was ignored\n", f.Output("sandboxctl", "exits", "web"))
		assert.Equal(t, harness.Image, f.Record(id).Image)
	})
}

func TestDockersStopSignalAndNames(t *testing.T) {
	withEachDocker(t, func(t *testing.T, f *harness.Fixture, dockerd string) {
		d := harness.NewDocker(f, dockerd, nil)
		d.Docker(d.RunArgs("web", "-d --stop-signal=SIGUSR1", "note USR1 heard mark ready pause")...)
		d.AwaitMark("ready")
		ctl := func(args ...string) string {
			out, _ := f.Command(f.Ctx, "env", append([]string{"CONTAINERD_NAMESPACE=", "sandboxctl"}, args...)...).CombinedOutput()
			return string(out)
		}
		waited := make(chan string)
		go func() { waited <- ctl("wait", "web") }()
		d.Docker("stop", "--time", "1", "web")
		assert.Equal(t, "137\n", <-waited)
		assert.Equal(t, "137\n", ctl("wait", "web"))
		assert.Regexp(t, " web .* killed after SIGUSR1 was ignored\n", ctl("exits"))

		d.Docker("rm", "web")
		d.Docker("create", "--name", "web", harness.Image)
		assert.Contains(t, ctl("wait", "web"), "no such container", "the name is another's now")
	})
}
