package stdio

import (
	"time"

	"golang.org/x/sys/unix"

	"github.com/sandboxshim/sandboxshim/internal/unixsock"
)

// Spooled returns the number of bytes that wait on disk for a reader.
func (s *Set) Spooled() (n int64) {
	for _, fifo := range s.fifos {
		n += fifo.spool.size.Load()
	}
	return n
}

// Unread measures the output that readers have yet to get, and is zero when
// there is none. A stream that has no reader counts only if one is expected.
func (s *Set) Unread(expectReaders bool) int64 {
	n := int64(s.copying.Load())
	for _, o := range s.fifos {
		if expectReaders || o.hasReader() {
			n += o.backlog()
		}
	}
	return n
}

// Flush waits until nothing is unread, or nothing has moved for stall, or for limit.
func (s *Set) Flush(expectReaders bool, stall, limit time.Duration) {
	began := time.Now()
	before, progress := int64(0), began
	for interval := 100 * time.Microsecond; time.Since(began) < limit; interval = min(2*interval, 10*time.Millisecond) {
		left := s.Unread(expectReaders)
		if left != before {
			before, progress = left, time.Now()
		}
		if left == 0 || time.Since(progress) > stall {
			return
		}
		time.Sleep(interval)
	}
}

func (o *fifoOutput) hasReader() (has bool) {
	unixsock.Control(o.fifo, func(fd int) { has = poll(fd, 0)&unix.POLLERR == 0 })
	return has
}

// backlog counts in the order of the flow, so that no byte slips past.
func (o *fifoOutput) backlog() int64 {
	return int64(unread(o.source.file)) + o.spool.size.Load() + int64(unread(o.fifo))
}

func (o *fifoOutput) hasBacklog() bool { return o.backlog() > 0 }
