package task

import (
	"bufio"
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
	"github.com/sandboxshim/sandboxshim/internal/proc"
	"github.com/sandboxshim/sandboxshim/internal/wire"
	"github.com/sandboxshim/sandboxshim/ledger"
	"github.com/sandboxshim/sandboxshim/runtime"
	"github.com/sandboxshim/sandboxshim/task/internal/outbox"
	"github.com/sandboxshim/sandboxshim/task/internal/recorder"
	"github.com/sandboxshim/sandboxshim/task/internal/state"
)

// Salvage must fit into the 5 s that containerd gives the shim's delete command.
const (
	// keeperDeathWait tells a keeper that died from one that only closed its connection.
	keeperDeathWait = time.Second
	// salvageLockWait is how long another salvager is waited for.
	salvageLockWait = 2 * time.Second
	// salvageLimit bounds the runtime and the unmount.
	salvageLimit = 2 * time.Second
	// deathWait is how long a killed init may take to die.
	deathWait = 500 * time.Millisecond
)

// Salvage cleans up the task whose bundle is the working directory, without its
// keeper, and returns its exit. If the task is running it is killed. After an
// ordinary Delete there is nothing to do but report.
//
// It also returns the socket of the keeper, if that should be told.
func Salvage(ctx context.Context) (exit *taskapi.DeleteResponse, keeperSocket string, err error) {
	s, err := state.ReadManifest(".")
	if errors.Is(err, os.ErrNotExist) {
		return deleteResponse(&state.Process{Exit: state.Unknown()}), "", nil
	} else if err != nil {
		return nil, "", err
	}
	if s.Init.Status != state.Deleted {
		s, _ = salvage(ctx, ".", s)
	}
	if s.Salvaged {
		keeperSocket = s.KeeperSocket
	}
	return deleteResponse(&s.Init), keeperSocket, nil
}

// salvage cleans up after the task's keeper has died.
func (t *task) salvage() {
	s := t.init.view().owner
	t.pod.service.salvage(context.WithoutCancel(t.pod.ctx), &s, s.Init.Exit != nil)
}

// salvage cleans up a task. announced says that its exit event has been queued before.
func (s *Service) salvage(ctx context.Context, known *state.Task, announced bool) {
	wasCreated := known.Init.Pid != 0
	result, first := salvage(ctx, known.Bundle, known)
	// Unlike the delete command, we can stay until a failing disk recovers.
	pending := recorder.Recorder{Log: log.G(ctx).WithField("id", result.ID), Pending: &s.ledgerWork}
	pending.Insist("release", func() error { return releaseRun(ledgerstore.New(result.LedgerDir), result) })
	// A running containerd publishes the exit itself when it loses a shim.
	if first && wasCreated && !announced && !s.outbox.Reachable() {
		s.outbox.Add(outbox.Event{TaskID: result.ID, Envelope: &types.Envelope{
			Timestamp: timestamppb.Now(), Namespace: result.Namespace, Topic: topicExit,
			Event: marshalAny(exitEvent(result.ID, &result.Init)),
		}})
	}
}

