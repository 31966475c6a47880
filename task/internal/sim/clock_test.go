package sim

import (
	"container/heap"
	"time"

	"github.com/sandboxshim/sandboxshim/internal/sys/uptime"
)

var epoch = time.Date(2030, 1, 1, 0, 0, 0, 0, time.UTC)

// bootToEpoch is the uptime at the epoch.
const bootToEpoch = uptime.Instant(time.Hour)

// clock is simulated time. It jumps from one timer to the next.
type clock struct {
	now    time.Duration // since the epoch
	timers timers
	set    uint64 // counts timers, so that those for one moment keep their order
}

type timer struct {
	at    time.Duration
	order uint64
	f     func() // nil once it has fired or was stopped
}

func (c *clock) Now() time.Time         { return epoch.Add(c.now) }
func (c *clock) Uptime() uptime.Instant { return bootToEpoch.Add(c.now) }
func (c *clock) Go(f func())            { c.after(0, f) }

func (c *clock) AfterFunc(d time.Duration, f func()) func() bool { return c.after(d, f).stop }

func (c *clock) after(d time.Duration, f func()) *timer {
	c.set++
	t := &timer{at: c.now + d, order: c.set, f: f}
	heap.Push(&c.timers, t)
	return t
}

func (t *timer) stop() bool {
	pending := t.f != nil
	t.f = nil
	return pending
}

// tick fires the next timer, and reports false if there is none. No two fire at the same time.
func (c *clock) tick() bool {
	for len(c.timers) > 0 {
		t := heap.Pop(&c.timers).(*timer)
		if f := t.f; t.stop() {
			c.now = max(c.now+1, t.at)
			f()
			return true
		}
	}
	return false
}

// lane delivers in order, like one direction of a socket.
type lane struct{ last time.Duration }

func (l *lane) carry(c *clock, delay time.Duration, f func()) {
	l.last = max(l.last, c.now+delay)
	c.after(l.last-c.now, f)
}

type timers []*timer

func (h timers) Len() int      { return len(h) }
func (h timers) Swap(i, j int) { h[i], h[j] = h[j], h[i] }
func (h *timers) Push(t any)   { *h = append(*h, t.(*timer)) }

func (h timers) Less(i, j int) bool {
	return h[i].at < h[j].at || h[i].at == h[j].at && h[i].order < h[j].order
}

func (h *timers) Pop() any {
	last := (*h)[len(*h)-1]
	*h = (*h)[:len(*h)-1]
	return last
}
