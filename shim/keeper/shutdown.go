package keeper

import (
	"bytes"
	"os"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/sandboxshim/sandboxshim/internal/protocol/wire"
	"github.com/sandboxshim/sandboxshim/shim/keeper/internal/limits"
	"github.com/sandboxshim/sandboxshim/shim/keeper/internal/stderr"
)

// When the machine shuts down, a keeper leaves as soon as its processes have ended
// and their exits are recorded, so that init need not wait for it. At any other time
// that would make containerd forget the tasks, exits and all. So SIGTERM alone is
// not enough: the keeper wants evidence from systemd, or else from the server.

const maxSystemdTries = 4

// shutdownState is what a keeper knows about a shutdown of the machine.
type shutdownState struct {
	// When the keeper last got SIGTERM, unless its init is systemd, and when the server did.
	keeperSignalled, serverSignalled time.Time
	// serverReports says that the latest server sends ShuttingDown. One of protocol
	// version 1 does not, and with that the keeper's own SIGTERM has to do.
	serverReports bool
	// judged is closed when the latest SIGTERM has been judged, and is nil from then on.
	judged chan struct{}
	// until is when the shutdown turns out to have been none. It is zero outside one.
	until time.Time
}

func isRecent(signalled time.Time) bool { return time.Since(signalled) < limits.SignalPair }

// signalsAgree reports whether SIGTERM has gone to both the keeper and the server.
func (s shutdownState) signalsAgree() bool {
	return isRecent(s.keeperSignalled) && (isRecent(s.serverSignalled) || !s.serverReports)
}

// isSuspected reports whether a shutdown has begun, or a SIGTERM may yet turn out to be one.
func (s shutdownState) isSuspected() bool {
	return !s.until.IsZero() || s.judged != nil || isRecent(s.keeperSignalled)
}

// handleSIGTERM notes the signal, and judges it in the background.
func (k *keeper) handleSIGTERM() {
	judged := make(chan struct{})
	k.mu.Lock()
	k.shutdown.judged = judged
	k.mu.Unlock()
	go func() {
		defer close(judged)
		isSystemd, stopping := k.askSystemd(true)
		k.mu.Lock()
		defer k.mu.Unlock()
		if k.shutdown.judged == judged {
			k.shutdown.judged = nil
		}
		if !isSystemd {
			k.shutdown.keeperSignalled = time.Now()
		}
		if stopping || k.shutdown.signalsAgree() {
			k.beginShutdown()
		} else {
			stderr.Printf("got SIGTERM with no sign of a shutdown so far, and stays for its tasks")
		}
	}()
}

// checkShutdown handles CheckShutdown.
func (k *keeper) checkShutdown(inUnit bool) {
	k.mu.Lock()
	judged, known := k.shutdown.judged, !k.shutdown.until.IsZero()
	k.mu.Unlock()
	if judged != nil {
		<-judged
	} else if _, stopping := k.askSystemd(inUnit && !known); stopping {
		k.mu.Lock()
		defer k.mu.Unlock()
		k.beginShutdown()
	}
}

// handleServerSIGTERM handles ShuttingDown. The caller holds mu.
func (k *keeper) handleServerSIGTERM() {
	if k.shutdown.serverSignalled = time.Now(); k.shutdown.signalsAgree() {
		k.beginShutdown()
	}
}

// askSystemd reports whether pid 1 is systemd, and whether it is shutting down.
// Before the last stage that takes a run of systemctl, which only an early check makes.
func (k *keeper) askSystemd(early bool) (isSystemd, stopping bool) {
	name, _ := os.ReadFile("/proc/1/comm")
	switch string(bytes.TrimSpace(name)) {
	case "systemd-shutdow": // the last stage, whose name the kernel cuts short
		return true, true
	case "systemd":
		// An earlier stage stops units and sessions, and the keeper or a container may be in one.
		return true, early && k.systemdState() == "stopping"
	default:
		return false, false
	}
}

func (k *keeper) systemdState() string {
	ask := &wire.Run{Path: "/usr/bin/env", Args: []string{"systemctl", "is-system-running"}, Timeout: limits.AskSystemd}
	result := k.runPlain(ask, nil)
	// systemd goes on signalling for as long as it finds new processes in the unit.
	for tries := 1; tries < maxSystemdTries && unix.WaitStatus(result.WaitStatus).Signaled(); tries++ {
		time.Sleep(limits.AskSystemdAgain)
		result = k.runPlain(ask, nil)
	}
	return string(bytes.TrimSpace(result.Output))
}

// beginShutdown starts to watch for the moment to leave. It ends no process. The caller holds mu.
func (k *keeper) beginShutdown() {
	if k.shutdown.until.IsZero() {
		go k.leaveOnceAtRest()
	}
	k.shutdown.until = time.Now().Add(wire.ShutdownLasts)
	k.report(&wire.Terminating{})
	// The SIGTERM may have reached a container first.
	for _, p := range k.processes {
		if p.exit != nil && p.exit.WaitStatus == 0 && !p.exit.MayBeShutdown && !p.settled {
			marked := *p.exit
			marked.MayBeShutdown, p.exit = true, &marked
			k.startJob(func() { p.writeJournal(&marked) })
		}
	}
}

// leaveOnceAtRest ends the process when two checks in a row find it at rest.
func (k *keeper) leaveOnceAtRest() {
	k.mu.Lock()
	defer k.mu.Unlock()
	for wasAtRest := false; time.Now().Before(k.shutdown.until); {
		atRest := k.atRest()
		if atRest && wasAtRest {
			k.leaveTasks()
			return
		}
		wasAtRest = atRest
		k.mu.Unlock()
		time.Sleep(limits.Grace)
		k.mu.Lock()
	}
	k.shutdown.until = time.Time{}
}

// atRest reports whether every process has a recorded exit and no work is under way.
func (k *keeper) atRest() bool {
	for _, p := range k.processes {
		if !p.settled {
			return false
		}
	}
	for _, c := range k.calls {
		if !c.longPoll {
			return false
		}
	}
	return k.jobs == 0
}

// leaveTasks ends a keeper whose tasks nobody has deleted, after their last output.
func (k *keeper) leaveTasks() {
	k.leaving = true
	k.unlinkSocket()
	var draining sync.WaitGroup
	for _, p := range k.processes {
		draining.Go(p.stdio.Drain)
	}
	go func() {
		runAtMost(limits.LastOutput, draining.Wait)
		os.Exit(0)
	}()
}
