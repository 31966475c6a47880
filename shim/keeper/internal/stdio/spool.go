package stdio

import (
	"errors"
	"os"
	"sync/atomic"

	"golang.org/x/sys/unix"
)

// spool is a queue of bytes on disk: a ring in a file, which exists
// only while it holds something. Bytes leave their place only when they have
// reached the next, so a failed write loses none.
type spool struct {
	dir   string
	limit int64
	quota quota

	file *os.File
	head int64        // offset of the oldest byte
	size atomic.Int64 // also read by other goroutines
}

func (s *spool) empty() bool { return s.size.Load() == 0 }
func (s *spool) full() bool  { return s.size.Load() >= s.limit }

// fill moves up to limit bytes from a pipe that has some into the spool, which
// must not be full.
func (s *spool) fill(pipe, limit int) (int, error) {
	defer func() {
		if s.empty() {
			s.discard()
		}
	}()
	size := s.size.Load()
	tail := (s.head + size) % s.limit
	allowed, err := s.quota.allow(s.dir, tail)
	if err == nil && s.file == nil {
		s.file, err = os.CreateTemp(s.dir, "spool-")
	}
	if err != nil {
		return 0, err
	}
	room := min(int64(limit), allowed, s.limit-size, s.limit-tail)
	n, err := splice(pipe, descriptor(s.file), &tail, int(room))
	s.size.Add(int64(n))
	return n, err
}

// drain moves the oldest bytes to a pipe. It copies: splice would lend the pipe
// pages that the ring overwrites later.
func (s *spool) drain(pipe int) error {
	buf := buffers.Get().(*buffer)
	defer buffers.Put(buf)
	chunk := buf[:min(int64(len(buf)), s.size.Load(), s.limit-s.head)]
	if _, err := s.file.ReadAt(chunk, s.head); err != nil {
		return err
	}
	n, err := unix.Write(pipe, chunk)
	if errors.Is(err, unix.EAGAIN) {
		return errFull
	} else if err != nil {
		return err
	}
	s.head = (s.head + int64(n)) % s.limit
	if s.size.Add(-int64(n)) == 0 {
		s.discard()
	}
	return nil
}

func (s *spool) discard() {
	if s.file != nil {
		_ = errors.Join(os.Remove(s.file.Name()), s.file.Close())
	}
	s.quota.release()
	s.file, s.head = nil, 0
	s.size.Store(0)
}
