package stdio

import (
	"errors"
	"io"
	"os"
	"testing"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
)

// A reader that has found its pipe empty may get no CPU until the process has
// written its last output, exited and been sealed.
func TestSealKeepsOutputThatArrivesJustAfterAPoll(t *testing.T) {
	r, w, err := os.Pipe()
	require.NoError(t, err)
	defer r.Close()
	defer w.Close()
	s := &source{file: r}

	realPoll := pollSource
	defer func() { pollSource = realPoll }()
	pollSource = func(fd int, events int16) int16 {
		ready := realPoll(fd, events)
		if !s.sealed.Load() {
			_, err := w.WriteString("last words")
			require.NoError(t, err)
			s.seal()
		}
		return ready
	}

	var got []byte
	for err == nil || errors.Is(err, errWoken) {
		var buf [64]byte
		var n int
		n, err = s.take(func(fd, _ int) (int, error) { return unix.Read(fd, buf[:]) })
		got = append(got, buf[:n]...)
	}
	require.ErrorIs(t, err, io.EOF)
	require.Equal(t, "last words", string(got))
}
