package examples

import (
	"os"
	"os/exec"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sandboxshim/sandboxshim/integration/internal/harness"
)

// The test that docs/shimtest.md prints runs in another module, with only what a user has on PATH.
func TestShimtestFromAnotherModule(t *testing.T) {
	module := newImporter(t)
	require.NoError(t, os.WriteFile(filepath.Join(module, "outage_test.go"), []byte(goBlocks(t)["shimtest.md 1"]), 0o644))
	goIn(t, module, "test", "-c", "-vet=off", "-ldflags=-s -w", "-o", "outage.test")

	// The name is short because socket paths are.
	temp, err := os.MkdirTemp("", "tmp")
	require.NoError(t, err)
	t.Cleanup(func() { _ = os.RemoveAll(temp) })
	goDir := filepath.Join(goIn(t, module, "env", "GOROOT"), "bin")
	runWithPath := func(path string) (string, error) {
		cmd := exec.Command("./outage.test", "-test.v", "-test.timeout", (5 * harness.Patience()).String())
		cmd.Dir, cmd.Env = module, append(os.Environ(), "PATH="+path, "TMPDIR="+temp)
		output, err := cmd.CombinedOutput()
		left, _ := filepath.Glob(temp + "/*")
		assert.Empty(t, left)
		return string(output), err
	}

	output, err := runWithPath(harness.ToolsDir() + ":" + harness.ShimDir() + ":" + goDir)
	require.NoError(t, err, output)
	assert.Contains(t, output, "--- PASS: TestExitDuringOutage")

	for path, complaint := range map[string]string{
		harness.ShimDir() + ":" + goDir:              `cannot find ["containerd" "runc"]`,
		harness.ToolsDir() + ":" + goDir:             `cannot find ["containerd-shim-sandbox-v2" "containerd-shim-sandbox-keeper"]`,
		harness.ToolsDir() + ":" + harness.ShimDir(): "with go on PATH, or set Options.Helpers",
	} {
		output, err := runWithPath(path)
		assert.Error(t, err, output)
		assert.Contains(t, output, complaint)
	}
}

// newImporter returns a module that requires this checkout. It starts from our own
// requirements, which are in the module cache, so that it needs no network.
func newImporter(t *testing.T) string {
	const ours = "github.com/sandboxshim/sandboxshim"
	checkout, err := filepath.Abs("../..")
	require.NoError(t, err)
	dir := t.TempDir()
	for _, name := range []string{"go.mod", "go.sum"} {
		require.NoError(t, harness.Install(filepath.Join(checkout, name), filepath.Join(dir, name)))
	}
	goIn(t, dir, "mod", "edit", "-module=example.com/outage", "-require="+ours+"@v0.0.0", "-replace="+ours+"="+checkout)
	return dir
}
