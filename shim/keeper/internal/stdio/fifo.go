package stdio

import (
	"errors"
	"io"
	"os"
	"strconv"
	"time"

	"golang.org/x/sys/unix"
)

const (
	// stallLimit is how long a reader may make no progress once the process is released.
	stallLimit = 5 * time.Second
	// retryPause follows a failure of the disk.
	retryPause = time.Second
	// A stream that has carried bulkAfter bytes gets larger pipes, which wake its ends less often.
	bulkAfter    = 16 << 20
	bulkPipeSize = 256 << 10
)

var (
	errFull    = errors.New("the FIFO is full")
	errStalled = errors.New("the reader has stalled")
)

// fifoOutput moves a process's output to a FIFO, or to a spool while the FIFO
// has no reader.
//
// It holds only the FIFO's write end. That keeps what is in the FIFO when a
// reader dies, and lets the reader's absence show as EPIPE.
type fifoOutput struct {
	source   *source
	fifo     *os.File
	spool    spool
	released <-chan struct{}
	// summon, if set, is called when there is output and no reader.
	summon func()

	ended bool // the source has
	moved int  // up to bulkAfter
}

func (o *fifoOutput) run() {
	defer o.spool.discard()
	for {
		var err error
		switch {
		case !o.spool.empty():
			err = o.spool.drain(descriptor(o.fifo))
		case !o.ended:
			err = o.take(o.splice)
		default:
			if err = o.awaitEmpty(); err == nil {
				return
			}
		}
		if errors.Is(err, errFull) {
			err = o.awaitRoom()
		}
		switch {
		case err == nil:
		case closed(o.released):
			return
		case errors.Is(err, unix.EPIPE):
			o.spoolUntilReader()
		default:
			pause(retryPause, o.released)
		}
	}
}

// wake makes the goroutine notice that it has been released.
func (o *fifoOutput) wake() { _ = o.fifo.SetWriteDeadline(time.Now().Add(stallLimit)) }

func (o *fifoOutput) take(move func(fd, limit int) (int, error)) error {
	_, err := o.source.take(move)
	o.ended = errors.Is(err, io.EOF)
	if o.ended || errors.Is(err, errWoken) {
		return nil
	}
	return err
}

func (o *fifoOutput) splice(pipe, limit int) (int, error) {
	n, err := unix.Splice(pipe, nil, descriptor(o.fifo), nil, limit, unix.SPLICE_F_NONBLOCK)
	if errors.Is(err, unix.EAGAIN) && poll(pipe, unix.POLLIN) != 0 {
		err = errFull
	}
	if err == nil && o.moved < bulkAfter {
		if o.moved += int(n); o.moved >= bulkAfter {
			// This fails at the user's limit for pipes, and the stream goes on as it was.
			_, _ = unix.FcntlInt(uintptr(pipe), unix.F_SETPIPE_SZ, bulkPipeSize)
			_, _ = unix.FcntlInt(uintptr(descriptor(o.fifo)), unix.F_SETPIPE_SZ, bulkPipeSize)
		}
	}
	return int(n), err
}

// awaitRoom waits until the FIFO can be written or has lost its reader.
func (o *fifoOutput) awaitRoom() error {
	if closed(o.released) {
		o.wake()
	}
	raw, err := o.fifo.SyscallConn()
	if err != nil {
		return err
	}
	return raw.Write(func(fd uintptr) bool { return poll(int(fd), unix.POLLOUT) != 0 })
}

// awaitEmpty waits until a reader has all the output, so that closing the FIFO
// tells it of the end and loses nothing. The kernel has no event for an empty
// pipe, so this looks at growing intervals.
func (o *fifoOutput) awaitEmpty() error {
	before, progress := 0, time.Now()
	for interval := 100 * time.Microsecond; ; interval = min(2*interval, time.Second) {
		left := unread(o.fifo)
		switch {
		case !o.hasReader():
			return unix.EPIPE
		case left == 0:
			return nil
		case !closed(o.released):
			progress = time.Now()
			pause(interval, o.released)
			continue
		case left != before:
			before, progress = left, time.Now()
		case time.Since(progress) > stallLimit:
			return errStalled
		}
		time.Sleep(min(interval, 10*time.Millisecond))
	}
}

// spoolUntilReader returns when the FIFO has been opened for reading, or the
// process is released.
func (o *fifoOutput) spoolUntilReader() {
	// Opening a FIFO for writing blocks until it has a reader. That costs a
	// thread for the while, but neither polling nor an inotify instance.
	arrived := make(chan struct{})
	go func() {
		if fd, err := reopen(o.fifo, unix.O_WRONLY); err == nil {
			_ = unix.Close(fd)
		} else {
			pause(retryPause, o.released)
		}
		close(arrived)
		o.source.wake()
	}()

	for !closed(arrived) && !closed(o.released) {
		if o.summon != nil && o.hasBacklog() {
			o.summon()
		}
		var retry <-chan time.Time
		if !o.ended && !o.spool.full() {
			if o.take(o.spool.fill) == nil {
				continue
			}
			retry = time.After(retryPause)
		}
		select {
		case <-arrived:
		case <-o.released:
		case <-retry:
		}
	}

	// Be the reader for a moment, to get the thread back.
	for !closed(arrived) {
		if fd, err := reopen(o.fifo, unix.O_RDONLY|unix.O_NONBLOCK); err == nil {
			<-arrived
			_ = unix.Close(fd)
		} else {
			pause(retryPause, arrived)
		}
	}
}

// reopen opens a FIFO again, even if its path is gone or names another.
func reopen(f *os.File, flags int) (int, error) {
	for {
		fd, err := unix.Open("/proc/self/fd/"+strconv.Itoa(descriptor(f)), flags|unix.O_CLOEXEC, 0)
		if !errors.Is(err, unix.EINTR) {
			return fd, err
		}
	}
}
