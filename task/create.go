package task

import (
	"cmp"
	"context"
	"crypto/rand"
	"encoding/hex"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"time"

	"github.com/containerd/containerd/api/events"
	taskapi "github.com/containerd/containerd/api/runtime/task/v3"
	"github.com/containerd/containerd/api/types"
	"github.com/containerd/containerd/v2/core/mount"
	"github.com/containerd/containerd/v2/pkg/identifiers"
	"github.com/containerd/errdefs"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	"github.com/sandboxshim/sandboxshim/internal/bundle"
	"github.com/sandboxshim/sandboxshim/internal/descriptors"
	"github.com/sandboxshim/sandboxshim/internal/failpoint"
	"github.com/sandboxshim/sandboxshim/internal/ledgerstore"
	"github.com/sandboxshim/sandboxshim/internal/settings"
	"github.com/sandboxshim/sandboxshim/internal/wire"
	"github.com/sandboxshim/sandboxshim/runtime"
	"github.com/sandboxshim/sandboxshim/task/internal/state"
)

const (
	// spareDescriptors are kept for the ledger, cgroups and clean-ups of running tasks.
	spareDescriptors = 64
	// reserveLimit is how long Create waits for a stalled disk.
	reserveLimit = 30 * time.Second
)

func (p *pod) create(c *call, r *taskapi.CreateTaskRequest) (proto.Message, error) {
	runtime.ExpectMigration()
	t, err := p.beginCreate(c, r)
	if err != nil {
		return nil, err
	}
	failure := t.init.view().owner.Failure
	if failure == nil {
		if err = t.build(c, r); err == nil {
			return nil, nil
		}
		s := statusOf(err)
		failure = &state.Failure{Code: uint32(s.Code()), Message: s.Message()}
		if err := p.commit("create-failed", func(ch *change) error {
			t.Failure = failure
			ch.save(t.init)
			return nil
		}); err != nil {
			return nil, err
		}
	}

	p.keeper.Send(&wire.Interrupt{Call: c.id})
	t.rollBack()
	return nil, p.commit("create-undone", func(ch *change) error {
		ch.remove(t.init)
		ch.answer(c, nil, status.Error(codes.Code(failure.Code), failure.Message))
		return nil
	})
}

// beginCreate commits the task before anything is made for it, or returns the
// one that an earlier server committed.
func (p *pod) beginCreate(c *call, r *taskapi.CreateTaskRequest) (*task, error) {
	p.mu.Lock()
	t := p.tasks[r.GetID()]
	begun := t != nil && t.Init.Call == c.id
	p.mu.Unlock()
	if begun {
		return t, nil
	}
	if t != nil && !t.forgetIfDisowned() {
		return nil, fmt.Errorf("task %s: %w", r.GetID(), errdefs.ErrAlreadyExists)
	}
	s, err := p.plan(r)
	if err != nil {
		return nil, err
	}
	s.Init.Call, s.Init.Name = c.id, processName(c)
	err = p.commit("creating", func(ch *change) error {
		t = p.addTask(s)
		ch.save(t.init)
		return nil
	})
	return t, err
}

// plan checks a request and decides everything about the task that the settings
// have a say in, so that a later edit to them cannot touch it.
func (p *pod) plan(r *taskapi.CreateTaskRequest) (*state.Task, error) {
	if err := identifiers.Validate(r.GetID()); err != nil {
		return nil, fmt.Errorf("task ID: %w", err)
	}
	if !filepath.IsAbs(r.GetBundle()) {
		return nil, fmt.Errorf("the bundle %q is not an absolute path: %w", r.GetBundle(), errdefs.ErrInvalidArgument)
	}
	if err := descriptors.Require(spareDescriptors); err != nil {
		return nil, fmt.Errorf("%w: %w", err, errdefs.ErrResourceExhausted)
	}
	dir := bundle.Dir(r.GetBundle())
	stdio := state.Stdio{Stdin: r.GetStdin(), Stdout: r.GetStdout(), Stderr: r.GetStderr(), Terminal: r.GetTerminal()}
	if _, err := parseOutput(stdio.Stdout); err != nil {
		return nil, err
	}
	spec, err := dir.Spec()
	if err != nil {
		return nil, err
	}
	node, err := settings.Load(p.getenv(settings.EnvPath))
	if err != nil {
		return nil, err
	}
	options, err := node.WithOptions(r.GetOptions())
	if err != nil {
		return nil, err
	}
	oci, err := runtime.Resolve(options, p.hello.Namespace, spec.Linux.CgroupsPath, p.getenv("PATH"))
	if err != nil {
		return nil, err
	}
	boot, err := ledgerstore.BootID()
	if err != nil {
		return nil, err
	}
	var runID [16]byte
	_, _ = rand.Read(runID[:])

	return &state.Task{
		Namespace: p.hello.Namespace, ID: r.GetID(), RunID: hex.EncodeToString(runID[:]), Name: spec.Name(),
		Bundle: dir, BootID: boot, CreatedAt: time.Now().UTC(),
		Keeper: p.keeperID, KeeperSocket: p.hello.Socket,
		Runtime: oci, IoUID: options.IoUID, IoGID: options.IoGID, SpoolLimit: node.SpoolLimit,
		LedgerDir:  cmp.Or(node.LedgerDir, ledgerstore.DefaultDir(dir.ContainerdRoot())),
		SharesPids: spec.SharesPids(), CgroupsPath: spec.Linux.CgroupsPath, HasRootfs: len(r.GetRootfs()) > 0,
		Checkpoint: r.GetCheckpoint(), ParentCheckpoint: r.GetParentCheckpoint(),
		Init: state.Process{Status: state.Creating, Stdio: stdio},
	}, nil
}

