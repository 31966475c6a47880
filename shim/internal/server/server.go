// Package server is the process around the Task service. A keeper starts it when
// there is none, and it leaves soon after the last keeper.
package server

import (
	"context"
	"encoding/json"
	"fmt"
	"os"
	"os/signal"
	"path/filepath"
	goruntime "runtime"
	"runtime/debug"
	"sync"
	"time"

	"github.com/containerd/log"
	"golang.org/x/sys/unix"

	"github.com/sandboxshim/sandboxshim/internal/build/version"
	"github.com/sandboxshim/sandboxshim/internal/protocol/control"
	"github.com/sandboxshim/sandboxshim/internal/protocol/rendezvous"
	"github.com/sandboxshim/sandboxshim/internal/protocol/wire"
	"github.com/sandboxshim/sandboxshim/internal/server/crashlog"
	"github.com/sandboxshim/sandboxshim/internal/server/shimlog"
	"github.com/sandboxshim/sandboxshim/internal/server/timeouts"
	"github.com/sandboxshim/sandboxshim/internal/sys/unixsock"
	"github.com/sandboxshim/sandboxshim/runtime"
	"github.com/sandboxshim/sandboxshim/runtime/warmup"
	"github.com/sandboxshim/sandboxshim/task"
)

// gcPercent trades a little CPU for a heap that is smaller than Go's minimum of 4 MiB.
const gcPercent = 50

// Config is what a server is started with. Keepers of earlier versions start
// later servers, so the flags behind it can only be added to.
type Config struct {
	Address      string
	TTRPCAddress string
	// Cgroup, if set, is where to go from the cgroup of the pod that started us, as JSON.
	Cgroup string
}

type server struct {
	self     control.Server
	dir      rendezvous.Dir
	lock     *os.File
	listener *os.File
	service  *task.Service

	upgrading sync.Mutex

	mu          sync.Mutex
	connections int
	idle        *time.Timer
	// terminated is when the server or a keeper last got SIGTERM.
	terminated time.Time
}

// Run serves until there is nothing left to serve. The lock and the listener are
// inherited: see package rendezvous.
func Run(ctx context.Context, config Config) error {
	// Before all else, since by default these would end the process.
	signals := make(chan os.Signal, 4)
	signal.Notify(signals, unix.SIGTERM, unix.SIGINT, unix.SIGHUP, unix.SIGUSR1)
	debug.SetGCPercent(gcPercent)
	// The server only passes short messages on, and waking a second thread for each costs more than the work.
	goruntime.GOMAXPROCS(1)
	logs := new(shimlog.Writer)
	log.L.Logger.SetOutput(logs)
	_ = log.SetFormat(log.TextFormat)
	log.L = log.L.WithField("runtime", version.RuntimeName)
	// Started through a descriptor, the process would be named after its number.
	_ = os.WriteFile("/proc/self/comm", []byte(filepath.Base(os.Args[0])), 0)

	s := &server{self: control.Server{
		Pid: os.Getpid(), Version: version.Version, Executable: os.Args[0], StartedAt: time.Now().UTC(),
	}}
	var err error
	if s.dir, err = rendezvous.For(config.Address); err != nil {
		return err
	}
	if listening, _ := unix.GetsockoptInt(rendezvous.ListenerFD, unix.SOL_SOCKET, unix.SO_ACCEPTCONN); listening == 0 {
		return fmt.Errorf("the server is started by %s, not by hand", version.KeeperBinary)
	}
	if s.listener, err = unixsock.Inherit(rendezvous.ListenerFD); err != nil {
		return err
	}
	unix.CloseOnExec(rendezvous.LockFD)
	s.lock = os.NewFile(rendezvous.LockFD, "lock")
	defer s.lock.Close()
	if err := s.awaitHandover(); err != nil {
		return err
	}
	if err := s.dir.MakePrivate(); err != nil {
		return err
	}
	_ = rendezvous.Announce(s.lock, s.self.Pid)
	s.watchDirectory(ctx)
	if err := leavePod(config.Cgroup); err != nil {
		log.G(ctx).WithError(err).Warn("the server stays in the cgroup of the pod that started it")
	}

	crashes, pause := crashlog.Open(s.dir.Crashes())
	if pause > 0 {
		log.G(ctx).Warnf("servers keep dying as soon as they start; this one pauses for %v", pause)
		time.Sleep(pause)
	}
	s.service = task.NewService(ctx, config.Address, config.TTRPCAddress, logs, s.terminate)
	s.service.UseSharedFiles(crashes, s.dir)
	s.mu.Lock()
	s.idle = time.AfterFunc(timeouts.Linger, s.leaveIfIdle)
	s.mu.Unlock()
	go s.handleSignals(ctx, signals)
	for {
		conn, pid, err := unixsock.Accept(s.listener)
		if err != nil {
			return fmt.Errorf("accept: %w", err)
		}
		s.count(+1)
		go func() {
			defer s.count(-1)
			s.serve(ctx, conn, pid)
		}()
	}
}

