package task

import (
	"bufio"
	"encoding/binary"
	"os"

	"golang.org/x/sys/unix"

	"github.com/sandboxshim/sandboxshim/internal/protocol/wire"
	"github.com/sandboxshim/sandboxshim/task/internal/pod"
)

// framesPerTurn is how much of its backlog a keeper gets handled before others have a turn. It takes under 1 ms.
const framesPerTurn = 8

// relay gives a keeper's frames to its pod, until the connection ends.
func (s *Service) relay(r *bufio.Reader, p *pod.Pod) error {
	return readInTurns(r, func(frame wire.Frame) {
		if _, ok := frame.Message.(*wire.Terminating); ok {
			s.terminating()
			p.NoteShutdown()
		}
		p.Handle(frame)
	})
}

// readInTurns reads frames so that a peer that never pauses does not hold up the other sockets.
func readInTurns(r *bufio.Reader, handle func(wire.Frame)) error {
	for backlog := 0; ; {
		frame, err := wire.ReadFrame(r)
		if err != nil {
			return err
		}
		handle(frame)
		if r.Buffered() == 0 {
			continue
		}
		if backlog++; backlog%framesPerTurn == 0 {
			pollSockets()
		}
	}
}

// pollSockets waits until the Go scheduler has woken the goroutines whose sockets are ready.
//
// The server has one processor. While any goroutine can run on it, even after Gosched, the
// scheduler polls only every 10 ms. So this one waits for a descriptor that it has made ready itself.
func pollSockets() {
	fd, err := unix.Eventfd(0, unix.EFD_CLOEXEC|unix.EFD_NONBLOCK)
	if err != nil {
		return
	}
	event := os.NewFile(uintptr(fd), "eventfd")
	defer event.Close()
	conn, _ := event.SyscallConn() // It fails only for nil.
	signalled := false
	// Read forgets any earlier readiness, so the write has to come from inside it.
	_ = conn.Read(func(uintptr) (done bool) {
		if signalled {
			return true
		}
		_, err := unix.Write(fd, binary.NativeEndian.AppendUint64(nil, 1))
		signalled = true
		return err != nil
	})
}
