package keeper

import (
	"errors"
	"fmt"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"

	"github.com/sandboxshim/sandboxshim/internal/protocol/wire"
	"github.com/sandboxshim/sandboxshim/internal/sys/proc"
	"github.com/sandboxshim/sandboxshim/shim/keeper/internal/limits"
	"github.com/sandboxshim/sandboxshim/shim/keeper/internal/stderr"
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

	// These two need no mutex.
	caughtUp  atomic.Bool  // the server has answered a Ping, or has owed nothing at a beat
	serverCPU atomic.Int64 // the time.Duration that the server had used at the last look
}

func (w *watchdog) handlePong() {
	w.callAtPong, w.pingPending, w.pongWanted = w.callAtPing, false, false
	w.caughtUp.Store(true)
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
		l.caughtUp.Store(true)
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

// cpuAtWork is far more than the timers of a sleeping server use between two looks.
const cpuAtWork = 100 * time.Millisecond

// mayBeCatchingUp reports whether a server that has been behind since the link began may be busy restoring other pods.
//
// It avoids a look at each of the server's threads. When thousands of keepers do that at once, they
// starve the server, and one of them is bound to miss the thread that runs and kill a healthy server.
func (w *watchdog) mayBeCatchingUp(pid, beats int) bool {
	if w.caughtUp.Load() || beats >= limits.BusyBeats {
		return false
	}
	used, _ := proc.CPUTime(pid)
	before := time.Duration(w.serverCPU.Swap(int64(used)))
	return (beats < limits.AsleepBeats || used-before > cpuAtWork) && proc.Live(pid)
}

// replaceIfHung judges a server that has been silent for some beats. The pid is
// zero if the server has not sent Welcome.
func (k *keeper) replaceIfHung(l *link, pid, beats int) {
	welcomed, isSuccessor := pid != 0, false
	if !welcomed {
		pid, isSuccessor, _ = k.serverDir.Announced()
		if k.serverDir.Inode() != l.dir {
			k.cutLink(l, errors.New("its directory has been replaced")) // The pid is another server's.
			return
		}
	}
	if !isSuccessor && l.mayBeCatchingUp(pid, beats) {
		return
	}
	states := proc.Threads(pid)
	dead := errors.Is(unix.Kill(pid, 0), unix.ESRCH) || proc.Dying(pid) && !states.Runnable()
	if dead && welcomed {
		// A thread that is stuck in the kernel, or a child, keeps its end of the connection open.
		k.cutLink(l, fmt.Errorf("process %d has ended, but its connection has not", pid))
		return
	}
	// A successor that has not taken over gets no credit for being busy.
	if hung := states.Stopped() || beats >= limits.AsleepBeats && (isSuccessor || !states.Runnable()) || beats >= limits.BusyBeats; !hung {
		return
	}
	time.Sleep(limits.ReadBeforeKill)
	k.mu.Lock()
	outdated := k.link != l || l.silentBeats < beats
	k.mu.Unlock()
	if announced, _ := k.serverDir.Pid(); outdated || !welcomed && announced != pid {
		return // The server has spoken, or another has taken its place.
	}
	if !dead && k.serverDir.Kill(pid) == nil {
		stderr.Printf("killed the server (pid %d), which did not respond", pid)
		k.cutLink(l, fmt.Errorf("process %d did not respond, and was killed", pid))
	} else if welcomed {
		// Whoever has the lock now may be a healthy server. The next connection will show that.
		k.cutLink(l, fmt.Errorf("process %d did not respond", pid))
	} else if err := replaceDirectory(k.serverDir, l.dir); err == nil {
		k.cutLink(l, errors.New("nobody answered on its socket"))
	} else if beats%limits.BusyBeats == 0 {
		k.serverUnavailable(err)
	}
}
