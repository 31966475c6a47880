//go:build install

package install

import (
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/sandboxshim/sandboxshim/integration/internal/harness"
	"github.com/sandboxshim/sandboxshim/internal/build/version"
)

func TestPackageScriptUpgradesAServerThatWasStartedThroughALink(t *testing.T) {
	t.Parallel()
	built := t.TempDir()
	run(t, checkout(t), "env", "CGO_ENABLED=0", "go", "build", "-buildvcs=false", "-o", built, "./cmd/"+programs[0], "./cmd/"+programs[1], "./cmd/"+programs[2])
	h := newHost(t)
	install := func() {
		for _, program := range programs {
			h.Output("install", filepath.Join(built, program), "/usr/bin/.new")
			h.Output("mv", "/usr/bin/.new", "/usr/bin/"+program)
		}
	}
	install()
	h.Output("ln", "-s", "/usr/bin/"+version.ShimBinary, "/usr/local/bin/containerd-shim-runc-v2")
	h.Run(harness.Container{ID: "live", Runtime: harness.StockRuntime, Steps: "pause"}, nil)
	before := h.server()

	install()
	h.Output("sh", filepath.Join(checkout(t), "packaging/postinstall.sh"), "configure")
	assert.NotEqual(t, before.Pid, h.server().Pid)
}
