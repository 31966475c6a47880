package main

import (
	"context"
	"encoding/json"
	"errors"
	"maps"
	"net/http"
	"net/http/httptest"
	"path"
	"slices"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/client-go/rest"

	"github.com/sandboxshim/sandboxshim/internal/ledger/exitline"
	"github.com/sandboxshim/sandboxshim/internal/ledger/ledgerfile"
)

// An apiModel stands for the API server under a simulated clock. TestChartAgent has the real one.
type apiModel struct {
	mu     sync.Mutex
	events map[string]corev1.Event
	// refusals has the status for a namespace's requests. With 0 there is no answer.
	refusals map[string]int
	requests int
}

func (a *apiModel) RoundTrip(request *http.Request) (*http.Response, error) {
	a.mu.Lock()
	defer a.mu.Unlock()
	a.requests++
	event := a.events[path.Base(request.URL.Path)]
	if err := json.NewDecoder(request.Body).Decode(&event); err != nil {
		return nil, err
	}
	answer := httptest.NewRecorder()
	answer.Header().Set("Content-Type", "application/json")
	_, exists := a.events[event.Name]
	switch status, refused := a.refusals[event.Namespace]; {
	case refused && status == 0:
		return nil, errors.New("no route to host")
	case refused:
		answer.WriteHeader(status)
	case exists && request.Method == http.MethodPost:
		conflict := apierrors.NewAlreadyExists(corev1.Resource("events"), event.Name).Status()
		conflict.APIVersion, conflict.Kind = "v1", "Status"
		answer.WriteHeader(http.StatusConflict)
		_ = json.NewEncoder(answer).Encode(conflict)
	default:
		a.events[event.Name] = event
	}
	return answer.Result(), nil
}

// after lets time pass, and returns the Events by name.
func (a *apiModel) after(pause time.Duration) map[string]corev1.Event {
	time.Sleep(pause)
	a.mu.Lock()
	defer a.mu.Unlock()
	return maps.Clone(a.events)
}

func (a *apiModel) refuse(refusals map[string]int) (requestsSoFar int) {
	a.mu.Lock()
	defer a.mu.Unlock()
	a.refusals = refusals
	return a.requests
}

// agent starts a recorder on a ledger that has some runs.
func (a *apiModel) agent(t *testing.T, ledger ...ledgerfile.Record) (_ *recorder, stop func()) {
	r, err := newRecorder(&rest.Config{Host: "http://127.0.0.1", Transport: a})
	require.NoError(t, err)
	for _, run := range ledger {
		r.add(exitline.New(run))
	}
	ctx, stop := context.WithCancel(t.Context())
	r.start(ctx)
	return r, stop
}

func simulate(t *testing.T, test func(*testing.T, *apiModel)) {
	synctest.Test(t, func(t *testing.T) { test(t, &apiModel{events: map[string]corev1.Event{}}) })
}

func TestOnlyAPodsRecentFailureIsAnEvent(t *testing.T) {
	simulate(t, func(t *testing.T, api *apiModel) {
		ended := time.Now().Add(-time.Minute)
		completed, stopped, docker := failure(t, "completed", ended, 0), failure(t, "stopped", ended, 0), failure(t, "docker", ended, 0)
		*completed.ExitCode, stopped.Stop, docker.Namespace = 0, ledgerfile.StopRequested, "moby"
		api.agent(t, failure(t, "old", ended.Add(-time.Hour), 0), completed, stopped, docker, failure(t, "app", ended, 0))
		events := slices.Collect(maps.Values(api.after(time.Minute)))
		require.Len(t, events, 1)
		assert.Contains(t, events[0].Message, "Container app")
		assert.Equal(t, corev1.ObjectReference{APIVersion: "v1", Kind: "Pod", Namespace: "shop", Name: "web", UID: "uid"}, events[0].InvolvedObject)
		assert.True(t, ended.Equal(events[0].LastTimestamp.Time))
	})
}

func TestACrashLoopIsCombinedAndLimitedAndARestartChangesNothing(t *testing.T) {
	simulate(t, func(t *testing.T, api *apiModel) {
		first, stop := api.agent(t)
		var ledger []ledgerfile.Record
		fail := func(container string) {
			ledger = append(ledger, failure(t, container, time.Now(), time.Duration(len(ledger))*time.Millisecond))
			first.add(exitline.New(ledger[len(ledger)-1]))
			time.Sleep(10 * time.Second)
		}
		for range 720 {
			fail("sidecar")
		}
		assert.Len(t, api.after(0), 10)
		assert.Less(t, api.refuse(nil), 2*(25+24), "a burst, then one update in 5 minutes, each of two requests at most")
		fail("app")
		events := api.after(0)
		assert.Len(t, events, 11, "another container has its own allowance")
		assert.True(t, slices.ContainsFunc(slices.Collect(maps.Values(events)), func(e corev1.Event) bool { return e.Count > 680 }))
		stop()

		before := api.refuse(nil)
		api.agent(t, ledger...)
		assert.Equal(t, events, api.after(time.Minute))
		assert.Equal(t, 3, api.refuse(nil)-before, "only the last hour's two Events are tried")
	})
}

func TestEventsWaitForTheAPIServer(t *testing.T) {
	for _, status := range []int{0, http.StatusUnauthorized, http.StatusForbidden, http.StatusTooManyRequests, http.StatusServiceUnavailable} {
		simulate(t, func(t *testing.T, api *apiModel) {
			api.refuse(map[string]int{"shop": status})
			r, _ := api.agent(t, failure(t, "expires", time.Now(), 0))
			time.Sleep(30 * time.Minute)
			r.add(exitline.New(failure(t, "app", time.Now(), 0)))
			require.Empty(t, api.after(45*time.Minute))
			assert.Less(t, api.refuse(nil), 75*5, "the tries are spaced out")
			assert.Len(t, api.after(time.Minute), 1, "after status %d", status)
		})
	}
}

func TestARefusedEventHoldsUpNoOther(t *testing.T) {
	simulate(t, func(t *testing.T, api *apiModel) {
		gone, overQuota := failure(t, "a", time.Now(), 0), failure(t, "b", time.Now(), 0)
		gone.PodNamespace, overQuota.PodNamespace = "gone", "full"
		api.refuse(map[string]int{"gone": http.StatusNotFound, "full": http.StatusForbidden})
		r, _ := api.agent(t, gone, overQuota)
		time.Sleep(10 * time.Minute)
		r.add(exitline.New(failure(t, "app", time.Now(), 0)))
		assert.Len(t, api.after(time.Minute), 1)
		api.refuse(nil)
		assert.Len(t, api.after(time.Minute), 2, "only the quota's is tried again")
	})
}
