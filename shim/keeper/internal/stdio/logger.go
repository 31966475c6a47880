package stdio

import (
	"errors"
	"fmt"
	"io"
	"os"
	"slices"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/sandboxshim/sandboxshim/internal/wire"
	"github.com/sandboxshim/sandboxshim/shim/keeper/internal/child"
	"github.com/sandboxshim/sandboxshim/shim/keeper/internal/limits"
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
	files := []uintptr{null.Fd(), null.Fd(), null.Fd(), null.Fd(), null.Fd()}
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
	for interval := limits.MinLoggerPause; ; interval = min(2*interval, limits.MaxLoggerPause) {
		started := time.Now()
		for _, condition := range []<-chan struct{}{l.process.Done, l.wanted} {
			select {
			case <-condition:
			case <-released:
				return
			}
		}
		if time.Since(started) > 2*limits.MaxLoggerPause {
			interval = limits.MinLoggerPause
		}
		if !pause(interval, released) {
			return
		}
		// The request may date from before the last start, whose program took the output.
		if slices.ContainsFunc(l.outputs, (*fifoOutput).hasBacklog) && l.start(released) != nil {
			l.requestRestart()
		}
	}
}

// stop ends the logger, whose input has ended.
func (l *logger) stop() {
	if l.process == nil || !pause(limits.LoggerExit, l.process.Done) {
		return
	}
	_ = l.process.Signal(unix.SIGTERM)
	if pause(limits.LoggerTerm, l.process.Done) {
		_ = l.process.KillGroup()
	}
}
