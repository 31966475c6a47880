package harness_test

import (
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sandboxshim/sandboxshim/integration/internal/harness"
)

// Every other test relies on the leak check, so show that it sees each kind.
func TestLeaksNamesAllThatARunningTaskHas(t *testing.T) {
	t.Parallel()
	f := harness.New(t, harness.Options{})
	require.Empty(t, f.Leaks())

	f.Run(harness.Container{ID: "left", Steps: "pause", Runtime: harness.StockRuntime}, nil)
	f.Restart(syscall.SIGKILL)
	leaks := "\n" + strings.Join(f.Leaks(), "\n")
	for _, kind := range []string{"process", "mount", "socket", "cgroup", "runtime state", "bundle", "work directory"} {
		assert.Contains(t, leaks, "\n"+kind+" ")
	}
}

func TestCloseLeavesNothingOnTheHost(t *testing.T) {
	t.Parallel()
	n, err := harness.Start(t.Context(), harness.Options{})
	require.NoError(t, err)
	t.Cleanup(func() { assert.NoError(t, n.Close()) })
	f := &harness.Fixture{Node: n, T: t, Ctx: n.Context(t.Context())}
	task := f.Run(harness.Container{ID: "frozen", Steps: "pause", Runtime: harness.StockRuntime}, nil)
	f.AwaitEvent("/tasks/start", "frozen", "")
	require.NoError(t, task.Pause(f.Ctx))

	// Read from outside the node, the paths are the host's.
	membership, err := os.ReadFile(n.ProcPath(int(task.Pid()), "cgroup"))
	require.NoError(t, err)
	var groups []string
	for line := range strings.Lines(string(membership)) {
		require.Contains(t, line, "/sandbox-test-")
		_, path, _ := strings.Cut(strings.TrimSpace(line), "/")
		parent := strings.TrimSuffix(path, "/test/frozen")
		for _, root := range []string{"/sys/fs/cgroup", "/sys/fs/cgroup/*"} {
			found, _ := filepath.Glob(filepath.Join(root, parent))
			groups = append(groups, found...)
		}
	}
	require.NotEmpty(t, groups)

	require.NoError(t, n.Close())
	for _, dir := range append(groups, n.Dir) {
		assert.NoDirExists(t, dir)
	}
}
