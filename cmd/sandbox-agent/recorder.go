package main

import (
	"cmp"
	"context"
	"fmt"
	"log"
	"maps"
	"slices"
	"sync"
	"time"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/serializer"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/record"

	"github.com/sandboxshim/sandboxshim/internal/ledger/exitline"
	"github.com/sandboxshim/sandboxshim/internal/safetext"
	"github.com/sandboxshim/sandboxshim/internal/sys/backoff"
)

const (
	// eventLifetime is the API server's default --event-ttl. An older failure's Event has expired, and must not come back.
	eventLifetime  = time.Hour
	requestTimeout = 30 * time.Second
	longestPause   = 15 * time.Second
	criNamespace   = "k8s.io"
)

// A recorder makes Events of failures. client-go's correlator aggregates and limits them, on a clock that
// shows the time of each exit. So the same ledger always gives the same Events, and the API server takes
// those of a restarted agent for repeats. client-go's broadcaster would stamp and name them by the present,
// and drop them after an outage of two minutes or at the first 503.
type recorder struct {
	api        *rest.RESTClient
	correlator *record.EventCorrelator
	clock      exitClock
	started    sync.Once
	added      chan struct{}

	mu sync.Mutex
	// unsent has the latest state of each Event that the API server lacks, by name.
	unsent map[string]*update
}

type update struct {
	*record.EventCorrelateResult
	tries int
}

type exitClock struct{ now time.Time }

func (c *exitClock) Now() time.Time                  { return c.now }
func (c *exitClock) Since(t time.Time) time.Duration { return c.now.Sub(t) }

// newRecorder does without the typed client, which would link every group of the API.
func newRecorder(config *rest.Config) (_ *recorder, err error) {
	scheme := runtime.NewScheme()
	if err := corev1.AddToScheme(scheme); err != nil {
		return nil, err
	}
	config.APIPath, config.GroupVersion, config.Timeout = "/api", &corev1.SchemeGroupVersion, requestTimeout
	config.NegotiatedSerializer = serializer.NewCodecFactory(scheme).WithoutConversion()
	r := &recorder{added: make(chan struct{}, 1), unsent: map[string]*update{}}
	// The default keys are a pod's, so a sidecar's crash loop would hide why another container died.
	key := func(e *corev1.Event) string { return fmt.Sprint(e.InvolvedObject, e.Reason) }
	r.correlator = record.NewEventCorrelatorWithOptions(record.CorrelatorOptions{
		Clock: &r.clock, SpamKeyFunc: key, KeyFunc: func(e *corev1.Event) (string, string) { return key(e), e.Message },
	})
	r.api, err = rest.RESTClientFor(config)
	return r, err
}

// add never waits for the API server. It must get old runs too, which decide how later ones are aggregated.
func (r *recorder) add(line exitline.Line) {
	if !line.Failed || line.Namespace != criNamespace || line.PodNamespace == "" || line.PodName == "" {
		return
	}
	result, err := r.correlate(line)
	if err != nil {
		log.Printf("run %s gets no Event: %v", line.RunID, err)
		return
	}
	if result.Skip || isExpired(result.Event) {
		return
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	r.unsent[result.Event.Name] = &update{EventCorrelateResult: result}
	select {
	case r.added <- struct{}{}:
	default:
	}
}

func (r *recorder) correlate(line exitline.Line) (*record.EventCorrelateResult, error) {
	run, err := line.Record()
	if err != nil {
		return nil, err
	}
	event := eventOf(line.Node, run)
	// Only the keys get the container. A true field path would have to say whether it is an init container.
	event.InvolvedObject.FieldPath, r.clock.now = run.ContainerName, run.ExitedAt
	result, err := r.correlator.EventCorrelate(event)
	if err != nil || result.Skip {
		return result, err
	}
	event = result.Event
	event.InvolvedObject.FieldPath, event.ReportingController, event.ReportingInstance = "", component, line.Node
	return result, nil
}

func isExpired(event *corev1.Event) bool { return time.Since(event.LastTimestamp.Time) > eventLifetime }

// start begins to send, unless it has already. Call it once the ledger's past runs have been
// added, or the count of an Event that an earlier agent has sent would go back.
func (r *recorder) start(ctx context.Context) { r.started.Do(func() { go r.sendAll(ctx) }) }

func (r *recorder) sendAll(ctx context.Context) {
	pauses := backoff.New(time.Second, longestPause)
	for ctx.Err() == nil {
		next := r.next()
		if next == nil {
			select {
			case <-ctx.Done():
			case <-r.added:
			}
			continue
		}
		err := r.send(ctx, next.EventCorrelateResult)
		// One line for each Event is enough, in a log that is meant for exits.
		if pod := next.Event.InvolvedObject; err != nil && next.tries == 0 {
			log.Print(safetext.Printable(fmt.Sprintf("record an Event on pod %s/%s: %v", pod.Namespace, pod.Name, err)))
		}
		if err == nil || isFinal(err) {
			r.forget(next)
			pauses.Reset()
			continue
		}
		next.tries++
		select {
		case <-ctx.Done():
		case <-time.After(wait.Jitter(pauses.Next(), 1)): // Every node has met the same outage.
		}
	}
}

// next returns the oldest of the least tried updates, so that one which keeps failing holds up no other.
func (r *recorder) next() *update {
	r.mu.Lock()
	defer r.mu.Unlock()
	maps.DeleteFunc(r.unsent, func(_ string, u *update) bool { return isExpired(u.Event) })
	if len(r.unsent) == 0 {
		return nil
	}
	return slices.MinFunc(slices.Collect(maps.Values(r.unsent)), func(a, b *update) int {
		return cmp.Or(cmp.Compare(a.tries, b.tries), a.Event.LastTimestamp.Compare(b.Event.LastTimestamp.Time))
	})
}

// forget keeps an update that has replaced this one meanwhile.
func (r *recorder) forget(u *update) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.unsent[u.Event.Name] == u {
		delete(r.unsent, u.Event.Name)
	}
}

func (r *recorder) send(ctx context.Context, result *record.EventCorrelateResult) error {
	event := result.Event
	err := r.api.Post().Namespace(event.Namespace).Resource("events").Body(event).Do(ctx).Error()
	switch {
	case !apierrors.IsAlreadyExists(err):
		return err
	case event.Count == 1:
		return nil
	default:
		return r.api.Patch(types.StrategicMergePatchType).Namespace(event.Namespace).Resource("events").Name(event.Name).Body(result.Patch).Do(ctx).Error()
	}
}

// isFinal reports whether another try would be refused too, as when the pod's namespace is gone.
// A plain 403 is not final, because the agent may be running before the API server knows its role.
func isFinal(err error) bool {
	return apierrors.IsNotFound(err) || apierrors.IsInvalid(err) || apierrors.IsBadRequest(err) ||
		apierrors.HasStatusCause(err, corev1.NamespaceTerminatingCause)
}
