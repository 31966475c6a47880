// Package outbox delivers events to containerd: at least once, in order for each
// task, and however long containerd is away. Only their number has a limit.
//
// Each task has its own queue, with one event on its way at a time. So tasks take
// turns on the connection, and an event that fails holds up only its own task.
//
// The exits of Docker's containers may be repeated or withheld: see DockerExit.
package outbox

import (
	"context"
	"errors"
	"sync"
	"sync/atomic"
	"time"

	eventsapi "github.com/containerd/containerd/api/services/ttrpc/events/v1"
	"github.com/containerd/containerd/api/types"
	"github.com/containerd/log"
	"github.com/containerd/ttrpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	"github.com/sandboxshim/sandboxshim/internal/build/failpoint"
	"github.com/sandboxshim/sandboxshim/internal/server/timeouts"
	"github.com/sandboxshim/sandboxshim/internal/sys/uptime"
	"github.com/sandboxshim/sandboxshim/task/internal/disk"
)

// Event is an event on its way.
type Event struct {
	// Key, if set, tells an event that is queued already, as after its keeper has connected again.
	// A pod may give the key of a withdrawn exit to a later event, so the envelope must match too.
	Key      string
	TaskID   string
	Envelope *types.Envelope
	// Occurred is when what it tells of happened, or zero if only an earlier server knew.
	Occurred uptime.Instant
	// Delivered, if set, is called when containerd has the event, or it has been withheld or dropped.
	Delivered func()
	// Docker is set for an exit that dockerd must hear of.
	Docker *DockerExit

	repeated bool
}

type taskKey struct{ namespace, id string }

type queue struct {
	// ctx ends when the queue leaves the outbox.
	ctx        context.Context
	end        context.CancelFunc
	overflowed bool
	stopReview func() bool

	events []*Event
	byKey  map[string]*Event
	// awaitedUntil is when the client that waits for the task's events gives up.
	awaitedUntil time.Time
	// expedited is closed and replaced whenever a client begins to wait.
	expedited chan struct{}
}

// forgetKey leaves the entry of a later event that has the same key.
func (q *queue) forgetKey(e *Event) {
	if q.byKey[e.Key] == e {
		delete(q.byKey, e.Key)
	}
}

// Outbox holds the undelivered events for one containerd.
type Outbox struct {
	*daemonLink
	reminding atomic.Int64 // the number of exits that dockerd has yet to collect

	mu     sync.Mutex
	queues map[taskKey]*queue
}

// New returns an outbox for containerd's ttrpc address. It delivers until ctx ends.
func New(ctx context.Context, address string, worker *disk.Client) *Outbox {
	return NewWithPorts(ctx, address, systemPorts(ctx, worker))
}

// NewWithPorts is New for a simulation.
func NewWithPorts(ctx context.Context, address string, ports Ports) *Outbox {
	return &Outbox{daemonLink: newDaemonLink(ctx, address, ports), queues: map[taskKey]*queue{}}
}

// Add queues an event.
func (o *Outbox) Add(e Event) {
	if e.Delivered == nil {
		e.Delivered = func() {}
	}
	key := taskKey{e.Envelope.GetNamespace(), e.TaskID}
	o.mu.Lock()
	defer o.mu.Unlock()
	q := o.queues[key]
	if q == nil {
		q = &queue{byKey: map[string]*Event{}, expedited: make(chan struct{}), stopReview: func() bool { return false }}
		q.ctx, q.end = context.WithCancel(o.ctx)
		o.queues[key] = q
		o.ports.Clock.Go(func() { o.drain(key, q, &e) })
	}
	if queued := q.byKey[e.Key]; queued != nil && e.Key != "" && proto.Equal(queued.Envelope, e.Envelope) {
		queued.Delivered, queued.Docker = e.Delivered, e.Docker
		return
	}
	q.events, q.byKey[e.Key] = append(q.events, &e), &e
	o.bound(key, q)
	o.retryNow()
}

// remove takes a queue out of the outbox. The caller holds mu.
func (o *Outbox) remove(key taskKey, q *queue) {
	if o.queues[key] == q {
		delete(o.queues, key)
	}
	q.stopReview()
	q.end()
}

