package task

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"time"

	taskapi "github.com/containerd/containerd/api/runtime/task/v3"
	"github.com/containerd/containerd/api/types"
	"github.com/containerd/log"
	"golang.org/x/sys/unix"
	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/sandboxshim/sandboxshim/internal/bundle"
	"github.com/sandboxshim/sandboxshim/internal/ledgerstore"
	"github.com/sandboxshim/sandboxshim/ledger"
	"github.com/sandboxshim/sandboxshim/runtime"
	"github.com/sandboxshim/sandboxshim/task/internal/outbox"
	"github.com/sandboxshim/sandboxshim/task/internal/recorder"
	"github.com/sandboxshim/sandboxshim/task/internal/state"
)

const (
	// keeperDeathWait tells a keeper that died from one that only closed its connection.
	keeperDeathWait = time.Second
	// salvageLockWait is how long another salvager is waited for.
	salvageLockWait = 1500 * time.Millisecond
	// commandLimit fits into the 5 s after which containerd kills the delete command.
	commandLimit = 4 * time.Second
	// serverLimit leaves a server, which nobody waits for, time for slow hooks.
	serverLimit = 30 * time.Second
	// afterRuntime is the part of either limit that is kept for recording the exit.
	afterRuntime = time.Second
	// deathWait is how long a killed init may take to die.
	deathWait = 300 * time.Millisecond
	// journalWait is how long a live keeper may take to note that death.
	journalWait = 500 * time.Millisecond
)

// Salvage cleans up the task whose bundle is the working directory, without its
// keeper, and returns its exit. If the task is running it is killed. After an
// ordinary Delete there is nothing to do but report.
//
// It also returns the socket of the keeper, if that should be told.
func Salvage(ctx context.Context, namespace, id string) (exit *taskapi.DeleteResponse, keeperSocket string) {
	ctx, cancel := context.WithTimeout(ctx, commandLimit)
	defer cancel()
	s, err := state.ReadManifest(".")
	if err != nil {
		return deleteResponse(salvageUnknown(ctx, namespace, id, err)), ""
	}
	if s.Init.Status != state.Deleted {
		s = salvage(ctx, ".", s)
	}
	if s.Salvaged {
		keeperSocket = s.KeeperSocket
	}
	return deleteResponse(&s.Init), keeperSocket
}

// salvage cleans up after the task's keeper has died.
func (t *task) salvage() {
	s := t.init.view().owner
	t.pod.service.salvage(context.WithoutCancel(t.pod.ctx), &s, t.recorder)
}

func (s *Service) salvage(ctx context.Context, known *state.Task, r *recorder.Recorder) {
	ctx, cancel := context.WithTimeout(ctx, serverLimit)
	defer cancel()
	// Asked first: one that returns meanwhile has cleaned up the task without a word.
	unheard := known.Init.Pid != 0 && known.Init.Exit == nil && !s.outbox.Reachable()
	result := salvage(ctx, known.Bundle, known)
	// Unlike the delete command, we can stay until a failing disk recovers.
	r.Insist("release", func() error { return releaseRun(ledgerstore.New(result.LedgerDir), result) })
	// A running containerd publishes the exit itself when it loses a shim.
	if unheard {
		s.outbox.Add(outbox.Event{TaskID: result.ID, Envelope: &types.Envelope{
			Timestamp: timestamppb.Now(), Namespace: result.Namespace, Topic: topicExit,
			Event: marshalAny(exitEvent(result.ID, &result.Init)),
		}})
	}
}

