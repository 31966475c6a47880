package integration

import (
	"syscall"
	"testing"

	"github.com/sandboxshim/sandboxshim/integration/internal/harness"
)

// docs/testing.md prints this test.
func TestExample(t *testing.T) {
	f := parallelNode(t, harness.Options{})
	task := f.Run(harness.Container{ID: "example", Steps: "await go exit 42"}, nil)

	f.Down(syscall.SIGKILL)
	ended := endNow(f, "go", task)
	f.Up()

	ended.check(t, requireExit(f, task, 42).At)
}
