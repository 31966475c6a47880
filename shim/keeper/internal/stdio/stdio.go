// Package stdio connects a process to its client's FIFOs, log file or logger.
// The keeper does this itself, so no fault of the server touches a stream.
//
// A container can block any read, write, ioctl or close of its pipes for as long as
// it likes, by sitting in a splice that holds the pipe's lock. A client can do the
// same to a FIFO, and a frozen disk to a file. So each stream has a goroutine of its
// own, and only the methods that say so may be called under a shared lock.
package stdio

import (
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"

	"github.com/sandboxshim/sandboxshim/internal/protocol/wire"
	"github.com/sandboxshim/sandboxshim/internal/sys/unixsock"
	"github.com/sandboxshim/sandboxshim/shim/keeper/internal/child"
	"github.com/sandboxshim/sandboxshim/shim/keeper/internal/limits"
)

// Set is the three streams of one process.
type Set struct {
	spec wire.Stdio
	// Files are for the runtime to inherit. They are all nil with a terminal.
	Files [3]*os.File

	console      *os.File // the listener, until the master has arrived
	terminal     *source
	stdin        *source
	stdinHolder  *os.File // keeps the FIFO open between clients
	toProcess    *os.File // the pipe that stdin is copied to
	fromTerminal *os.File // the pipe that the terminal is copied to
	outputs      []output
	logger       *logger
	owned        []*os.File // everything above, for Close

	started             bool
	released            chan struct{} // closed by Drain
	exited              chan struct{} // closed by SaveUnread
	drainOnce           sync.Once
	sealTimer           *time.Timer
	progress            progress
	copyingTerminal     atomic.Bool
	moving, supervising sync.WaitGroup
}

// output is a pipe from the process, and where its content goes.
type output struct {
	source      *source
	destination *os.File
	fifo        *fifoOutput   // nil if the destination is a file
	delivered   chan struct{} // closed when the destination is
}

// Open prepares the streams, and starts the logger in dir. Follow it with Start or Close.
func Open(spec wire.Stdio, dir string, reaper *child.Reaper, cancel <-chan struct{}) (*Set, error) {
	s := &Set{spec: spec, released: make(chan struct{}), exited: make(chan struct{})}
	if spec.Logger.Path != "" {
		s.logger = &logger{spec: spec.Logger, dir: dir, reaper: reaper, wanted: make(chan struct{}, 1)}
	}
	err := s.open()
	if err == nil && s.logger != nil {
		err = s.logger.start(cancel)
	}
	if err != nil {
		s.Close()
		return nil, err
	}
	return s, nil
}

func (s *Set) open() (err error) {
	if s.spec.Stdin != "" {
		if err := s.openStdin(); err != nil {
			return fmt.Errorf("stdin: %w", err)
		}
	}
	if s.spec.ConsoleSocket != "" {
		if s.console, err = s.own(unixsock.Listen(s.spec.ConsoleSocket)); err != nil {
			return fmt.Errorf("console socket: %w", err)
		}
		if s.fromTerminal, err = s.openOutput(0, s.spec.Stdout); err != nil {
			return fmt.Errorf("stdout: %w", err)
		}
		return nil
	}

	if s.stdin == nil {
		s.Files[0], err = s.own(os.Open(os.DevNull))
	} else if s.Files[0], s.toProcess, err = s.pipe(); err == nil {
		err = s.Files[0].Chown(int(s.spec.UID), int(s.spec.GID))
	}
	if err != nil {
		return fmt.Errorf("stdin: %w", err)
	}
	if s.Files[1], err = s.openOutput(0, s.spec.Stdout); err != nil {
		return fmt.Errorf("stdout: %w", err)
	}
	if s.Files[2], err = s.openOutput(1, s.spec.Stderr); err != nil {
		return fmt.Errorf("stderr: %w", err)
	}
	return nil
}

func (s *Set) own(f *os.File, err error) (*os.File, error) {
	if err == nil {
		s.owned = append(s.owned, f)
	}
	return f, err
}

func (s *Set) pipe() (r, w *os.File, err error) {
	if r, w, err = os.Pipe(); err == nil {
		s.owned = append(s.owned, r, w)
	}
	return r, w, err
}

func (s *Set) openStdin() error {
	reader, err := s.own(os.OpenFile(s.spec.Stdin, os.O_RDONLY|unix.O_NONBLOCK, 0))
	if err != nil {
		return err
	}
	s.stdin = &source{file: reader}
	s.stdinHolder, err = s.own(os.OpenFile(s.spec.Stdin, os.O_WRONLY|unix.O_NONBLOCK, 0))
	return err
}

