// Package callers knows containerd's clients that need more of a shim than the Task API
// says: how to recognise each, and what it needs. The rest of the server asks for the
// need and not for the name.
package callers

import (
	"time"

	"github.com/sandboxshim/sandboxshim/task/internal/state"
)

// Needs is what the client of a task needs beyond the Task API. Most clients need nothing.
type Needs struct {
	// DrainsFirst says that the client is sure to come back for init's output, and never for an exec's.
	// It reads a running task's output at its own pace. But once it knows that the task has stopped,
	// it reads the rest before it goes on, and allows little time for that. So its spool is small,
	// and it hears of an exit only when it has caught up.
	DrainsFirst bool
	// DrainLimit, if set, is how long it can go on reading once it has heard of the exit. What it cannot read by then is dropped.
	DrainLimit time.Duration
	// DropsFIFOs says that it removes init's FIFOs if it is stopped inside Start, and needs them when it returns.
	DropsFIFOs bool
	// HearsOnlyEvents says that it never calls Wait, so that an exit event which it misses is lost.
	HearsOnlyEvents bool
	// TakesOver says that it runs inside containerd, and judges each task by one look when that starts.
	// It kills a created task, and has the container tried again. It takes a stopped one to have run, and
	// deletes it. If that is slow, it calls the container unknown, and the kubelet runs it again.
	TakesOver bool
	// ForgetsOOM says that it knows of an OOM kill only by the event, which it saves some time after containerd has taken it.
	ForgetsOOM bool
}

// Of returns the needs of a task's client, which is known by where it keeps its FIFOs.
func Of(t *state.Task) Needs {
	switch {
	case readByDocker(t):
		return docker
	case readByCRI(t):
		return cri
	}
	return Needs{}
}

// LimitsReading reports whether a recovered task's client gives up the exit if the output takes it too long.
func LimitsReading(t *state.Task) bool { return Of(t).DrainsFirst || JudgesForItself(t) }

// JudgesForItself reports whether a task's client calls the exit unknown if it finds no task. It would
// take a task's 255 for the program's own. After a reboot the FIFOs are gone, so this goes by the namespace.
func JudgesForItself(t *state.Task) bool { return inDockersNamespace(t) || inCRIsNamespace(t) }
