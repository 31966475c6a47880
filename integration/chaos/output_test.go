package chaos

import (
	"bufio"
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"golang.org/x/sys/unix"

	"github.com/sandboxshim/sandboxshim/integration/internal/harness"
)

// readNumbered reads to the end, and notes the first line that is out of sequence.
func readNumbered(from io.Reader) (o output) {
	r := bufio.NewReader(from)
	for line := make([]byte, harness.LineSize); ; o.Lines++ {
		n, err := io.ReadFull(r, line)
		if errors.Is(err, io.EOF) {
			return o
		}
		if err != nil || !bytes.Equal(line, harness.Numbered(o.Lines, 1)) {
			o.Fault = fmt.Sprintf("line %d is %q (error %v)", o.Lines, line[:n], err)
			_, _ = io.Copy(io.Discard, r)
			return o
		}
	}
}

// A fifoReader is the test's end of a process's stdout.
type fifoReader struct {
	file *os.File
	// holder keeps the end of the output away until the shim has opened the FIFO for good.
	holder *os.File
	result chan output
}

func openReader(path string) (*fifoReader, error) {
	file, err := os.OpenFile(path, os.O_RDONLY|unix.O_NONBLOCK, 0)
	if err != nil {
		return nil, err
	}
	holder, err := os.OpenFile(path, os.O_WRONLY, 0)
	if err != nil {
		return nil, errors.Join(err, file.Close())
	}
	r := &fifoReader{file, holder, make(chan output, 1)}
	go func() { r.result <- readNumbered(file) }()
	return r, nil
}

func (r *fifoReader) finish(ctx context.Context) (output, error) {
	defer r.file.Close()
	_ = r.holder.Close()
	select {
	case o := <-r.result:
		return o, nil
	case <-ctx.Done():
		return output{}, fmt.Errorf("the output has no end: %w", context.Cause(ctx))
	}
}

func TestReaderFindsGapsAndRepeats(t *testing.T) {
	lines := func(from, n int) string { return string(harness.Numbered(from, n)) }
	assert.Equal(t, output{Lines: 5}, readNumbered(strings.NewReader(lines(0, 5))))
	for name, text := range map[string]string{
		"gap":    lines(0, 2) + lines(3, 2),
		"repeat": lines(0, 2) + lines(1, 4),
		"torn":   lines(0, 3)[:40],
	} {
		assert.Contains(t, readNumbered(strings.NewReader(text)).Fault, "line 2 ", name)
	}
}