// openOutput returns the file that the process writes a stream to.
func (s *Set) openOutput(stream int, path string) (*os.File, error) {
	if path == "" {
		return s.own(os.OpenFile(os.DevNull, os.O_WRONLY, 0))
	}
	destination, isFIFO, err := openOutput(path)
	if _, err := s.own(destination, err); err != nil {
		return nil, err
	}
	r, w, err := s.pipe()
	if err != nil {
		return nil, err
	}
	out := output{source: &source{file: r}, destination: destination, delivered: make(chan struct{})}
	if isFIFO {
		out.fifo = &fifoOutput{source: out.source, fifo: destination, released: s.released, progress: &s.progress}
		out.fifo.spool.dir, out.fifo.spool.limit = s.spec.SpoolDir, s.spec.SpoolLimit
		out.fifo.spool.quota = quota{lockFile: s.spec.SpoolLockFile, total: s.spec.SpoolTotal, minFree: s.spec.SpoolMinFree}
		if s.logger == nil {
			out.fifo.exited, out.fifo.savePath = s.exited, filepath.Join(s.spec.SpoolDir, [...]string{wire.UnreadStdout, wire.UnreadStderr}[stream])
		} else {
			out.fifo.wantReader, s.logger.outputs = s.logger.requestRestart, append(s.logger.outputs, out.fifo)
			if s.logger.paths[stream], err = s.own(os.OpenFile(path, unix.O_PATH, 0)); err != nil {
				return nil, err
			}
		}
	}
	s.outputs = append(s.outputs, out)
	// The process may open /dev/stdout again, as its own user.
	return w, w.Chown(int(s.spec.UID), int(s.spec.GID))
}

// Start sets the streams moving, after the runtime has created the process.
func (s *Set) Start() error {
	if s.console != nil {
		master, err := s.own(receiveMaster(s.console))
		s.closeConsoleSocket()
		if err != nil {
			return fmt.Errorf("receive the terminal: %w", err)
		}
		s.terminal, s.toProcess = &source{file: master}, master
		s.copyingTerminal.Store(true)
		go func() {
			defer s.copyingTerminal.Store(false)
			s.terminal.copyTo(s.fromTerminal)
			_ = errors.Join(s.fromTerminal.Close(), master.Close())
		}()
	}
	s.started = true
	s.moving.Go(s.closeProcessEnds)
	if s.stdin != nil {
		go s.moveStdin()
	}
	for _, out := range s.outputs {
		s.moving.Go(func() { s.moveOutput(out) })
	}
	if s.logger != nil {
		s.supervising.Go(func() { s.logger.supervise(s.released) })
	}
	return nil
}

// closeProcessEnds closes what the process has inherited, but for the read end of
// its stdin. If the process closes that while its client is still writing, the
// client must block as under the runc shim: nerdctl would pass a SIGPIPE on.
func (s *Set) closeProcessEnds() {
	_, _ = s.Files[1].Close(), s.Files[2].Close()
	if s.stdin == nil {
		_ = s.Files[0].Close()
	}
}

func (s *Set) moveStdin() {
	s.stdin.copyTo(s.toProcess)
	_ = s.stdin.file.Close()
	if s.terminal != nil {
		// A terminal's input ends only by a hang-up, which follows the end of its output.
		s.terminal.seal()
	} else {
		_ = errors.Join(s.toProcess.Close(), s.Files[0].Close())
	}
}

func (s *Set) moveOutput(out output) {
	if out.fifo != nil {
		out.fifo.run()
	} else {
		out.source.copyTo(retryingWriter{out.destination, s.released, &s.progress})
	}
	_ = out.destination.Close()
	close(out.delivered)
	if out.fifo == nil || !out.fifo.sourceEnded {
		// The reader has left early, but the process's children still get their time before SIGPIPE.
		out.source.copyTo(io.Discard)
	}
	_ = out.source.file.Close()
}

func (s *Set) closeConsoleSocket() {
	if s.console != nil && s.console.Close() == nil {
		_ = os.Remove(s.spec.ConsoleSocket)
	}
}

// CloseStdin lets the process's input end when the client closes its end.
func (s *Set) CloseStdin() { _ = s.stdinHolder.Close() }

// Seal ends the output after what has been written so far. It never blocks.
func (s *Set) Seal() {
	if s.terminal != nil {
		s.terminal.seal()
		return
	}
	for _, out := range s.outputs {
		out.source.seal()
	}
}

// Drain delivers the rest of the output to the readers that are still reading, and
// ends the logger. Children of the process may go on writing for limits.Drain. It
// returns even if a stream is blocked in the kernel.
func (s *Set) Drain() {
	s.drainOnce.Do(func() {
		close(s.released)
		// A terminal reports no end of its own, and its process is dead or about to be.
		if s.terminal != nil {
			s.terminal.seal()
		}
		s.sealTimer = time.AfterFunc(limits.Drain, s.Seal)
		for _, out := range s.outputs {
			if out.fifo != nil {
				out.source.wake()
				out.fifo.limitStall()
			}
		}
		s.progress.note()
		for _, out := range s.outputs {
			s.awaitDelivery(out)
		}
		s.closeConsoleSocket()
		if s.logger != nil {
			s.supervising.Wait()
			s.logger.stop()
		}
	})
}

func (s *Set) awaitDelivery(out output) {
	if !s.started {
		_ = out.destination.Close()
		return
	}
	stall := limits.Drain + limits.Grace
	if s.logger != nil {
		// The logger gets SIGTERM next, and its streams go on while it finishes.
		stall = limits.IdleReader
	}
	for {
		left := stall - s.progress.age()
		if left <= 0 || !pause(left, out.delivered) {
			return
		}
	}
}

// Close drains the streams and frees everything. It waits for as long as one is blocked.
func (s *Set) Close() {
	s.Drain()
	s.moving.Wait()
	s.sealTimer.Stop()
	for _, f := range s.owned {
		_ = f.Close()
	}
}
