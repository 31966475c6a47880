package outbox

import (
	"cmp"
	"context"
	"encoding/binary"
	"fmt"
	"io"
	"net"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	eventsapi "github.com/containerd/containerd/api/services/ttrpc/events/v1"
	"github.com/containerd/containerd/api/types"
	"github.com/containerd/ttrpc"
	"github.com/stretchr/testify/assert"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/sandboxshim/sandboxshim/internal/server/timeouts"
	"github.com/sandboxshim/sandboxshim/internal/sys/proc"
	"github.com/sandboxshim/sandboxshim/internal/sys/uptime"
	"github.com/sandboxshim/sandboxshim/task/internal/loop"
)

// daemon stands in for containerd, on a fake clock and with faults to order.
type daemon struct {
	mu       sync.Mutex
	down     bool
	address  string
	started  uptime.Instant
	dropNext bool // take the next event, but die before answering
	topics   []string
}

// now is the uptime by synctest's clock.
func now() uptime.Instant {
	return uptime.Instant(time.Since(time.Date(1999, 12, 31, 0, 0, 0, 0, time.UTC)))
}

// bubbleClock has that uptime.
type bubbleClock struct{ loop.SystemClock }

func (bubbleClock) Uptime() uptime.Instant { return now() }

func (d *daemon) dial(ctx context.Context, address string, lost func()) (eventsapi.TTRPCEventsService, proc.Identity, error) {
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.down || address != cmp.Or(d.address, "first") {
		return nil, proc.Identity{}, net.ErrClosed
	}
	ours, theirs := net.Pipe()
	go d.serve(ours)
	return newClient(ctx, theirs, lost), proc.Identity{Pid: 2, StartTicks: uint64(max(d.started/uptime.OfTicks(1)-1, 0))}, nil
}

func (d *daemon) serve(conn net.Conn) {
	defer conn.Close()
	for header := make([]byte, 10); ; {
		if _, err := io.ReadFull(conn, header); err != nil {
			return
		}
		body := make([]byte, binary.BigEndian.Uint32(header))
		var request ttrpc.Request
		var forward eventsapi.ForwardRequest
		if _, err := io.ReadFull(conn, body); err != nil || proto.Unmarshal(body, &request) != nil || proto.Unmarshal(request.GetPayload(), &forward) != nil {
			return
		}
		code, drop := codes.OK, false
		d.set(func() {
			if topic := forward.GetEnvelope().GetTopic(); topic == "invalid" {
				code = codes.InvalidArgument
			} else if topic == "failing" {
				code = codes.Internal
			} else {
				d.topics = append(d.topics, topic)
			}
			drop, d.dropNext = d.dropNext, false
		})
		if drop {
			return
		}
		response, _ := proto.Marshal(&ttrpc.Response{Status: status.New(code, "").Proto()})
		binary.BigEndian.PutUint32(header, uint32(len(response)))
		header[8] = 2
		_, _ = conn.Write(append(header[:10:10], response...))
	}
}

func (d *daemon) set(change func()) {
	d.mu.Lock()
	defer d.mu.Unlock()
	change()
}

func (d *daemon) after(elapsed time.Duration) (topics []string) {
	time.Sleep(elapsed)
	synctest.Wait()
	d.set(func() { topics = slices.Clone(d.topics) })
	return topics
}

func scenario(t *testing.T, d *daemon, play func(t *testing.T, o *Outbox, add func(id, topic string))) {
	t.Helper()
	synctest.Test(t, func(t *testing.T) {
		o := NewWithPorts(t.Context(), "first", Ports{Clock: bubbleClock{}, Receive: receive, Dial: d.dial})
		play(t, o, func(id, topic string) {
			o.Add(Event{TaskID: id, Occurred: now(), Envelope: &types.Envelope{Namespace: "ns", Topic: topic, Timestamp: timestamppb.Now()}})
		})
	})
}

