package outbox

import (
	"context"
	"errors"
	"io/fs"
	"net"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"time"

	"github.com/containerd/containerd/api/types"

	"github.com/sandboxshim/sandboxshim/internal/timeouts"
)

// DockerExit marks the exit event of a process that dockerd runs.
//
// dockerd never calls Wait. While it runs, it learns of an exit only from the event,
// and after an outage of containerd it may subscribe a minute late. So the event is
// repeated until dockerd deletes the process, which it does as soon as it hears.
//
// While it starts, dockerd asks for the state of each task instead. An exit that it
// also hears of is handled twice, and the two restarts kill each other. So an exit of
// an outage, and any repeat, is sent only while a dockerd is past that stage.
type DockerExit struct {
	// Stdout is the task's FIFO, which leads to dockerd's other files.
	Stdout string
	// Started is when the process started. dockerd was connected to containerd then.
	Started time.Time
	// Repeat is what a repeat consists of: the exit, after any event that explains it.
	// If it is empty, the event has one turn, and Over is not called.
	Repeat []*types.Envelope
	// Wanted ends when the process is being deleted.
	Wanted context.Context
	// Over is called when the event will not be sent again.
	Over func()
}

// IsDockers reports whether a task's stdout is where dockerd keeps its FIFOs: in <exec root>/containerd/<id>.
func IsDockers(id, stdout string) bool {
	return filepath.IsAbs(stdout) && strings.HasSuffix(filepath.Dir(stdout), "/containerd/"+id)
}

// dockerdHasRestored reports whether the owner of a FIFO runs, and has looked at all its
// tasks. dockerd's next step is to start its network controller, whose socket is the evidence.
func dockerdHasRestored(stdout string) bool {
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

// withheld reports whether an event must not go out on a connection now.
func (o *Outbox) withheld(e *Event, conn *connection) bool {
	o.mu.Lock()
	docker := e.Docker
	o.mu.Unlock()
	if docker == nil || !e.repeated && e.Occurred.After(conn.listening) {
		return false
	}
	// Wanted is checked last, since a dockerd that has restored has deleted what it found stopped.
	return !o.restored(docker.Stdout) || docker.Wanted.Err() != nil
}

// remind repeats an exit that has had its turn, for as long as dockerd may have missed it.
func (o *Outbox) remind(e *Event) {
	defer o.reminding.Add(-1)
	defer e.Docker.Over()
	var returned time.Time
	for left := 0; ; left-- {
		if sleep(o.ctx, timeouts.DockerRepeat, e.Docker.Wanted.Done()); o.ctx.Err() != nil || e.Docker.Wanted.Err() != nil {
			return
		}
		conn, listening := o.dialAny()
		if conn == nil {
			continue
		}
		_ = conn.Close()
		if !listening.Equal(returned) {
			// The repeats are counted, so that a step of the clock cannot add to them.
			remaining := timeouts.DockerReconnect - max(time.Since(listening), 0)
			returned, left = listening, int((remaining+timeouts.DockerRepeat)/timeouts.DockerRepeat)
		}
		if left <= 0 || e.Docker.Started.After(returned) {
			return
		}
		o.repeat(e)
	}
}

// repeat goes through the task's queue, and so cannot follow the event of its deletion.
// It waits for its turn, or copies would pile up while containerd is stopped.
func (o *Outbox) repeat(e *Event) {
	for _, envelope := range e.Docker.Repeat {
		turn, over := context.WithCancel(e.Docker.Wanted)
		o.Add(Event{TaskID: e.TaskID, Envelope: envelope, Occurred: e.Occurred, Docker: e.Docker, repeated: true, Delivered: over})
		select {
		case <-turn.Done():
		case <-o.ctx.Done():
		}
	}
}
