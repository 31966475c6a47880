package task

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"os"
	"strconv"
	"strings"
	"time"

	"github.com/containerd/containerd/api/types/runc/options"
	"github.com/containerd/log"
	"golang.org/x/sys/unix"

	"github.com/sandboxshim/sandboxshim/internal/bundle"
	"github.com/sandboxshim/sandboxshim/internal/ledgerstore"
	"github.com/sandboxshim/sandboxshim/internal/settings"
	"github.com/sandboxshim/sandboxshim/ledger"
	"github.com/sandboxshim/sandboxshim/runtime"
	"github.com/sandboxshim/sandboxshim/task/internal/state"
)

// salvageUnknown removes the container of a working directory that has no
// manifest to go by. Either that is damaged, or the bundle is the runc shim's,
// and this program has been installed in its place.
func salvageUnknown(ctx context.Context, namespace, id string, manifestErr error) *state.Process {
	s := &state.Task{Namespace: namespace, ID: id, Bundle: ".", Init: state.Process{Exit: state.Unknown()}}
	if !errors.Is(manifestErr, os.ErrNotExist) {
		log.G(ctx).WithError(manifestErr).Warn("cleaning up with the node's settings instead")
	}
	content, _ := os.ReadFile(s.Bundle.Join(initPidFile))
	pid, err := strconv.ParseUint(strings.TrimSpace(string(content)), 10, 32)
	if err != nil {
		return &s.Init // no container was created
	}
	s.Init.Pid = uint32(pid)

	node, _ := settings.Load(os.Getenv(settings.EnvPath))
	node.LedgerDir = cmp.Or(node.LedgerDir, ledgerstore.DefaultDir(s.Bundle.ContainerdRoot()))
	if theirs := new(options.Options); readJSON(s.Bundle, "options.json", theirs) {
		node.Runtime = settings.Runtime{BinaryName: theirs.GetBinaryName(), Root: theirs.GetRoot()}
		s.Init.Exit.SetStatus(unix.WaitStatus(unix.SIGKILL)) // as the runc shim reports it
	}
	var exit struct {
		Timestamp time.Time
		Status    uint32
	}
	if readJSON(s.Bundle, "exit.json", &exit) && !exit.Timestamp.IsZero() {
		s.Init.Exit = &state.Ending{Code: &exit.Status, At: exit.Timestamp}
	}
	readJournal(s)

	if s.Runtime, err = runtime.Resolve(node.Runtime, namespace, "", os.Getenv("PATH")); err == nil {
		err = forceDelete(ctx, s)
	}
	err = errors.Join(err, finishHeldRun(ctx, s, ledgerstore.New(node.LedgerDir)))
	if err = errors.Join(err, bounded(ctx, "unmount", func() error { return unmountRootfs(true, s.Bundle) })); err != nil {
		log.G(ctx).WithError(err).Warn("clean up after a lost shim")
	}
	return &s.Init
}

// finishHeldRun ends the run that the ledger holds for the task's ID and pid, if any.
func finishHeldRun(ctx context.Context, s *state.Task, store *ledgerstore.Store) error {
	held, err := store.Held()
	for _, r := range held {
		if r.Namespace != s.Namespace || r.ID != s.ID || r.Pid != s.Init.Pid {
			continue
		}
		run := state.Task{
			Namespace: r.Namespace, ID: r.ID, RunID: r.RunID, Name: r.Name, Bundle: bundle.Dir(r.Bundle),
			BootID: r.BootID, CreatedAt: r.CreatedAt, Init: s.Init,
		}
		run.Init.StartedAt = r.StartedAt
		run.Init.Exit.Source = cmp.Or(run.Init.Exit.Source, ledger.SourceShimLost)
		err = recordSalvage(ctx, &run, store)
		s.Init = run.Init
	}
	return err
}

func readJSON(dir bundle.Dir, name string, v any) bool {
	content, err := os.ReadFile(dir.Join(name))
	return err == nil && json.Unmarshal(content, v) == nil
}
