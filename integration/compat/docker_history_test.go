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
