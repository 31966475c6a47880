package state

import (
	"fmt"

	"github.com/containerd/errdefs"
)

// Status is where a process is in its life.
type Status string

// The statuses that belong to the request that entered them, and last until it is answered.
const (
	Mounting   Status = "mounting"   // Create is preparing the bundle, and has not run the runtime
	Unmounting Status = "unmounting" // Create has failed by then, and is being rolled back
	Creating   Status = "creating"
	Undoing    Status = "undoing" // Create has failed later, and is being rolled back
	Starting   Status = "starting"
	Pausing    Status = "pausing"
	Deleted    Status = "deleted" // also the last status of a process that has been forgotten
)

// The other statuses.
const (
	Created     Status = "created"
	Aborted     Status = "aborted" // an exec failed to start, and gets no second try
	Running     Status = "running"
	Paused      Status = "paused"
	Settling    Status = "settling"    // the process has exited, and that is being recorded
	Flushing    Status = "flushing"    // the exit is announced, but Wait is held for a moment while readers catch up
	Withholding Status = "withholding" // as Flushing, but the exit is withheld
	Withheld    Status = "withheld"    // the exit is recorded, but no client is told until its reader has taken a backlog
	Stopped     Status = "stopped"
	Recovered   Status = "recovered" // a stopped task that was made from its record, and has no process
	Tombstone   Status = "tombstone" // Delete has been answered, but containerd may ask for the exit again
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
	Succeed  Event = "complete a step of"   // the work that the status stands for is done
	Fail     Event = "undo a step of"       // that work has failed
	Abort    Event = "give up"              // an exec's Start has failed
	Exit     Event = "end"                  // the keeper has reported the process's exit
	Withhold Event = "withhold the exit of" // the exit is recorded, and its reader is far behind
	Disclose Event = "disclose the exit of" // the reader has caught up, or a client will not wait for that
	Bury     Event = "bury"                 // Delete is being answered
	Discard  Event = "discard"              // the process goes with its task, or with its keeper
)

// transitions is the whole state machine. An event that a row lacks is refused.
//
// Creating and Starting have no Exit. The keeper's report waits until they are
// over, so that an exit never comes before the event that announces the process.
// Settling has Exec because State still says running, and containerd's tests count on that.
var transitions = map[Status]map[Event]Status{
	Mounting:    {Succeed: Creating, Fail: Unmounting, Discard: Deleted},
	Unmounting:  {Discard: Deleted},
	Creating:    {Succeed: Created, Fail: Undoing, Discard: Deleted},
	Undoing:     {Discard: Deleted},
	Created:     {Start: Starting, Exit: Settling, Delete: Deleted, Exec: Created, StartExec: Created, Update: Created, Discard: Deleted},
	Starting:    {Succeed: Running, Fail: Created, Abort: Aborted, Exec: Starting, StartExec: Starting, Discard: Deleted},
	Aborted:     {Delete: Deleted, Discard: Deleted},
	Running:     {Pause: Pausing, Exit: Settling, Exec: Running, StartExec: Running, Update: Running, Checkpoint: Running, Discard: Deleted},
	Pausing:     {Succeed: Paused, Fail: Running, Exit: Settling, StartExec: Pausing, Discard: Deleted},
	Paused:      {Resume: Running, Exit: Settling, StartExec: Paused, Update: Paused, Checkpoint: Paused, Discard: Deleted},
	Settling:    {Succeed: Flushing, Withhold: Withholding, Exec: Settling, Discard: Deleted},
	Flushing:    {Succeed: Stopped, Delete: Deleted, Discard: Deleted},
	Withholding: {Succeed: Withheld, Disclose: Flushing, Delete: Deleted, Discard: Deleted},
	Withheld:    {Disclose: Stopped, Delete: Deleted, Discard: Deleted},
	Stopped:     {Delete: Deleted, Discard: Deleted},
	Recovered:   {Delete: Deleted, Discard: Deleted},
	Deleted:     {Bury: Tombstone, Discard: Deleted},
	Tombstone:   {Discard: Deleted},
}

// After returns the status that follows an event, or why the event is refused.
func (s Status) After(e Event) (Status, error) {
	if next, ok := transitions[s][e]; ok {
		return next, nil
	}
	kind, adjective, noun := error(errdefs.ErrFailedPrecondition), s, "process"
	switch {
	case s.IsDeleted():
		kind, adjective = errdefs.ErrNotFound, Deleted
	case s == Aborted || s == Settling || s.Ended():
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
func (s Status) Visible() bool { return s.Stored() != Creating && !s.IsDeleted() }

// Frozen reports whether the container is paused, or about to be.
func (s Status) Frozen() bool { return s == Pausing || s == Paused }

// Ended reports whether the process's exit has been settled, or never will be.
func (s Status) Ended() bool { return s.Stored() == Stopped || s.IsDeleted() }

// IsWithheld reports whether clients still take an ended process to be running.
func (s Status) IsWithheld() bool { return s == Withholding || s == Withheld }

// IsDeleted reports whether the process has been deleted, even if it is still remembered.
func (s Status) IsDeleted() bool { return s == Deleted || s == Tombstone }
