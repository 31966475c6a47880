package integration

import (
	"testing"
	"time"

	"github.com/containerd/containerd/v2/pkg/cio"
	"github.com/stretchr/testify/assert"

	"github.com/sandboxshim/sandboxshim/integration/internal/harness"
)

func TestDeleteDoesNotWaitForAnIdleReader(t *testing.T) {
	f := parallelNode(t, harness.Options{})
	stdout := newFIFO(f, "stdout")
	idle := stdout.reader()
	task := f.Run(harness.Container{ID: "brief", Steps: "echo one echo two"}, withNullStderr(cio.Config{Stdout: stdout.path}))
	f.Wait(task)

	began := time.Now()
	f.Must(errorOf(task.Delete(f.Ctx)))
	t.Log("Delete took", time.Since(began))
	assert.Less(t, time.Since(began), stockDrain, "that is all the time that CRI has")
	assert.Equal(t, "one\ntwo\n", string(readAll(f, idle)))
}
