package keeper

import (
	"errors"
	"io"
	"os"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/sandboxshim/sandboxshim/internal/protocol/wire"
	"github.com/sandboxshim/sandboxshim/shim/keeper/internal/child"
)

// What is kept of the end of a command's output and log.
const (
	maxOutput = 2 << 20
	maxLog    = 64 << 10
)

// runPlain runs a command and captures its output. An interruption kills the
// command alone: under the runc shim too, a runtime's hooks outlive it.
func (k *keeper) runPlain(m *wire.Run, cancel <-chan struct{}) wire.Result {
	return k.runCommand(m, [3]*os.File{}, cancel, func(c *child.Child) error { return c.Signal(unix.SIGKILL) })
}

// runCommand runs a command with the given stdio, or captures its output if there
// is none. It calls kill at the command's timeout, or when cancel is closed.
func (k *keeper) runCommand(m *wire.Run, stdio [3]*os.File, cancel <-chan struct{}, kill func(*child.Child) error) wire.Result {
	var capture *os.File
	if stdio[0] == nil {
		null, err := os.Open(os.DevNull)
		if err != nil {
			return resultOf(err)
		}
		defer null.Close()
		// A file, unlike a pipe, needs no reader, and a lingering child cannot hold us up.
		fd, err := unix.MemfdCreate("output", unix.MFD_CLOEXEC)
		if err != nil {
			return resultOf(os.NewSyscallError("memfd_create", err))
		}
		capture = os.NewFile(uintptr(fd), "output")
		defer capture.Close()
		// The runtime opens its output again for its log, and neither writer must overwrite the other.
		if _, err := unix.FcntlInt(uintptr(fd), unix.F_SETFL, unix.O_APPEND); err != nil {
			return resultOf(os.NewSyscallError("fcntl", err))
		}
		stdio = [3]*os.File{null, capture, capture}
	}
	if m.Timeout > 0 {
		ended := make(chan struct{})
		defer close(ended)
		cancel = withTimeout(cancel, m.Timeout, ended)
	}

	started := time.Now()
	command, err := k.reaper.Start(m.Path, append([]string{m.Path}, m.Args...), &syscall.ProcAttr{
		Dir: m.Dir,
		Env: k.hello.Env,
		// Fd also makes them blocking, as programs expect.
		Files: []uintptr{stdio[0].Fd(), stdio[1].Fd(), stdio[2].Fd()},
		Sys:   &syscall.SysProcAttr{Setpgid: true, Pdeathsig: unix.SIGKILL},
	}, cancel)
	if err != nil {
		return resultOf(err)
	}
	select {
	case <-command.Done:
	case <-cancel:
	}
	killed := kill(command) == nil
	<-command.Done

	var result wire.Result
	if killed && command.Exit.Status.Signaled() {
		result = resultOf(errInterrupted)
	}
	result.WaitStatus, result.UnixNano = uint32(command.Exit.Status), started.UnixNano()
	if capture != nil {
		result.Output, _ = tail(capture, maxOutput)
	}
	if m.LogFile != "" {
		result.Log, _ = readTail(m.LogFile, maxLog)
		_ = os.Remove(m.LogFile)
	}
	return result
}

// withTimeout returns a channel that is closed when cancel or ended is, or after the timeout.
func withTimeout(cancel <-chan struct{}, timeout time.Duration, ended <-chan struct{}) <-chan struct{} {
	first := make(chan struct{})
	go func() {
		defer close(first)
		select {
		case <-cancel:
		case <-ended:
		case <-time.After(timeout):
		}
	}()
	return first
}

func readTail(path string, limit int64) ([]byte, error) {
	f, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	defer f.Close()
	return tail(f, limit)
}

func tail(f *os.File, limit int64) ([]byte, error) {
	size, err := f.Seek(0, io.SeekEnd)
	if err != nil {
		return nil, err
	}
	b := make([]byte, min(size, limit))
	n, err := f.ReadAt(b, size-int64(len(b)))
	if errors.Is(err, io.EOF) {
		err = nil
	}
	return b[:n], err
}
