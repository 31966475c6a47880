package keeper

import (
	"bufio"
	"errors"
	"fmt"
	"maps"
	"os"
	"slices"
	"time"

	"github.com/sandboxshim/sandboxshim/internal/rendezvous"
	"github.com/sandboxshim/sandboxshim/internal/wire"
	"github.com/sandboxshim/sandboxshim/shim/keeper/internal/frames"
)

const (
	minRetry = 2 * time.Millisecond
	maxRetry = time.Second
	// giveUpAfter is the number of failed starts after which a keeper with
	// nothing to lose tells its callers.
	giveUpAfter = 8
	// giveUpAfterKills is the same for servers that may only have been killed.
	giveUpAfterKills = 4 * giveUpAfter
)

// link is a connection to one server.
type link struct {
	sender   *wire.Sender
	launcher *launcher
	pid      int // known from Welcome

	watchdog
}

// keepLinked connects to a server, and to the next when that one ends.
func (k *keeper) keepLinked(l *launcher) {
	failures, retry := 0, minRetry
	for {
		limit := giveUpAfter
		conn, err := l.connect()
		if err == nil {
			if k.converse(conn, &link{launcher: l}) {
				l.awaitDeparture()
				failures, retry = 0, minRetry
				continue
			}
			var ownFault bool
			if ownFault, err = l.failed(); !ownFault {
				limit = giveUpAfterKills
			}
		}
		if !errors.Is(err, rendezvous.ErrClaimed) {
			if failures++; failures%limit == 0 {
				k.serverUnavailable(err)
			}
		}
		time.Sleep(retry)
		retry = min(2*retry, maxRetry)
	}
}

// converse serves one server until it ends, and reports whether it took the pod on.
func (k *keeper) converse(conn *os.File, l *link) (welcomed bool) {
	defer conn.Close()
	l.sender = wire.NewSender(conn)
	k.attach(l)
	defer k.detach(l)

	r := bufio.NewReaderSize(conn, wire.BufferSize)
	for {
		frame, err := wire.ReadFrame(r)
		if err != nil {
			return welcomed
		}
		if w, ok := frame.Message.(*wire.Welcome); ok {
			welcomed = true
			l.launcher.served(int(w.Pid))
		}
		k.obey(l, frame)
	}
}

// attach tells a new server everything.
func (k *keeper) attach(l *link) {
	k.mu.Lock()
	defer k.mu.Unlock()
	k.link = l
	k.report(&k.hello)
	for key, value := range k.records {
		k.report(&wire.Record{Key: key, Value: value})
	}
	for _, p := range k.processes {
		if p.exit != nil && !p.settled {
			k.report(p.exit)
		}
	}
	for _, id := range slices.Sorted(maps.Keys(k.calls)) {
		k.sendCall(k.calls[id])
	}
	k.report(&wire.Synced{})
	if k.terminating {
		k.report(&wire.Terminating{})
	}
}

func (k *keeper) detach(l *link) {
	k.mu.Lock()
	defer k.mu.Unlock()
	k.link = nil
	l.timer.Stop()
	if l.pid != 0 {
		for _, c := range k.calls {
			c.Crashes++
		}
	}
}

// report sends a message to the server, if there is one. The caller holds mu.
func (k *keeper) report(m wire.Message) {
	l := k.link
	if l == nil {
		return
	}
	l.sender.Send(m)
	k.watch(l)
}

// serverUnavailable fails the calls of a keeper that has no task yet. With a
// task it never does: containerd takes a failed Wait or State for an exit.
func (k *keeper) serverUnavailable(cause error) {
	message := fmt.Sprintf("the shim's server does not start: %v", cause)
	logf("%s", message)
	k.mu.Lock()
	defer k.mu.Unlock()
	if len(k.records) > 0 {
		return
	}
	for id := range k.calls {
		k.finishCall(id, frames.Failure(frames.Unavailable, message))
	}
	k.leaveIfDone()
}
