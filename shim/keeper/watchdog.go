package keeper

import (
	"fmt"
	"time"

	"github.com/sandboxshim/sandboxshim/internal/wire"
	"github.com/sandboxshim/sandboxshim/shim/keeper/internal/limits"
)

// watchdog is the state of a link's heartbeat, which runs only while the server
// owes the keeper something. The keeper's mutex guards it.
type watchdog struct {
	timer       *time.Timer
	timerSet    bool
	silentBeats int // since the server's last message

	pingPending bool // a Ping is unanswered
	pongWanted  bool // the server owes a Pong, if nothing else
	// The ID of the latest call when the last Ping was sent, and when the last answered one was.
	callAtPing, callAtPong uint64
}

func (w *watchdog) handlePong() {
	w.callAtPong, w.pingPending, w.pongWanted = w.callAtPing, false, false
}

// checkServer makes sure that the server is alive, although nothing is asked of it.
// The caller holds mu.
func (k *keeper) checkServer() {
	if k.link != nil {
		k.link.pongWanted = true
		k.scheduleHeartbeat(k.link)
	}
}

func (k *keeper) scheduleHeartbeat(l *link) {
	if l.timerSet {
		return
	}
	l.timerSet = true
	if l.timer == nil {
		l.timer = time.AfterFunc(limits.Heartbeat, func() { k.heartbeat(l) })
	} else {
		l.timer.Reset(limits.Heartbeat)
	}
}

func (k *keeper) heartbeat(l *link) {
	k.mu.Lock()
	defer k.mu.Unlock()
	l.timerSet = false
	if k.link != l || !k.awaitsServer() {
		l.silentBeats = 0
		return
	}
	k.scheduleHeartbeat(l)
	if l.silentBeats++; l.silentBeats == limits.StoppedBeats || l.silentBeats%limits.AsleepBeats == 0 {
		go k.replaceIfHung(l, l.pid, l.silentBeats)
	}
	if !l.pingPending && l.pid != 0 {
		l.pingPending, l.callAtPing = true, k.lastCall
		k.report(&wire.Ping{})
	}
}

func (k *keeper) awaitsServer() bool {
	for _, c := range k.calls {
		// Every running container has a long poll pending, so one counts only until
		// the server has answered a Ping that followed it.
		if !c.longPoll || c.Abandoned || c.ID > k.link.callAtPong {
			return true
		}
	}
	for _, p := range k.processes {
		if p.exit != nil && !p.settled {
			return true
		}
	}
	return k.link.pid == 0 || k.link.pongWanted
}

// replaceIfHung judges a server that has been silent for some beats. The pid is
// zero if the server has not sent Welcome.
func (k *keeper) replaceIfHung(l *link, pid, beats int) {
	if pid == 0 {
		pid, _ = k.serverDir.Pid()
	}
	states := readThreadStates(pid)
	if states.stuck() && isDying(pid) {
		// Its end of the connection stays open, although a successor may be serving.
		k.cutLink(l, fmt.Errorf("process %d was killed but waits in the kernel, as on a frozen file system", pid))
		return
	}
	if hung := states.stopped() || beats >= limits.AsleepBeats && !states.runnable() || beats >= limits.BusyBeats; !hung {
		return
	}
	time.Sleep(limits.ReadBeforeKill)
	k.mu.Lock()
	spoke := l.silentBeats < beats
	k.mu.Unlock()
	if spoke {
		return
	}
	if err := k.serverDir.Kill(pid); err == nil {
		logf("killed the server (pid %d), which did not respond", pid)
		k.cutLink(l, fmt.Errorf("process %d did not respond, and was killed", pid))
	} else if beats%limits.BusyBeats == 0 {
		k.serverUnavailable(fmt.Errorf("it does not respond, and cannot be replaced: %w", err))
	}
}
