package keeper

import (
	"bytes"
	"errors"
	"fmt"
	"os"
	"strconv"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/sandboxshim/sandboxshim/internal/protocol/rendezvous"
	"github.com/sandboxshim/sandboxshim/internal/sys/proc"
	"github.com/sandboxshim/sandboxshim/internal/sys/unixsock"
	"github.com/sandboxshim/sandboxshim/shim/keeper/internal/child"
	"github.com/sandboxshim/sandboxshim/shim/keeper/internal/limits"
	"github.com/sandboxshim/sandboxshim/shim/keeper/internal/stderr"
)

// launcher finds the server, or starts one.
type launcher struct {
	dir    rendezvous.Dir
	argv   []string // argv[0] is the installed executable
	env    []string
	reaper *child.Reaper

	// lastGood is the executable of the last server that took the pod on. It is
	// started first, so a crash is no upgrade and a bad install is no outage.
	lastGood *os.File
	starts   int          // since that server
	started  *child.Child // by the last connect

	// Since when the lock has been held without a socket, and the directory and announced pid of that time.
	unreachableSince time.Time
	unreachableDir   rendezvous.Inode
	unreachablePid   int
}

// connect connects to the server, and starts one if there is none. It fails with
// rendezvous.ErrClaimed while another process is about to have one ready.
func (l *launcher) connect() (*os.File, error) {
	l.started = nil
	conn, err := l.dialOrStart()
	if errors.Is(err, rendezvous.ErrClaimed) {
		return nil, l.replaceIfUnreachable()
	}
	l.unreachableSince = time.Time{}
	return conn, err
}

// replaceIfUnreachable kills a server that has held the lock for too long without a socket.
// If that does not free the lock, it replaces the directory. It returns why there is no connection for now.
func (l *launcher) replaceIfUnreachable() error {
	dir := l.dir.Inode()
	pid, _ := l.dir.Pid()
	if l.unreachableSince.IsZero() || pid != l.unreachablePid || dir != l.unreachableDir {
		l.unreachableSince, l.unreachableDir, l.unreachablePid = time.Now(), dir, pid
	}
	switch held := time.Since(l.unreachableSince); {
	case held > limits.AsleepBeats*limits.Heartbeat:
		if err := replaceDirectory(l.dir, dir); err != nil {
			return err
		}
	case held > limits.StoppedBeats*limits.Heartbeat && l.dir.Kill(pid) == nil:
		stderr.Printf("killed the server (pid %d), which had no socket", pid)
	}
	return rendezvous.ErrClaimed
}

func replaceDirectory(dir rendezvous.Dir, stuck rendezvous.Inode) error {
	replaced, err := dir.Replace(stuck)
	if err != nil {
		return fmt.Errorf("a process holds the server's lock but does not serve: %w", err)
	}
	if replaced {
		stderr.Printf("a process held the lock of %s but did not serve, so the directory has been replaced", dir)
	}
	return nil
}

func (l *launcher) dialOrStart() (*os.File, error) {
	conn, err := l.dir.Dial()
	if !unixsock.IsDead(err) {
		return conn, err
	}
	lock, listener, err := l.dir.Claim()
	if err != nil {
		return nil, err
	}
	defer lock.Close()
	defer listener.Close()
	if err := l.start(lock, listener); err != nil {
		return nil, err
	}
	return l.dir.Dial()
}

func (l *launcher) start(lock, listener *os.File) error {
	null, err := os.OpenFile(os.DevNull, os.O_RDWR, 0)
	if err != nil {
		return err
	}
	defer null.Close()
	errorLog := null
	if log, err := l.dir.OpenLog(); err == nil {
		defer log.Close()
		errorLog = log
	}
	files := []uintptr{
		null.Fd(), null.Fd(), errorLog.Fd(),
		rendezvous.LockFD:     lock.Fd(),
		rendezvous.ListenerFD: unixsock.Descriptor(listener),
	}

	// Every fourth try goes to the installed executable, in case the last good one no longer works.
	path := l.argv[0]
	if l.starts++; l.lastGood != nil && l.starts%4 != 0 {
		path = proc.Path(os.Getpid(), "fd/"+strconv.Itoa(int(l.lastGood.Fd())))
	}
	l.started, err = l.reaper.Start(path, l.argv, &syscall.ProcAttr{
		Dir: "/", Env: l.env, Files: files, Sys: &syscall.SysProcAttr{Setsid: true},
	}, nil)
	if err == nil {
		_ = rendezvous.Announce(lock, l.started.Pid)
	}
	return err
}

// noteWorking notes that a server has taken the pod on, and keeps its executable.
// The pid is only what the server says, and the keeper will run that file.
func (l *launcher) noteWorking(pid int) {
	l.starts = 0
	exe, err := openServerExecutable(pid, l.dir)
	if err != nil {
		stderr.Printf("cannot keep the server's executable for a restart: %v", err)
		return
	}
	_ = l.lastGood.Close()
	l.lastGood = exe
}

// explainFailure says why a server closed the connection without taking the pod on,
// and reports whether it is known to have ended by its own fault.
func (l *launcher) explainFailure() (ownFault bool, _ error) {
	reason := "it closed the connection"
	if l.started != nil {
		select {
		case <-l.started.Done:
			reason = fmt.Sprintf("%s ended with wait status %#x", l.argv[0], int(l.started.Exit.Status))
			ownFault = l.started.Exit.Status.Signal() != unix.SIGKILL
		case <-time.After(limits.Checks().Longest()):
		}
	}
	if log, _ := readTail(l.dir.Log(), 512); len(log) > 0 {
		reason += "; its log ends: " + string(bytes.TrimSpace(log))
	}
	return ownFault, errors.New(reason)
}

// awaitExit gives a dying server time to release its lock, unless it is stuck.
func awaitExit(pid int) {
	fd, err := unix.PidfdOpen(pid, unix.PIDFD_NONBLOCK)
	if err != nil {
		return
	}
	pidfd := os.NewFile(uintptr(fd), "server")
	defer pidfd.Close()
	raw, err := pidfd.SyscallConn()
	if err != nil {
		return
	}
	exited := func(uintptr) bool {
		n, _ := unix.Poll([]unix.PollFd{{Fd: int32(fd), Events: unix.POLLIN}}, 0)
		return n > 0
	}
	for checks, began := limits.ServerExit(), time.Now(); time.Since(began) < checks.Longest(); {
		_ = pidfd.SetReadDeadline(time.Now().Add(checks.Next()))
		if err := raw.Read(exited); !errors.Is(err, os.ErrDeadlineExceeded) || !proc.Threads(pid).Runnable() {
			return
		}
	}
}