// salvage ends a task, records how, and removes its container. The server and
// the delete command may both try: the first does it, and the other gets the
// same result. dir is the bundle, by a path that names this run's.
func salvage(ctx context.Context, dir bundle.Dir, known *state.Task) *state.Task {
	s := *known
	logger := log.G(ctx).WithFields(log.Fields{"namespace": s.Namespace, "id": s.ID})
	defer lockBundle(dir)()

	if manifest, err := state.ReadManifest(dir); err == nil && manifest.RunID == s.RunID {
		if manifest.Init.Status == state.Deleted {
			return manifest
		}
		if s.Init.Pid == 0 {
			s = *manifest
		}
	}

	store := ledgerstore.New(s.LedgerDir)
	lost := findEnding(ctx, &s, store)
	// Once the bundle has gone, the ID and the path may be another run's.
	if !s.Disowned() {
		if err := forceDelete(ctx, &s); err != nil {
			logger.WithError(err).Warn("remove the container of a lost shim")
		}
	}
	if lost != nil {
		lost.conclude(&s)
	}
	if s.Init.Exit.Source == ledger.SourceShimLost {
		logger.Warn("the task's keeper was lost, and the container with it")
	}

	s.Init.Status, s.Salvaged = state.Deleted, true
	if err := recordSalvage(ctx, &s, store); err != nil {
		logger.WithError(err).Error("ledger: record the exit of a lost shim's task")
	}
	if !s.Disowned() {
		if err := bounded(ctx, "unmount", func() error { return unmountRootfs(known.HasRootfs, known.Bundle) }); err != nil {
			logger.WithError(err).Warn("clean up after a lost shim")
		}
		_ = s.WriteManifest()
	}
	sockets, _ := filepath.Glob(consoleSocketPrefix(&s) + "*")
	for _, path := range sockets {
		_ = os.Remove(path)
	}
	return &s
}

// lockBundle waits for other salvagers, but not for a stopped one: the ledger
// keeps the first exit in any case.
func lockBundle(dir bundle.Dir) (unlock func()) {
	f, err := os.Open(dir.Private(""))
	if err != nil {
		return func() {}
	}
	for deadline := time.Now().Add(salvageLockWait); time.Now().Before(deadline); time.Sleep(5 * time.Millisecond) {
		if err := unix.Flock(int(f.Fd()), unix.LOCK_EX|unix.LOCK_NB); !errors.Is(err, unix.EWOULDBLOCK) {
			break
		}
	}
	return func() { _ = f.Close() }
}

func forceDelete(ctx context.Context, s *state.Task) error {
	deadline, _ := ctx.Deadline()
	ctx, cancel := context.WithDeadline(ctx, deadline.Add(-afterRuntime))
	defer cancel()
	args := []string{"delete", "--force", s.ID}
	if s.Init.Pid == 0 && s.Checkpoint == "" {
		// Create may have failed over another's container of this ID. Ours never started.
		args = []string{"delete", s.ID}
		defer runtime.RemoveCgroup(s.CgroupsPath)
	}
	// A slow runtime is left to finish, even after this process: nobody would try
	// again once containerd has removed the bundle.
	cmd := exec.Command(s.Runtime.Path, s.Runtime.Args("", args...)...)
	cmd.Dir, cmd.WaitDelay = string(s.Bundle), lastChance
	cmd.SysProcAttr = &unix.SysProcAttr{Setpgid: true}
	created := s.Init.Pid != 0
	return bounded(ctx, "runtime.force-delete", func() error {
		if output, err := cmd.CombinedOutput(); err != nil && created {
			return runtime.Failure("delete", nil, output, err.Error())
		}
		return nil
	})
}

// recordSalvage finishes and releases the run, and takes over an exit that was recorded first.
func recordSalvage(ctx context.Context, s *state.Task, store *ledgerstore.Store) error {
	final := *s
	record, err := fromDisk(ctx, func() (ledger.Record, error) {
		record := final.Record()
		if final.Init.Pid == 0 {
			return record, store.Discard(record)
		}
		record, err := store.Finish(record)
		if err == nil {
			err = store.Release(record)
		}
		return record, err
	})
	if s.Recorded = err == nil; s.Recorded && s.Init.Pid != 0 {
		s.Init.Exit = state.EndingOf(record)
	}
	return err
}

// fromDisk gives the ledger's disk as long as any client is kept waiting for it.
func fromDisk(ctx context.Context, access func() (ledger.Record, error)) (ledger.Record, error) {
	ctx, cancel := context.WithTimeout(ctx, recorder.Patience)
	defer cancel()
	result := make(chan ledger.Record, 1)
	if err := bounded(ctx, "ledger.salvage", func() error {
		record, err := access()
		result <- record
		return err
	}); err != nil {
		return ledger.Record{}, fmt.Errorf("ledger: %w", err)
	}
	return <-result, nil
}
