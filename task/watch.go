package task

import (
	"context"
	"errors"
	"os"
	"time"

	"golang.org/x/sys/unix"

	"github.com/sandboxshim/sandboxshim/internal/node/bundle"
	"github.com/sandboxshim/sandboxshim/internal/server/timeouts"
	"github.com/sandboxshim/sandboxshim/internal/sys/inotify"
	"github.com/sandboxshim/sandboxshim/task/internal/pod"
)

// watchBundle is pod.Ports.WatchBundle. containerd's removal of a bundle begins with a rename.
func watchBundle(dir bundle.Dir, notify func(gone bool)) (stop func(), err error) {
	return inotify.Watch(string(dir), unix.IN_MOVE_SELF|unix.IN_DELETE_SELF|inotify.End, func() {
		go func() {
			_, err := os.Lstat(string(dir))
			notify(errors.Is(err, os.ErrNotExist))
		}()
	})
}

// repairSocket has a keeper make its socket file again whenever that is removed.
// The server watches for it, since there are too few inotify instances for every keeper to have one.
func repairSocket(ctx context.Context, p *pod.Pod, path string) {
	for repaired := false; ; repaired = true {
		changed, notify := context.WithCancel(ctx)
		stop, err := inotify.Watch(path, unix.IN_ATTRIB|unix.IN_MOVE_SELF|inotify.End, notify)
		if err == nil {
			<-changed.Done()
			stop()
		}
		notify()
		select {
		case <-time.After(timeouts.Repair):
		case <-ctx.Done():
		}
		if ctx.Err() != nil || err != nil && repaired {
			return
		}
		answered, notify := context.WithCancel(ctx)
		p.Relisten(notify)
		<-answered.Done()
	}
}
