package wire

import (
	"os"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/sandboxshim/sandboxshim/internal/unixsock"
)

// maxBacklog bounds what a peer that stopped reading can cost.
const maxBacklog = 64 << 20

// Sender writes to a non-blocking socket, in order, and never waits for the
// peer. It reports no errors: the socket's reader finds that the peer is gone.
type Sender struct {
	socket *os.File
	limit  int

	mu       sync.Mutex
	backlog  []byte
	flushing bool
}

// NewSender returns a Sender that writes to socket.
func NewSender(socket *os.File) *Sender { return &Sender{socket: socket, limit: maxBacklog} }

// Send sends a message that awaits no result.
func (s *Sender) Send(m Message) { s.Write(Frame{Message: m}.Append) }

// Write sends the bytes that encode appends to its argument. If the socket has
// room they are in the kernel on return, where they survive the sender's crash.
func (s *Sender) Write(encode func([]byte) []byte) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.backlog = encode(s.backlog)
	if s.flushing {
		if len(s.backlog) > s.limit {
			s.backlog = nil
			unixsock.Control(s.socket, func(fd int) { _ = unix.Shutdown(fd, unix.SHUT_RDWR) })
		}
		return
	}

	var sent int
	unixsock.Control(s.socket, func(fd int) { sent, _ = unix.Write(fd, s.backlog) })
	switch {
	case sent < len(s.backlog):
		s.backlog = s.backlog[max(sent, 0):]
		s.flushing = true
		go s.flush()
	case cap(s.backlog) > 2*BufferSize:
		s.backlog = nil
	default:
		s.backlog = s.backlog[:0]
	}
}

func (s *Sender) flush() {
	s.mu.Lock()
	defer s.mu.Unlock()
	for len(s.backlog) > 0 {
		b := s.backlog
		s.backlog = nil
		s.mu.Unlock()
		_, _ = s.socket.Write(b)
		s.mu.Lock()
	}
	s.flushing = false
}
