package disk

import (
	"os"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sandboxshim/sandboxshim/internal/node/bundle"
	"github.com/sandboxshim/sandboxshim/task/internal/state"
)

func TestOnlyProofDisownsATask(t *testing.T) {
	task := &state.Task{RunID: "a", Bundle: bundle.Dir(t.TempDir())}
	assert.True(t, Disowned(task), "the bundle is another's, or gone")

	require.NoError(t, os.Mkdir(task.Bundle.Private(""), 0o700))
	require.NoError(t, os.WriteFile(task.Bundle.Private(manifestName), []byte("torn"), 0o600))
	assert.False(t, Disowned(task))
	require.NoError(t, WriteManifest(task.Bundle, task))
	assert.False(t, Disowned(task))

	for _, other := range []state.Task{{RunID: "b", Bundle: task.Bundle}, {RunID: "a", Bundle: task.Bundle, Salvaged: true}} {
		require.NoError(t, WriteManifest(other.Bundle, &other))
		assert.True(t, Disowned(task))
	}
}

// newRun returns a running task whose bundle has a spec and nothing else.
func newRun(t *testing.T) state.Task {
	t.Helper()
	dir := bundle.Dir(t.TempDir())
	require.NoError(t, os.WriteFile(dir.Join("config.json"), []byte("{}"), 0o600))
	return state.Task{
		RunID: "a", Bundle: dir, BundleID: bundle.IDOf(string(dir)), LockFile: t.TempDir() + "/locks", Init: state.Process{Status: state.Running, Pid: 7},
	}
}

func TestBundleThatHasLostItsManifestIsToldFromTheNextRuns(t *testing.T) {
	task := newRun(t)
	require.NoError(t, os.Chtimes(task.Bundle.Join("config.json"), time.Time{}, time.Now().Add(time.Hour)))
	require.NoError(t, errorOf(Inspect{}.run(&work{Task: &task})))
	repaired, err := ReadManifest(task.Bundle)
	require.NoError(t, err)
	assert.Equal(t, task, *repaired)

	require.NoError(t, os.RemoveAll(string(task.Bundle)))
	require.NoError(t, os.Mkdir(string(task.Bundle), 0o700))
	theirs := task.Bundle.Join("init.pid")
	require.NoError(t, os.WriteFile(theirs, []byte("8"), 0o600))
	require.ErrorIs(t, errorOf(SaveManifest{}.run(&work{Task: &task})), errDisowned)
	require.NoError(t, errorOf(Remove{[]string{theirs}}.run(&work{Task: &task})))
	assert.FileExists(t, theirs)
	assert.NoDirExists(t, task.Bundle.Private(""))
}
