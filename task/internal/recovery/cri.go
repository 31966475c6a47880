package recovery

import (
	"path/filepath"

	"github.com/sandboxshim/sandboxshim/internal/ledger/ledgerfile"
	"github.com/sandboxshim/sandboxshim/ledger"
)

// CRI saves an exit only after containerd has removed the task's bundle and work directory, and an
// OOM kill only when it gets to the event. If containerd stops before that, only CRI's status
// files show what is missing. A pause container has none: its pod is not ready, whatever the exit.

const (
	criNamespace  = "k8s.io"
	criContainers = "io.containerd.grpc.v1.cri/containers"
)

// criStatus is what matters of CRI's status file, which is the same from containerd 1.7 to 2.4.
type criStatus struct {
	Version               string
	StartedAt, FinishedAt int64
	ExitCode              int32
	Reason                string
}

// criStatuses has the status of each container of CRI's, by ID.
type criStatuses map[string]criStatus

// readCRIStatuses leaves out a file that it does not understand, as CRI does.
func readCRIStatuses(root string) (criStatuses, error) {
	statuses := criStatuses{}
	ids, err := ledgerfile.Entries(filepath.Join(root, criContainers))
	for _, id := range ids {
		var status criStatus
		if readJSON(filepath.Join(root, criContainers, id, "status"), &status) && status.Version == "v1" {
			statuses[id] = status
		}
	}
	return statuses, err
}

// isFinal reports whether the status needs nothing from a record. CRI stores a reason only for an OOM
// kill, a failed start, or an exit that it has made up. The kubelet has acted on that one, so it stays.
func (c criStatus) isFinal() bool { return c.FinishedAt != 0 && (c.Reason != "" || c.ExitCode == 0) }

// isOpen reports whether a container is CRI's, and a record might add to its status.
func (s criStatuses) isOpen(c container) bool {
	status, known := s[c.id]
	return c.namespace == criNamespace && known && !status.isFinal()
}

// has reports whether a run is that of a container of CRI's.
func (s criStatuses) has(r ledger.Record) bool {
	_, known := s[r.ID]
	return r.Namespace == criNamespace && known
}

// lacks reports whether CRI has yet to save a run's real exit, or the kill that followed the loss of its keeper.
func (s criStatuses) lacks(r ledger.Record) bool {
	switch status := s[r.ID]; {
	case !s.has(r) || !r.Authoritative() && !wasKilledWithKeeper(r) || status.isFinal():
		return false
	case status.FinishedAt != 0:
		return r.Authoritative() && (r.OOMKilled || r.OOMKills > 0)
	default:
		// Without a task, CRI rightly calls a container that never ran created.
		return status.StartedAt != 0 || !r.StartedAt.IsZero()
	}
}