// build makes the container and answers the call.
func (t *task) build(c *call, r *taskapi.CreateTaskRequest) error {
	if c.poisoned {
		return errPoisoned
	}
	if v := t.init.view(); !v.owner.Mounted {
		if err := t.prepare(c, &v.owner, r.GetRootfs()); err != nil {
			return err
		}
	}
	var pid uint32
	if t.Checkpoint == "" {
		result, err := t.init.launch(c, t.createArgs("create"))
		if err != nil {
			return err
		}
		pid = result.Pid
		if err := t.adopt(pid); err != nil {
			return err
		}
		t.recordProgress(pid, time.Time{})
	}
	// containerd has rolled back its side, or will when it returns.
	if c.abandoned.Load() || c.ctx.Err() != nil {
		return fmt.Errorf("the caller gave up: %w", cmp.Or(c.ctx.Err(), context.Canceled))
	}

	return t.pod.commit("created", func(ch *change) error {
		if err := t.Init.Apply(state.Succeed); err != nil {
			return err
		}
		t.Init.Pid = pid
		ch.save(t.init)
		ch.publish(t, topicCreate, &events.TaskCreate{
			ContainerID: t.ID, Bundle: r.GetBundle(), Rootfs: r.GetRootfs(), Checkpoint: r.GetCheckpoint(), Pid: pid,
			IO: &events.TaskIO{Stdin: r.GetStdin(), Stdout: r.GetStdout(), Stderr: r.GetStderr(), Terminal: r.GetTerminal()},
		})
		ch.answer(c, &taskapi.CreateTaskResponse{Pid: pid}, nil)
		return nil
	})
}

// prepare does what comes before the runtime. The manifest is first, so that
// whatever follows can be found and undone without the keeper.
func (t *task) prepare(c *call, s *state.Task, rootfs []*types.Mount) error {
	if err := os.MkdirAll(t.Bundle.Private(""), 0o700); err != nil {
		return fmt.Errorf("save the task's state: %w", err)
	}
	if err := failpoint.Around("manifest.create", s.WriteManifest); err != nil {
		return err
	}
	reserved := t.recorder.Do("reserve", func() error {
		if err := t.ledger.store.Reserve(s.Record()); err != nil {
			return err
		}
		return ledgerstore.Redirect(ledgerstore.DefaultDir(t.Bundle.ContainerdRoot()), t.LedgerDir)
	})
	if err := t.mountRootfs(c, rootfs); err != nil {
		return err
	}
	ctx, cancel := context.WithTimeout(c.ctx, reserveLimit)
	defer cancel()
	var err error
	select {
	case err = <-reserved:
	case <-ctx.Done():
		err = fmt.Errorf("the disk has stalled: %w", ctx.Err())
	}
	if err != nil {
		return fmt.Errorf("reserve a record in the ledger %s: %w", t.LedgerDir, err)
	}
	return t.pod.commit("mounted", func(ch *change) error {
		t.Mounted = true
		ch.save(t.init)
		return nil
	})
}

func (t *task) mountRootfs(c *call, rootfs []*types.Mount) error {
	if !t.HasRootfs {
		return nil
	}
	target := t.Bundle.Rootfs()
	if err := os.Mkdir(target, 0o711); err != nil && !errors.Is(err, os.ErrExist) {
		return err
	}
	if c.replayed {
		if err := t.unmountRootfs(c.ctx); err != nil {
			return err
		}
	}
	// This is not bounded: a mount that arrived after the rollback would stay for good.
	if err := failpoint.Around("mount", func() error { return mount.All(mount.FromProto(rootfs), target) }); err != nil {
		return fmt.Errorf("failed to mount rootfs: %w", err)
	}
	return nil
}

func (t *task) unmountRootfs(ctx context.Context) error {
	return bounded(ctx, "unmount", func() error { return unmountRootfs(t.HasRootfs, t.Bundle) })
}

func unmountRootfs(hasRootfs bool, dir bundle.Dir) error {
	if !hasRootfs {
		return nil
	}
	if err := mount.UnmountRecursive(dir.Rootfs(), 0); err != nil {
		return fmt.Errorf("failed to unmount rootfs: %w", err)
	}
	return nil
}

// createArgs returns the command that makes the container, without its ID.
func (t *task) createArgs(verb string) []string {
	args := []string{verb, "--bundle", string(t.Bundle)}
	if t.Runtime.NoPivotRoot {
		args = append(args, "--no-pivot")
	}
	if t.Runtime.NoNewKeyring && verb == "create" {
		args = append(args, "--no-new-keyring")
	}
	return args
}

// rollBack undoes a Create, however far it got.
func (t *task) rollBack() {
	v := t.init.view()
	ctx, cancel := context.WithTimeout(t.pod.ctx, choreLimit)
	defer cancel()
	_ = t.init.release(ctx)
	var errs []error
	// Without --force, which could kill another's container of the same ID. Ours never started.
	if v.owner.Mounted && t.Checkpoint == "" {
		if err := t.chore("delete", t.ID); !errdefs.IsNotFound(err) {
			errs = append(errs, err)
		}
		runtime.RemoveCgroup(t.CgroupsPath)
	}
	if t.pod.ctx.Err() != nil {
		return
	}
	ctx, cancel = context.WithTimeout(t.pod.ctx, choreLimit)
	defer cancel()
	errs = append(errs, t.unmountRootfs(ctx))
	t.recorder.Await(t.recorder.Do("discard", func() error { return t.ledger.store.Discard(v.owner.Record()) }))
	_ = os.Remove(t.init.pidFile())
	errs = append(errs, os.RemoveAll(t.Bundle.Private("")))
	if err := errors.Join(errs...); err != nil {
		t.log.WithError(err).Warn("cleaning up after a failed create")
	}
}