func TestBacklogOutlastsAnOutageAndWaitsForSubscribers(t *testing.T) {
	d := &daemon{down: true}
	scenario(t, d, func(t *testing.T, o *Outbox, add func(id, topic string)) {
		add("a", "a oom")
		add("b", "b exit")
		add("a", "a exit")
		assert.Empty(t, d.after(time.Hour))
		assert.Equal(t, 3, o.Len())

		d.set(func() { d.down = false })
		assert.Empty(t, d.after(timeouts.EventRetries().Longest()))
		add("new", "new create")
		assert.Equal(t, []string{"new create"}, d.after(0), "a task with no backlog is not held")
		all := d.after(timeouts.Subscribers)
		assert.Contains(t, all, "b exit")
		assert.Equal(t, []string{"new create", "a oom", "a exit"}, slices.DeleteFunc(all, func(topic string) bool { return topic == "b exit" }))
		assert.Zero(t, o.Len())
	})
}

func TestRecoveredBacklogWaitsForSubscribersToo(t *testing.T) {
	d := &daemon{}
	scenario(t, d, func(t *testing.T, o *Outbox, _ func(id, topic string)) {
		d.set(func() { d.started = now().Add(-timeouts.DaemonLoad - timeouts.Subscribers/2) })
		o.Add(Event{TaskID: "a", Envelope: &types.Envelope{Topic: "oom", Timestamp: timestamppb.New(time.Now().Add(time.Hour))}})
		assert.Empty(t, d.after(timeouts.Subscribers/2-1))
		assert.Equal(t, []string{"oom"}, d.after(1))
	})
}

func TestExitOfTheOutageThatIsLearnedLateWaitsForSubscribers(t *testing.T) {
	d := &daemon{}
	scenario(t, d, func(t *testing.T, o *Outbox, add func(id, topic string)) {
		d.set(func() { d.started = now().Add(-timeouts.DaemonLoad - timeouts.Subscribers/2) })
		add("new", "create")
		assert.Equal(t, []string{"create"}, d.after(0))

		o.Add(Event{TaskID: "a", Occurred: now().Add(-time.Minute), Envelope: &types.Envelope{Topic: "exit", Timestamp: timestamppb.Now()}})
		assert.Equal(t, []string{"create"}, d.after(timeouts.Subscribers/2-1))
		assert.Equal(t, []string{"create", "exit"}, d.after(1))
	})
}

func TestExpediteSkipsTheGraceOfOneTask(t *testing.T) {
	d := &daemon{down: true}
	scenario(t, d, func(t *testing.T, o *Outbox, add func(id, topic string)) {
		add("a", "a exit")
		add("b", "b exit")
		assert.Empty(t, d.after(time.Second))

		d.set(func() { d.down = false })
		o.Expedite("ns", "b")
		assert.Equal(t, []string{"b exit"}, d.after(0))
		assert.Equal(t, 1, o.Len())
	})
}

func TestBacklogIsHeldOnceItsClientHasStoppedWaiting(t *testing.T) {
	d := &daemon{down: true}
	scenario(t, d, func(t *testing.T, o *Outbox, add func(id, topic string)) {
		add("a", "exit")
		o.Expedite("ns", "a")
		assert.Empty(t, d.after(timeouts.EventFlush))

		d.set(func() { d.down = false })
		assert.Empty(t, d.after(timeouts.EventRetries().Longest()))
		assert.Equal(t, []string{"exit"}, d.after(timeouts.Subscribers))
	})
}

func TestEventThatKeepsFailingHoldsUpOnlyItsTask(t *testing.T) {
	d := &daemon{}
	scenario(t, d, func(t *testing.T, o *Outbox, add func(id, topic string)) {
		add("a", "failing")
		add("a", "a exit")
		add("b", "b exit")
		assert.Equal(t, []string{"b exit"}, d.after(time.Minute))
		assert.Equal(t, 2, o.Len())
	})
}

func TestEventOfAKeeperThatConnectsAgainIsQueuedOnce(t *testing.T) {
	d := &daemon{down: true}
	scenario(t, d, func(t *testing.T, o *Outbox, _ func(id, topic string)) {
		confirmed := make(chan int, 2)
		for connection := range 2 {
			o.Add(Event{Key: "1", TaskID: "a", Envelope: &types.Envelope{Topic: "exit"}, Delivered: func() { confirmed <- connection }})
		}
		d.set(func() { d.down = false })
		assert.Equal(t, []string{"exit"}, d.after(time.Minute))
		assert.Equal(t, 1, <-confirmed)
	})
}

