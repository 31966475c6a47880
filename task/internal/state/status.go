package state

import (
	"cmp"
	"fmt"

	"github.com/containerd/errdefs"
)

// Status is where a process is in its life.
type Status string

// The statuses. Creating, Undoing, Starting and Pausing belong to the request
// that entered them, and last until that request is answered.
const (
	Creating Status = "creating"
	Undoing  Status = "undoing" // Create has failed, and is being rolled back
	Created  Status = "created"
	Starting Status = "starting"
	Aborted  Status = "aborted" // an exec failed to start, and gets no second try
	Running  Status = "running"
	Pausing  Status = "pausing"
	Paused   Status = "paused"
	Settling Status = "settling" // the process has exited, and that is being recorded
	Flushing Status = "flushing" // the exit is announced, but Wait is held while readers catch up
	Stopped  Status = "stopped"
	Deleted  Status = "deleted"
)

// Event is something that happens to a process, or is asked of it. Its text
// completes the sentence "cannot ... a stopped process".
type Event string

// The events that clients ask for.
const (
	Start      Event = "start"
	Pause      Event = "pause"
	Resume     Event = "resume"
	Delete     Event = "delete"
	Exec       Event = "exec in"
	StartExec  Event = "start an exec in"
	Update     Event = "update"
	Checkpoint Event = "checkpoint"
)

// The events that the server brings about.
const (
	Succeed Event = "complete a step of" // the work that the status stands for is done
	Fail    Event = "undo a step of"     // that work has failed
	Abort   Event = "give up"            // an exec's Start has failed
	Exit    Event = "end"                // the keeper has reported the process's exit
	Discard Event = "discard"            // the process goes with its task, or with its keeper
)

// transitions is the whole state machine. An event that a row lacks is refused.
//
// Creating and Starting have no Exit. The keeper's report waits until they are
// over, so that an exit never comes before the event that announces the process.
// Settling has Exec because State still says running, and containerd's tests count on that.
var transitions = map[Status]map[Event]Status{
	Creating: {Succeed: Created, Fail: Undoing, Discard: Deleted},
	Undoing:  {Discard: Deleted},
	Created:  {Start: Starting, Exit: Settling, Delete: Deleted, Exec: Created, StartExec: Created, Update: Created, Discard: Deleted},
	Starting: {Succeed: Running, Fail: Created, Abort: Aborted, Exec: Starting, StartExec: Starting, Discard: Deleted},
	Aborted:  {Delete: Deleted, Discard: Deleted},
	Running:  {Pause: Pausing, Exit: Settling, Exec: Running, StartExec: Running, Update: Running, Checkpoint: Running, Discard: Deleted},
	Pausing:  {Succeed: Paused, Fail: Running, Exit: Settling, StartExec: Pausing, Discard: Deleted},
	Paused:   {Resume: Running, Exit: Settling, StartExec: Paused, Update: Paused, Checkpoint: Paused, Discard: Deleted},
	Settling: {Succeed: Flushing, Exec: Settling, Discard: Deleted},
	Flushing: {Succeed: Stopped, Delete: Deleted, Discard: Deleted},
	Stopped:  {Delete: Deleted, Discard: Deleted},
	Deleted:  {Discard: Deleted},
}

// After returns the status that follows an event, or why the event is refused.
func (s Status) After(e Event) (Status, error) {
	if next, ok := transitions[s][e]; ok {
		return next, nil
	}
	kind, adjective, noun := error(errdefs.ErrFailedPrecondition), s, "process"
	switch s {
	case Deleted:
		kind = errdefs.ErrNotFound
	case Aborted, Settling, Flushing:
		adjective = Stopped
	}
	// Callers match "cannot exec in a stopped state" and "cannot pause a stopped container" as text.
	switch e {
	case Exec:
		noun = "state"
	case Pause, Update, Checkpoint, StartExec:
		noun = "container"
	}
	return s, fmt.Errorf("cannot %s a %s %s: %w", e, adjective, noun, kind)
}

// Allows returns why an event is refused, or nil.
func (s Status) Allows(e Event) error {
	_, err := s.After(e)
	return err
}

// Visible reports whether clients can see a process with this status.
func (s Status) Visible() bool { return s != Creating && s != Undoing && s != Deleted }

// Frozen reports whether the container is paused, or about to be.
func (s Status) Frozen() bool { return s == Pausing || s == Paused }

// Ended reports whether the process's exit has been announced, or never will be.
func (s Status) Ended() bool { return s == Flushing || s == Stopped || s == Deleted }

// storedAs has the statuses that format 1 has no word for. Decode tells the first
// two by other fields, and the keeper reports an exit again until it is settled.
var storedAs = map[Status]Status{Undoing: Creating, Aborted: Created, Settling: Running, Flushing: Stopped}

// MarshalText returns the status as it is stored, and as sandboxctl shows it.
func (s Status) MarshalText() ([]byte, error) { return []byte(cmp.Or(storedAs[s], s)), nil }
