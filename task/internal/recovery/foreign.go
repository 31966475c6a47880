package recovery

import (
	"cmp"
	"encoding/json"
	"errors"
	"os"
	"strconv"
	"strings"
	"time"

	"github.com/containerd/containerd/api/types/runc/options"

	"github.com/sandboxshim/sandboxshim/internal/node/bundle"
	"github.com/sandboxshim/sandboxshim/internal/settings"
	"github.com/sandboxshim/sandboxshim/internal/sys/uptime"
	"github.com/sandboxshim/sandboxshim/ledger"
	"github.com/sandboxshim/sandboxshim/runtime"
	"github.com/sandboxshim/sandboxshim/task/internal/disk"
	"github.com/sandboxshim/sandboxshim/task/internal/state"
)

// withoutManifest removes the container of a working directory that has no
// manifest to go by. Either that is damaged, or the bundle is the runc shim's,
// and this program has been installed in its place.
func (s *salvager) withoutManifest(cause error) {
	// The worker inherits the working directory.
	s.Bundle, s.HasRootfs, s.Init.Exit = ".", true, state.Unknown(time.Now())
	s.BundleID, s.ContainerdRoot = bundle.IDOf("."), s.Bundle.ContainerdRoot()
	if !errors.Is(cause, os.ErrNotExist) {
		s.log.WithError(cause).Warn("cleaning up with the node's settings instead")
	}
	content, _ := os.ReadFile(s.PidFile(&s.Init))
	pid, err := strconv.ParseUint(strings.TrimSpace(string(content)), 10, 32)
	if err != nil {
		return // no container was created
	}
	s.Init.Pid = uint32(pid)
	s.Init.Exit.SetStatus(killed)

	node, _ := settings.Load(os.Getenv(settings.EnvPath))
	s.LedgerDir = disk.LedgerDir(node, s.ContainerdRoot)
	var exit struct {
		Timestamp time.Time
		Status    uint32
	}
	if readJSON("exit.json", &exit) && !exit.Timestamp.IsZero() {
		s.Init.Exit = &state.Ending{Code: &exit.Status, At: exit.Timestamp}
	}
	s.readJournal()

	if s.Runtime, err = likelyRuntime(node, s.Task); err != nil {
		s.log.WithError(err).Warn("remove the container of a lost shim")
	} else {
		s.forceDelete()
	}
	held, err := onDisk(s, disk.Held{})
	s.warn(err)
	s.unmount()
	for _, r := range held {
		if r.Namespace == s.Namespace && r.ID == s.ID && r.Pid == s.Init.Pid {
			s.RunID, s.Name, s.Bundle, s.BootID = r.RunID, r.Name, bundle.Dir(r.Bundle), r.BootID
			s.CreatedAt, s.Init.StartedAt = r.CreatedAt, r.StartedAt
			s.CreatedUptime, s.ContainerCreatedAt, s.WorkDirID = uptime.Instant(r.CreatedUptime), r.ContainerCreatedAt, bundle.DirID(r.WorkDirID)
			s.Init.Exit.Source = cmp.Or(s.Init.Exit.Source, ledger.SourceShimLost)
			s.record(disk.Release{})
		}
	}
}

// likelyRuntime returns the runtime of a task that has no manifest: that of the runc shim's options, or else the node's.
func likelyRuntime(node settings.Settings, t *state.Task) (runtime.OCI, error) {
	if theirs := new(options.Options); readJSON(t.Bundle.Join("options.json"), theirs) {
		node.Runtime = settings.Runtime{BinaryName: theirs.GetBinaryName(), Root: theirs.GetRoot()}
	}
	return runtime.Resolve(node.Runtime, t.Namespace, "", os.Getenv("PATH"))
}

func readJSON(path string, v any) bool {
	content, err := os.ReadFile(path)
	return err == nil && json.Unmarshal(content, v) == nil
}
