package disk

import (
	"cmp"
	"net/url"
	"os"
	"strings"

	"github.com/moby/sys/signal"

	"github.com/sandboxshim/sandboxshim/internal/ledger/ledgerfile"
	"github.com/sandboxshim/sandboxshim/internal/node/bundle"
	"github.com/sandboxshim/sandboxshim/internal/node/containerinfo"
	"github.com/sandboxshim/sandboxshim/internal/server/timeouts"
	"github.com/sandboxshim/sandboxshim/ledger"
)

// identify learns what the ledger needs to say whose run this is, and why it ended. The task runs all
// the same if containerd does not answer. Readers then know that they cannot tell its container.
func (w *work) identify(spec bundle.Spec) {
	t := w.Task
	var dockersSignal string
	t.Name, t.Identity, dockersSignal = t.Bundle.Identify(t.ID, spec)
	container, err := containerinfo.Get(w.env.Address, t.Namespace, t.ID, timeouts.ContainerInfo)
	if t.ContainerCreatedAt = container.CreatedAt; err == nil {
		// Some versions of CRI store the name that its API has for the signal.
		name := strings.TrimPrefix(cmp.Or(dockersSignal, container.StopSignal, "SIGTERM"), "SIGNAL_")
		if stop, err := signal.ParseSignal(name); err == nil {
			t.Signals.Stop = stop
		}
	}
	if t.Identity.Pause {
		t.Identity.Owner = bundle.PodOwner(t.Identity.PodName, container.Labels, t.CreatedAt)
	} else if t.PauseBundle = t.Bundle.PauseOf(spec); t.PauseBundle != "" {
		// Only the pause container has the pod's labels.
		if pause, err := ReadManifest(t.PauseBundle); err == nil {
			t.Identity.Owner = pause.Identity.Owner
		}
		t.FollowsStop = os.Remove(w.stopNote()) == nil
	}
}

// noteStop tells the container's next attempt, if there is one, that a client stopped this one. That is only for the counters.
func (w *work) noteStop(r ledger.Record) {
	if reason := ledgerfile.ReasonOf(r); w.PauseBundle != "" && (reason == ledgerfile.Stopped || reason == ledgerfile.Killed) {
		_ = os.WriteFile(w.stopNote(), nil, 0o600)
	}
}

func (w *work) stopNote() string {
	return w.PauseBundle.Private("stopped-" + url.PathEscape(w.Identity.ContainerName))
}
