package wire

import (
	"bufio"
	"encoding/binary"
	"errors"
	"io"
)

const (
	headerSize = 9
	// MaxBody is the largest body that every version can read. It leaves
	// room for the largest ttrpc message, 4 MiB, with the state that it changes.
	MaxBody = 16 << 20
	// BufferSize holds all the usual frames, of this protocol and of ttrpc.
	BufferSize = 4096
)

// ErrOversized reports a frame above the limit. The stream cannot be read past it.
var ErrOversized = errors.New("oversized frame")

// Message is anything that a frame can carry.
type Message interface {
	composite
	kind() uint8
}

// Frame is a message with its sequence number.
type Frame struct {
	Sequence uint32
	// Message is nil if it is of a kind that this version does not know.
	Message Message
}

// Append appends the frame's encoding to b.
func (f Frame) Append(b []byte) []byte {
	start := len(b)
	b = binary.BigEndian.AppendUint32(b, 0)
	b = binary.BigEndian.AppendUint32(b, f.Sequence)
	b = append(b, f.Message.kind())
	b = appendFields(b, f.Message)
	binary.BigEndian.PutUint32(b[start:], uint32(len(b)-start-headerSize))
	return b
}

// ReadFrame reads the next frame from r.
func ReadFrame(r *bufio.Reader) (Frame, error) { return readFrame(r, MaxBody, newMessage) }

func readFrame(r *bufio.Reader, limit uint32, message func(kind uint8) Message) (Frame, error) {
	header, err := Take(r, headerSize)
	if err != nil {
		return Frame{}, err
	}
	size := binary.BigEndian.Uint32(header)
	if size > limit {
		return Frame{}, ErrOversized
	}
	f := Frame{Sequence: binary.BigEndian.Uint32(header[4:]), Message: message(header[8])}
	body, err := Take(r, int(size))
	if err == nil && f.Message != nil {
		err = parseFields(body, f.Message)
	}
	return f, err
}

// Take consumes n bytes of r. They are valid until r is read again.
func Take(r *bufio.Reader, n int) ([]byte, error) {
	if n > r.Size() {
		b := make([]byte, n)
		_, err := io.ReadFull(r, b)
		return b, err
	}
	b, err := r.Peek(n)
	if err == nil {
		_, err = r.Discard(n)
	}
	return b, err
}

// The kinds of messages. A number is never changed or used again.
const (
	kindHello         = 1
	kindRecord        = 2
	kindExited        = 3
	kindCall          = 4
	kindSynced        = 5
	kindAbandon       = 6
	kindResult        = 7
	kindPing          = 8
	kindTerminating   = 9
	kindWelcome       = 10
	kindPong          = 11
	kindCommit        = 12
	kindRun           = 13
	kindLaunch        = 14
	kindInterrupt     = 15
	kindSignal        = 16
	kindSample        = 17
	kindResize        = 18
	kindCloseStdin    = 19
	kindSeal          = 20
	kindRelease       = 21
	kindMeasure       = 22
	kindControl       = 23
	kindFlush         = 24
	kindShuttingDown  = 25
	kindRelisten      = 26
	kindCountUnread   = 27
	kindAwaitOutput   = 28
	kindCheckShutdown = 29
)

func newMessage(kind uint8) Message {
	switch kind {
	case kindHello:
		return new(Hello)
	case kindRecord:
		return new(Record)
	case kindExited:
		return new(Exited)
	case kindCall:
		return new(Call)
	case kindSynced:
		return new(Synced)
	case kindAbandon:
		return new(Abandon)
	case kindResult:
		return new(Result)
	case kindPing:
		return new(Ping)
	case kindTerminating:
		return new(Terminating)
	case kindWelcome:
		return new(Welcome)
	case kindPong:
		return new(Pong)
	case kindCommit:
		return new(Commit)
	case kindRun:
		return new(Run)
	case kindLaunch:
		return new(Launch)
	case kindInterrupt:
		return new(Interrupt)
	case kindSignal:
		return new(Signal)
	case kindSample:
		return new(Sample)
	case kindResize:
		return new(Resize)
	case kindCloseStdin:
		return new(CloseStdin)
	case kindSeal:
		return new(Seal)
	case kindRelease:
		return new(Release)
	case kindMeasure:
		return new(Measure)
	case kindControl:
		return new(Control)
	case kindFlush:
		return new(Flush)
	case kindShuttingDown:
		return new(ShuttingDown)
	case kindRelisten:
		return new(Relisten)
	case kindCountUnread:
		return new(CountUnread)
	case kindAwaitOutput:
		return new(AwaitOutput)
	case kindCheckShutdown:
		return new(CheckShutdown)
	default:
		return nil
	}
}
