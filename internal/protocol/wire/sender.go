package wire

import (
	"os"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/sandboxshim/sandboxshim/internal/sys/unixsock"
)

// Sender writes to a non-blocking socket, in order, and never waits for the
// peer. It reports no errors: the socket's reader finds that the peer is gone.
//
// Its backlog has no limit. Between a keeper and the server it is bounded by the
// pod's state and pending calls. With any other peer, use AwaitFlushed.
type Sender struct {
	socket *os.File

	mu      sync.Mutex
	backlog []byte
	flushed chan struct{}     // nil unless a goroutine is writing the backlog
	waiting []func(sent bool) // for the backlog
	broken  bool              // a write has failed
}

// NewSender returns a Sender that writes to socket.
func NewSender(socket *os.File) *Sender { return &Sender{socket: socket} }

// AwaitFlushed waits until the backlog is in the kernel, or the peer is gone.
func (s *Sender) AwaitFlushed() {
	s.mu.Lock()
	flushed := s.flushed
	s.mu.Unlock()
	if flushed != nil {
		<-flushed
	}
}

// AfterSent calls next once all that was written so far is in the kernel, or never will be.
// Usually that is before it returns. The calls come in order if one goroutine at a time asks for them.
func (s *Sender) AfterSent(next func(sent bool)) {
	s.mu.Lock()
	if s.flushed != nil {
		s.waiting = append(s.waiting, next)
		s.mu.Unlock()
		return
	}
	sent := !s.broken
	s.mu.Unlock()
	next(sent)
}

// Send sends a message that awaits no result.
func (s *Sender) Send(m Message) { s.Write(Frame{Message: m}.Append) }

// Write sends the bytes that encode appends to its argument. If the socket has
// room they are in the kernel on return, where they survive the sender's crash.
func (s *Sender) Write(encode func([]byte) []byte) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.backlog = encode(s.backlog)
	if s.flushed != nil {
		return
	}

	var sent int
	unixsock.Control(s.socket, func(fd int) { sent, _ = quietly(unix.SYS_WRITE, fd, s.backlog) })
	if sent == len(s.backlog) {
		s.backlog = Reusable(s.backlog)
		return
	}
	s.backlog = s.backlog[sent:]
	s.flushed = make(chan struct{})
	go s.flush()
}

func (s *Sender) flush() {
	s.mu.Lock()
	defer s.mu.Unlock()
	for len(s.backlog)+len(s.waiting) > 0 {
		b, waiting, broken := s.backlog, s.waiting, s.broken
		s.backlog, s.waiting = nil, nil
		s.mu.Unlock()
		if len(b) > 0 {
			_, err := s.socket.Write(b)
			broken = broken || err != nil
		}
		for _, next := range waiting {
			next(!broken)
		}
		s.mu.Lock()
		s.broken = broken
	}
	close(s.flushed)
	s.flushed = nil
}
