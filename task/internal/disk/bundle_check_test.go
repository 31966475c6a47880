package disk

import (
	"os"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sandboxshim/sandboxshim/internal/node/bundle"
	"github.com/sandboxshim/sandboxshim/task/internal/state"
)

func TestSalvagedBundleIsNotGoneUntilItIsRemoved(t *testing.T) {
	task := state.Task{RunID: "a", Bundle: bundle.Dir(t.TempDir()), Salvaged: true, Init: state.Process{Status: state.Deleted}}
	require.NoError(t, WriteManifest(task.Bundle, &task))
	gone := func() bool {
		gone, err := BundleIsGone{}.run(&work{Task: &task})
		require.NoError(t, err)
		return gone
	}
	assert.False(t, gone())
	require.NoError(t, os.RemoveAll(string(task.Bundle)))
	assert.True(t, gone())
}
