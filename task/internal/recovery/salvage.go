package recovery

import (
	"context"
	"errors"
	"os"
	"path/filepath"
	"time"

	"github.com/containerd/log"

	"github.com/sandboxshim/sandboxshim/internal/node/bundle"
	"github.com/sandboxshim/sandboxshim/internal/server/timeouts"
	"github.com/sandboxshim/sandboxshim/ledger"
	"github.com/sandboxshim/sandboxshim/task/internal/disk"
	"github.com/sandboxshim/sandboxshim/task/internal/state"
)

// salvager works on one task. It waits for nothing beyond the end of ctx.
type salvager struct {
	*state.Task
	ctx  context.Context
	disk *disk.Client
	log  *log.Entry
}

// SalvageWorkingDirectory salvages the task whose bundle is the working directory. After
// an ordinary Delete there is nothing to do but return the task.
func SalvageWorkingDirectory(ctx context.Context, namespace, id string, callerIsGone func() bool) (*state.Task, error) {
	ctx, cancel := context.WithTimeout(ctx, timeouts.DeleteCommand)
	defer cancel()
	t, err := disk.ReadManifest(".")
	if err != nil {
		s := newSalvager(ctx, new(disk.Client), state.Task{Namespace: namespace, ID: id})
		s.withoutManifest(err)
		return s.Task, nil
	}
	if t.Init.Status.IsDeleted() {
		return t, nil
	}
	if isLeftToKeeper(t, callerIsGone) {
		return nil, errors.New("containerd has exited, so the task is left to its keeper")
	}
	return newSalvager(ctx, new(disk.Client), *t).run("."), nil
}

// isLeftToKeeper reports whether the keeper outlives the delete command's caller. A containerd
// that gets SIGTERM while it loads its shims takes each for dead, and exits a moment later.
func isLeftToKeeper(t *state.Task, callerIsGone func() bool) bool {
	for deadline := time.Now().Add(timeouts.Stuck); time.Now().Before(deadline) && !keeperIsGone(t); time.Sleep(timeouts.Poll) {
		if callerIsGone() {
			return true
		}
	}
	return false
}

// Salvage salvages a task whose keeper has died, and returns it as it ended.
func Salvage(ctx context.Context, client *disk.Client, known state.Task) *state.Task {
	ctx, cancel := context.WithTimeout(ctx, timeouts.Salvage)
	defer cancel()
	return newSalvager(ctx, client, known).run(known.Bundle)
}

func newSalvager(ctx context.Context, client *disk.Client, t state.Task) *salvager {
	return &salvager{Task: &t, ctx: ctx, disk: client, log: log.G(ctx).WithFields(log.Fields{"namespace": t.Namespace, "id": t.ID})}
}

// run ends the task, records how, and removes its container. dir is a path that names this run's bundle.
func (s *salvager) run(dir bundle.Dir) *state.Task {
	if manifest, err := disk.ReadManifest(dir); err == nil && manifest.RunID == s.RunID {
		// sandboxctl recover may have both cleaned up and put the task back.
		if manifest.Init.Status.IsDeleted() || manifest.IsRecovered() && !s.IsRecovered() {
			return manifest
		}
		if s.Init.Pid == 0 {
			s.Task = manifest
		}
	}

	if s.findEnding(); s.Ran() {
		s.record(disk.Finish{})
	}
	s.forceDelete()
	if s.Init.Exit.Source == ledger.SourceShimLost {
		s.log.Warn("the task's keeper was lost, and the container with it")
	}
	_ = s.Init.Apply(state.Discard)
	s.Salvaged = true
	s.record(disk.Release{})
	s.unmount()
	_, _ = onDisk(s, disk.SaveManifest{}) // The bundle may be gone.
	s.removeConsoleSockets()
	return s.Task
}

func (s *salvager) removeConsoleSockets() {
	sockets, _ := filepath.Glob(s.ConsoleSocket("*"))
	for _, path := range sockets {
		_ = os.Remove(path)
	}
}

// onDisk does an operation. One that stalls is left to the worker.
func onDisk[R any](s *salvager, op disk.Op[R]) (R, error) {
	return disk.Await(s.ctx, s.disk, s.Task, disk.Env{}, op, disk.UntilStalled)
}

func (s *salvager) warn(err error) {
	if err != nil {
		s.log.WithError(err).Warn("clean up after a lost shim")
	}
}

func (s *salvager) unmount() {
	_, err := onDisk(s, disk.Unmount{})
	s.warn(err)
}

// forceDelete leaves a slow runtime to finish, even after this process has ended.
// Nobody would try again once containerd has removed the bundle.
func (s *salvager) forceDelete() {
	deadline, _ := s.ctx.Deadline()
	ctx, cancel := context.WithDeadline(s.ctx, deadline.Add(-timeouts.DiskStall))
	defer cancel()
	if _, err := disk.Await(ctx, s.disk, s.Task, disk.Env{Path: os.Getenv("PATH")}, disk.ForceDelete{}, disk.UntilDone); err != nil {
		s.log.WithError(err).Warn("remove the container of a lost shim")
	}
}

// record writes the exit with Finish or Release, and takes over one that was recorded first.
func (s *salvager) record(op disk.Op[*ledger.Record]) {
	stored, err := onDisk(s, op)
	if s.warn(err); stored != nil {
		s.Init.Exit, s.Recorded = state.EndingOf(*stored), true
	}
}
