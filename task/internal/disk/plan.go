package disk

import (
	"cmp"
	"errors"
	"os/exec"
	"strings"

	"golang.org/x/sys/unix"
	"google.golang.org/protobuf/types/known/anypb"

	"github.com/sandboxshim/sandboxshim/internal/ledger/ledgerfile"
	"github.com/sandboxshim/sandboxshim/internal/node/bundle"
	"github.com/sandboxshim/sandboxshim/internal/protocol/refusal"
	"github.com/sandboxshim/sandboxshim/internal/settings"
	"github.com/sandboxshim/sandboxshim/runtime"
	"github.com/sandboxshim/sandboxshim/task/internal/callers"
	"github.com/sandboxshim/sandboxshim/task/internal/state"
	"github.com/sandboxshim/sandboxshim/task/internal/taskapi"
)

// Plan completes a new task from its spec, the runtime options and the settings. It decides
// everything that the settings have a say in, so that a later edit to them cannot touch the task.
type Plan struct{ Options *anypb.Any }

func (op Plan) run(w *work) (*state.Task, error) {
	t := w.Task
	spec, err := t.Bundle.Spec()
	if err != nil {
		return nil, refusal.Spec.Wrap(err)
	}
	node, err := settings.Load(w.env.Settings)
	if err != nil {
		return nil, refusal.Settings.Wrap(err)
	}
	options, err := node.WithOptions(op.Options)
	if err != nil {
		return nil, refusal.Options.Wrap(err)
	}
	if pod := spec.Group(t.ID); pod != t.ID {
		t.Bundle.InheritShim(pod)
	}
	t.BundleID, t.WorkDirID, t.ContainerdRoot = bundle.IDOf(string(t.Bundle)), bundle.IDOf(t.Bundle.Join("work")), t.Bundle.ContainerdRoot()
	t.Runtime, err = runtime.Resolve(options, t.Namespace, spec.Linux.CgroupsPath, w.env.Path)
	if errors.Is(err, exec.ErrNotFound) {
		if moved, movedErr := runtime.Resolve(options, t.Namespace, spec.Linux.CgroupsPath, presentSearchPath(t)); movedErr == nil {
			t.Runtime, err = moved, nil
		}
	}
	err = refusal.Runtime.Wrap(err)
	// A caller that sends runc's options takes the runtime for runc, so it has chosen between ro and rro itself.
	if err == nil && !options.FromRuncOptions {
		err = callers.ProtectSubmounts(t, spec, w.env.Path)
	}
	t.Failure = taskapi.Failure(err)
	// Docker names the owner only to a runtime with runc's name. In a user namespace, nobody could open pipes that are root's.
	uid, gid := spec.RootOnHost()
	t.RuntimeFixed, t.IoUID, t.IoGID = strings.Contains(options.BinaryName, "/"), cmp.Or(options.IoUID, uid), cmp.Or(options.IoGID, gid)
	w.identify(spec)
	t.SharesPids, t.CgroupsPath = spec.SharesPids(), spec.Linux.CgroupsPath
	t.LedgerDir, t.LedgerWait = LedgerDir(node, t.ContainerdRoot), node.LedgerWait
	if t.SpoolLimit = node.SpoolLimit; callers.Of(t).DrainsFirst {
		t.SpoolLimit = node.SmallSpoolLimit
	}
	removeStaleSpools(t)
	var spoolDisk unix.Statfs_t
	// If this fails, so does spooling.
	_ = unix.Statfs(t.Bundle.Work(), &spoolDisk)
	t.SpoolTotal, t.SpoolMinFree = node.SpoolTotalLimit, node.MinFree(int64(spoolDisk.Blocks)*int64(spoolDisk.Frsize)) //nolint:unconvert // 32 bits on some machines
	t.BootID, err = ledgerfile.BootID()
	return t, err
}
