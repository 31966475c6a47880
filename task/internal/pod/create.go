package pod

import (
	"cmp"
	"context"
	"crypto/rand"
	"encoding/hex"
	"errors"
	"fmt"
	"path/filepath"

	"github.com/containerd/containerd/api/events"
	api "github.com/containerd/containerd/api/runtime/task/v3"
	"github.com/containerd/containerd/v2/core/mount"
	"github.com/containerd/containerd/v2/pkg/identifiers"
	"github.com/containerd/errdefs"
	"google.golang.org/protobuf/proto"

	"github.com/sandboxshim/sandboxshim/internal/node/bundle"
	"github.com/sandboxshim/sandboxshim/internal/protocol/refusal"
	"github.com/sandboxshim/sandboxshim/internal/protocol/wire"
	"github.com/sandboxshim/sandboxshim/internal/server/timeouts"
	"github.com/sandboxshim/sandboxshim/runtime"
	"github.com/sandboxshim/sandboxshim/task/internal/disk"
	"github.com/sandboxshim/sandboxshim/task/internal/replay"
	"github.com/sandboxshim/sandboxshim/task/internal/state"
	"github.com/sandboxshim/sandboxshim/task/internal/taskapi"
)

func (p *Pod) create(r *replay.Request, m *api.CreateTaskRequest) (proto.Message, error) {
	init, err := p.begin(r, func() (*process, error) { return p.admitTask(r, m) })
	if err != nil {
		p.countRefusal(r, err, refusal.Container)
		return nil, err
	}
	t := init.task
	pid, err := t.build(r, m)
	if err != nil {
		// Nothing in a pause container is a user's own, so its failure points at the node.
		whose := refusal.Container
		if t.Identity.Pause {
			whose = refusal.Pause
		}
		p.countRefusal(r, err, whose)
		return nil, t.undoCreate(r, err)
	}
	init.Pid = pid
	init.must(state.Succeed)
	r.CommitWithReply("created", init.save, t.publish(&events.TaskCreate{
		ContainerID: t.ID, Bundle: m.GetBundle(), Rootfs: m.GetRootfs(), Checkpoint: m.GetCheckpoint(), Pid: pid,
		IO: &events.TaskIO{Stdin: m.GetStdin(), Stdout: m.GetStdout(), Stderr: m.GetStderr(), Terminal: m.GetTerminal()},
	}))
	return &api.CreateTaskResponse{Pid: pid}, nil
}

// countRefusal leaves out a Create whose caller has given up, as in a restart of containerd.
func (p *Pod) countRefusal(r *replay.Request, err error, unlessKnown refusal.Cause) {
	if !r.Abandoned() && r.Err() == nil {
		p.ports.CountRefusal(cmp.Or(refusal.CauseOf(err), unlessKnown))
	}
}

// admitTask commits a new task before anything is made for it.
func (p *Pod) admitTask(r *replay.Request, m *api.CreateTaskRequest) (*process, error) {
	if err := p.freeID(r.Job, m.GetID()); err != nil {
		return nil, err
	}
	if err := identifiers.Validate(m.GetID()); err != nil {
		return nil, fmt.Errorf("task ID: %w", err)
	}
	if !filepath.IsAbs(m.GetBundle()) {
		return nil, fmt.Errorf("the bundle %q is not an absolute path: %w", m.GetBundle(), errdefs.ErrInvalidArgument)
	}
	if err := p.ports.Kernel.Admit(); err != nil {
		return nil, refusal.Server.Wrap(err)
	}
	var runID [16]byte
	_, _ = rand.Read(runID[:])
	planned, err := replay.OnDisk(r.Job, &state.Task{
		Namespace: p.hello.Namespace, ID: m.GetID(), RunID: hex.EncodeToString(runID[:]), Bundle: bundle.Dir(m.GetBundle()),
		CreatedAt: r.Now().UTC(), CreatedUptime: p.ports.Clock.Uptime(), Keeper: p.keeper, KeeperSocket: p.hello.Socket,
		HasRootfs: len(m.GetRootfs()) > 0, Checkpoint: m.GetCheckpoint(), ParentCheckpoint: m.GetParentCheckpoint(),
		Signals: state.Signals{Complete: true},
		Init:    state.Process{Status: state.Mounting, Call: r.ID, Name: processName(r), Stdio: stdioOf(m)},
	}, disk.Plan{Options: m.GetOptions()}, disk.UntilDone)
	if err != nil {
		// A fault that the plan does not explain is the disk worker's own.
		return nil, cmp.Or(refusal.CauseOf(err), refusal.Server).Wrap(err)
	}
	if err := checkSize(state.Encode(planned)); err != nil {
		return nil, err
	}
	t := p.addTask(planned)
	if t.LedgerDir == "" {
		t.log.Warn("the run gets no record in the ledger: its bundle has no link to containerd's root, and ledger_dir is not set")
	}
	t.commit("creating", t.init.save)
	return t.init, nil
}