// salvage ends a task, records how, and removes its container. The server and
// the delete command may both try: the first does it, and the other gets the
// same result. dir is the bundle, by a path that names this run's.
func salvage(ctx context.Context, dir bundle.Dir, known *state.Task) (result *state.Task, first bool) {
	s := *known
	logger := log.G(ctx).WithFields(log.Fields{"namespace": s.Namespace, "id": s.ID})
	defer lockBundle(dir)()

	manifest, err := state.ReadManifest(dir)
	if err == nil && manifest.RunID == s.RunID && manifest.Init.Status == state.Deleted {
		return manifest, false
	}
	// If the bundle has gone, the ID and the path may be another run's by now.
	ours := err == nil && manifest.RunID == s.RunID || err != nil && !s.Disowned()
	if ours && manifest != nil && s.Init.Pid == 0 {
		s = *manifest
	}

	store := ledgerstore.New(s.LedgerDir)
	lost := findEnding(&s, store)
	ctx, cancel := context.WithTimeout(ctx, salvageLimit)
	defer cancel()
	if ours {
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
	if err := recordSalvage(&s, store); err != nil {
		logger.WithError(err).Error("ledger: record the exit of a lost shim's task")
	}
	if ours {
		if err := bounded(ctx, "unmount", func() error { return unmountRootfs(known.HasRootfs, known.Bundle) }); err != nil {
			logger.WithError(err).Warn("clean up after a lost shim")
		}
		_ = s.WriteManifest()
	}
	sockets, _ := filepath.Glob(consoleSocketPrefix(&s) + "*")
	for _, path := range sockets {
		_ = os.Remove(path)
	}
	return &s, true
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

// findEnding sets init's exit if anyone has observed it. If not, it kills init
// and returns what is needed to conclude how that went.
func findEnding(s *state.Task, store *ledgerstore.Store) *lostInit {
	if s.Init.Exit != nil {
		return nil
	}
	if s.Init.Pid == 0 {
		s.Init.Exit = state.Unknown()
		return nil
	}
	key := s.Record()
	if record, err := fromDisk(func() (ledger.Record, error) { return store.Get(key) }); err == nil {
		if s.Init.StartedAt.IsZero() {
			s.Init.StartedAt = record.StartedAt
		}
		if record.Ended() {
			s.Init.Exit = state.EndingOf(record)
			return nil
		}
	}
	if readJournal(s) {
		return nil
	}

	lost := &lostInit{ending: state.Unknown()}
	lost.ending.Source = ledger.SourceShimLost
	s.Account(lost.ending, nil)
	if lost.handle, _ = s.InitIdentity.Open(); lost.handle != nil && !lost.handle.Ends(0) {
		s.OOM.KillSent = true
		lost.killed = lost.handle.Kill() == nil
	}
	return lost
}

// readJournal sets init's exit from the keeper's journal, if it is there.
func readJournal(s *state.Task) bool {
	f, err := os.Open(s.Journal())
	if err != nil {
		return false
	}
	defer f.Close()
	frame, err := wire.ReadFrame(bufio.NewReader(f))
	exited, ok := frame.Message.(*wire.Exited)
	if err != nil || !ok || exited.Pid != s.Init.Pid {
		return false
	}
	s.Init.Exit = state.Observed(exited)
	s.Account(s.Init.Exit, exited.Samples)
	return true
}

// lostInit is an init whose exit nobody has observed.
type lostInit struct {
	ending *state.Ending
	handle *proc.Handle // nil if it was gone
	killed bool
}

// conclude sets init's exit, once the runtime has had the chance to thaw it.
func (l *lostInit) conclude(s *state.Task) {
	if l.handle != nil {
		defer l.handle.Close()
		l.handle.Ends(deathWait)
		if status, known := l.handle.Status(); known {
			l.ending.SetStatus(status)
		} else if l.killed {
			l.ending.SetStatus(unix.WaitStatus(unix.SIGKILL))
		}
	}
	// A keeper that is alive after all has seen the exit.
	if !readJournal(s) {
		s.Init.Exit = l.ending
	}
}

func forceDelete(ctx context.Context, s *state.Task) error {
	args := []string{"delete", "--force", s.ID}
	if s.Init.Pid == 0 && s.Checkpoint == "" {
		// Create may have failed over another's container of this ID. Ours never started.
		args = []string{"delete", s.ID}
	}
	cmd := exec.CommandContext(ctx, s.Runtime.Path, s.Runtime.Args("", args...)...)
	cmd.Dir, cmd.WaitDelay = string(s.Bundle), lastChance
	cmd.SysProcAttr = &unix.SysProcAttr{Setpgid: true}
	cmd.Cancel = func() error { return unix.Kill(-cmd.Process.Pid, unix.SIGKILL) }
	output, err := cmd.CombinedOutput()
	if err != nil && s.Init.Pid != 0 {
		return runtime.Failure("delete", nil, output, err.Error())
	}
	return nil
}

// recordSalvage finishes and releases the run, and takes over an exit that was recorded first.
func recordSalvage(s *state.Task, store *ledgerstore.Store) error {
	final := *s
	record, err := fromDisk(func() (ledger.Record, error) {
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
func fromDisk(access func() (ledger.Record, error)) (ledger.Record, error) {
	ctx, cancel := context.WithTimeout(context.Background(), recorder.Patience)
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
