package stdio

import (
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"slices"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/sandboxshim/sandboxshim/internal/protocol/wire"
	"github.com/sandboxshim/sandboxshim/shim/keeper/internal/child"
	"github.com/sandboxshim/sandboxshim/shim/keeper/internal/limits"
	"github.com/sandboxshim/sandboxshim/shim/keeper/internal/stderr"
)

// logger is a program that reads a process's output FIFOs. If it quits, it is
// started again once there is output for it.
type logger struct {
	spec   wire.Logger
	dir    string
	reaper *child.Reaper
	// paths are O_PATH handles on stdout and stderr, which count as neither reader nor writer.
	paths   [2]*os.File
	outputs []*fifoOutput
	wanted  chan struct{}

	process *child.Child
}

// requestRestart asks supervise to start the program again, once it has quit.
func (l *logger) requestRestart() {
	select {
	case l.wanted <- struct{}{}:
	default:
	}
}

// start starts the program and waits until it is ready.
func (l *logger) start(cancel <-chan struct{}) error {
	ready, err := l.spawn(cancel)
	if err != nil {
		return fmt.Errorf("logging binary: %w", err)
	}
	defer ready.Close()

	outcome := make(chan error, 1)
	go func() {
		_, err := ready.Read(make([]byte, 1))
		outcome <- err
	}()
	select {
	case err = <-outcome:
	case <-cancel:
		err = errors.New("gave up waiting")
	}
	if err == nil || errors.Is(err, io.EOF) && !l.spec.MustSignal {
		return nil
	}
	_ = l.process.KillGroup()
	return fmt.Errorf("logging binary %s did not call ready: %w", l.spec.Path, err)
}

func (l *logger) spawn(cancel <-chan struct{}) (ready *os.File, err error) {
	null, err := os.OpenFile(os.DevNull, os.O_RDWR, 0)
	if err != nil {
		return nil, err
	}
	defer null.Close()
	// For a stream that the process lacks, the logger gets a pipe with no writer. Some loggers poll their input, which /dev/null does not allow.
	ended, writer, err := os.Pipe()
	if err != nil {
		return nil, err
	}
	defer ended.Close()
	_ = writer.Close()
	files := []uintptr{null.Fd(), null.Fd(), null.Fd(), ended.Fd(), ended.Fd()}
	for i, path := range l.paths {
		if path == nil {
			continue
		}
		fd, err := reopen(path, unix.O_RDONLY|unix.O_NONBLOCK)
		if err != nil {
			return nil, err
		}
		defer unix.Close(fd)
		_ = unix.SetNonblock(fd, false)
		files[3+i] = uintptr(fd)
	}
	ready, signal, err := os.Pipe()
	if err != nil {
		return nil, err
	}
	defer signal.Close()

	process, err := l.reaper.Start(l.spec.Path, append([]string{l.spec.Path}, l.spec.Args...), &syscall.ProcAttr{
		Dir:   l.dir,
		Env:   l.spec.Env,
		Files: append(files, signal.Fd()),
		Sys:   &syscall.SysProcAttr{Setpgid: true},
	}, cancel)
	if err != nil {
		_ = ready.Close()
		return nil, err
	}
	l.process = process
	return ready, nil
}

// supervise restarts the logger as needed, until the process is released.
func (l *logger) supervise(released <-chan struct{}) {
	restarts := 0
	pauses := limits.LoggerRestarts()
	for {
		started := time.Now()
		select {
		case <-l.process.Done:
		case <-released:
			return
		}
		// A stream asks for a reader only when it has more to write, and output may be waiting in its FIFO already.
		if l.hasBacklog() {
			l.requestRestart()
		}
		select {
		case <-l.wanted:
		case <-released:
			return
		}
		if time.Since(started) > 2*pauses.Longest() {
			pauses.Reset()
		}
		if !pause(pauses.Next(), released) {
			return
		}
		// The request may date from before the last start, whose program took the output.
		if !l.hasBacklog() {
			continue
		}
		status := l.process.Exit.Status
		err := l.start(released)
		if err != nil {
			l.requestRestart()
		}
		// Only restarts 1, 2, 4, 8 and so on are logged, so that a logger which never works cannot flood the log.
		if restarts++; restarts&(restarts-1) == 0 {
			l.logRestart(restarts, status, err)
		}
	}
}

func (l *logger) hasBacklog() bool { return slices.ContainsFunc(l.outputs, (*fifoOutput).hasBacklog) }

func (l *logger) logRestart(restarts int, status unix.WaitStatus, err error) {
	ending, outcome := fmt.Sprint("exit status ", status.ExitStatus()), "it has been started again"
	if status.Signaled() {
		ending = "signal: " + status.Signal().String()
	}
	if err != nil {
		outcome = err.Error()
	}
	stderr.Printf("the logging binary %s of %s quit (%s) and left output unread; restart %d: %s", l.spec.Path, filepath.Base(l.dir), ending, restarts, outcome)
}

// stop ends the logger, whose input has ended.
func (l *logger) stop() {
	if l.process == nil || !pause(limits.Grace, l.process.Done) {
		return
	}
	_ = l.process.Signal(unix.SIGTERM)
	if pause(limits.LoggerTerm, l.process.Done) {
		_ = l.process.KillGroup()
	}
}