// build makes the container, and returns init's pid. A task that has a checkpoint gets its container only at Start.
func (t *task) build(r *replay.Request, m *api.CreateTaskRequest) (pid uint32, _ error) {
	// These are refused only now that there is a run, so that the ledger gets the reason.
	if t.Failure != nil {
		return 0, t.Failure
	}
	if _, err := parseOutput(m.GetStdout()); err != nil {
		return 0, err
	}
	t.pod.ports.Kernel.ExpectCreate(&t.Task)
	found, err := t.prepare(r.Job, mount.FromProto(m.GetRootfs()))
	if err != nil {
		return 0, err
	}
	// The record is flushed while the container is made. A ledger that fails or stalls does not keep that from running.
	reserving := replay.BeginOnDisk(r.Job, &t.Task, disk.Reserve{})
	if t.Checkpoint == "" {
		result, err := t.init.launch(r, found, t.Runtime.Create(t.ID, string(t.Bundle)))
		if err != nil {
			return 0, err
		}
		pid = result.Pid
	}
	_, unreserved := reserving.Result(r.Job, disk.UntilStalled)
	if pid != 0 {
		updating := replay.BeginOnDisk(r.Job, t.withPid(pid), disk.Update{})
		if err := t.adopt(r.Job, pid); err != nil {
			return 0, err
		}
		_, _ = updating.Result(r.Job, disk.UntilStalled) // The exit's record makes up for a failure.
	}
	// containerd has rolled back its side, or will when it returns.
	if r.Abandoned() || r.Err() != nil {
		return 0, fmt.Errorf("the caller gave up: %w", cmp.Or(r.Err(), context.Canceled))
	}
	if t.Unreserved = unreserved != nil; t.Unreserved {
		t.logLedgerFault(disk.Reserve{}, unreserved)
		t.retryReserve(reserving)
	}
	return pid, nil
}

// prepare makes the bundle ready, and commits that the runtime may run from now on.
func (t *task) prepare(j *replay.Job, rootfs []mount.Mount) (disk.Inspection, error) {
	if t.Init.Status != state.Mounting {
		return t.inspect(j), nil
	}
	found, err := replay.OnDisk(j, &t.Task, disk.Prepare{Rootfs: rootfs}, disk.UntilDone)
	if err == nil {
		t.init.must(state.Succeed)
		t.commit("mounted", t.init.save)
	}
	return found, err
}

// undoCreate removes the task, however far its Create got, and returns the error for that.
func (t *task) undoCreate(r *replay.Request, cause error) error {
	if t.Init.Apply(state.Fail) == nil {
		t.Failure = taskapi.Failure(cause)
		t.init.signalChange()
		t.commit("create-failed", t.init.save)
	}
	r.Interrupt()
	if err := t.rollBack(r.Detached()); err != nil {
		t.log.WithError(err).Warn("cleaning up after a failed create")
	}
	r.CommitWithReply("create-undone", t.init.forget())
	return t.Failure
}

// rollBack does not wait for a mount or a write that is stuck, but queues its undoing behind it.
func (t *task) rollBack(j *replay.Job) error {
	var removeErr error
	t.pod.session.Send(&wire.Seal{Process: t.Init.Name}) // Keepers before version 5 would wait for a terminal to end.
	released := t.init.release()
	if t.Init.Status == state.Undoing && t.Checkpoint == "" {
		j.AwaitKeeper() // Until it has killed the runtime, that may still make a process.
		var known []uint32
		for _, pr := range t.pod.launched {
			known = append(known, pr.Pid)
		}
		t.askKernel(j, func(k Kernel, t *state.Task) { k.KillHalfMade(t, known) })
		released.Await(j, timeouts.CleanUp)
		// Force could kill another's container of the same ID. Ours never started.
		if _, err := t.runUnasked(j, runtime.Delete(t.ID, false)); !errdefs.IsNotFound(err) {
			removeErr = err
		}
		t.askKernel(j, Kernel.RemoveCgroup)
	}
	_, unmountErr := replay.OnDisk(j, &t.Task, disk.Unmount{}, disk.UntilStalled)
	t.releaseRecord(j)
	_, err := replay.OnDisk(j, &t.Task, disk.Remove{Paths: []string{t.PidFile(&t.Init), t.Bundle.Private("")}}, disk.UntilStalled)
	return errors.Join(removeErr, unmountErr, err)
}
