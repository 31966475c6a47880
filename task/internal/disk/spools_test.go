package disk

import (
	"os"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// A containerd that stops as it reads a recovered task's output must find that output when it returns.
func TestOutputIsDroppedOnlyUnderAReader(t *testing.T) {
	task := newRun(t)
	read, left := task.Bundle.Join("read"), task.Bundle.Join("left")
	for _, path := range []string{read, left} {
		require.NoError(t, os.WriteFile(path, []byte("output"), 0o600))
	}
	reader, err := os.Open(read)
	require.NoError(t, err)
	defer reader.Close()

	require.NoError(t, errorOf(Await(t.Context(), new(Client), &task, Env{}, Truncate{[]string{read, left}}, UntilDone)))
	for path, want := range map[string]string{read: "", left: "output"} {
		content, err := os.ReadFile(path)
		require.NoError(t, err)
		assert.Equal(t, want, string(content), path)
	}
}
