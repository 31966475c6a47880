package keeper

import (
	"os"
	"sync"
	"time"

	"github.com/sandboxshim/sandboxshim/internal/wire"
)

const (
	// lastCalls is how long a terminating keeper stays after the last exit, for
	// containerd to hear of it and delete the task.
	lastCalls = 250 * time.Millisecond
	// finalFlush is how long output may then take to drain.
	finalFlush = 2 * time.Second
)

// terminate makes the keeper leave as soon as its processes have ended and their
// exits are recorded. It ends none of them.
func (k *keeper) terminate() {
	k.mu.Lock()
	defer k.mu.Unlock()
	k.terminating = true
	k.report(&wire.Terminating{})
	k.leaveIfDone()
}

// shutdown speaks for one connection. On another, a starting containerd may be
// between Connect and Pids, and would keep a task whose shim left just then.
// The caller holds mu.
func (k *keeper) shutdown(c *client) {
	k.part(c)
	if !k.hasTasks() {
		k.dismiss()
	}
	k.leaveIfDone()
}

// dismiss bounds the wait for the open connections, since containerd leaks one
// whose task it fails to load. The caller holds mu.
func (k *keeper) dismiss() {
	k.dismissedAt = time.Now()
	time.AfterFunc(clientWait, func() {
		k.mu.Lock()
		defer k.mu.Unlock()
		k.leaveIfDone()
	})
}

// hasTasks goes by the answers, which the server leaves for every task that exists.
func (k *keeper) hasTasks() bool { return len(k.answers) > 0 }

// part stops a connection from holding the keeper. The caller holds mu.
func (k *keeper) part(c *client) {
	if !c.parted {
		c.parted = true
		k.clients--
	}
}

// leaveIfDone ends the process if nothing needs it. The caller holds mu.
func (k *keeper) leaveIfDone() {
	switch {
	case k.leaving:
	case k.unused():
		// Unlink first: whoever sees the socket close may then make a new one.
		_ = os.Remove(k.hello.Socket)
		os.Exit(0)
	case k.terminating && k.atRest():
		time.AfterFunc(lastCalls, k.leaveTasks)
	}
}

func (k *keeper) unused() bool {
	dismissed := !k.dismissedAt.IsZero() && time.Since(k.dismissedAt) >= clientWait
	return (dismissed || k.clients == 0) && k.expected+k.busy+len(k.calls)+len(k.records)+len(k.processes) == 0
}

// atRest reports whether every process has a recorded exit and no work is under way.
func (k *keeper) atRest() bool {
	for _, p := range k.processes {
		if !p.settled {
			return false
		}
	}
	for _, c := range k.calls {
		if c.Method != "Wait" {
			return false
		}
	}
	return k.busy == 0
}

// leaveTasks ends a terminating keeper whose tasks nobody has deleted.
func (k *keeper) leaveTasks() {
	k.mu.Lock()
	defer k.mu.Unlock()
	if k.leaving || !k.atRest() {
		return
	}
	k.leaving = true
	_ = os.Remove(k.hello.Socket)
	var flushing sync.WaitGroup
	for _, p := range k.processes {
		flushing.Go(p.close)
	}
	time.AfterFunc(finalFlush, func() { os.Exit(0) })
	go func() {
		flushing.Wait()
		os.Exit(0)
	}()
}
