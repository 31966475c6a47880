package stdio

import (
	"errors"
	"io"
	"os"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"

	"github.com/sandboxshim/sandboxshim/internal/sys/unixsock"
)

const (
	// maxMove is the most that one system call is asked to move.
	maxMove = 1 << 20
	// sealSlack covers what a terminal has in flight, which it does not count as unread.
	sealSlack = 128 << 10
)

// errWoken ends a wait so that the caller looks at its circumstances again.
var errWoken = errors.New("woken")

// longAgo, as a deadline, ends a wait that has begun or is about to.
var longAgo = time.Unix(1, 0)

// Streams borrow a buffer only while bytes move, so an idle one costs none.
type buffer [32 << 10]byte

var buffers = sync.Pool{New: func() any { return new(buffer) }}

// pollSource is a variable so that a test can act just after a poll.
var pollSource = poll

// source is the reading end of a pipe, FIFO or terminal. One goroutine reads it.
type source struct {
	file   *os.File
	sealed atomic.Bool
	// inTransit is set from before bytes are taken until the taker has passed them on.
	inTransit atomic.Bool

	counting bool // the seal has been noticed
	left     int  // what may still be read after the seal
}

// seal ends the source when it next runs empty, or after about as many bytes as
// it holds now if its writer never pauses. It never blocks.
func (s *source) seal() {
	s.sealed.Store(true)
	s.wake()
}

// wake makes the current or next take return errWoken.
func (s *source) wake() { _ = s.file.SetReadDeadline(longAgo) }

// hasBacklog reports whether bytes wait in the source or are in transit. It never blocks.
func (s *source) hasBacklog() bool { return holds(s.file, unix.POLLIN) || s.inTransit.Load() }

// take waits for input and calls move, a system call like read. It returns io.EOF
// at the end. After a success the caller must clear inTransit.
func (s *source) take(move func(fd, limit int) (int, error)) (n int, err error) {
	raw, err := s.file.SyscallConn()
	if err != nil {
		return 0, io.EOF
	}
	waitErr := raw.Read(func(fd uintptr) bool {
		// An empty pipe is the end only if the seal came first: the last output precedes that.
		sealed := s.sealed.Load()
		// Polling is the one operation on a pipe that does not need its lock.
		if pollSource(int(fd), unix.POLLIN) == 0 {
			return sealed
		}
		limit := maxMove
		if sealed {
			if !s.counting {
				s.counting, s.left = true, unread(s.file)+sealSlack
			}
			limit = min(limit, s.left)
		}
		s.inTransit.Store(true)
		n, err = move(int(fd), limit)
		s.inTransit.Store(n > 0)
		if errors.Is(err, unix.EAGAIN) {
			n, err = 0, nil
			return s.counting
		}
		return true
	})
	switch {
	case errors.Is(waitErr, os.ErrDeadlineExceeded):
		_ = s.file.SetReadDeadline(time.Time{})
		return 0, errWoken
	case waitErr != nil, err == nil && n == 0:
		return 0, io.EOF
	case err != nil:
		return 0, err
	}
	s.left -= n
	return n, nil
}

// copyTo writes the source to w until either ends.
func (s *source) copyTo(w io.Writer) {
	var buf *buffer
	read := func(fd, limit int) (int, error) {
		buf = buffers.Get().(*buffer)
		n, err := unix.Read(fd, buf[:min(limit, len(buf))])
		if n <= 0 {
			buffers.Put(buf)
		}
		// A terminal's master says EIO while nobody has the terminal open. That may pass.
		if errors.Is(err, unix.EIO) {
			err = unix.EAGAIN
		}
		return n, err
	}
	for {
		n, err := s.take(read)
		if err == nil {
			_, err = w.Write(buf[:n])
			buffers.Put(buf)
			s.inTransit.Store(false)
		}
		if err != nil && !errors.Is(err, errWoken) {
			return
		}
	}
}

// unread returns the number of bytes that wait in a pipe or terminal.
func unread(f *os.File) int {
	var n uint32
	unixsock.Control(f, func(fd int) { n, _ = unix.IoctlGetUint32(fd, unix.TIOCINQ) })
	return int(n)
}

// poll returns the events that hold for a descriptor now.
func poll(fd int, events int16) int16 {
	fds := [1]unix.PollFd{{Fd: int32(fd), Events: events}}
	for {
		if _, err := unix.Poll(fds[:], 0); !errors.Is(err, unix.EINTR) {
			return fds[0].Revents
		}
	}
}

// holds reports whether an event holds for a file now. None holds for a closed one.
func holds(f *os.File, event int16) (result bool) {
	unixsock.Control(f, func(fd int) { result = poll(fd, event)&event != 0 })
	return result
}

// descriptor returns f's number. The caller must know that nobody closes f meanwhile.
func descriptor(f *os.File) int { return int(unixsock.Descriptor(f)) }

func closed(c <-chan struct{}) bool {
	select {
	case <-c:
		return true
	default:
		return false
	}
}

// pause waits for d, and reports false if stop comes first.
func pause(d time.Duration, stop <-chan struct{}) bool {
	select {
	case <-time.After(d):
		return true
	case <-stop:
		return false
	}
}
