package stdio

import (
	"bytes"
	"errors"
	"io"
	"os"
	"path/filepath"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sandboxshim/sandboxshim/internal/protocol/wire"
)

func (s *stream) savePath() string { return filepath.Join(s.spec.SpoolDir, wire.UnreadStdout) }

func (s *stream) exitAfterWriting(t *testing.T, output []byte) {
	t.Helper()
	_, err := s.process.Write(output)
	require.NoError(t, errors.Join(err, s.process.Close()))
	s.SaveUnread()
}

func (s *stream) awaitSaved(t *testing.T, want []byte) {
	t.Helper()
	require.Eventually(t, func() bool {
		saved, _ := os.ReadFile(s.savePath())
		return bytes.Equal(want, saved)
	}, time.Minute, time.Millisecond)
}

// The output is in the FIFO, the spool, the relay and the process's pipe in turn.
func TestSavedOutputIsWhatNoReaderHasTaken(t *testing.T) {
	const limit, step = 300_000, 110_000
	rest := noise(limit + 10_000)
	s := newStream(t, limit)
	s.exitAfterWriting(t, rest)
	for len(rest) > step {
		s.awaitSaved(t, rest)
		r, got := s.reader(t), make([]byte, step)
		_, err := io.ReadFull(r, got)
		require.NoError(t, errors.Join(err, r.Close()))
		require.True(t, bytes.Equal(rest[:step], got))
		rest = rest[step:]
	}
	s.awaitSaved(t, rest)
	got, err := io.ReadAll(s.reader(t))
	require.NoError(t, err)
	assert.True(t, bytes.Equal(rest, got))
	assert.NoFileExists(t, s.savePath())
}

func TestSavedOutputOutlastsTheStreams(t *testing.T) {
	want := noise(100_000)
	s := newStream(t, 1<<20)
	s.exitAfterWriting(t, want)
	s.awaitSaved(t, want)
	s.release()
	s.awaitSaved(t, want)
}
