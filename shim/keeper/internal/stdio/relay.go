package stdio

import (
	"os"

	"golang.org/x/sys/unix"
)

const (
	// A stream that has carried bulkAfter bytes gets larger pipes, which wake its ends less often.
	bulkAfter    = 16 << 20
	bulkPipeSize = 256 << 10
	// atomicWrite is PIPE_BUF. A pipe takes all of a write up to this size, or none.
	atomicWrite = 4096
)

// relay is a private pipe between a process's pipe and the FIFO or spool.
//
// A splice locks both of its ends, and a container can hold its own pipe's lock
// for ever. A direct splice would then keep the FIFO locked too, and its reader,
// which may be containerd, would sleep in the kernel beyond the reach of SIGKILL.
//
// The pipe exists only while it holds something, until the stream is a bulk one.
type relay struct {
	ends    [2]int
	isOpen  bool
	size    int // bytes in the pipe
	carried int // bytes so far, counted up to bulkAfter
}

// fill moves up to limit bytes from source into the empty relay.
func (r *relay) fill(source, limit int) (int, error) {
	if !r.isOpen {
		if err := unix.Pipe2(r.ends[:], unix.O_NONBLOCK|unix.O_CLOEXEC); err != nil {
			return 0, os.NewSyscallError("pipe", err)
		}
		r.isOpen = true
	}
	defer r.closeIfUnused()
	n, err := splice(source, r.ends[1], nil, limit)
	if r.size = n; !r.isBulk() {
		r.carried += n
	}
	return n, err
}

// drain lets move take bytes out of the relay.
func (r *relay) drain(move func(pipe, limit int) (int, error)) error {
	n, err := move(r.ends[0], r.size)
	r.size -= n
	r.closeIfUnused()
	return err
}

// moveTo moves bytes to a FIFO, for drain.
//
// A splice takes one of the FIFO's 16 slots however little it moves, so 16 lines
// would fill it. Small amounts are copied instead, and share a slot.
func (r *relay) moveTo(fifo int) (n int, err error) {
	if r.size > atomicWrite {
		return splice(r.ends[0], fifo, nil, r.size)
	}
	buf := buffers.Get().(*buffer)
	defer buffers.Put(buf)
	for n < r.size && err == nil { // a read stops short if the process writes in packet mode
		var more int
		more, err = unix.Read(r.ends[0], buf[n:r.size])
		n += max(more, 0)
	}
	if err == nil {
		_, err = unix.Write(fifo, buf[:n])
	}
	if err != nil {
		putBack, _ := unix.Write(r.ends[1], buf[:n])
		n -= max(putBack, 0)
	}
	return n, err
}

func (r *relay) isBulk() bool { return r.carried >= bulkAfter }

func (r *relay) closeIfUnused() {
	if r.size == 0 && !r.isBulk() {
		r.close()
	}
}

func (r *relay) close() {
	if r.isOpen {
		_, _ = unix.Close(r.ends[0]), unix.Close(r.ends[1])
	}
	r.isOpen, r.size = false, 0
}

// splice moves bytes out of a pipe without waiting for either end. The offset is for a file.
func splice(pipe, to int, offset *int64, limit int) (int, error) {
	n, err := unix.Splice(pipe, nil, to, offset, limit, unix.SPLICE_F_NONBLOCK)
	return max(int(n), 0), err
}
