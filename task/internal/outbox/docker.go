package outbox

import (
	"context"
	"errors"
	"time"

	"github.com/containerd/containerd/api/types"

	"github.com/sandboxshim/sandboxshim/internal/server/timeouts"
	"github.com/sandboxshim/sandboxshim/internal/sys/uptime"
	"github.com/sandboxshim/sandboxshim/task/internal/callers"
	"github.com/sandboxshim/sandboxshim/task/internal/state"
)

// ErrCollected is the cause with which DockerExit.Wanted ends when a client has come to delete the process.
var ErrCollected = errors.New("the exit has been collected")

// DockerExit marks the exit event of a process that dockerd runs.
//
// dockerd never calls Wait. While it runs, it learns of an exit only from the event,
// and after an outage of containerd it may subscribe a minute late. So the event is
// repeated until dockerd deletes the process, or its own record has the exit.
//
// Docker 26 acts on every copy. So a copy goes only to a dockerd that would have called
// Delete by now if it had heard: one that has read the container's output to the end,
// and is not waiting for the container's lock, which docker cp holds for as long as it copies.
//
// While it starts, dockerd asks for the state of each task instead. An exit that it
// also hears of is handled twice, and the two restarts kill each other. So an exit of
// an outage, and any repeat, is sent only while a dockerd is past that stage.
type DockerExit struct {
	// Task leads to dockerd's files. It must not change.
	Task *state.Task
	// ExecID is empty for init. dockerd keeps no record of an exec on disk.
	ExecID string
	// Started is when the process started. dockerd was connected to containerd then.
	Started uptime.Instant
	// Inherited says that an earlier server may have sent the event already.
	Inherited bool
	// Repeat is what a repeat consists of: the exit, after any event that explains it.
	// If it is empty, the event has one turn, and Over is not called.
	Repeat []*types.Envelope
	// Wanted ends when the process is being deleted, or its pod has left this server.
	Wanted context.Context
	// Over is called when the event will not be sent again.
	Over func()
}

// DockerdHasRestored reports whether the dockerd that owns a FIFO runs, and has looked at all its tasks.
func (o *Outbox) DockerdHasRestored(stdout string) bool { return o.ports.Restored(stdout) }

// dockerExit takes the lock, since Add may replace the field of a queued event.
func (o *Outbox) dockerExit(e *Event) *DockerExit {
	o.mu.Lock()
	defer o.mu.Unlock()
	return e.Docker
}

func (o *Outbox) viewDockerd(exit *DockerExit) callers.DockerdView {
	if exit.ExecID != "" || exit.Wanted.Err() != nil {
		return callers.DockerdView{}
	}
	return o.ports.ViewDockerd(exit.Task)
}

// askDockerd reports whether dockerd says that the process runs. It waits while dockerd is suspended, or the lock is held.
func (o *Outbox) askDockerd(exit *DockerExit) bool {
	// The question would start a dockerd that systemd activates by its socket.
	if exit.Wanted.Err() != nil || !o.ports.Restored(exit.Task.ClientStdout()) {
		return false
	}
	return o.ports.AskDockerd(exit.Wanted, exit.Task, exit.ExecID)
}

// pause reports whether the exit is still wanted afterwards.
func (o *Outbox) pause(exit *DockerExit, d time.Duration) bool {
	o.ports.sleep(o.ctx, d, exit.Wanted.Done())
	return o.ctx.Err() == nil && exit.Wanted.Err() == nil
}

// awaitAnswer gives a dockerd that has heard of an exit the time to call Delete, and reports whether it had to wait
// for dockerd's reading. After 30 s of that, dockerd makes no call, and needs a while to save the exit instead.
func (o *Outbox) awaitAnswer(exit *DockerExit) (wasReading bool) {
	var reading time.Duration
	for o.viewDockerd(exit).Reading && o.pause(exit, timeouts.Stuck) {
		reading += timeouts.Stuck
	}
	o.askDockerd(exit) // Only from its answer on is dockerd free to act on the event.
	o.pause(exit, timeouts.Subscribers+min(reading, timeouts.DockerDrain))
	return reading > 0
}

// heardFromEarlierServer reports whether dockerd turns out to have an inherited exit already.
func (o *Outbox) heardFromEarlierServer(e *Event) bool {
	exit := o.dockerExit(e)
	if exit == nil || !exit.Inherited || e.repeated {
		return false
	}
	o.awaitAnswer(exit)
	return o.viewDockerd(exit).SaysEnded || errors.Is(context.Cause(exit.Wanted), ErrCollected)
}

// withheld reports whether an event must not go out on a connection now.
func (o *Outbox) withheld(e *Event, conn *connection) bool {
	exit := o.dockerExit(e)
	if exit == nil || !e.repeated && !conn.follows(e.Occurred) {
		return false
	}
	// Wanted is checked last, since a dockerd that has restored has deleted what it found stopped.
	return !o.ports.Restored(exit.Task.ClientStdout()) || o.viewDockerd(exit).SaysEnded || exit.Wanted.Err() != nil
}

// remind repeats an exit that has had its turn, for as long as dockerd may have missed it.
func (o *Outbox) remind(e *Event) {
	exit := e.Docker
	defer o.reminding.Add(-1)
	defer exit.Over()
	for stoodStill := false; o.pause(exit, timeouts.DockerRepeat-timeouts.Subscribers); {
		start, listening := o.probe()
		if !listening {
			continue
		}
		if !start.follows(exit.Started) {
			return
		}
		stoodStill = o.awaitAnswer(exit) || stoodStill
		view, reconnected := o.viewDockerd(exit), start.latest.Add(timeouts.DockerReconnect)
		// Only a dockerd that was suspended reconnects later than that. Without its word, nothing would end the repeats.
		overdue := (view.SaysRunning || o.askDockerd(exit)) && (e.Occurred < reconnected || stoodStill || exit.ExecID != "")
		if view.SaysEnded || exit.Wanted.Err() != nil || o.ports.Clock.Uptime() > reconnected && !overdue {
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
		o.ports.Receive(o.ctx, turn.Done())
	}
}
