package keeper

import (
	"os"
	"time"

	"github.com/sandboxshim/sandboxshim/shim/keeper/internal/limits"
)

// A keeper exits when it stores nothing, has no work, and no connection needs it.
// The caller of every method in this file holds mu.

// expectClient keeps the keeper from leaving between a start command and the
// connection that containerd then makes.
func (k *keeper) expectClient() {
	k.expectedClients++
	k.expectedUntil = time.Now().Add(limits.ClientWait)
	k.checkAfterClientWait()
}

// clientIsDone stops a connection from holding the keeper, although it may stay open.
func (k *keeper) clientIsDone(c *client) {
	if !c.done {
		c.done = true
		k.activeClients--
	}
}

// endConnection handles a request with which containerd lets go of the shim. That
// speaks for one connection only. On another, a starting containerd may be in the
// middle of loading a task, and would keep it if the shim left just then.
func (k *keeper) endConnection(c *client) {
	k.clientIsDone(c)
	k.connectionEnded = true
	if !k.hasTasks() {
		k.limitActiveClients()
	}
	k.leaveIfUnused()
}

// limitActiveClients bounds the time for which open connections hold a keeper
// with no task, since containerd leaks one whose task it fails to load.
func (k *keeper) limitActiveClients() {
	k.activeUntil = time.Now().Add(limits.ClientWait)
	k.checkAfterClientWait()
}

func (k *keeper) checkAfterClientWait() {
	time.AfterFunc(limits.ClientWait, func() {
		k.mu.Lock()
		defer k.mu.Unlock()
		if !time.Now().Before(k.expectedUntil) {
			k.expectedClients = 0
		}
		k.leaveIfUnused()
	})
}

// hasTasks goes by the answers, which the server leaves for every task that exists.
func (k *keeper) hasTasks() bool { return len(k.answers) > 0 }

// leaveIfUnused ends the process if nothing needs it.
func (k *keeper) leaveIfUnused() {
	if k.leaving || k.expectedClients+k.jobs+len(k.calls)+len(k.records)+len(k.processes) > 0 {
		return
	}
	if k.activeClients == 0 || !k.activeUntil.IsZero() && !time.Now().Before(k.activeUntil) {
		k.unlinkSocket()
		os.Exit(0)
	}
}
