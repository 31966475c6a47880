package disk

import (
	"cmp"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"sync/atomic"

	"github.com/containerd/errdefs"

	"github.com/sandboxshim/sandboxshim/internal/server/timeouts"
	"github.com/sandboxshim/sandboxshim/internal/sys/proc"
	"github.com/sandboxshim/sandboxshim/runtime"
	"github.com/sandboxshim/sandboxshim/task/internal/state"
)

// runtimePath returns where the task's runtime is now.
func (w *work) runtimePath() string {
	t := w.Task
	if t.RuntimeFixed {
		return t.Runtime.Path
	}
	path, found := t.Runtime.Locate(w.env.Path)
	if !found {
		path, _ = t.Runtime.Locate(presentSearchPath(t))
	}
	return path
}

// lastSeen is what presentSearchPath found last. That still serves while containerd is down.
var lastSeen atomic.Pointer[containerdPath]

type containerdPath struct {
	containerd proc.Identity
	searchPath string
}

// presentSearchPath returns where the containerd that runs now looks for programs. A keeper has the PATH of
// the containerd that started it, and distributions such as RKE2 have a directory for each version.
//
// containerd is known by its lock on its database, since CRI calls shims before containerd listens.
func presentSearchPath(t *state.Task) string {
	last := cmp.Or(lastSeen.Load(), new(containerdPath))
	if root := cmp.Or(t.ContainerdRoot, t.Bundle.ContainerdRoot()); root != "" && !last.containerd.HoldsItsFiles() {
		if containerd, err := proc.LockHolder(filepath.Join(root, "io.containerd.metadata.v1.bolt", "meta.db")); err == nil {
			// A program that changes its title, as k3s does, overwrites its environment too.
			program, _ := os.Readlink(fmt.Sprintf("/proc/%d/exe", containerd.Pid))
			last = &containerdPath{containerd, cmp.Or(proc.Getenv(containerd.Pid, "PATH"), filepath.Dir(program))}
			lastSeen.Store(last)
		}
	}
	return last.searchPath
}

// ForceDelete removes the container of a task that has lost its keeper.
type ForceDelete struct{}

func (ForceDelete) run(w *work) (Done, error) {
	t := w.Task
	// The server and the delete command may both try, and two runtimes at once would each run the hooks.
	defer lockDir(string(t.Bundle))()
	// Once the bundle has gone, the ID and the cgroup may be another run's.
	if !t.HasContainer() || Disowned(t) {
		return Done{}, nil
	}
	// containerd frees the ID as soon as the delete command returns, so a second runtime could meet the next container.
	removed := t.Bundle.Private("removed-" + t.RunID)
	if _, err := os.Stat(removed); err == nil {
		return Done{}, nil
	}
	// A Create may have failed over another's container of this ID, which force would kill. Ours never started then.
	force := t.Init.Pid != 0 || t.Checkpoint != ""
	cmd := exec.Command(w.runtimePath(), t.Runtime.Args(runtime.Stdout, runtime.Delete(t.ID, force))...)
	cmd.Dir, cmd.WaitDelay = string(t.Bundle), timeouts.KeeperReply
	output, err := cmd.CombinedOutput()
	if err != nil {
		err = runtime.Failure("delete", nil, output, err.Error())
	}
	if !replaced(t) {
		runtime.RemoveCgroup(t.CgroupsPath) // the runtime may have lost track of it
	}
	if err != nil && t.Init.Pid != 0 && !errdefs.IsNotFound(err) {
		return Done{}, err
	}
	if !replaced(t) {
		_ = os.WriteFile(removed, nil, 0o600) // On a full disk the runtime merely runs twice.
	}
	return Done{}, nil
}
