package outbox

import (
	"cmp"
	"context"
	"maps"
	"slices"
	"sync"
	"sync/atomic"

	eventsapi "github.com/containerd/containerd/api/services/ttrpc/events/v1"

	"github.com/sandboxshim/sandboxshim/internal/server/timeouts"
	"github.com/sandboxshim/sandboxshim/internal/sys/uptime"
)

// daemonLink is the connection to containerd that all queues share.
type daemonLink struct {
	ctx   context.Context
	ports Ports
	// mayDial has a token that lets one queue at a time connect, while the others wait.
	mayDial chan struct{}
	retry   chan struct{}
	current atomic.Pointer[connection]

	mu        sync.Mutex
	addresses map[string]uint64 // the highest rank that each was given
	lastStart daemonStart
	// lastRefused is the latest moment at which nobody was listening.
	lastRefused uptime.Instant
}

type connection struct {
	daemonStart
	events eventsapi.TTRPCEventsService
	// ctx ends when either side closes the connection.
	ctx   context.Context
	close context.CancelFunc
}

func newDaemonLink(ctx context.Context, address string, ports Ports) *daemonLink {
	d := &daemonLink{ctx: ctx, ports: ports, mayDial: make(chan struct{}, 1), retry: make(chan struct{}, 1), addresses: map[string]uint64{address: 0}}
	d.mayDial <- struct{}{}
	return d
}

// AddAddress notes a ttrpc address that containerd has had, which changes with its
// configuration. Addresses are tried from the highest rank down.
func (d *daemonLink) AddAddress(address string, rank uint64) {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.addresses[address] = max(d.addresses[address], rank)
}

// Reachable reports whether containerd is listening.
func (d *daemonLink) Reachable() bool {
	_, listening := d.probe()
	return listening
}

func (d *daemonLink) probe() (_ daemonStart, listening bool) {
	conn := d.dialAny()
	if conn == nil {
		return daemonStart{}, false
	}
	conn.close()
	return conn.daemonStart, true
}

// dialAny returns nil if nobody listens at any address.
func (d *daemonLink) dialAny() *connection {
	began := d.ports.Clock.Uptime()
	d.mu.Lock()
	addresses := slices.SortedFunc(maps.Keys(d.addresses), func(a, b string) int { return cmp.Compare(d.addresses[b], d.addresses[a]) })
	d.mu.Unlock()
	ctx, end := context.WithCancel(d.ctx)
	for _, address := range addresses {
		if events, process, err := d.ports.Dial(ctx, address, end); err == nil {
			return &connection{d.noteListening(process), events, ctx, end}
		}
	}
	end()
	d.mu.Lock()
	defer d.mu.Unlock()
	d.lastRefused = max(d.lastRefused, began)
	return nil
}

// connected returns the connection if it is open, or else nil.
func (d *daemonLink) connected() *connection {
	if conn := d.current.Load(); conn != nil && conn.ctx.Err() == nil {
		return conn
	}
	return nil
}

// connection waits until there is a connection. It returns nil if ctx ends first.
func (d *daemonLink) connection(ctx context.Context) *connection {
	if d.ports.Receive(ctx, d.mayDial) {
		defer func() { d.mayDial <- struct{}{} }()
	}
	for pauses := timeouts.EventRetries(); ctx.Err() == nil; {
		if conn := d.connected(); conn != nil {
			return conn
		}
		if conn := d.dialAny(); conn != nil {
			d.current.Store(conn)
			return conn
		}
		d.ports.sleep(ctx, pauses.Next(), d.retry)
	}
	return nil
}

// retryNow cuts short the pause between two tries to connect.
func (d *daemonLink) retryNow() {
	select {
	case d.retry <- struct{}{}:
	default:
	}
}
