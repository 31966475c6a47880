package salvage

import (
	"cmp"
	"encoding/json"
	"errors"
	"os"
	"strconv"
	"strings"
	"time"

	"github.com/containerd/containerd/api/types/runc/options"
	"golang.org/x/sys/unix"

	"github.com/sandboxshim/sandboxshim/internal/bundle"
	"github.com/sandboxshim/sandboxshim/internal/ledgerstore"
	"github.com/sandboxshim/sandboxshim/internal/settings"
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
	s.SpecTime = disk.SpecTime(s.Bundle)
	if !errors.Is(cause, os.ErrNotExist) {
		s.log.WithError(cause).Warn("cleaning up with the node's settings instead")
	}
	content, _ := os.ReadFile(s.PidFile(&s.Init))
	pid, err := strconv.ParseUint(strings.TrimSpace(string(content)), 10, 32)
	if err != nil {
		return // no container was created
	}
	s.Init.Pid = uint32(pid)

	node, _ := settings.Load(os.Getenv(settings.EnvPath))
	s.LedgerDir = cmp.Or(node.LedgerDir, ledgerstore.DefaultDir(s.Bundle.ContainerdRoot()))
	if theirs := new(options.Options); readJSON("options.json", theirs) {
		node.Runtime = settings.Runtime{BinaryName: theirs.GetBinaryName(), Root: theirs.GetRoot()}
		s.Init.Exit.SetStatus(unix.WaitStatus(unix.SIGKILL)) // as the runc shim reports it
	}
	var exit struct {
		Timestamp time.Time
		Status    uint32
	}
	if readJSON("exit.json", &exit) && !exit.Timestamp.IsZero() {
		s.Init.Exit = &state.Ending{Code: &exit.Status, At: exit.Timestamp}
	}
	s.readJournal()

	if s.Runtime, err = runtime.Resolve(node.Runtime, s.Namespace, "", os.Getenv("PATH")); err != nil {
		s.log.WithError(err).Warn("remove the container of a lost shim")
	} else {
		s.forceDelete()
	}
	held := s.do(disk.Held).Records
	s.do(disk.Unmount)
	for _, r := range held {
		if r.Namespace == s.Namespace && r.ID == s.ID && r.Pid == s.Init.Pid {
			s.RunID, s.Name, s.Bundle, s.BootID = r.RunID, r.Name, bundle.Dir(r.Bundle), r.BootID
			s.CreatedAt, s.Init.StartedAt = r.CreatedAt, r.StartedAt
			s.Init.Exit.Source = cmp.Or(s.Init.Exit.Source, ledger.SourceShimLost)
			s.record()
		}
	}
}

func readJSON(path string, v any) bool {
	content, err := os.ReadFile(path)
	return err == nil && json.Unmarshal(content, v) == nil
}
