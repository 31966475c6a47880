// Package stdio connects a process to its client's FIFOs, log file or logger.
// The keeper does this itself, so no fault of the server touches a stream.
package stdio

import (
	"errors"
	"fmt"
	"os"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"

	"github.com/sandboxshim/sandboxshim/internal/unixsock"
	"github.com/sandboxshim/sandboxshim/internal/wire"
	"github.com/sandboxshim/sandboxshim/shim/keeper/internal/child"
)

// stragglerGrace is how long the children of a released process may go on writing.
const stragglerGrace = time.Second

// Set is the three streams of one process.
type Set struct {
	spec wire.Stdio
	// Files are for the runtime to inherit. They are all nil with a terminal.
	Files [3]*os.File

	console          *os.File // the listener, until the master has arrived
	terminal         *source
	stdin            *source
	stdinHolder      *os.File // keeps the FIFO open between clients
	toProcess        *os.File // the pipe that stdin is copied to
	fromTerminal     *os.File // the pipe that the terminal is copied to
	outputs          []output
	fifos            []*fifoOutput
	logger           *logger
	owned            []*os.File // everything above, for Close
	released         chan struct{}
	moving, loggerUp sync.WaitGroup
	copying          atomic.Int32 // loops that may have output in a buffer
}

// output is a pipe from the process, and the loop that empties it.
type output struct {
	source      *source
	destination *os.File
	run         func()
}

// Open prepares the streams and starts the logger. Follow it with Start or Close.
func Open(spec wire.Stdio, reaper *child.Reaper, cancel <-chan struct{}) (*Set, error) {
	s := &Set{spec: spec, released: make(chan struct{})}
	if spec.Logger.Path != "" {
		s.logger = &logger{spec: spec.Logger, reaper: reaper, wanted: make(chan struct{}, 1)}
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
	out := output{source: &source{file: r}, destination: destination}
	if isFIFO {
		fifo := &fifoOutput{source: out.source, fifo: destination, released: s.released}
		fifo.spool.dir, fifo.spool.limit = s.spec.SpoolDir, s.spec.SpoolLimit
		if s.logger != nil {
			fifo.summon, s.logger.outputs = s.logger.summon, append(s.logger.outputs, fifo)
			if s.logger.paths[stream], err = s.own(os.OpenFile(path, unix.O_PATH, 0)); err != nil {
				return nil, err
			}
		}
		out.run = fifo.run
		s.fifos = append(s.fifos, fifo)
	} else {
		s.copying.Add(1)
		out.run = func() {
			defer s.copying.Add(-1)
			out.source.copyTo(patientWriter{destination, s.released})
		}
	}
	s.outputs = append(s.outputs, out)
	// The process may open /dev/stdout again, as its own user.
	return w, w.Chown(int(s.spec.UID), int(s.spec.GID))
}

// Start sets the streams moving, after the runtime has created the process.
func (s *Set) Start() error {
	for _, f := range s.Files {
		_ = f.Close()
	}
	if s.console != nil {
		master, err := s.own(receiveMaster(s.console))
		s.closeConsoleSocket()
		if err != nil {
			return fmt.Errorf("receive the terminal: %w", err)
		}
		s.terminal, s.toProcess = &source{file: master}, master
		s.copying.Add(1)
		go func() {
			defer s.copying.Add(-1)
			s.terminal.copyTo(s.fromTerminal)
			_ = errors.Join(s.fromTerminal.Close(), master.Close())
		}()
	}
	if s.stdin != nil {
		go s.moveStdin()
	}
	for _, out := range s.outputs {
		s.moving.Go(func() {
			out.run()
			_ = errors.Join(out.source.file.Close(), out.destination.Close())
		})
	}
	if s.logger != nil {
		s.loggerUp.Go(func() { s.logger.supervise(s.released) })
	}
	return nil
}

func (s *Set) moveStdin() {
	s.stdin.copyTo(s.toProcess)
	_ = s.stdin.file.Close()
	if s.terminal != nil {
		// A terminal has no end of input but to hang up, which follows the seal.
		s.terminal.seal()
	} else {
		_ = s.toProcess.Close()
	}
}

func (s *Set) closeConsoleSocket() {
	if s.console != nil && s.console.Close() == nil {
		_ = os.Remove(s.spec.ConsoleSocket)
	}
}

// CloseStdin lets the process's input end when the client closes its end.
func (s *Set) CloseStdin() { _ = s.stdinHolder.Close() }

// Seal ends the output after what has been written so far.
func (s *Set) Seal() {
	if s.terminal != nil {
		s.terminal.seal()
		return
	}
	for _, out := range s.outputs {
		out.source.seal()
	}
}

// Close delivers the rest of the output to readers that are still reading,
// ends the logger and frees everything. Call it once.
func (s *Set) Close() {
	close(s.released)
	for _, fifo := range s.fifos {
		fifo.source.wake()
		fifo.wake()
	}
	seal := time.AfterFunc(stragglerGrace, s.Seal)
	s.moving.Wait()
	seal.Stop()
	s.loggerUp.Wait()

	s.closeConsoleSocket()
	for _, f := range s.owned {
		_ = f.Close()
	}
	if s.logger != nil {
		s.logger.stop()
	}
}