func leavePod(cgroupJSON string) error {
	if cgroupJSON == "" {
		return nil
	}
	var cgroup runtime.Cgroup
	if err := json.Unmarshal([]byte(cgroupJSON), &cgroup); err != nil {
		return err
	}
	return cgroup.Add(os.Getpid())
}

func (s *server) serve(ctx context.Context, conn *os.File, pid int) {
	defer conn.Close()
	r := wire.NewReader(conn)
	_ = conn.SetReadDeadline(time.Now().Add(timeouts.Hello))
	frame, err := wire.ReadFrame(r)
	if err != nil {
		return
	}
	_ = conn.SetReadDeadline(time.Time{})

	switch m := frame.Message.(type) {
	case *wire.Hello:
		s.service.Serve(ctx, conn, r, pid, m)
		removeSocketIfKilled(pid, m.Socket)
	case *wire.Control:
		s.control(ctx, m.Command, func(result any, err error) {
			answer := &wire.Control{Command: m.Command}
			if err == nil {
				answer.JSON, err = json.Marshal(result)
			}
			if err != nil {
				answer.Error = err.Error()
			}
			_ = conn.SetWriteDeadline(time.Now().Add(control.StartLimit))
			_, _ = conn.Write(wire.Frame{Message: answer}.Append(nil))
		})
	}
}

func (s *server) control(ctx context.Context, command string, answer func(any, error)) {
	switch command {
	case control.CommandStatus:
		status := s.service.Status(ctx)
		status.Server = s.self
		answer(status, nil)
	case control.CommandUpgrade:
		s.upgrade(ctx, answer)
	case control.CommandExpectCreate:
		warmup.ForNewTask()
	default:
		answer(nil, fmt.Errorf("the server (%s) does not know the command %q", s.self.Version, command))
	}
}

func (s *server) handleSignals(ctx context.Context, signals <-chan os.Signal) {
	for sig := range signals {
		switch sig {
		case unix.SIGUSR1:
			// Too much for a FIFO that must not block.
			stacks := make([]byte, 8<<20)
			_, _ = os.Stderr.Write(stacks[:goruntime.Stack(stacks, true)])
			log.G(ctx).Infof("wrote the server's stacks to %s", s.dir.Log())
		case unix.SIGTERM, unix.SIGINT:
			// As at shutdown: the exits that follow must still be recorded.
			s.terminate()
			s.service.ShutDown()
		}
	}
}

// terminate makes the server leave right after its last keeper, whatever is undelivered.
func (s *server) terminate() {
	s.mu.Lock()
	s.terminated = time.Now()
	s.mu.Unlock()
	s.count(0)
}

// shuttingDown needs mu held. A SIGTERM that no SIGKILL has followed was a stray one.
func (s *server) shuttingDown() bool { return time.Since(s.terminated) < wire.ShutdownLasts }

func (s *server) count(delta int) {
	s.mu.Lock()
	defer s.mu.Unlock()
	switch s.connections += delta; {
	case s.connections > 0:
		s.idle.Stop()
	case s.shuttingDown():
		s.idle.Reset(timeouts.LastLinger)
	default:
		s.idle.Reset(timeouts.Linger)
	}
}

func (s *server) leaveIfIdle() {
	s.mu.Lock()
	defer s.mu.Unlock()
	switch {
	case s.connections > 0:
	case s.service.Busy() && !s.shuttingDown():
		s.idle.Reset(timeouts.Poll)
	default:
		// A keeper that is connecting right now finds the socket closed, and starts another server.
		if s.dir.Displaced(s.lock) == nil { // Otherwise the directory may be another server's.
			s.dir.Vacate()
		}
		os.Exit(0) //nolint:gocritic // the lock keeps new connections from being served
	}
}
