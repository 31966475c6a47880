package keeper

import (
	"errors"
	"io"
	"os"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/sandboxshim/sandboxshim/internal/wire"
)

// What is kept of the end of a command's output and log.
const (
	maxOutput = 2 << 20
	maxLog    = 64 << 10
)

// runCommand runs a command with the given stdio, or captures its output if there is none.
func (k *keeper) runCommand(m *wire.Run, stdio [3]*os.File, cancel <-chan struct{}) wire.Result {
	var capture *os.File
	if stdio[0] == nil {
		null, err := os.Open(os.DevNull)
		if err != nil {
			return outcome(err)
		}
		defer null.Close()
		// A file, unlike a pipe, needs no reader, and a lingering child cannot hold us up.
		fd, err := unix.MemfdCreate("output", unix.MFD_CLOEXEC)
		if err != nil {
			return outcome(os.NewSyscallError("memfd_create", err))
		}
		capture = os.NewFile(uintptr(fd), "output")
		defer capture.Close()
		stdio = [3]*os.File{null, capture, capture}
	}

	started := time.Now()
	command, err := k.reaper.Start(m.Path, append([]string{m.Path}, m.Args...), &syscall.ProcAttr{
		Dir: m.Dir,
		Env: k.hello.Env,
		// Fd also makes them blocking, as programs expect.
		Files: []uintptr{stdio[0].Fd(), stdio[1].Fd(), stdio[2].Fd()},
		Sys:   &syscall.SysProcAttr{Setpgid: true, Pdeathsig: unix.SIGKILL},
	})
	if err != nil {
		return outcome(err)
	}
	var timeout <-chan time.Time
	if m.Timeout > 0 {
		timeout = time.After(m.Timeout)
	}
	select {
	case <-command.Done:
	case <-cancel:
	case <-timeout:
	}
	killed := command.KillGroup() == nil
	<-command.Done

	var result wire.Result
	if killed && command.Exit.Status.Signaled() {
		result = outcome(errInterrupted)
	}
	result.WaitStatus, result.UnixNano = uint32(command.Exit.Status), started.UnixNano()
	if capture != nil {
		result.Output, _ = tail(capture, maxOutput)
	}
	if m.LogFile != "" {
		if command.Exit.Status != 0 {
			result.Log, _ = readTail(m.LogFile, maxLog)
		}
		_ = os.Remove(m.LogFile)
	}
	return result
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