// A pod that is restored numbers its events from the last one that its keeper still has.
func TestAnotherEventWithTheKeyOfAQueuedOneIsQueuedToo(t *testing.T) {
	d := &daemon{down: true}
	scenario(t, d, func(t *testing.T, o *Outbox, _ func(id, topic string)) {
		for _, topic := range []string{"exit", "delete"} {
			o.Add(Event{Key: "1", TaskID: "a", Envelope: &types.Envelope{Topic: topic}})
		}
		d.set(func() { d.down = false })
		assert.Equal(t, []string{"exit", "delete"}, d.after(time.Minute))
	})
}

func TestEventsFollowContainerdToANewAddress(t *testing.T) {
	d := &daemon{address: "second"}
	scenario(t, d, func(t *testing.T, o *Outbox, add func(id, topic string)) {
		add("old", "exit")
		assert.Empty(t, d.after(time.Minute))
		o.AddAddress("second", 1)
		assert.Equal(t, []string{"exit"}, d.after(timeouts.EventRetries().Longest()+timeouts.Subscribers))
	})
}

func TestUnconfirmedEventIsRepeatedAndARefusedOneIsNot(t *testing.T) {
	d := &daemon{dropNext: true}
	scenario(t, d, func(t *testing.T, o *Outbox, add func(id, topic string)) {
		add("a", "start")
		add("a", "invalid")
		add("a", "exit")
		assert.Equal(t, []string{"start", "start", "exit"}, d.after(time.Second))
		assert.Zero(t, o.Len())
	})
}

func TestOutageEndsWhenContainerdListens(t *testing.T) {
	d := &daemon{down: true}
	scenario(t, d, func(t *testing.T, o *Outbox, _ func(id, topic string)) {
		beforeStart := now()
		time.Sleep(time.Second)
		d.set(func() { d.started = now() })
		time.Sleep(time.Minute)
		whileLoading := now()
		assert.True(t, o.WasDown(whileLoading))

		d.set(func() { d.down = false })
		time.Sleep(time.Millisecond)
		assert.Equal(t, []bool{true, true, false}, []bool{o.WasDown(beforeStart), o.WasDown(whileLoading), o.WasDown(now())})
	})
}

func TestOldestEventsOfAFloodAreDropped(t *testing.T) {
	d := &daemon{down: true}
	scenario(t, d, func(t *testing.T, o *Outbox, _ func(id, topic string)) {
		var erased atomic.Int64
		for i := range maxQueued + 5 {
			o.Add(Event{TaskID: "a", Envelope: &types.Envelope{Topic: fmt.Sprint(i)}, Delivered: func() { erased.Add(1) }})
		}
		d.after(time.Second)
		assert.Equal(t, maxQueued, o.Len())
		assert.EqualValues(t, 5, erased.Load(), "the keeper is told to forget them too")

		d.set(func() { d.down = false })
		sent := d.after(time.Minute)
		assert.Equal(t, []string{"0", "6", fmt.Sprint(maxQueued + 4)}, []string{sent[0], sent[1], sent[len(sent)-1]})
	})
}

func TestEventsOfTooManyDeletedTasksAreDropped(t *testing.T) {
	d := &daemon{down: true}
	scenario(t, d, func(t *testing.T, o *Outbox, add func(id, topic string)) {
		add("stopped", "exit")
		var erased atomic.Int64
		for i := range maxDeleted + 5 {
			for _, topic := range []string{fmt.Sprint("exit ", i), "/tasks/delete"} {
				o.Add(Event{TaskID: fmt.Sprint(i), Envelope: &types.Envelope{Topic: topic}, Delivered: func() { erased.Add(1) }})
			}
			time.Sleep(time.Millisecond)
		}
		assert.Equal(t, 1+2*(maxDeleted+5), o.Len(), "a burst of deletions costs no event")
		d.after(time.Hour)
		assert.EqualValues(t, 2*5, erased.Load(), "their keepers can leave")

		d.set(func() { d.down = false })
		sent := d.after(time.Minute)
		assert.Len(t, sent, 1+2*maxDeleted)
		assert.Subset(t, sent, []string{"exit", "exit 5"})
		assert.NotContains(t, sent, "exit 4")
	})
}
