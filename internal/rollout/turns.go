package rollout

import (
	"context"
	"errors"
	"fmt"
	"log"
	"maps"
	"math/rand/v2"
	"net/http"
	"slices"
	"strconv"
	"strings"
	"time"
)

// joiningTime is how long a node counts as new. That leaves time to start its network and pull the image.
const joiningTime = 10 * time.Minute

// The states of a node that has a turn.
const (
	working = "working"
	failed  = "failed"
)

// turns is the ConfigMap. Its data has the state of each node that has a turn.
type turns struct {
	Metadata metadata
	Data     map[string]string
}

// blockers returns the nodes for which another must wait.
func (t turns) blockers(count int) []string {
	holders := slices.Sorted(maps.Keys(t.Data))
	if len(holders) >= count {
		return holders
	}
	return slices.DeleteFunc(holders, func(node string) bool { return t.Data[node] != failed })
}

// takeTurn fails while the node must wait. A DaemonSet makes all of its first pods at once,
// even on nodes that an earlier one has set up, and an update replaces all that are not ready at once.
func (m *Member) takeTurn(ctx context.Context) error {
	own, err := m.readNode(ctx, m.Node)
	if err != nil {
		return err
	}
	count, err := m.countTurns(ctx)
	if err != nil {
		return err
	}
	now, err := m.readTurns(ctx)
	if err != nil {
		return err
	}
	// A node that an autoscaler has just added has little to lose, and pods are waiting for it.
	joined := own.Metadata.CreationTimestamp
	if now.Data[m.Node] != "" || joined.After(now.Metadata.CreationTimestamp) && time.Since(joined) < joiningTime {
		return nil
	}
	if blockers := now.blockers(count); len(blockers) > 0 {
		// Each try looks at one, which bounds the requests of many nodes.
		return errors.Join(m.freeIfDeleted(ctx, blockers[rand.N(len(blockers))]), fmt.Errorf("waiting for a turn, after %s", strings.Join(blockers, ", ")))
	}
	err = m.API.call(ctx, http.MethodPatch, m.turnsPath(), fields{
		"metadata": fields{"resourceVersion": now.Metadata.ResourceVersion},
		"data":     fields{m.Node: working},
	}, nil)
	switch {
	case errors.Is(err, errConflict):
		return errors.New("waiting for a turn, since another node was quicker")
	case err == nil:
		log.Printf("it is the turn of node %s", m.Node)
	}
	return err
}

func (m *Member) freeIfDeleted(ctx context.Context, holder string) error {
	if _, err := m.readNode(ctx, holder); !errors.Is(err, errNotFound) {
		return err
	}
	return m.patchTurns(ctx, fields{holder: nil})
}

func (m *Member) endTurn(ctx context.Context) error { return m.patchTurns(ctx, fields{m.Node: nil}) }

// failTurn stops all that wait, if this node has a turn.
func (m *Member) failTurn(ctx context.Context) error {
	now, err := m.readTurns(ctx)
	if err != nil || now.Data[m.Node] != working {
		return err
	}
	return m.patchTurns(ctx, fields{m.Node: failed})
}

func (m *Member) readTurns(ctx context.Context) (t turns, err error) {
	err = m.API.call(ctx, http.MethodGet, m.turnsPath(), nil, &t)
	return t, err
}

func (m *Member) patchTurns(ctx context.Context, states fields) error {
	return m.API.call(ctx, http.MethodPatch, m.turnsPath(), fields{"data": states}, nil)
}

func (m *Member) turnsPath() string {
	return "/api/v1/namespaces/" + m.Namespace + "/configmaps/" + m.Turns
}

// countTurns rounds a percentage up, as the DaemonSet does.
func (m *Member) countTurns(ctx context.Context) (int, error) {
	var set struct {
		Spec struct {
			UpdateStrategy struct{ RollingUpdate struct{ MaxUnavailable any } }
		}
		Status struct{ DesiredNumberScheduled, NumberUnavailable int }
	}
	if err := m.API.call(ctx, http.MethodGet, "/apis/apps/v1/namespaces/"+m.Namespace+"/daemonsets/"+m.DaemonSet, nil, &set); err != nil {
		return 0, err
	}
	m.waiting = set.Status.NumberUnavailable
	number, isPercent := strings.CutSuffix(fmt.Sprint(set.Spec.UpdateStrategy.RollingUpdate.MaxUnavailable), "%")
	count, _ := strconv.Atoi(number) // The API server has checked it, and a DaemonSet without one gets a single turn.
	if isPercent {
		count = (count*set.Status.DesiredNumberScheduled + 99) / 100
	}
	return max(count, 1), nil
}
