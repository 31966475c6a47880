package outbox

import (
	"github.com/sandboxshim/sandboxshim/internal/server/timeouts"
	"github.com/sandboxshim/sandboxshim/internal/sys/proc"
	"github.com/sandboxshim/sandboxshim/internal/sys/uptime"
)

// daemonStart says when a containerd process began to listen. The kernel does not
// keep that moment, so it is known only to lie between two others.
type daemonStart struct {
	process          proc.Identity
	earliest, latest uptime.Instant
}

// follows reports whether containerd is certain not to have been listening yet at a moment.
func (s daemonStart) follows(moment uptime.Instant) bool { return moment <= s.earliest }

// noteListening returns the start of a process that has just taken a connection.
func (d *daemonLink) noteListening(process proc.Identity) daemonStart {
	d.mu.Lock()
	defer d.mu.Unlock()
	// A containerd in another pid namespace has no identity, so only an outage tells it from the last one.
	unidentified := process == proc.Identity{}
	if process != d.lastStart.process || unidentified && d.lastRefused >= d.lastStart.latest {
		// The kernel rounds a process's start down to a tick, and containerd needs longer than one.
		earliest := max(uptime.OfTicks(process.StartTicks+1), d.lastRefused)
		d.lastStart = daemonStart{process, earliest, min(d.ports.Clock.Uptime(), earliest.Add(timeouts.DaemonLoad))}
	}
	return d.lastStart
}

// WasDown reports whether containerd is down, or has come up since a recent moment.
// It costs no system call while the outbox is connected.
func (d *daemonLink) WasDown(at uptime.Instant) bool {
	if conn := d.connected(); conn != nil {
		return conn.follows(at)
	}
	start, listening := d.probe()
	return !listening || start.follows(at)
}
