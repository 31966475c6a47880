package harness

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"slices"
	"sync"
	"time"

	"github.com/containerd/containerd/api/events"
	eventsapi "github.com/containerd/containerd/api/services/events/v1"
	"github.com/containerd/containerd/api/types"
	containerd "github.com/containerd/containerd/v2/client"
	"github.com/containerd/typeurl/v2"
	"google.golang.org/grpc"
	"google.golang.org/protobuf/proto"
)

// An Event is a task event that containerd published.
type Event struct {
	Namespace   string
	Topic       string // such as /tasks/exit
	ContainerID string
	ExecID      string        // empty if the event is about the task itself
	Payload     proto.Message // such as *events.TaskExit
	Published   time.Time     // the envelope's timestamp, which a repeat keeps
}

// Events records task events, across restarts of containerd.
type Events struct {
	mu      sync.Mutex
	list    []Event
	markers map[string]bool
}

const markerTopic = "/harness/marker"

// All returns the events so far, in order of arrival.
func (e *Events) All() []Event {
	e.mu.Lock()
	defer e.mu.Unlock()
	return slices.Clone(e.list)
}

// Of returns the events so far of one container and its execs.
func (e *Events) Of(containerID string) []Event {
	return slices.DeleteFunc(e.All(), func(event Event) bool { return event.ContainerID != containerID })
}

// Await returns the first event of a process with that topic, waiting for it if needed.
func (e *Events) Await(ctx context.Context, topic, containerID, execID string) (Event, error) {
	var found Event
	err := Until(ctx, func() error {
		for _, found = range e.Of(containerID) {
			if found.Topic == topic && found.ExecID == execID {
				return nil
			}
		}
		return fmt.Errorf("no event %s for container %q, exec %q", topic, containerID, execID)
	})
	return found, err
}

// Distinct drops exact repeats, which delivery at least once allows. Use it
// only where no event can rightly happen twice, as a second pause would.
func Distinct(list []Event) []Event {
	var distinct []Event
	for _, event := range list {
		if !slices.ContainsFunc(distinct, func(earlier Event) bool {
			return earlier.Namespace == event.Namespace && proto.Equal(earlier.Payload, event.Payload)
		}) {
			distinct = append(distinct, event)
		}
	}
	return distinct
}

// SyncEvents returns once Events holds all that containerd has published so far.
func (n *Node) SyncEvents(ctx context.Context) error { return n.Events.sync(ctx, n.Client) }

// sync publishes a marker until it comes back. Nothing else shows that a subscription is in effect.
func (e *Events) sync(ctx context.Context, client *containerd.Client) error {
	id := rand.Text()
	marker, err := typeurl.MarshalAnyToProto(&events.ContainerDelete{ID: id})
	if err != nil {
		return err
	}
	service := eventsService(client)
	return Until(ctx, func() error {
		if _, err := service.Publish(ctx, &eventsapi.PublishRequest{Topic: markerTopic, Event: marker}); err != nil {
			return err
		}
		time.Sleep(time.Millisecond)
		e.mu.Lock()
		defer e.mu.Unlock()
		if !e.markers[id] {
			return errors.New("the event subscription delivers nothing")
		}
		return nil
	})
}

// record subscribes as soon as containerd listens. Call stop once containerd has ended.
func (e *Events) record(client *containerd.Client) (stop func()) {
	life, end := context.WithCancel(context.Background())
	done := make(chan struct{})
	go func() {
		defer close(done)
		request := &eventsapi.SubscribeRequest{Filters: []string{`topic~="^/tasks/"`, `topic=="` + markerTopic + `"`}}
		// The first try may go to a connection whose containerd has just ended. A working one gets at least a marker.
		for worked := false; !worked && life.Err() == nil; time.Sleep(time.Millisecond) {
			stream, err := eventsService(client).Subscribe(life, request, grpc.WaitForReady(true))
			for err == nil {
				var envelope *types.Envelope
				if envelope, err = stream.Recv(); err == nil {
					worked = true
					e.add(envelope)
				}
			}
		}
	}()
	return func() {
		defer end()
		// Leave the subscription time to take what is still in its socket.
		defer time.AfterFunc(time.Second, end).Stop()
		<-done
	}
}

func (e *Events) add(envelope *types.Envelope) {
	// An event that cannot be decoded is kept with no container, where All shows it.
	payload, _ := typeurl.UnmarshalAny(envelope.Event)
	event := Event{Namespace: envelope.Namespace, Topic: envelope.Topic, Published: envelope.Timestamp.AsTime()}
	event.Payload, _ = payload.(proto.Message)
	if p, ok := payload.(interface{ GetContainerID() string }); ok {
		event.ContainerID = p.GetContainerID()
	}
	e.mu.Lock()
	defer e.mu.Unlock()
	switch p := payload.(type) {
	case *events.ContainerDelete:
		if e.markers == nil {
			e.markers = map[string]bool{}
		}
		e.markers[p.ID] = true
		return
	case interface{ GetExecID() string }:
		event.ExecID = p.GetExecID()
	case interface{ GetID() string }:
		if p.GetID() != event.ContainerID {
			event.ExecID = p.GetID()
		}
	}
	e.list = append(e.list, event)
}

func eventsService(client *containerd.Client) eventsapi.EventsClient {
	return eventsapi.NewEventsClient(client.Conn().(grpc.ClientConnInterface))
}
