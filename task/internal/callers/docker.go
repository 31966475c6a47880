package callers

import (
	"errors"
	"io/fs"
	"net"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"

	"github.com/sandboxshim/sandboxshim/internal/server/timeouts"
	"github.com/sandboxshim/sandboxshim/task/internal/state"
)

// A starting dockerd serves nobody while it reads the output of a stopped task, and
// a running one gives up the task's Delete for good after 30 s.
var docker = Needs{DrainsFirst: true, DrainLimit: timeouts.DockerDrain, HearsOnlyEvents: true}

// readByDocker reports whether init's streams are where dockerd keeps its FIFOs: in <exec root>/containerd/<id>.
func readByDocker(t *state.Task) bool {
	stdout := t.ClientStdout()
	return filepath.IsAbs(stdout) && strings.HasSuffix(filepath.Dir(stdout), "/containerd/"+t.ID)
}

// inDockersNamespace allows for --userns-remap, under which the namespace is moby-UID.GID.
func inDockersNamespace(t *state.Task) bool {
	return t.Namespace == "moby" || strings.HasPrefix(t.Namespace, "moby-")
}

// DockerdHasRestored reports whether the owner of a FIFO runs, and has looked at all its
// tasks. dockerd's next step is to start its network controller, whose socket is the evidence.
func DockerdHasRestored(stdout string) bool {
	dir := filepath.Join(stdout, "../../../libnetwork")
	entries, err := os.ReadDir(dir)
	if err != nil {
		// A client that has the FIFO but never had such a socket is not dockerd as we know it, and gets its events.
		_, err = os.Stat(stdout)
		return err == nil
	}
	return slices.ContainsFunc(entries, func(entry fs.DirEntry) bool {
		// A stream socket that is in use refuses a datagram socket in its own way, and
		// its owner notices nothing. A dockerd that was killed leaves only the file.
		conn, err := net.Dial("unixgram", filepath.Join(dir, entry.Name()))
		if err == nil {
			_ = conn.Close()
		}
		return errors.Is(err, syscall.EPROTOTYPE)
	})
}

// DockerdView is how far dockerd has got with a task. It is the zero value if dockerd's record of the container cannot be read.
type DockerdView struct {
	// Its record has the task as running, or has its exit. If its disk was full, it may have neither.
	SaysRunning, SaysEnded bool
	SaysOOMKilled          bool
	// Reading says that it has one of init's FIFOs open. It closes each at the end
	// of the output, and waits for that between hearing of the exit and calling Delete.
	Reading bool
}

// ViewOfDockerd reads files, and so is for the disk worker.
func ViewOfDockerd(t *state.Task) DockerdView {
	spec, err := t.Bundle.Spec()
	if err != nil {
		return DockerdView{}
	}
	saved, found := spec.DockerState(t.ID)
	if !found {
		return DockerdView{}
	}
	running := saved.Pid == t.Init.Pid
	return DockerdView{
		SaysRunning: running, SaysOOMKilled: saved.OOMKilled,
		SaysEnded: !running && t.Init.Exit != nil && !saved.FinishedAt.Before(t.Init.Exit.At),
		Reading:   hasReader(t.Init.Stdio.Stdout) || hasReader(t.Init.Stdio.Stderr),
	}
}

// hasReader opens a FIFO for writing, which fails if nobody reads it.
func hasReader(fifo string) bool {
	f, err := os.OpenFile(fifo, os.O_WRONLY|syscall.O_NONBLOCK, 0)
	if err == nil {
		_ = f.Close()
	}
	return err == nil
}
