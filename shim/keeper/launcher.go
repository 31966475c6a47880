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

	"github.com/sandboxshim/sandboxshim/internal/rendezvous"
	"github.com/sandboxshim/sandboxshim/internal/unixsock"
	"github.com/sandboxshim/sandboxshim/shim/keeper/internal/child"
)

// departureWait is spent whole only if a server closes the connection and lives on.
const departureWait = time.Second

// launcher finds the server, or starts one.
type launcher struct {
	dir    rendezvous.Dir
	argv   []string // argv[0] is the installed executable
	env    []string
	reaper *child.Reaper

	// lastGood is the executable of the last server that took the pod on. It is
	// started first, so a crash is no upgrade and a bad install is no outage.
	lastGood  *os.File
	serverPid int          // of that server
	starts    int          // since then
	started   *child.Child // by the last connect
}

func (l *launcher) connect() (*os.File, error) {
	l.started = nil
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
	stderr := null
	if log, err := os.OpenFile(l.dir.Log(), os.O_WRONLY|os.O_APPEND|os.O_CREATE, 0o600); err == nil {
		defer log.Close()
		stderr = log
	}
	files := []uintptr{
		null.Fd(), null.Fd(), stderr.Fd(),
		rendezvous.LockFD:     lock.Fd(),
		rendezvous.ListenerFD: unixsock.Descriptor(listener),
	}

	// Every fourth try goes to the installed executable, in case ours is beyond help.
	path := l.argv[0]
	if l.starts++; l.lastGood != nil && l.starts%4 != 0 {
		path = procPath(os.Getpid(), "fd/"+strconv.Itoa(int(l.lastGood.Fd())))
	}
	l.started, err = l.reaper.Start(path, l.argv, &syscall.ProcAttr{
		Dir: "/", Env: l.env, Files: files, Sys: &syscall.SysProcAttr{Setsid: true},
	})
	if err == nil {
		_ = l.dir.Announce(l.started.Pid)
	}
	return err
}

// served notes that the server with this pid has taken the pod on.
func (l *launcher) served(pid int) {
	l.starts, l.serverPid = 0, pid
	if exe, err := os.OpenFile(procPath(pid, "exe"), unix.O_PATH, 0); err == nil {
		_ = l.lastGood.Close()
		l.lastGood = exe
	}
}

// failed describes why a server closed the connection without taking the pod on,
// and reports whether it is known to have ended by its own fault.
func (l *launcher) failed() (ownFault bool, _ error) {
	reason := "it closed the connection"
	if l.started != nil {
		select {
		case <-l.started.Done:
			reason = fmt.Sprintf("%s ended with wait status %#x", l.argv[0], int(l.started.Exit.Status))
			ownFault = l.started.Exit.Status.Signal() != unix.SIGKILL
		case <-time.After(minRetry):
		}
	}
	if log, _ := readTail(l.dir.Log(), 512); len(log) > 0 {
		reason += "; its log ends: " + string(bytes.TrimSpace(log))
	}
	return ownFault, errors.New(reason)
}

// awaitDeparture gives a dying server time to go. Until it has, it holds the
// lock, and a thousand keepers that tried for that would starve it.
func (l *launcher) awaitDeparture() {
	fd, err := unix.PidfdOpen(l.serverPid, unix.PIDFD_NONBLOCK)
	if err != nil {
		return
	}
	pidfd := os.NewFile(uintptr(fd), "server")
	defer pidfd.Close()
	_ = pidfd.SetReadDeadline(time.Now().Add(departureWait))
	if raw, err := pidfd.SyscallConn(); err == nil {
		_ = raw.Read(func(uintptr) bool {
			n, _ := unix.Poll([]unix.PollFd{{Fd: int32(fd), Events: unix.POLLIN}}, 0)
			return n > 0
		})
	}
}

func procPath(pid int, entry string) string { return "/proc/" + strconv.Itoa(pid) + "/" + entry }
