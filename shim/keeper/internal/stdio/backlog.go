package stdio

import (
	"sync/atomic"
	"time"

	"github.com/sandboxshim/sandboxshim/shim/keeper/internal/limits"
)

// epoch lets an instant of the monotonic clock be stored as a number.
var epoch = time.Now()

// progress is when a process's output last moved.
type progress struct{ sinceEpoch atomic.Int64 }

func (p *progress) note() { p.sinceEpoch.Store(int64(time.Since(epoch))) }

// age returns how long the output has stood still.
func (p *progress) age() time.Duration {
	return time.Since(epoch) - time.Duration(p.sinceEpoch.Load())
}

// Spooled returns the number of bytes that wait on disk for a reader. It never blocks.
func (s *Set) Spooled() (n int64) {
	for _, out := range s.outputs {
		if out.fifo != nil {
			n += out.fifo.spool.size.Load()
		}
	}
	return n
}

// Unread returns the number of bytes that the FIFOs' readers have yet to get. Bytes
// that move meanwhile may be counted twice. Whoever holds a pipe's lock can block it.
func (s *Set) Unread() (n int64) {
	for _, out := range s.outputs {
		if out.fifo != nil && !closed(out.delivered) && (hasReader(out.destination) || out.fifo.canGetReader()) {
			n += int64(unread(out.source.file)) + out.fifo.relayed.Load() + out.fifo.spool.size.Load() + int64(unread(out.destination))
		}
	}
	return n
}

// LimitSpools drops what is left in a spool if its present reader would not get to the end within d. It never blocks.
func (s *Set) LimitSpools(d time.Duration) {
	for _, out := range s.outputs {
		if out.fifo != nil {
			out.fifo.allowance.Store(&allowance{time.Now(), time.Now().Add(d), out.fifo.spool.size.Load() - neverDropped})
		}
	}
}

// AwaitEnd waits until the output has ended: readers have all of it, or Drain has given them up.
func (s *Set) AwaitEnd() {
	for _, out := range s.outputs {
		<-out.delivered
	}
}

// backlog reports whether readers have yet to get some of the output, and how many
// bytes of it are in the FIFOs. A FIFO with no reader counts only if one is expected and can come.
func (s *Set) backlog(expectReaders bool) (exists bool, inFIFOs int) {
	// A terminal does not show what it has in flight, so it counts until it has ended.
	exists = s.copyingTerminal.Load()
	for _, out := range s.outputs {
		switch {
		case closed(out.delivered):
		case out.fifo == nil:
			exists = exists || out.source.hasBacklog()
		case hasReader(out.destination) || expectReaders && out.fifo.canGetReader():
			exists = exists || out.fifo.hasBacklog()
			inFIFOs += unread(out.destination)
		}
	}
	return exists, inFIFOs
}

// Flush waits until the readers have all the output so far, or none has moved for
// stall, or for limit. A reader that holds its FIFO's lock can block it for longer.
func (s *Set) Flush(expectReaders bool, stall, limit time.Duration) {
	began := time.Now()
	before, changed := 0, began
	intervals := limits.Checks()
	for time.Since(began) < limit {
		exists, inFIFOs := s.backlog(expectReaders)
		if inFIFOs != before {
			before, changed = inFIFOs, time.Now()
		}
		if !exists || min(time.Since(changed), s.progress.age()) > stall {
			return
		}
		time.Sleep(intervals.Next())
	}
}
