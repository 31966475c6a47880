package features

import (
	"context"
	"io"
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
)

func script(t *testing.T, dir, name, text string) string {
	t.Helper()
	path := filepath.Join(dir, name)
	require.NoError(t, os.WriteFile(path, []byte("#!/bin/sh\n"+text), 0o700))
	return path
}

func TestWrapperFindsItsRuntimeOnTheGivenPath(t *testing.T) {
	dir := t.TempDir()
	script(t, dir, "inner", `echo "{\"mountOptions\":[\"$1\"]}"`)
	list, err := Of(t.Context(), script(t, dir, "wrapper", `exec inner "$@"`), dir)
	require.NoError(t, err)
	assert.Equal(t, []string{"features"}, list.MountOptions)
}

func TestHungRuntimeIsEndedWithItsChildren(t *testing.T) {
	dir := t.TempDir()
	fifo := filepath.Join(dir, "fifo")
	require.NoError(t, unix.Mkfifo(fifo, 0o600))
	runtime := script(t, dir, "runtime", "sleep 3600 3>"+fifo+" & wait")
	ctx, cancel := context.WithCancel(t.Context())
	result := make(chan error)
	go func() {
		_, err := Of(ctx, runtime, os.Getenv("PATH"))
		result <- err
	}()

	// The FIFO opens when the child runs, and ends when it has died.
	child, err := os.Open(fifo)
	require.NoError(t, err)
	defer child.Close()
	cancel()
	require.Error(t, <-result)
	_, err = io.ReadAll(child)
	require.NoError(t, err)
}
