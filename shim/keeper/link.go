package keeper

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"os"
	"slices"
	"time"

	"golang.org/x/sys/unix"

	"github.com/sandboxshim/sandboxshim/internal/protocol/refusal"
	"github.com/sandboxshim/sandboxshim/internal/protocol/rendezvous"
	"github.com/sandboxshim/sandboxshim/internal/protocol/wire"
	"github.com/sandboxshim/sandboxshim/internal/sys/proc"
	"github.com/sandboxshim/sandboxshim/internal/sys/unixsock"
	"github.com/sandboxshim/sandboxshim/shim/keeper/internal/frames"
	"github.com/sandboxshim/sandboxshim/shim/keeper/internal/limits"
	"github.com/sandboxshim/sandboxshim/shim/keeper/internal/stderr"
)

const (
	// giveUpAfter is the number of failed starts after which a keeper with
	// nothing to lose tells its callers.
	giveUpAfter = 8
	// giveUpAfterKills is the same for servers that may only have been killed.
	giveUpAfterKills = 4 * giveUpAfter
)

// link is a connection to one server.
type link struct {
	conn   *os.File
	sender *wire.Sender
	dir    rendezvous.Inode // of the directory that had the socket
	ended  chan struct{}    // closed when the connection has ended

	// Guarded by the keeper's mutex.
	pid    int   // zero until Welcome
	cutFor error // why the keeper ended the connection, if it did
	watchdog
}

// keepLinked connects to a server, and to the next when that connection ends.
func (k *keeper) keepLinked(servers *launcher) {
	pauses := limits.Reconnects()
	for {
		began := time.Now()
		pid := k.serveNextServer(servers)
		if time.Since(began) > limits.ServerStarts().Longest() {
			pauses.Reset()
		}
		if proc.Dying(pid) {
			awaitExit(pid)
		} else if unix.Kill(pid, 0) == nil {
			// The server has closed this connection on purpose, and may do so again.
			time.Sleep(pauses.Next())
		}
	}
}

// serveNextServer tries servers until one takes the pod on. It returns that
// server's pid when the connection has ended.
func (k *keeper) serveNextServer(servers *launcher) int {
	pauses := limits.ServerStarts()
	for failures := 0; ; {
		limit := giveUpAfter
		// Looking afterwards could pair an old server's socket with a new server's directory.
		dir := servers.dir.Inode()
		conn, err := servers.connect()
		if err == nil {
			l := &link{conn: conn, sender: wire.NewSender(conn), dir: cmp.Or(dir, servers.dir.Inode())}
			if k.serveLink(l, servers); l.pid != 0 {
				return l.pid
			}
			// A server that cannot be killed costs a second each time, so few tries must do.
			if err = l.cutFor; err == nil {
				var ownFault bool
				if ownFault, err = servers.explainFailure(); !ownFault {
					limit = giveUpAfterKills
				}
			}
		}
		if !errors.Is(err, rendezvous.ErrClaimed) {
			if failures++; failures%limit == 0 {
				k.serverUnavailable(err)
			}
		}
		time.Sleep(pauses.Next())
	}
}

// serveLink carries out a server's orders until the connection ends. After that, l no longer changes.
func (k *keeper) serveLink(l *link, servers *launcher) {
	defer l.conn.Close()
	k.attach(l)
	defer k.detach(l)

	orders := wire.NewOrderReader(l.conn)
	for {
		frame, err := orders.Read()
		if err != nil {
			return
		}
		k.handleOrder(l, frame)
		if welcome, ok := frame.Message.(*wire.Welcome); ok {
			servers.noteWorking(int(welcome.Pid))
			k.repairSocket()
		}
	}
}

// cutLink ends a connection whose server cannot close it. What that server has
// sent is still read, and it can send no more.
func (k *keeper) cutLink(l *link, reason error) {
	k.mu.Lock()
	defer k.mu.Unlock()
	if k.link == l {
		l.cutFor = reason
		unixsock.Control(l.conn, func(fd int) { _ = unix.Shutdown(fd, unix.SHUT_RDWR) })
	}
}

// attach tells a new server everything.
func (k *keeper) attach(l *link) {
	k.mu.Lock()
	defer k.mu.Unlock()
	k.link, l.ended = l, make(chan struct{})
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
	if !k.shutdown.until.IsZero() {
		k.report(&wire.Terminating{})
	}
}

func (k *keeper) detach(l *link) {
	k.mu.Lock()
	defer k.mu.Unlock()
	k.link = nil
	close(l.ended)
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
	k.scheduleHeartbeat(l)
}

// serverUnavailable fails the calls of a keeper that has no task yet. With a task
// they wait on, because containerd takes some failed calls for the task's exit.
func (k *keeper) serverUnavailable(cause error) {
	message := fmt.Sprintf("the shim's server does not start: %v", cause)
	stderr.Printf("%s", message)
	k.mu.Lock()
	defer k.mu.Unlock()
	if len(k.records) > 0 {
		return
	}
	for id, c := range k.calls {
		// A connection is for one task. Its later calls only clean up.
		if !c.client.refused {
			c.client.refused = true
			refusal.Count(k.serverDir, refusal.Server)
		}
		k.finishCall(id, frames.Failure(frames.Unavailable, message))
	}
	k.leaveIfUnused()
}
