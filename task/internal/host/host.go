// Package host asks the kernel about containers. It uses only /proc and the cgroup
// file system. Those can hang only on locks that stop every runtime on the node too.
package host

import (
	"cmp"
	"fmt"
	"path/filepath"
	"slices"
	"strings"

	"github.com/containerd/errdefs"
	"github.com/containerd/log"
	"golang.org/x/sys/unix"
	"google.golang.org/protobuf/proto"

	"github.com/sandboxshim/sandboxshim/internal/sys/descriptors"
	"github.com/sandboxshim/sandboxshim/internal/sys/proc"
	"github.com/sandboxshim/sandboxshim/runtime"
	"github.com/sandboxshim/sandboxshim/runtime/warmup"
	"github.com/sandboxshim/sandboxshim/task/internal/state"
)

// spareDescriptors are kept for the cgroups and clean-ups of running tasks.
const spareDescriptors = 64

// Kernel is the real host. A method that takes a task does nothing to a cgroup that is not the task's own.
type Kernel struct{}

// Admit fails if the server has no room for another task.
func (Kernel) Admit() error {
	if err := descriptors.Require(spareDescriptors); err != nil {
		return fmt.Errorf("%w: %w", err, errdefs.ErrResourceExhausted)
	}
	return nil
}

// ExpectCreate says that the runtime is about to create the task's container.
func (Kernel) ExpectCreate(t *state.Task) { warmup.ForCreate(t.Runtime.Path) }

// ExpectExec says that the runtime is about to start an exec.
func (Kernel) ExpectExec() { warmup.ForExec() }

// Identify fills in what can be learned of a task's init only while it lives.
func (Kernel) Identify(t *state.Task) {
	pid := int(t.Init.Pid)
	t.InitIdentity, _ = proc.Identify(pid)
	cgroup, err := runtime.CgroupOf(pid)
	keepers, _ := runtime.CgroupOf(t.Keeper.Pid)
	t.Cgroup, t.OwnCgroup = cgroup, err == nil && cgroup.Apart(keepers)
	t.OOM = state.OOM{ParentBefore: cgroup.ParentOOMKills()}
	if t.OwnCgroup {
		if err := cgroup.EnableAccounting(); err != nil {
			log.L.WithError(err).WithField("id", t.ID).Debug("enable cgroup controllers")
		}
		own, _ := cgroup.OOMKills()
		t.OOM.Before = own + childOOMKills(t)
		t.OOM.Reported = t.OOM.Before
	}
}

// Pids lists the container's processes.
func (Kernel) Pids(t *state.Task) ([]uint32, error) { return t.Cgroup.Pids() }

// Stats returns the container's metrics.
func (Kernel) Stats(t *state.Task) (proto.Message, error) { return t.Cgroup.Stats() }

// Account adds the container's figures to init's ending. samples are the keeper's readings at the exit, if any.
func (Kernel) Account(t *state.Task, e *state.Ending, samples []string) {
	if !t.OwnCgroup {
		return
	}
	usage := t.Cgroup.Usage(samples)
	usage.OOMKills += childOOMKills(t)
	t.Account(e, usage, func() bool { return diedOfOOM(t) })
}

// SignalOthers signals the container's processes apart from init, which only its parent may signal.
func (Kernel) SignalOthers(t *state.Task, signal unix.Signal) {
	if t.OwnCgroup {
		t.Cgroup.Signal(signal, func(pid int) bool { return pid == t.InitIdentity.Pid && !t.InitIdentity.Ends(0) })
	}
}

// Thaw lets the container's killed processes die.
func (Kernel) Thaw(t *state.Task) {
	if t.OwnCgroup {
		t.Cgroup.Thaw()
	}
}

// KillHalfMade kills what a failed Create has left in the cgroup that the spec
// names. That may be another container's cgroup too, so it takes only children of
// the keeper that are not among the pod's known processes.
func (Kernel) KillHalfMade(t *state.Task, known []uint32) {
	var cgroup runtime.Cgroup
	if t.Runtime.SystemdCgroup {
		cgroup = findScope(t)
	} else if filepath.IsAbs(t.CgroupsPath) && filepath.Clean(t.CgroupsPath) != "/" {
		cgroup, _ = runtime.CgroupAt(t.CgroupsPath)
	}
	if keepers, _ := runtime.CgroupOf(t.Keeper.Pid); !cgroup.Apart(keepers) {
		return
	}
	others := false
	cgroup.Signal(unix.SIGKILL, func(pid int) bool {
		spare := proc.Parent(pid) != t.Keeper.Pid || slices.Contains(known, uint32(pid))
		id, _ := proc.Identify(pid)
		others = others || spare && !id.Doomed()
		return spare
	})
	if !others {
		cgroup.Thaw()
	}
}

// findScope returns the cgroup of a child of the keeper that is in the systemd scope of
// the task's slice:prefix:name, or the zero Cgroup. That path does not say where the
// scope is, since a user's systemd has its slices below its own unit.
func findScope(t *state.Task) runtime.Cgroup {
	_, name, _ := strings.Cut(t.CgroupsPath, ":")
	scope := "/" + strings.Replace(name, ":", "-", 1) + ".scope/"
	pids, _ := proc.All()
	for _, pid := range pids {
		if proc.Parent(pid) == t.Keeper.Pid {
			if c, _ := runtime.CgroupOf(pid); strings.Contains(cmp.Or(c.Unified, c.Controllers["memory"])+"/", scope) {
				return c
			}
		}
	}
	return runtime.Cgroup{}
}

// RemoveCgroup removes the cgroup that the spec names, if it is empty or soon becomes so.
func (Kernel) RemoveCgroup(t *state.Task) { runtime.RemoveCgroup(t.CgroupsPath) }
