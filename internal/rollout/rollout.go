// Package rollout is the installer's part in the cluster: it has nodes take turns, and tells
// the scheduler which of them are ready. Package installer does the work on each.
package rollout

import (
	"context"
	"errors"
	"log"
	"math/rand/v2"
	"net/http"
	"time"
)

// lastReportTime is how long a pod that has got SIGTERM tries to report its work.
const lastReportTime = 10 * time.Second

// Work changes a node. Out of turn, it may only check or repair it.
type Work func(inTurn bool) error

// These are the results of Work that say more than failure.
var (
	// ErrUnfit means that the node is unable to run the shim, and has no tasks of it. No other failure
	// takes the label away, because a restarting kubelet kills the pods that select a missing label.
	ErrUnfit = errors.New("the node cannot run the shim")
	// ErrNeedsTurn means that work which was out of turn has found something to change.
	ErrNeedsTurn = errors.New("the node needs a turn")
	// ErrInUse means that a removal must wait for pods. The node gives up its turn meanwhile.
	ErrInUse = errors.New("the shim is in use")
)

// A Member is the chart's pod on one node. Its methods retry their requests until their context
// ends, since the restart of k3s takes the API server along.
type Member struct {
	API API
	// Node, Namespace and Pod say where and who it is.
	Node, Namespace, Pod string
	// DaemonSet is the pod's owner, whose maxUnavailable is the number of turns.
	DaemonSet string
	// Turns is a ConfigMap with a key for each node that has a turn.
	Turns string
	// StartupTaint is the key of the taint that keeps pods off a node until it is ready.
	StartupTaint string

	// waiting is how many of the DaemonSet's pods were last seen to be unavailable.
	waiting int
}

// Install runs work in the node's turn, and then marks the node ready. If it fails, no other gets a turn until it succeeds.
func (m *Member) Install(ctx context.Context, work Work) error {
	var own node
	err := m.retry(ctx, func(ctx context.Context) (err error) {
		own, err = m.readNode(ctx, m.Node)
		return err
	})
	if err != nil {
		return err
	}
	// A ready node that has only rebooted must not wait for a failed one.
	if own.Metadata.Labels[readyLabel] == "true" {
		if result := work(false); !errors.Is(result, ErrNeedsTurn) {
			return m.report(ctx, result, true)
		}
	}
	return m.inTurn(ctx, work, true)
}

// Remove runs work in the node's turn, and then takes the mark away.
func (m *Member) Remove(ctx context.Context, work Work) error { return m.inTurn(ctx, work, false) }

func (m *Member) inTurn(ctx context.Context, work Work, ready bool) error {
	if err := m.retry(ctx, m.takeTurn); err != nil {
		return err
	}
	m.waiting = 0 // From here on the others wait for this node, so its retries come soon.
	return m.report(ctx, work(true), ready)
}

func (m *Member) report(ctx context.Context, result error, ready bool) error {
	if ctx.Err() != nil {
		// The pod is leaving, and may have no successor to give up its turn.
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeout(context.WithoutCancel(ctx), lastReportTime)
		defer cancel()
	}
	label := func(ctx context.Context) error { return m.setLabel(ctx, ready && result == nil) }
	switch {
	case result == nil:
		return m.retry(ctx, label, m.liftTaint, m.endTurn)
	case errors.Is(result, ErrInUse):
		return errors.Join(result, m.retry(ctx, m.endTurn))
	case errors.Is(result, ErrUnfit):
		return errors.Join(result, m.retry(ctx, m.failTurn, label))
	}
	return errors.Join(result, m.retry(ctx, m.failTurn))
}

// Replace deletes the pod, so that the DaemonSet makes another.
func (m *Member) Replace(ctx context.Context) error {
	return m.retry(ctx, func(ctx context.Context) error {
		return m.API.call(ctx, http.MethodDelete, "/api/v1/namespaces/"+m.Namespace+"/pods/"+m.Pod, nil, nil)
	})
}

// retry repeats each step until it succeeds. It logs an error only when that changes.
func (m *Member) retry(ctx context.Context, steps ...func(context.Context) error) error {
	last := ""
	for len(steps) > 0 {
		err := steps[0](ctx)
		if err == nil {
			steps = steps[1:]
			continue
		}
		if err.Error() != last && ctx.Err() == nil {
			last = err.Error()
			log.Print(last)
		}
		// However many nodes wait, they try about ten times a second in all.
		pause := time.Second + time.Duration(m.waiting)*time.Second/10
		select {
		case <-ctx.Done():
			return context.Cause(ctx)
		case <-time.After(pause/2 + rand.N(pause)):
		}
	}
	return nil
}
