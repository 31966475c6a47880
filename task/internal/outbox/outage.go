package outbox

import "time"

// WasDown reports whether containerd is down, or has come up since a recent moment.
// It costs no system call while the outbox is connected.
func (d *daemonLink) WasDown(at time.Time) bool {
	d.mu.Lock()
	current := d.current
	d.mu.Unlock()
	if current != nil && !current.closed.Load() {
		return at.Before(current.listening)
	}
	conn, since := d.dialAny()
	if conn == nil {
		return true
	}
	_ = conn.Close()
	return at.Before(since)
}

// Oldest returns the timestamp of the oldest undelivered event, or the zero time.
func (o *Outbox) Oldest() (oldest time.Time) {
	o.mu.Lock()
	defer o.mu.Unlock()
	for _, q := range o.queues {
		if at := q.events[0].Envelope.GetTimestamp().AsTime(); oldest.IsZero() || at.Before(oldest) {
			oldest = at
		}
	}
	return oldest
}
