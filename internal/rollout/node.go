package rollout

import (
	"context"
	"encoding/json"
	"fmt"
	"log"
	"net/http"
	"slices"
)

// readyLabel is the one by which the chart's RuntimeClass selects nodes.
const readyLabel = "sandboxshim.github.io/ready"

const nodesPath = "/api/v1/nodes"

type node struct {
	Metadata metadata
	Spec     struct{ Taints []fields }
}

func (n node) taintsWithout(key string) []fields {
	return slices.DeleteFunc(slices.Clone(n.Spec.Taints), func(taint fields) bool { return taint["key"] == key })
}

func (n node) has(taint string) bool { return len(n.taintsWithout(taint)) < len(n.Spec.Taints) }

func (m *Member) readNode(ctx context.Context, name string) (n node, err error) {
	err = m.API.call(ctx, http.MethodGet, nodesPath+"/"+name, nil, &n)
	return n, err
}

func (m *Member) setLabel(ctx context.Context, ready bool) error {
	labels, done := fields{readyLabel: nil}, "does not have"
	if ready {
		labels[readyLabel], done = "true", "has"
	}
	err := m.API.call(ctx, http.MethodPatch, nodesPath+"/"+m.Node, fields{"metadata": fields{"labels": labels}}, nil)
	if err == nil {
		log.Printf("node %s %s the label %s", m.Node, done, readyLabel)
	}
	return err
}

func (m *Member) liftTaint(ctx context.Context) error {
	own, err := m.readNode(ctx, m.Node)
	if err != nil || !own.has(m.StartupTaint) {
		return err
	}
	// A patch replaces the whole list, so it must fail if another taint has come or gone meanwhile.
	err = m.API.call(ctx, http.MethodPatch, nodesPath+"/"+m.Node, fields{
		"metadata": fields{"resourceVersion": own.Metadata.ResourceVersion},
		"spec":     fields{"taints": own.taintsWithout(m.StartupTaint)},
	}, nil)
	if err == nil {
		log.Printf("node %s no longer has the taint %s", m.Node, m.StartupTaint)
	}
	return err
}

// KeepUntainted lifts the startup taint whenever it returns, until ctx ends.
// A provider may copy the taints of a pool to its running nodes, which would close them all.
func (m *Member) KeepUntainted(ctx context.Context) {
	_ = m.retry(ctx, func(ctx context.Context) error {
		// A watch begins with the object as the API server has it cached.
		stream, err := m.API.open(ctx, http.MethodGet, nodesPath+"?watch=true&resourceVersion=0&fieldSelector=metadata.name="+m.Node, nil)
		if err != nil {
			return err
		}
		defer stream.Close()
		for events := json.NewDecoder(stream); err == nil; {
			var event struct{ Object node }
			if err = events.Decode(&event); err == nil && event.Object.has(m.StartupTaint) {
				err = m.liftTaint(ctx)
			}
		}
		return fmt.Errorf("watching node %s again, after: %w", m.Node, err)
	})
}
