package sim

import "time"

// WasDown looks only at the present, which is all that the simulation keeps of containerd.
func (l *link) WasDown(time.Time) bool { return l.w.now < l.w.containerd.downUntil }
