package keeper

import (
	"bytes"
	"os"
	"time"

	"github.com/sandboxshim/sandboxshim/internal/wire"
)

// A server that owes the keeper something and is silent is replaced after a number
// of heartbeats. Counting beats, not time, spares it when the machine was paused.
const (
	heartbeat = 500 * time.Millisecond
	// stoppedBeats is for one that is stopped, and fits into State's deadline of 2 s.
	stoppedBeats = 2
	// asleepBeats is for one that has no thread running or waiting for a CPU.
	asleepBeats = 7
	// busyBeats is for any other. Killing a server that is only short of CPU would
	// make every keeper start again, and the next server shorter of it.
	busyBeats = 17 * asleepBeats
	// lastWord is the time to read what a server sent just before it fell asleep.
	lastWord = 20 * time.Millisecond
)

// watchdog is the state of a link's heartbeat.
type watchdog struct {
	timer    *time.Timer
	watching bool
	silent   int // heartbeats since the server's last message

	pinging  bool // a Ping is unanswered
	checking bool // a Pong is wanted although nothing else is
	// The latest call when the last Ping was sent, and when the last answered one was.
	pingedAfter, heardAfter uint64
}

func (w *watchdog) pong() { w.heardAfter, w.pinging, w.checking = w.pingedAfter, false, false }

// checkServer makes sure that the server is alive, although nothing is asked of it.
func (k *keeper) checkServer() {
	if k.link != nil {
		k.link.checking = true
		k.watch(k.link)
	}
}

// watch starts the heartbeat, which runs only while the server owes us something.
func (k *keeper) watch(l *link) {
	if l.watching {
		return
	}
	l.watching = true
	if l.timer == nil {
		l.timer = time.AfterFunc(heartbeat, func() { k.beat(l) })
	} else {
		l.timer.Reset(heartbeat)
	}
}

func (k *keeper) beat(l *link) {
	k.mu.Lock()
	defer k.mu.Unlock()
	l.watching = false
	if k.link != l || !k.awaitsServer() {
		l.silent = 0
		return
	}
	k.watch(l)
	if l.silent++; l.silent == stoppedBeats || l.silent%asleepBeats == 0 {
		go k.killIfHung(l, l.pid, l.silent)
	}
	if !l.pinging && l.pid != 0 {
		l.pinging, l.pingedAfter = true, k.lastCall
		k.report(&wire.Ping{})
	}
}

func (k *keeper) awaitsServer() bool {
	for _, c := range k.calls {
		// Every running container has a Wait, so one counts only until the
		// server has shown life after getting it.
		if c.Method != "Wait" || c.Abandoned || c.ID > k.link.heardAfter {
			return true
		}
	}
	for _, p := range k.processes {
		if p.exit != nil && !p.settled {
			return true
		}
	}
	return k.link.pid == 0 || k.link.checking
}

// killIfHung judges a server that has been silent for some beats. The pid is zero
// if it has never spoken.
func (k *keeper) killIfHung(l *link, pid, beats int) {
	if pid == 0 {
		pid, _ = l.launcher.dir.Pid()
	}
	states := threadStates(pid)
	switch {
	case bytes.ContainsRune(states, 'T'):
	case beats >= asleepBeats && !bytes.ContainsRune(states, 'R'):
	case beats >= busyBeats:
	default:
		return
	}
	time.Sleep(lastWord)
	k.mu.Lock()
	spoke := l.silent < beats
	k.mu.Unlock()
	if spoke {
		return
	}
	if err := l.launcher.dir.Kill(pid); err == nil {
		logf("killed the server (pid %d), which did not respond", pid)
	} else if beats == busyBeats {
		logf("the server does not respond, and cannot be replaced: %v", err)
	}
}

// threadStates returns a letter for each thread of a process, as ps shows it.
func threadStates(pid int) (states []byte) {
	threads, _ := os.ReadDir(procPath(pid, "task"))
	for _, thread := range threads {
		stat, _ := os.ReadFile(procPath(pid, "task/"+thread.Name()+"/stat"))
		if i := bytes.LastIndex(stat, []byte(") ")); i >= 0 && i+2 < len(stat) {
			states = append(states, stat[i+2])
		}
	}
	return states
}
