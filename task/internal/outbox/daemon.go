package outbox

import (
	"cmp"
	"context"
	"maps"
	"net"
	"os"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/containerd/ttrpc"

	"github.com/sandboxshim/sandboxshim/internal/timeouts"
)

// daemonLink is the connection to containerd that all queues share.
type daemonLink struct {
	ctx context.Context
	// dial connects to an address, and says since when it has been listening.
	dial func(ctx context.Context, address string) (conn net.Conn, since time.Time, err error)
	// dialing admits one queue at a time to connect, while the others wait.
	dialing chan struct{}
	retry   chan struct{}

	mu        sync.Mutex
	addresses map[string]uint64 // the highest rank that each was given
	current   *connection
}

type connection struct {
	*ttrpc.Client
	listening time.Time // when containerd made its socket
	since     time.Time // when containerd came back, as far as is known
	closed    atomic.Bool
}

func newDaemonLink(ctx context.Context, address string) *daemonLink {
	return &daemonLink{
		ctx: ctx, dial: dialSocket, dialing: make(chan struct{}, 1), retry: make(chan struct{}, 1),
		addresses: map[string]uint64{address: 0},
	}
}

func dialSocket(ctx context.Context, address string) (conn net.Conn, since time.Time, err error) {
	path := strings.TrimPrefix(address, "unix://")
	conn, err = new(net.Dialer).DialContext(ctx, "unix", path)
	if socket, err := os.Stat(path); err == nil {
		since = socket.ModTime()
	}
	return conn, since, err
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
	conn, _ := d.dialAny()
	return conn != nil && conn.Close() == nil
}

func (d *daemonLink) dialAny() (net.Conn, time.Time) {
	d.mu.Lock()
	addresses := slices.SortedFunc(maps.Keys(d.addresses), func(a, b string) int { return cmp.Compare(d.addresses[b], d.addresses[a]) })
	d.mu.Unlock()
	for _, address := range addresses {
		if conn, since, err := d.dial(d.ctx, address); err == nil {
			return conn, since
		}
	}
	return nil, time.Time{}
}

// connection waits until there is a connection. It returns nil when the outbox has ended.
func (d *daemonLink) connection() *connection {
	d.dialing <- struct{}{}
	defer func() { <-d.dialing }()
	for pause := timeouts.MinEventRetry; d.ctx.Err() == nil; pause = min(2*pause, timeouts.MaxEventRetry) {
		d.mu.Lock()
		current := d.current
		d.mu.Unlock()
		if current != nil {
			return current
		}
		conn, listening := d.dialAny()
		if conn == nil {
			sleep(d.ctx, pause, d.retry)
			continue
		}
		next := &connection{listening: listening, since: listening}
		if pause > timeouts.MinEventRetry {
			next.since = time.Now() // we have seen the outage end
		}
		stop := context.AfterFunc(d.ctx, func() { _ = conn.Close() })
		next.Client = ttrpc.NewClient(conn, ttrpc.WithOnClose(func() {
			stop()
			next.closed.Store(true)
		}))
		d.mu.Lock()
		d.current = next
		d.mu.Unlock()
	}
	return nil
}

func (d *daemonLink) disconnect(broken *connection) {
	_ = broken.Close()
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.current == broken {
		d.current = nil
	}
}

// retryNow cuts short the pause between two tries to connect.
func (d *daemonLink) retryNow() {
	select {
	case d.retry <- struct{}{}:
	default:
	}
}
