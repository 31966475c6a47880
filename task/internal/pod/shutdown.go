package pod

import (
	"github.com/sandboxshim/sandboxshim/internal/protocol/wire"
	"github.com/sandboxshim/sandboxshim/internal/server/timeouts"
	"github.com/sandboxshim/sandboxshim/task/internal/callers"
	"github.com/sandboxshim/sandboxshim/task/internal/replay"
)

// A shutdown sends SIGTERM to every process of a container, and "sleep 999; echo finished" then exits 0.
// A client that is there sees that 0, as under the runc shim. But the runc shim loses one that nobody
// sees, so the job runs again. If we kept it as a success, the work would never be done.

// NoteShutdown takes the keeper's report that the machine is shutting down.
func (p *Pod) NoteShutdown() {
	p.session.Do(func() { p.shutdownEnds = p.ports.Clock.Uptime().Add(wire.ShutdownLasts) })
}

func (p *Pod) isShuttingDown() bool { return p.ports.Clock.Uptime() < p.shutdownEnds }

// endedByShutdown reports whether init has exited 0 in a shutdown, and no client is there to see it.
// It takes time only if containerd was down, or the keeper has had a SIGTERM.
func (t *task) endedByShutdown(j *replay.Job, report *wire.Exited, duringOutage bool) bool {
	p := t.pod
	suspected := report.MayBeShutdown || p.isShuttingDown()
	if report.WaitStatus != 0 || !duringOutage && (!suspected || t.Signals.AskedToStop()) {
		return false
	}
	j.Sleep(timeouts.SignalSpread)
	// A keeper before version 5 refuses the order, and has reported what it knows by then.
	p.session.Order(&wire.CheckShutdown{InUnit: t.Runtime.SystemdCgroup}).Await(j, replay.Forever)
	return p.isShuttingDown() && (duringOutage || !t.clientIsListening(j))
}

// clientIsListening reports whether a client would hear of init's exit at once.
func (t *task) clientIsListening(j *replay.Job) bool {
	events, stdout := t.pod.ports.Events, t.ClientStdout()
	listening := len(t.init.waiters) > 0
	if callers.Of(&t.Task).HearsOnlyEvents {
		j.Outside(func() { listening = events.DockerdHasRestored(stdout) })
	}
	return listening && !events.WasDown(t.init.reportUptime)
}
