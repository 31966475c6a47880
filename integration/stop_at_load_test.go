package integration

import (
	"os"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/sandboxshim/sandboxshim/integration/internal/harness"
)

// A containerd that gets SIGTERM while it loads a shim takes the shim for dead. It starts the delete command, and exits.
func TestShimDeleteOfAContainerdThatHasExitedKillsNothing(t *testing.T) {
	f := parallelNode(t, harness.Options{})
	task := f.Run(harness.Container{ID: "running", Steps: "await go exit 42"}, nil)
	f.Down(syscall.SIGTERM)

	reader, writer, err := os.Pipe()
	f.Must(err)
	defer writer.Close()
	f.Must(reader.Close())
	cmd := shimDelete(f, "running", f.Bundle("running"))
	cmd.Stdout = writer
	assert.Error(t, cmd.Run())

	f.Up()
	requireRunning(f, task)
	endNow(f, "go")
	requireExit(f, task, 42)
}
