package main

import (
	"context"
	"slices"
	"syscall"
	"testing"
	"time"

	taskapi "github.com/containerd/containerd/api/runtime/task/v3"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"

	"github.com/sandboxshim/sandboxshim/integration/internal/harness"
)

// Canceled Waits reach no server, and cost no other Wait its answer.
func TestCanceledWaitsDoNotPileUp(t *testing.T) {
	f := parallelNode(t)
	task := f.Run(harness.Container{ID: "job", Steps: "pause"}, nil)
	shim, err := f.DialShim("job")
	f.Must(err)
	defer shim.Close()
	request := &taskapi.WaitRequest{ID: "job"}

	brief, cancel := context.WithTimeout(f.Ctx, 50*time.Millisecond)
	defer cancel()
	_, err = shim.Wait(brief, request)
	require.Error(t, err, "the first caller's deadline passes")
	var waiting errgroup.Group
	for range 3 {
		waiting.Go(func() error {
			exit, err := shim.Wait(f.Ctx, request)
			assert.EqualValues(t, 128+syscall.SIGKILL, exit.GetExitStatus())
			return err
		})
		f.Must(cancelWaits(f.Ctx, shim, "job", 200))
	}
	f.Must(f.KillServer(f.Ctx))
	f.Must(task.Kill(f.Ctx, syscall.SIGKILL))
	f.Must(waiting.Wait())

	// Each server gets the shared one. The three that are answered may have come after the exit.
	served := slices.DeleteFunc(f.Trace(), func(point string) bool { return point != "request.Wait" })
	assert.NotEmpty(t, served)
	assert.LessOrEqual(t, len(served), 2+3)
}
