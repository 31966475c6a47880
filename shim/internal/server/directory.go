package server

import (
	"context"
	"errors"
	"os"
	"path/filepath"
	"time"

	"github.com/containerd/log"
	"golang.org/x/sys/unix"

	"github.com/sandboxshim/sandboxshim/internal/protocol/rendezvous"
	"github.com/sandboxshim/sandboxshim/internal/server/timeouts"
	"github.com/sandboxshim/sandboxshim/internal/sys/inotify"
)

// watchDirectory has the server repair its directory now, and whenever an entry
// goes or a directory on the way to it is renamed.
func (s *server) watchDirectory(ctx context.Context) {
	changed := make(chan struct{}, 1)
	notify := func() {
		select {
		case changed <- struct{}{}:
		default:
		}
	}
	path, err := filepath.EvalSymlinks(string(s.dir))
	if err == nil {
		_, err = inotify.Watch(path, unix.IN_DELETE|unix.IN_MOVE|unix.IN_MOVE_SELF|inotify.End, notify)
	}
	for err == nil && filepath.Dir(path) != "/" {
		path = filepath.Dir(path)
		// A rootless server may not be allowed to read them all.
		if _, err = inotify.Watch(path, unix.IN_MOVE_SELF|inotify.End, notify); errors.Is(err, os.ErrPermission) {
			err = nil
		}
	}
	s.repairDirectory(ctx)
	if err != nil {
		log.G(ctx).WithError(err).Warnf("the server will not notice if %s is removed", s.dir)
	}
	go func() {
		for range changed {
			time.Sleep(timeouts.Repair)
			s.repairDirectory(ctx)
		}
	}()
}

// repairDirectory puts back the pid link and the log. If new keepers can no longer
// find the server, it exits: its keepers then make the directory and the socket
// again, and start a server there, as they do after a crash.
func (s *server) repairDirectory(ctx context.Context) {
	// A server that is vacating the directory holds mu until it has exited.
	s.mu.Lock()
	defer s.mu.Unlock()
	if err := s.dir.Displaced(s.lock); err != nil {
		log.G(ctx).WithError(err).Warn("the server cannot be reached, and exits so that its keepers start another")
		os.Exit(0) //nolint:gocritic // nothing may run after this
	}
	if _, err := s.dir.Pid(); errors.Is(err, os.ErrNotExist) {
		_ = rendezvous.Announce(s.lock, s.self.Pid)
	}
	// If the log cannot be opened, stderr stays as it is.
	if file, err := s.dir.OpenLog(); err == nil {
		_ = unix.Dup3(int(file.Fd()), unix.Stderr, 0)
		_ = file.Close()
	}
}
