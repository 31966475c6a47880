package state

import (
	"fmt"

	"github.com/containerd/errdefs"
)

// Status is where a process is in its life.
type Status string

// The statuses. Those that end in -ing, but for Running, belong to the call that
// entered them, and last until that call is answered.
const (
	Creating Status = "creating"
	Created  Status = "created"
	Starting Status = "starting"
	Running  Status = "running"
	Pausing  Status = "pausing"
	Paused   Status = "paused"
	Stopped  Status = "stopped"
	Deleted  Status = "deleted"
)

// Event is something that happens to a process, or is asked of it.
type Event string

// The events.
const (
	Start      Event = "start"
	Pause      Event = "pause"
	Resume     Event = "resume"
	Delete     Event = "delete"
	Exec       Event = "exec in"
	Update     Event = "update"
	Checkpoint Event = "checkpoint"

	Succeed Event = "complete a call on"
	Fail    Event = "undo a call on"
	Exit    Event = "end"
)

// transitions is the whole state machine. What it lacks is refused.
//
// Creating and Starting have no Exit: an exit waits for them to end, so that it
// never precedes the event that announces the process.
var transitions = map[Status]map[Event]Status{
	Creating: {Succeed: Created, Fail: Deleted},
	Created:  {Start: Starting, Exit: Stopped, Delete: Deleted, Exec: Created, Update: Created},
	Starting: {Succeed: Running, Fail: Created, Exec: Starting},
	Running:  {Pause: Pausing, Exit: Stopped, Exec: Running, Update: Running, Checkpoint: Running},
	Pausing:  {Succeed: Paused, Fail: Running, Exit: Stopped},
	Paused:   {Resume: Running, Exit: Stopped, Update: Paused, Checkpoint: Paused},
	Stopped:  {Delete: Deleted},
	Deleted:  {},
}

// After returns the status that follows an event, or why the event is refused.
func (s Status) After(e Event) (Status, error) {
	if next, ok := transitions[s][e]; ok {
		return next, nil
	}
	kind, noun := error(errdefs.ErrFailedPrecondition), "process"
	if s == Deleted {
		kind = errdefs.ErrNotFound
	}
	// Callers match "cannot exec in a stopped state" and "cannot pause a stopped container" as text.
	switch e {
	case Exec:
		noun = "state"
	case Pause, Update, Checkpoint:
		noun = "container"
	}
	return s, fmt.Errorf("cannot %s a %s %s: %w", e, s, noun, kind)
}

// Ended reports whether the process will never run again.
func (s Status) Ended() bool { return s == Stopped || s == Deleted }
