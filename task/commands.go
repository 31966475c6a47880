package task

import (
	"context"

	api "github.com/containerd/containerd/api/runtime/task/v3"

	"github.com/sandboxshim/sandboxshim/task/internal/disk"
	"github.com/sandboxshim/sandboxshim/task/internal/recovery"
	"github.com/sandboxshim/sandboxshim/task/internal/taskapi"
)

// WorkerAction is the argument with which this executable must call RunWorker.
const WorkerAction = disk.WorkerAction

// RunWorker does the mounts and writes of the process that has started this one, until that has gone.
// Call it from a goroutine that is locked to the main thread.
func RunWorker() error { return disk.RunWorker() }

// Salvage cleans up the task whose bundle is the working directory, without its
// keeper, and returns its exit. If the task is running it is killed. After an
// ordinary Delete there is nothing to do but report.
//
// It also returns the socket of the keeper, if that should be told. It fails only
// if the keeper lives, and callerIsGone says that nobody waits for the result.
func Salvage(ctx context.Context, namespace, id string, callerIsGone func() bool) (exit *api.DeleteResponse, keeperSocket string, _ error) {
	t, err := recovery.SalvageWorkingDirectory(ctx, namespace, id, callerIsGone)
	if err != nil {
		return nil, "", err
	}
	if t.Salvaged {
		keeperSocket = t.KeeperSocket
	}
	return taskapi.Delete(&t.Init), keeperSocket, nil
}

// ErrContainerdRuns is why Recover may do nothing.
var ErrContainerdRuns = recovery.ErrContainerdRuns

// ErrPassedOver marks those of Recover's problems that are no failure.
var ErrPassedOver = recovery.ErrPassedOver

// Recover puts a stopped task back for each task of a containerd that has no keeper any more, and
// returns their number. It calls keepers and problem from any goroutine.
func Recover(ctx context.Context, root string, keepers recovery.Keepers, problem func(error)) (int, error) {
	return recovery.Recover(ctx, root, keepers, problem)
}
