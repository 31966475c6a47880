package wire

import (
	"bufio"
	"errors"
	"io"
	"math"
	"os"
	"syscall"
	"unsafe"

	"golang.org/x/sys/unix"
)

// quietReads is how many reads in a row may find input before one tells the Go scheduler.
const quietReads = 16

// quietly reads or writes a non-blocking socket without telling the Go scheduler.
//
// An ordinary system call wakes the scheduler's monitor thread, in case the call blocks.
// That triples the context switches of a keeper that only passes a message on.
func quietly(trap uintptr, fd int, b []byte) (int, error) {
	n, _, errno := unix.RawSyscall(trap, uintptr(fd), uintptr(unsafe.Pointer(unsafe.SliceData(b))), uintptr(len(b)))
	if errno != 0 {
		return 0, errno
	}
	return int(n), nil
}

// NewReader returns a reader of a non-blocking socket.
func NewReader(socket *os.File) *bufio.Reader {
	r := &socketReader{}
	r.socket, _ = socket.SyscallConn() // it fails only for nil
	r.try = r.tryRead
	return bufio.NewReaderSize(r, BufferSize)
}

// socketReader keeps the arguments and results of a read, since a closure would be allocated for each.
type socketReader struct {
	socket syscall.RawConn
	try    func(fd uintptr) bool
	inARow int // reads since the socket was last empty

	into []byte
	n    int
	err  error
}

func (r *socketReader) Read(b []byte) (int, error) {
	r.into = b
	err := r.socket.Read(r.try)
	r.into = nil
	switch {
	case err != nil:
		return 0, err
	case r.err != nil:
		return 0, r.err
	case r.n == 0:
		return 0, io.EOF
	}
	return r.n, nil
}

func (r *socketReader) tryRead(fd uintptr) bool {
	if r.inARow++; r.inARow <= quietReads {
		r.n, r.err = quietly(unix.SYS_READ, int(fd), r.into)
	} else {
		// Only the monitor can take the processor from a goroutine whose peer never pauses.
		r.n, r.err = unix.Read(int(fd), r.into)
	}
	if errors.Is(r.err, unix.EAGAIN) {
		r.inARow = 0
		return false
	}
	return true
}

// An OrderReader reads a server's frames for a keeper. It takes frames above MaxBody,
// because a server whose commit was refused would only send that again.
type OrderReader struct {
	r      *bufio.Reader
	commit Commit
}

// NewOrderReader returns an OrderReader of a non-blocking socket.
func NewOrderReader(socket *os.File) *OrderReader { return &OrderReader{r: NewReader(socket)} }

// Read reads the next frame. A Commit and its Response are valid until the next Read,
// so that the answer to a call leaves no garbage.
func (o *OrderReader) Read() (Frame, error) {
	o.commit = Commit{Response: Reusable(o.commit.Response)}
	return readFrame(o.r, math.MaxInt32, func(kind uint8) Message {
		if kind == kindCommit {
			return &o.commit
		}
		return newMessage(kind)
	})
}

// Reusable empties a buffer for its next use, or drops it if it is too large to keep.
func Reusable(b []byte) []byte {
	if cap(b) > 2*BufferSize {
		return nil
	}
	return b[:0]
}
