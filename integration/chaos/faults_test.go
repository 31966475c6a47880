package chaos

import (
	"context"
	"errors"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/sandboxshim/sandboxshim/integration/internal/harness"
)

// An arena is a node whose containerd and server get killed.
type arena struct {
	*harness.Node
	// metadata keeps containerd alive while it makes or removes a container, in which no shim has a part.
	metadata sync.RWMutex
	// outage is held from just before containerd's kill until its events are being recorded again.
	outage sync.RWMutex
	epoch  atomic.Int64

	serverKills int
}

// awaitContainerd returns the epoch once containerd is up.
func (a *arena) awaitContainerd() int {
	a.outage.RLock()
	defer a.outage.RUnlock()
	return int(a.epoch.Load())
}

func (a *arena) currentEpoch() int {
	if !a.outage.TryRLock() {
		return duringOutage
	}
	defer a.outage.RUnlock()
	return int(a.epoch.Load())
}

func (a *arena) killedSince(epoch int) bool { return int(a.epoch.Load()) != epoch }

func (a *arena) undisturbed(f func() error) error {
	a.metadata.RLock()
	defer a.metadata.RUnlock()
	return f()
}

func (a *arena) inflict(ctx context.Context, f fault) error {
	time.Sleep(f.delay)
	if !f.containerd {
		return a.killServers(ctx, f.serverKills)
	}
	a.metadata.Lock()
	defer a.metadata.Unlock()
	a.outage.Lock()
	defer a.outage.Unlock()
	a.epoch.Add(1)
	if err := a.StopContainerd(syscall.SIGKILL); err != nil {
		return err
	}
	time.Sleep(f.outage)
	// containerd then comes back to a server that is still recovering.
	return errors.Join(a.killServers(ctx, f.serverKills), a.StartContainerd(ctx))
}

func (a *arena) killServers(ctx context.Context, pauses []time.Duration) error {
	for _, pause := range pauses {
		time.Sleep(pause)
		if err := a.KillServer(ctx); err != nil {
			return err
		}
		a.serverKills++
	}
	return nil
}
