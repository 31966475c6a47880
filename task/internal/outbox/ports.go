package outbox

import (
	"context"
	"net"
	"strings"
	"time"

	eventsapi "github.com/containerd/containerd/api/services/ttrpc/events/v1"
	"github.com/containerd/ttrpc"

	"github.com/sandboxshim/sandboxshim/internal/sys/proc"
	"github.com/sandboxshim/sandboxshim/task/internal/callers"
	"github.com/sandboxshim/sandboxshim/task/internal/disk"
	"github.com/sandboxshim/sandboxshim/task/internal/loop"
	"github.com/sandboxshim/sandboxshim/task/internal/state"
)

// Ports is the world as an outbox sees it. The outbox starts goroutines and waits only
// through these, and never while it holds a lock, so a simulation can decide what runs when.
type Ports struct {
	Clock loop.Clock
	// Receive waits for a value from a channel, and reports false if ctx ends first.
	Receive func(ctx context.Context, from <-chan struct{}) bool
	// Dial connects until ctx ends, and says which process listens. It calls lost if the connection breaks.
	Dial     func(ctx context.Context, address string, lost func()) (eventsapi.TTRPCEventsService, proc.Identity, error)
	Restored func(stdout string) bool // see callers.DockerdHasRestored
	// ViewDockerd gives the zero value if the disk stalls.
	ViewDockerd func(*state.Task) callers.DockerdView
	AskDockerd  func(ctx context.Context, t *state.Task, execID string) bool // see callers.DockerdSaysRunning
}

func systemPorts(ctx context.Context, worker *disk.Client) Ports {
	return Ports{
		Clock: loop.SystemClock{}, Receive: receive, Dial: dialSocket, Restored: callers.DockerdHasRestored, AskDockerd: callers.DockerdSaysRunning,
		ViewDockerd: func(t *state.Task) callers.DockerdView {
			view, _ := disk.Await(ctx, worker, t, disk.Env{}, disk.ViewDockerd{}, disk.UntilStalled)
			return view
		},
	}
}

func receive(ctx context.Context, from <-chan struct{}) bool {
	select {
	case <-from:
		return true
	case <-ctx.Done():
		return false
	}
}

func dialSocket(ctx context.Context, address string, lost func()) (eventsapi.TTRPCEventsService, proc.Identity, error) {
	socket, err := new(net.Dialer).DialContext(ctx, "unix", strings.TrimPrefix(address, "unix://"))
	if err != nil {
		return nil, proc.Identity{}, err
	}
	process := proc.Peer(socket.(*net.UnixConn))
	return newClient(ctx, socket, lost), process, nil
}

func newClient(ctx context.Context, socket net.Conn, lost func()) eventsapi.TTRPCEventsService {
	client := ttrpc.NewClient(socket, ttrpc.WithOnClose(lost))
	context.AfterFunc(ctx, func() { _ = client.Close() })
	return eventsapi.NewTTRPCEventsClient(client)
}

// sleep ends early if ctx does, or if wake has a value.
func (p *Ports) sleep(ctx context.Context, d time.Duration, wake <-chan struct{}) {
	if d <= 0 {
		// Under testing/synctest, timers that are due at once can crash the race detector (golang/go#78156).
		return
	}
	ctx, end := context.WithCancel(ctx)
	defer end()
	defer p.Clock.AfterFunc(d, end)()
	p.Receive(ctx, wake)
}
