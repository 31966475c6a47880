package sim

import (
	"context"
	"errors"
	"time"

	eventsapi "github.com/containerd/containerd/api/services/ttrpc/events/v1"
	"github.com/containerd/ttrpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/types/known/emptypb"

	"github.com/sandboxshim/sandboxshim/internal/server/timeouts"
	"github.com/sandboxshim/sandboxshim/internal/sys/proc"
	"github.com/sandboxshim/sandboxshim/internal/sys/uptime"
	"github.com/sandboxshim/sandboxshim/task/internal/callers"
	"github.com/sandboxshim/sandboxshim/task/internal/state"
)

// containerd is the other end of the clients' connection, and of the outbox.
type containerd struct {
	// The latest process starts at startedAt, and listens from downUntil on. Both may lie ahead.
	startedAt, downUntil time.Duration
	// unidentified says that it runs in another pid namespace.
	unidentified bool
	// socketRemoved says that it runs, but can be sent no events.
	socketRemoved bool
	connections   []*eventConn
	events        map[string]*eventLog // by task ID

	// dockerdRestoredAt is when a dockerd that starts has looked at all its tasks.
	dockerdRestoredAt time.Duration
}

func newContainerd() containerd {
	return containerd{startedAt: -time.Minute, downUntil: -time.Minute, events: map[string]*eventLog{}}
}

func (w *world) restartContainerd() {
	w.stopContainerd(w.between(10*time.Millisecond, 30*time.Second))
	if c := &w.containerd; w.chance(0.5) {
		c.dockerdRestoredAt = max(c.dockerdRestoredAt, c.downUntil+w.between(10*time.Millisecond, 20*time.Second))
	}
}

func (w *world) stopContainerd(outage time.Duration) {
	w.tracef("containerd: dies for %v", outage)
	c := &w.containerd
	c.downUntil = w.now + outage
	c.startedAt = c.downUntil - w.between(10*time.Millisecond, min(outage, timeouts.DaemonLoad))
	c.dropConnections()
	w.keeper.dropClient()
}

func (c *containerd) dropConnections() {
	for _, conn := range c.connections {
		conn.lost()
	}
	c.connections = nil
}

func (w *world) dockerdHasRestored(string) bool { return w.now >= w.containerd.dockerdRestoredAt }

// viewDockerd has a dockerd that saves no OOM kill, and no exit but by deleting the task.
func (w *world) viewDockerd(t *state.Task) callers.DockerdView {
	return callers.DockerdView{SaysRunning: true, Reading: w.unread(w.runOf(t).init) > 0}
}

// eventConn is a server's connection to containerd's event service.
type eventConn struct {
	w      *world
	server *server
	ctx    context.Context
	lost   func()
}

func (w *world) dialContainerd(ctx context.Context, s *server, lost func()) (eventsapi.TTRPCEventsService, proc.Identity, error) {
	c := &w.containerd
	if w.now < c.downUntil || c.socketRemoved {
		return nil, proc.Identity{}, errors.New("connection refused")
	}
	conn := &eventConn{w: w, server: s, ctx: ctx, lost: lost}
	if c.connections = append(c.connections, conn); c.unidentified {
		return conn, proc.Identity{}, nil
	}
	return conn, proc.Identity{Pid: 2, StartTicks: uint64(bootToEpoch.Add(c.startedAt) / uptime.OfTicks(1))}, nil
}

func (c *eventConn) Forward(_ context.Context, m *eventsapi.ForwardRequest) (*emptypb.Empty, error) {
	w := c.w
	if !c.step() {
		return nil, ttrpc.ErrClosed
	}
	e := w.findEvent(m.GetEnvelope())
	if w.checkSending(e); !c.travel() {
		return nil, ttrpc.ErrClosed
	}
	if w.strikes(eventFailure) {
		return nil, status.Error(codes.Internal, "injected failure")
	}
	if w.checkArrival(e); w.strikes(lostReply) {
		c.lost()
	}
	if !c.travel() {
		return nil, ttrpc.ErrClosed
	}
	return new(emptypb.Empty), nil
}

// travel takes the time of a request or a reply, and reports whether the connection has lasted.
func (c *eventConn) travel() bool {
	over := false
	defer c.w.after(c.w.delay(5*time.Millisecond, eventStall), func() { over = true }).stop()
	c.w.threads.block(func() bool { return over || c.ctx.Err() != nil })
	return c.step()
}

// step is a point at which the server may crash. It reports whether the connection is open.
func (c *eventConn) step() bool {
	if l := c.w.keeper.link; l != nil && l.server == c.server {
		l.stepThat(false)
	}
	return c.ctx.Err() == nil
}
