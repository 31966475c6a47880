package stdio

import (
	"errors"
	"io"
	"os"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"

	"github.com/sandboxshim/sandboxshim/shim/keeper/internal/limits"
	"github.com/sandboxshim/sandboxshim/shim/keeper/internal/stderr"
)

var (
	errFull    = errors.New("the FIFO is full")
	errStalled = errors.New("the reader has stalled")
)

// fifoOutput moves a process's output to a FIFO, or to a spool while the FIFO
// has no reader. The oldest bytes are in the FIFO, the next in the spool, then
// the relay, and the newest in the source.
//
// It holds only the FIFO's write end. That keeps what is in the FIFO when a
// reader dies, and lets the reader's absence show as EPIPE.
type fifoOutput struct {
	source   *source
	relay    relay
	spool    spool
	fifo     *os.File
	released <-chan struct{}
	progress *progress
	// wantReader, if set, is called when there is output and no reader.
	wantReader func()

	// Once exited is closed, output that has no reader is also kept in the file savePath.
	exited   <-chan struct{}
	savePath string
	saved    int64 // the size of that file

	sourceEnded bool
	// relayed is the relay's size, for other goroutines.
	relayed atomic.Int64
	// allowance, if set, is the time that the present reader has for getting to the end.
	allowance atomic.Pointer[allowance]
	// tooSlow says that the reader would exceed that.
	tooSlow bool
}

// An allowance lets the newest bytes of a spool be dropped, if its reader cannot get them in time.
type allowance struct {
	from, until time.Time
	droppable   int64
}

// neverDropped is more than the runc shim holds in its pipe and buffer. It delivers those bytes however slow the reader is.
const neverDropped = 256 << 10

// run returns when a reader has all the output. Once the process is released, it
// also returns when the reader is gone or has stalled.
func (o *fifoOutput) run() {
	defer o.spool.discard()
	defer o.relay.close()
	for {
		var err error
		switch {
		case o.mustDropSpool():
			stderr.Printf("dropped over %d bytes for %s, whose reader was too slow for a container that it had stopped", o.spool.size.Load(), o.fifo.Name())
			return
		case !o.spool.empty():
			err = o.spool.drain(descriptor(o.fifo))
		case o.relay.size > 0:
			err = o.relayToFIFO()
		case !o.sourceEnded:
			err = o.fillRelay()
		default:
			if err = o.awaitEmpty(); err == nil {
				o.removeSaved()
				return
			}
		}
		if errors.Is(err, errFull) {
			began := time.Now()
			err = o.awaitRoom()
			o.tooSlow = o.tooSlow || err == nil && o.readerIsTooSlow(began)
		}
		switch {
		case err == nil:
			o.progress.note()
		case closed(o.released):
			return
		case errors.Is(err, unix.EPIPE):
			o.spoolUntilReader()
			o.allowance.Store(nil) // A new reader is not held to the time of the one before.
			o.tooSlow = false
		default:
			pause(limits.StreamRetry, o.released)
		}
	}
}

// readerIsTooSlow reports whether another pause, as long as the one that has just ended, would exceed the
// allowance of the spool's reader. dockerd takes a megabyte at a time, so its pauses are long if its log driver is slow.
func (o *fifoOutput) readerIsTooSlow(pausedAt time.Time) bool {
	allowed := o.allowance.Load()
	if allowed == nil || o.spool.empty() || !hasReader(o.fifo) {
		return false
	}
	return time.Until(allowed.until) < min(time.Since(pausedAt), time.Since(allowed.from))
}

func (o *fifoOutput) mustDropSpool() bool {
	allowed := o.allowance.Load()
	return o.tooSlow && allowed != nil && !o.spool.empty() && o.spool.size.Load() <= allowed.droppable
}

// limitStall bounds the current or next wait for room in the FIFO.
func (o *fifoOutput) limitStall() { _ = o.fifo.SetWriteDeadline(time.Now().Add(limits.Drain)) }