// Expedite stops holding a task's events back for subscribers, for as long as a Delete waits for them.
func (o *Outbox) Expedite(namespace, id string) {
	o.mu.Lock()
	defer o.mu.Unlock()
	if q := o.queues[taskKey{namespace, id}]; q != nil {
		close(q.expedited)
		q.awaitedUntil, q.expedited = o.ports.Clock.Now().Add(timeouts.EventFlush), make(chan struct{})
		o.retryNow()
	}
}

// Len returns the number of undelivered events.
func (o *Outbox) Len() (n int) {
	o.mu.Lock()
	defer o.mu.Unlock()
	for _, q := range o.queues {
		n += len(q.events)
	}
	return n + int(o.reminding.Load())
}

// Oldest returns the timestamp of the oldest undelivered event, or the zero time.
func (o *Outbox) Oldest() (oldest time.Time) {
	o.mu.Lock()
	defer o.mu.Unlock()
	for _, q := range o.queues {
		if at := q.events[0].Envelope.GetTimestamp().AsTime(); oldest.IsZero() || at.Before(oldest) {
			oldest = at
		}
	}
	return oldest
}

// drain delivers a task's events, of which e is the first, until there are none.
func (o *Outbox) drain(key taskKey, q *queue, e *Event) {
	for more := true; more; {
		if o.deliver(q, e); o.ctx.Err() != nil {
			return
		}
		o.mu.Lock()
		q.forgetKey(e) // From here on, Add leaves the event alone.
		o.mu.Unlock()
		if sent := e; e.Docker != nil && len(e.Docker.Repeat) > 0 && !e.repeated {
			o.reminding.Add(1)
			o.ports.Clock.Go(func() { o.remind(sent) })
		}
		e.Delivered()
		o.mu.Lock()
		q.events[0], q.events = nil, q.events[1:]
		if more = len(q.events) > 0; more {
			e = q.events[0]
		} else {
			o.remove(key, q)
		}
		o.mu.Unlock()
	}
}

// deliver tries until containerd takes or refuses the event, or its queue ends.
// It sets no timeout: a stopped containerd would only get duplicates when it woke.
func (o *Outbox) deliver(q *queue, e *Event) {
	if o.heardFromEarlierServer(e) {
		return
	}
	for pauses := timeouts.EventRetries(); ; {
		conn := o.connection(q.ctx)
		if conn == nil {
			return
		}
		if conn.follows(e.Occurred) {
			o.holdForSubscribers(q, conn)
		}
		if o.withheld(e, conn) {
			return
		}
		err := o.forward(q.ctx, conn, e)
		_, oversized := errors.AsType[*ttrpc.OversizedMessageErr](err)
		switch _, answered := status.FromError(err); {
		case err == nil || q.ctx.Err() != nil:
			return
		case oversized || status.Code(err) == codes.InvalidArgument:
			log.G(o.ctx).WithError(err).Errorf("containerd refuses the event %s of task %s", e.Envelope.GetTopic(), e.TaskID)
			return
		case !answered:
			conn.close()
		}
		log.G(o.ctx).WithError(err).Debugf("the event %s of task %s will be sent again", e.Envelope.GetTopic(), e.TaskID)
		o.ports.sleep(q.ctx, pauses.Next(), nil)
	}
}

// holdForSubscribers gives containerd's clients time to return, unless one of them waits for the queue.
func (o *Outbox) holdForSubscribers(q *queue, conn *connection) {
	o.mu.Lock()
	awaited, expedited := o.ports.Clock.Now().Before(q.awaitedUntil), q.expedited
	o.mu.Unlock()
	if !awaited {
		o.ports.sleep(q.ctx, conn.latest.Add(timeouts.Subscribers).Sub(o.ports.Clock.Uptime()), expedited)
	}
}

func (o *Outbox) forward(ctx context.Context, conn *connection, e *Event) (err error) {
	defer func() {
		if value := recover(); value != nil {
			log.G(o.ctx).Errorf("recovered from a panic while sending the event %s of task %s: %v", e.Envelope.GetTopic(), e.TaskID, value)
			err = status.Error(codes.Internal, "panic")
		}
	}()
	failpoint.ReachFor(e.TaskID, "event.forward.before")
	defer failpoint.ReachFor(e.TaskID, "event.forward.after")
	_, err = conn.events.Forward(ctx, &eventsapi.ForwardRequest{Envelope: e.Envelope})
	return err
}
