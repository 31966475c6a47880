package stdio

import (
	"bytes"
	"errors"
	"io"
	"math/rand/v2"
	"os"
	"path/filepath"
	"slices"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"
	"golang.org/x/sys/unix"
	"pgregory.net/rapid"

	"github.com/sandboxshim/sandboxshim/internal/protocol/wire"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

// stream is a Set whose process is the test.
type stream struct {
	*Set
	fifo    string
	process *os.File
	release func()
}

func newStream(t *testing.T, spoolLimit int64) *stream {
	t.Helper()
	dir := t.TempDir()
	s := &stream{fifo: filepath.Join(dir, "stdout")}
	require.NoError(t, unix.Mkfifo(s.fifo, 0o600))
	var err error
	s.Set, err = Open(wire.Stdio{Stdout: s.fifo, UID: uint32(os.Getuid()), GID: uint32(os.Getgid()), SpoolDir: dir, SpoolLimit: spoolLimit}, "", nil, nil)
	require.NoError(t, err)
	fd, err := unix.Dup(int(s.Files[1].Fd()))
	require.NoError(t, err)
	s.process = os.NewFile(uintptr(fd), "stdout")
	require.NoError(t, s.Start())
	s.release = sync.OnceFunc(s.Close)
	t.Cleanup(func() {
		_ = s.process.Close()
		s.release()
	})
	return s
}

func (s *stream) reader(t *testing.T) *os.File {
	t.Helper()
	f, err := os.Open(s.fifo)
	require.NoError(t, err)
	t.Cleanup(func() { _ = f.Close() })
	return f
}

func noise(size int) []byte {
	b := make([]byte, size)
	_, _ = rand.NewChaCha8([32]byte{}).Read(b)
	return b
}

func TestReadersComeAndGoWithoutGapOrRepeat(t *testing.T) {
	want := noise(8 << 20)
	s := newStream(t, 300_000)
	go func() {
		_, _ = s.process.Write(want)
		_ = s.process.Close()
	}()

	var got bytes.Buffer
	for sizes := rand.New(rand.NewPCG(1, 2)); ; {
		r := s.reader(t)
		_, err := io.CopyN(&got, r, sizes.Int64N(200_000))
		require.NoError(t, r.Close())
		if errors.Is(err, io.EOF) {
			break
		}
		require.NoError(t, err)
		if sizes.IntN(3) == 0 && got.Len() < len(want)/2 {
			require.Eventually(t, func() bool { return s.Spooled() > 0 }, time.Minute, time.Millisecond)
		}
	}
	assert.True(t, bytes.Equal(want, got.Bytes()), "got %d of %d bytes", got.Len(), len(want))
}

func TestSpoolStopsAtItsLimitAndOutlastsTheProcess(t *testing.T) {
	const limit = 1 << 20
	want := noise(limit + 10_000) // the rest fits into the pipe
	s := newStream(t, limit)
	_, err := s.process.Write(want)
	require.NoError(t, errors.Join(err, s.process.Close()))
	s.Seal()
	require.Eventually(t, func() bool { return s.Spooled() == limit }, time.Minute, time.Millisecond)

	got, err := io.ReadAll(s.reader(t))
	require.NoError(t, err)
	assert.True(t, bytes.Equal(want, got))
	assert.Zero(t, s.Spooled())
}

func TestLastOutputOutlastsAReaderThatDiesBeforeReadingIt(t *testing.T) {
	s := newStream(t, 1<<20)
	dying := s.reader(t)
	_, err := s.process.WriteString("last words")
	require.NoError(t, errors.Join(err, s.process.Close()))
	s.Flush(false, 50*time.Millisecond, time.Minute)
	inFIFO := func(expectReaders bool) int {
		exists, n := s.backlog(expectReaders)
		require.Equal(t, n > 0, exists)
		return n
	}
	require.Equal(t, len("last words"), inFIFO(false))
	require.NoError(t, dying.Close())
	assert.Zero(t, inFIFO(false), "nobody is reading")
	assert.Equal(t, len("last words"), inFIFO(true), "for the next reader")

	got, err := io.ReadAll(s.reader(t))
	require.NoError(t, err)
	assert.Equal(t, "last words", string(got))
}

func TestSpoolWrapsAround(t *testing.T) {
	const limit = 100_000
	s := newStream(t, limit)
	want := noise(2 * limit)
	go func() { _, _ = s.process.Write(want) }()
	require.Eventually(t, func() bool { return s.Spooled() == limit }, time.Minute, time.Millisecond)

	// A reader that takes a part moves the start of the ring.
	first := s.reader(t)
	require.Eventually(t, func() bool { return s.Spooled() < limit }, time.Minute, time.Millisecond)
	require.NoError(t, first.Close())
	require.Eventually(t, func() bool { return s.Spooled() == limit }, time.Minute, time.Millisecond)

	got := make([]byte, len(want))
	_, err := io.ReadFull(s.reader(t), got)
	require.NoError(t, err)
	assert.True(t, bytes.Equal(want, got))
}

func TestSealEndsOutputThatOthersHoldOpen(t *testing.T) {
	s := newStream(t, 0)
	r := s.reader(t)
	_, err := s.process.WriteString("last words")
	require.NoError(t, err)
	s.Seal()
	got, err := io.ReadAll(r)
	require.NoError(t, err)
	assert.Equal(t, "last words", string(got))
}

func TestCloseWithoutAReaderFreesEverything(t *testing.T) {
	s := newStream(t, 1<<20)
	_, err := s.process.Write(noise(500_000))
	require.NoError(t, err)
	s.Drain()
	assert.Zero(t, s.Spooled())
	_, err = s.process.Write(noise(500_000))
	require.NoError(t, err, "a child of the process may still write")
	s.Seal() // as limits.Drain would
	s.release()
	_, err = s.process.WriteString("more")
	assert.ErrorIs(t, err, unix.EPIPE)
}

func TestManyStreamsNoticeTheirReadersWithFewThreads(t *testing.T) {
	threads := func() int {
		entries, err := os.ReadDir("/proc/self/task")
		require.NoError(t, err)
		return len(entries)
	}
	before := threads()
	streams := make([]*stream, 20*maxBlockedOpens)
	for i := range streams {
		s := newStream(t, 1<<20)
		_, err := s.process.WriteString("early")
		require.NoError(t, errors.Join(err, s.process.Close()))
		require.Eventually(t, func() bool { return s.Spooled() > 0 }, time.Minute, time.Millisecond)
		streams[i] = s
	}
	assert.Less(t, threads()-before, len(streams)/4)

	for _, s := range slices.Backward(streams) {
		got, err := io.ReadAll(s.reader(t))
		require.NoError(t, err)
		require.Equal(t, "early", string(got))
	}
	assert.Eventually(t, func() bool {
		descriptors, _ := filepath.Glob("/proc/self/fd/*")
		return !slices.ContainsFunc(descriptors, func(path string) bool {
			target, _ := os.Readlink(path)
			return target == "anon_inode:inotify"
		})
	}, time.Minute, time.Millisecond, "the inotify instance is given back")
}

func TestSpoolIsAQueue(t *testing.T) {
	dir := t.TempDir()
	rapid.Check(t, func(t *rapid.T) {
		var in, out [2]int
		require.NoError(t, errors.Join(unix.Pipe2(in[:], unix.O_NONBLOCK), unix.Pipe2(out[:], unix.O_NONBLOCK)))
		s := &spool{dir: dir, limit: rapid.Int64Range(1, 100).Draw(t, "limit")}
		defer func() {
			s.discard()
			for _, fd := range append(in[:], out[:]...) {
				_ = unix.Close(fd)
			}
		}()

		var unspooled, model []byte
		t.Repeat(map[string]func(*rapid.T){
			"fill": func(t *rapid.T) {
				chunk := rapid.SliceOfN(rapid.Byte(), 1, 40).Draw(t, "chunk")
				if s.full() {
					t.Skip("full")
				}
				_, err := unix.Write(in[1], chunk)
				require.NoError(t, err)
				unspooled = append(unspooled, chunk...)
				n, err := s.fill(in[0], maxMove)
				require.NoError(t, err)
				require.Positive(t, n)
				model, unspooled = append(model, unspooled[:n]...), unspooled[n:]
			},
			"drain": func(t *rapid.T) {
				if s.empty() {
					t.Skip("empty")
				}
				require.NoError(t, s.drain(out[1]))
				got := make([]byte, 200)
				n, err := unix.Read(out[0], got)
				require.NoError(t, err)
				require.Equal(t, model[:n], got[:n])
				model = model[n:]
			},
			"": func(t *rapid.T) {
				require.EqualValues(t, len(model), s.size.Load())
				if info, err := s.file.Stat(); err == nil {
					require.LessOrEqual(t, info.Size(), s.limit)
				}
			},
		})
	})
}