// fillRelay waits for output, and returns early if the source is woken.
func (o *fifoOutput) fillRelay() error {
	wasBulk := o.relay.isBulk()
	_, err := o.source.take(o.relay.fill)
	o.relayed.Store(int64(o.relay.size))
	if o.relay.isBulk() && !wasBulk {
		for _, pipe := range []int{descriptor(o.source.file), o.relay.ends[0], descriptor(o.fifo)} {
			// This fails at the user's limit for pipes, and the stream goes on as it was.
			_, _ = unix.FcntlInt(uintptr(pipe), unix.F_SETPIPE_SZ, bulkPipeSize)
		}
	}
	o.sourceEnded = errors.Is(err, io.EOF)
	if o.sourceEnded || errors.Is(err, errWoken) {
		return nil
	}
	return err
}

func (o *fifoOutput) relayToFIFO() error {
	defer o.noteRelayed()
	err := o.relay.moveToFIFO(descriptor(o.fifo))
	if errors.Is(err, unix.EAGAIN) {
		return errFull
	}
	return err
}

func (o *fifoOutput) noteRelayed() {
	o.relayed.Store(int64(o.relay.size))
	o.source.inTransit.Store(o.relay.size > 0)
}

// awaitRoom waits until the FIFO can be written or has lost its reader.
func (o *fifoOutput) awaitRoom() error {
	if closed(o.released) {
		o.limitStall()
	}
	raw, err := o.fifo.SyscallConn()
	if err != nil {
		return err
	}
	return raw.Write(func(fd uintptr) bool { return poll(int(fd), unix.POLLOUT) != 0 })
}

// awaitEmpty waits until a reader has all the output, so that closing the FIFO
// tells it of the end and loses nothing. Once the process is released, an idle
// reader is not waited for: the kernel keeps the rest for as long as it is attached.
func (o *fifoOutput) awaitEmpty() error {
	before, changed := 0, time.Now()
	intervals := limits.IdleChecks()
	for {
		left := unread(o.fifo)
		switch {
		case !hasReader(o.fifo):
			return unix.EPIPE
		case left == 0:
			return nil
		case !closed(o.released):
			pause(intervals.Next(), o.released)
			changed = time.Now()
			continue
		case left != before:
			before, changed = left, time.Now()
			o.progress.note()
		case time.Since(changed) > limits.IdleReader:
			return errStalled
		}
		time.Sleep(min(intervals.Next(), limits.Checks().Longest()))
	}
}

// spoolUntilReader returns when the FIFO may have a reader, or the process is released.
func (o *fifoOutput) spoolUntilReader() {
	arrived := make(chan struct{})
	stop := watchForReader(o.fifo, sync.OnceFunc(func() {
		close(arrived)
		o.source.wake()
	}))
	defer stop()

	for !closed(arrived) && !closed(o.released) {
		if o.wantReader != nil && o.hasBacklog() {
			o.wantReader()
		}
		var retry <-chan time.Time
		if o.relay.size > 0 && !o.spool.full() || o.relay.size == 0 && !o.sourceEnded {
			if o.stepTowardsSpool() == nil {
				continue
			}
			retry = time.After(limits.StreamRetry)
		}
		exited := o.exited
		if closed(exited) {
			o.saveUnread()
			exited = nil
		}
		select {
		case <-exited:
		case <-arrived:
		case <-o.released:
		case <-retry:
		}
	}
}

func (o *fifoOutput) stepTowardsSpool() error {
	if o.relay.size == 0 {
		return o.fillRelay()
	}
	defer o.noteRelayed()
	return o.relay.moveToSpool(&o.spool)
}

// canGetReader reports false once the FIFO has been removed, since clients open it
// by its path. A logger needs no path: the keeper opens the FIFO for it.
func (o *fifoOutput) canGetReader() bool {
	var stat unix.Stat_t
	return o.wantReader != nil || unix.Fstat(descriptor(o.fifo), &stat) != nil || stat.Nlink > 0
}

// hasBacklog reports whether any output has yet to be read. It looks in the order
// of the flow, so that no byte slips past.
func (o *fifoOutput) hasBacklog() bool {
	return o.source.hasBacklog() || !o.spool.empty() || unread(o.fifo) > 0
}
