package server

import (
	"bufio"
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"strconv"
	"time"

	"github.com/containerd/log"
	"golang.org/x/sys/unix"

	"github.com/sandboxshim/sandboxshim/internal/build/failpoint"
	"github.com/sandboxshim/sandboxshim/internal/protocol/control"
	"github.com/sandboxshim/sandboxshim/internal/protocol/rendezvous"
	"github.com/sandboxshim/sandboxshim/task"
)

// An upgrade is a crash with a successor at hand. The old server starts the
// installed executable with its own arguments, lock and listener, and with a
// socket as handoverFD. The successor writes its control.Server there as a line
// of JSON, and starts to serve when the socket closes with the old server's exit.
const (
	handoverFD = rendezvous.ListenerFD + 1
	// handoverEnv marks a successor, and holds the format of the state that it must read.
	handoverEnv = "SANDBOX_SHIM_HANDOVER"
)

// upgrade exits the process if a successor comes up.
func (s *server) upgrade(ctx context.Context, answer func(any, error)) {
	s.upgrading.Lock()
	defer s.upgrading.Unlock()
	successor, handover, err := s.startSuccessor()
	if err != nil {
		err = fmt.Errorf("refused %s, and version %s goes on serving: %w", s.self.Executable, s.self.Version, err)
		log.G(ctx).WithError(err).Warn("upgrade")
		answer(nil, err)
		return
	}
	defer handover.Close() // keeps it from the garbage collector
	failpoint.Reach("upgrade.ready")
	_ = rendezvous.Announce(s.lock, successor.Pid)
	answer(successor, nil)
	os.Exit(0) //nolint:gocritic // the exit is what closes the socket
}

func (s *server) startSuccessor() (successor control.Server, handover *os.File, err error) {
	if runs := s.service.RunsOnlyInMemory(); runs > 0 {
		return successor, nil, fmt.Errorf("%d runs wait in the server's memory until the ledger can be written, and would be lost", runs)
	}
	pair, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_NONBLOCK|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return successor, nil, os.NewSyscallError("socketpair", err)
	}
	handover, theirs := os.NewFile(uintptr(pair[0]), "handover"), os.NewFile(uintptr(pair[1]), "handover")
	logged, _ := os.ReadFile(s.dir.Log())

	cmd := exec.Command(s.self.Executable, os.Args[1:]...)
	cmd.Env = append(os.Environ(), handoverEnv+"="+strconv.Itoa(task.StateFormat))
	cmd.Stderr, cmd.ExtraFiles = os.Stderr, []*os.File{s.lock, s.listener, theirs}
	cmd.SysProcAttr = &unix.SysProcAttr{Setsid: true}
	err = cmd.Start()
	_ = theirs.Close()
	if err != nil {
		_ = handover.Close()
		return successor, nil, err
	}

	_ = rendezvous.AnnounceSuccessor(s.lock, cmd.Process.Pid)

	_ = handover.SetReadDeadline(time.Now().Add(control.StartLimit))
	line, err := bufio.NewReader(handover).ReadBytes('\n')
	if err == nil {
		if err = json.Unmarshal(line, &successor); err == nil {
			return successor, handover, nil
		}
	}

	_ = rendezvous.Announce(s.lock, s.self.Pid)
	// Kill it before the socket closes, which it would take for its cue.
	_ = unix.Kill(-cmd.Process.Pid, unix.SIGKILL)
	_ = cmd.Wait()
	_ = handover.Close()
	if errors.Is(err, os.ErrDeadlineExceeded) {
		err = fmt.Errorf("it was not ready within %v", control.StartLimit)
	} else {
		err = fmt.Errorf("it ended before it was ready (%s)", cmd.ProcessState)
	}
	if now, _ := os.ReadFile(s.dir.Log()); len(now) > len(logged) {
		const maxQuoted = 1024
		said := bytes.TrimSpace(now[len(logged):])
		err = fmt.Errorf("%w, and said: %s", err, said[:min(len(said), maxQuoted)])
	}
	return successor, nil, err
}

// awaitHandover waits for the old server to leave, if this is an upgrade.
func (s *server) awaitHandover() error {
	value, isUpgrade := os.LookupEnv(handoverEnv)
	if !isUpgrade {
		return nil
	}
	_ = os.Unsetenv(handoverEnv)
	if format, err := strconv.Atoi(value); err != nil || format > task.StateFormat {
		return fmt.Errorf("the running tasks have state of format %s, and version %s reads up to %d", value, s.self.Version, task.StateFormat)
	}
	failpoint.Reach("upgrade.successor")
	handover := os.NewFile(handoverFD, "handover")
	defer handover.Close()
	// If either fails, the old server has died, and the place is ours anyway.
	_ = json.NewEncoder(handover).Encode(s.self)
	_, _ = io.Copy(io.Discard, handover)
	// What crashed the old version gets a fresh start under the new one.
	if s.dir.Displaced(s.lock) == nil {
		_ = os.Remove(s.dir.Crashes())
	}
	failpoint.Reach("upgrade.took-over")
	return nil
}
