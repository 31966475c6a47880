// Package outbox delivers events to containerd: at least once, in order for each
// task, and however long containerd is away.
package outbox

import (
	"context"
	"errors"
	"net"
	"os"
	"slices"
	"strings"
	"sync"
	"time"

	eventsapi "github.com/containerd/containerd/api/services/ttrpc/events/v1"
	"github.com/containerd/containerd/api/types"
	"github.com/containerd/log"
	"github.com/containerd/ttrpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/sandboxshim/sandboxshim/internal/failpoint"
)

const (
	minRetry = 10 * time.Millisecond
	maxRetry = 500 * time.Millisecond
	// subscriberGrace is how long a backlog is held after containerd's return.
	// containerd keeps no events, so one sent before its clients are back is lost.
	subscriberGrace = 2 * time.Second
)

// Event is an event on its way.
type Event struct {
	TaskID   string
	Envelope *types.Envelope
	// Occurred, if set, is when what it tells of happened, which may be long before its timestamp.
	Occurred time.Time
	// Delivered, if set, is called when containerd has the event.
	Delivered func()

	done chan struct{}
}

type taskKey struct{ namespace, id string }

func (e *Event) task() taskKey { return taskKey{e.Envelope.GetNamespace(), e.TaskID} }

// dialer connects to containerd, and says since when that has been listening.
type dialer func() (conn net.Conn, since time.Time, err error)

// Outbox is the queue for one containerd.
type Outbox struct {
	dial dialer
	wake chan struct{}

	mu        sync.Mutex
	queue     []*Event
	flushing  map[taskKey]int
	returned  time.Time            // when containerd last did
	held      map[taskKey]struct{} // tasks with events from before then; nil after the grace
	heldUntil time.Time
}

// New returns an outbox for containerd's ttrpc address. It delivers until ctx ends.
func New(ctx context.Context, address string) *Outbox {
	path := strings.TrimPrefix(address, "unix://")
	return start(ctx, func() (conn net.Conn, since time.Time, err error) {
		conn, err = new(net.Dialer).DialContext(ctx, "unix", path)
		if socket, err := os.Stat(path); err == nil {
			since = socket.ModTime()
		}
		return conn, since, err
	})
}

func start(ctx context.Context, dial dialer) *Outbox {
	o := &Outbox{dial: dial, wake: make(chan struct{}, 1), flushing: map[taskKey]int{}}
	go o.run(ctx)
	return o
}

// Add queues an event.
func (o *Outbox) Add(e Event) {
	e.done = make(chan struct{})
	if e.Occurred.IsZero() {
		e.Occurred = e.Envelope.GetTimestamp().AsTime()
	}
	o.mu.Lock()
	defer o.mu.Unlock()
	o.queue = append(o.queue, &e)
	o.holdIfMissed(&e)
	o.poke()
}

// Len returns the number of undelivered events.
func (o *Outbox) Len() int {
	o.mu.Lock()
	defer o.mu.Unlock()
	return len(o.queue)
}

// Reachable reports whether containerd is listening.
func (o *Outbox) Reachable() bool {
	conn, _, err := o.dial()
	if err == nil {
		_ = conn.Close()
	}
	return err == nil
}

// Flush sends a task's events without further grace, and waits until they are
// delivered or ctx ends.
func (o *Outbox) Flush(ctx context.Context, namespace, id string) {
	key := taskKey{namespace, id}
	var last *Event
	o.mu.Lock()
	defer o.mu.Unlock()
	for _, e := range o.queue {
		if e.task() == key {
			last = e
		}
	}
	delete(o.held, key)
	if last == nil {
		return
	}
	o.flushing[key]++
	o.poke()
	o.mu.Unlock()
	select {
	case <-last.done:
	case <-ctx.Done():
	}
	o.mu.Lock()
	if o.flushing[key]--; o.flushing[key] == 0 {
		delete(o.flushing, key)
	}
}

func (o *Outbox) poke() {
	select {
	case o.wake <- struct{}{}:
	default:
	}
}

func (o *Outbox) run(ctx context.Context) {
	for ctx.Err() == nil {
		if o.next(ctx) == nil {
			return
		}
		if conn := o.connect(ctx); conn != nil {
			client := ttrpc.NewClient(conn)
			err := o.deliver(ctx, eventsapi.NewTTRPCEventsClient(client))
			_ = client.Close()
			log.G(ctx).WithError(err).Debug("events: connection to containerd ended")
			o.sleep(ctx, time.After(minRetry))
		}
	}
}

// connect dials until containerd answers. After an outage it holds the backlog.
func (o *Outbox) connect(ctx context.Context) net.Conn {
	for retry := minRetry; ctx.Err() == nil; retry = min(2*retry, maxRetry) {
		conn, since, err := o.dial()
		if err != nil {
			o.sleep(ctx, time.After(retry))
			continue
		}
		if retry > minRetry {
			since = time.Now()
		}
		o.hold(since)
		return conn
	}
	return nil
}

// hold begins the grace that follows containerd's return.
func (o *Outbox) hold(returned time.Time) {
	o.mu.Lock()
	defer o.mu.Unlock()
	o.returned = returned
	o.held, o.heldUntil = map[taskKey]struct{}{}, time.Now().Add(subscriberGrace-max(time.Since(returned), 0))
	for _, e := range o.queue {
		o.holdIfMissed(e)
	}
}

// holdIfMissed holds a task whose event is from before containerd's return. A new
// server learns of such events keeper by keeper, and may not have seen the outage.
func (o *Outbox) holdIfMissed(e *Event) {
	if o.held != nil && o.flushing[e.task()] == 0 && !e.Occurred.After(o.returned) {
		o.held[e.task()] = struct{}{}
	}
}

// deliver sends events until the connection fails. It sets no timeout: a
// stopped containerd would only get duplicates when it woke.
func (o *Outbox) deliver(ctx context.Context, events eventsapi.TTRPCEventsService) error {
	for {
		e := o.next(ctx)
		if e == nil {
			return ctx.Err()
		}
		err := failpoint.Around("event.forward", func() error {
			_, err := events.Forward(ctx, &eventsapi.ForwardRequest{Envelope: e.Envelope})
			return err
		})
		var oversized *ttrpc.OversizedMessageErr
		if status.Code(err) == codes.InvalidArgument || errors.As(err, &oversized) {
			log.G(ctx).WithError(err).Errorf("containerd refuses the event %s of task %s", e.Envelope.GetTopic(), e.TaskID)
		} else if err != nil {
			return err
		}
		if e.Delivered != nil {
			e.Delivered()
		}
		o.mu.Lock()
		i := slices.Index(o.queue, e)
		o.queue = slices.Delete(o.queue, i, i+1)
		o.mu.Unlock()
		close(e.done)
	}
}

// next waits for an event that may be sent. It returns nil when ctx ends.
func (o *Outbox) next(ctx context.Context) *Event {
	for ctx.Err() == nil {
		var graceOver <-chan time.Time
		o.mu.Lock()
		if left := time.Until(o.heldUntil); left > 0 {
			graceOver = time.After(left)
		} else {
			o.held = nil
		}
		for _, e := range o.queue {
			if _, held := o.held[e.task()]; !held {
				o.mu.Unlock()
				return e
			}
		}
		o.mu.Unlock()
		o.sleep(ctx, graceOver)
	}
	return nil
}

func (o *Outbox) sleep(ctx context.Context, until <-chan time.Time) {
	select {
	case <-o.wake:
	case <-until:
	case <-ctx.Done():
	}
}
