//go:build kubernetes

package kubernetes

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"net/http"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sandboxshim/sandboxshim/integration/internal/harness"
	"github.com/sandboxshim/sandboxshim/integration/internal/kubenode"
	"github.com/sandboxshim/sandboxshim/internal/rollout"
)

var poolSize = flag.Int("chart.nodes", 12, "the number of nodes in the rollout's test; 500 need SANDBOX_TEST_SLOWDOWN=6")

// A pool is a set of Nodes without machines. The chart's pods are scheduled to them, and the test runs
// each one's installer, with that pod's arguments and token. Only the work on the machine is left out.
type pool struct{ fleet }

func (p pool) add(name string, taints ...string) {
	p.T.Helper()
	node := kubenode.Object{"apiVersion": "v1", "kind": "Node"}.With("metadata.name", name).
		With("metadata.labels", kubenode.Object{"kubernetes.io/os": "linux", "pool": "test", "name": name}).
		With("status.capacity", kubenode.Object{"cpu": "1", "memory": "1Gi", "pods": "10"})
	var list []kubenode.Object
	for _, key := range taints {
		list = append(list, kubenode.Object{"key": key, "effect": "NoSchedule"})
	}
	p.Must(p.Call(http.MethodPost, "/api/v1/nodes", node.With("spec.taints", list).With("spec.providerID", "test://"+name), nil))
}

func (p pool) install(args ...string) {
	p.T.Helper()
	p.must(p.Helm(append([]string{"upgrade", "--install", "sandbox", releaseFile(p.T, olderRelease, "*.tgz"), "--set", "nodeSelector.pool=test"}, args...)...))
}

// member waits for a node's pod, and returns its installer.
func (p pool) member(node string) *rollout.Member {
	p.T.Helper()
	var pods struct {
		Items []struct {
			Metadata struct{ Name string }
			Spec     struct{ Containers []struct{ Args []string } }
		}
	}
	p.Eventually("node "+node+" has a pod", func() bool {
		p.Must(p.Call(http.MethodGet, kubenode.Pods+"?labelSelector="+chartPods+"&fieldSelector=spec.nodeName="+node, nil, &pods))
		return len(pods.Items) > 0
	})
	pod, flags := pods.Items[0].Metadata.Name, map[string]string{}
	for _, arg := range pods.Items[0].Spec.Containers[0].Args {
		name, value, _ := strings.Cut(arg, "=")
		flags[name] = value
	}
	var granted struct{ Status struct{ Token string } }
	request := kubenode.Object{}.With("spec.boundObjectRef", kubenode.Object{"apiVersion": "v1", "kind": "Pod", "name": pod})
	p.Must(p.Call(http.MethodPost, "/api/v1/namespaces/default/serviceaccounts/sandbox/token", request, &granted))
	api := rollout.API{TokenFile: filepath.Join(p.Dir, "token-"+node)}
	api.URL, api.Transport = p.APIServer()
	p.Must(os.WriteFile(api.TokenFile, []byte(granted.Status.Token), 0o600))
	return &rollout.Member{
		API: api, Node: node, Pod: pod,
		Namespace: flags["--namespace"], DaemonSet: flags["--daemonset"], Turns: flags["--turns"], StartupTaint: flags["--startup-taint"],
	}
}

// kubectlAs returns what kubectl says with the token of a node's pod.
func (p pool) kubectlAs(m *rollout.Member, args ...string) string {
	token, err := os.ReadFile(m.API.TokenFile)
	p.Must(err)
	out, _ := p.Kubectl(append(args, "--token", string(token))...).CombinedOutput()
	return string(out)
}

// A turnReads counts an installer's looks at the turns, which shows that it is waiting and not merely slow.
type turnReads struct {
	http.RoundTripper
	count atomic.Int32
}

func (r *turnReads) RoundTrip(request *http.Request) (*http.Response, error) {
	if request.Method == http.MethodGet && strings.Contains(request.URL.Path, "/configmaps/") {
		r.count.Add(1)
	}
	return r.RoundTripper.RoundTrip(request)
}

// An attempt is one run of a node's installer, whose work ends when the test sends its result.
type attempt struct {
	node          string
	reads         *turnReads
	result, ended chan error
}

// An installation has the attempts of a test.
type installation struct {
	pool
	ctx     context.Context
	running sync.WaitGroup
	waiting map[string]*attempt
	began   chan *attempt
	// hasChanges says that ready nodes have something to change too.
	hasChanges, removing bool
}

func (i *installation) start(node string) {
	m := i.member(node)
	a := &attempt{node, &turnReads{RoundTripper: m.API.Transport}, make(chan error, 1), make(chan error, 1)}
	m.API.Transport, i.waiting[node] = a.reads, a
	do, hasChanges := m.Install, i.hasChanges
	if i.removing {
		do = m.Remove
	}
	i.running.Go(func() {
		a.ended <- do(i.ctx, func(inTurn bool) error {
			if !inTurn && hasChanges {
				return rollout.ErrNeedsTurn
			}
			i.began <- a
			select {
			case err := <-a.result:
				return err
			case <-i.ctx.Done():
				return i.ctx.Err()
			}
		})
	})
}

func (i *installation) next() *attempt {
	i.T.Helper()
	select {
	case a := <-i.began:
		delete(i.waiting, a.node)
		return a
	case <-time.After(3 * harness.Patience()):
		i.T.Fatal("no node has got a turn")
		return nil
	}
}

func (i *installation) end(a *attempt, result error) {
	i.T.Helper()
	a.result <- result
	select {
	case err := <-a.ended:
		require.ErrorIs(i.T, err, result)
	case <-time.After(harness.Patience()):
		i.T.Fatalf("node %s cannot report its result", a.node)
	}
}

// requireAllWait lets each waiting installer see the turns as they are now, and decide.
func (i *installation) requireAllWait() {
	i.T.Helper()
	for _, a := range i.waiting {
		a.reads.count.Store(0)
	}
	for _, a := range i.waiting {
		for a.reads.count.Load() < 2 && len(i.began) == 0 {
			before := a.reads.count.Load()
			require.Eventually(i.T, func() bool { return a.reads.count.Load() > before || len(i.began) > 0 }, 3*harness.Patience(), 10*time.Millisecond)
		}
	}
	require.Empty(i.T, i.began, "a node has gone out of turn")
}

func TestChartOnManyNodes(t *testing.T) {
	t.Parallel()
	p := pool{fleet{Cluster: kubenode.New(t, kubenode.Options{Charts: true})}}
	ctx, stop := context.WithCancel(t.Context())
	i := &installation{pool: p, ctx: ctx, waiting: map[string]*attempt{}, began: make(chan *attempt, 2**poolSize)}
	defer i.running.Wait()
	defer stop()

	var nodes []string
	for n := range *poolSize {
		nodes = append(nodes, fmt.Sprint("node-", n))
		p.add(nodes[n])
	}
	p.install("--set", "maxUnavailable=2")
	installed := time.Now()
	for _, node := range nodes {
		i.start(node)
	}

	t.Log("The first install goes two nodes at a time.")
	first, second := i.next(), i.next()
	i.requireAllWait()
	assert.False(t, p.node(first.node).labelled)
	i.end(first, nil)
	assert.True(t, p.node(first.node).labelled)
	third := i.next()

	t.Log("One failure stops it, although a turn is free.")
	i.end(second, errors.New("containerd did not return"))
	i.end(third, nil)
	i.requireAllWait()
	assert.False(t, p.node(second.node).labelled)

	t.Log("That holds up neither a ready node after its reboot, nor one that has just joined.")
	p.Eventually("a timestamp can tell a new node", func() bool { return time.Since(installed) > time.Second })
	p.add("scaled", "dedicated", startupTaint)
	p.kubectl("taint", "node", first.node, startupTaint+":NoSchedule") // as a provider may, from the pool
	for _, node := range []string{first.node, "scaled"} {
		i.start(node)
		a := i.next()
		require.Equal(t, node, a.node)
		assert.Equal(t, node == "scaled", len(p.node(node).taints) == 2, "the taint stays until the work is done")
		i.end(a, nil)
	}
	assert.Equal(t, nodeState{true, []string{"dedicated"}}, p.node("scaled"))

	t.Log("It goes on when the failed node succeeds, or is deleted.")
	i.start(second.node)
	retried := i.next()
	require.Equal(t, second.node, retried.node)
	i.requireAllWait()
	i.end(retried, nil)
	unfit, working := i.next(), []*attempt{i.next()}
	i.end(unfit, rollout.ErrUnfit)
	i.requireAllWait()
	p.kubectl("delete", "node", unfit.node)
	working = append(working, i.next())
	i.requireAllWait()

	t.Log("A percentage is rounded up.")
	p.install("--set", "maxUnavailable=30%")
	for len(working) < (*poolSize*30+99)/100 {
		working = append(working, i.next())
	}
	i.requireAllWait()

	for ; len(working) > 0; working = working[1:] {
		i.end(working[0], nil)
		if len(i.waiting) > 0 {
			working = append(working, i.next())
		}
	}
	assert.Len(t, strings.Fields(p.kubectl("get", "nodes", "--output", "name", "--selector", readyLabel)), *poolSize)

	t.Log("Ready nodes take turns too if their pods start together, as in an install after helm uninstall.")
	p.install("--set", "maxUnavailable=2")
	three := slices.DeleteFunc(nodes, func(node string) bool { return node == unfit.node })[:3]
	i.hasChanges = true
	// A removal that waits for pods gives up its turn.
	for _, result := range []error{nil, rollout.ErrInUse} {
		i.removing = result != nil
		for _, node := range three {
			i.start(node)
		}
		one, two := i.next(), i.next()
		i.requireAllWait()
		i.end(one, result)
		last := i.next()
		i.end(two, result)
		i.end(last, result)
	}

	t.Log("A pod that gets SIGTERM during its work still gives up its turn.")
	leaving := p.member(three[0])
	untilSIGTERM, sigterm := context.WithCancel(ctx)
	require.NoError(t, leaving.Remove(untilSIGTERM, func(bool) error { sigterm(); return nil }))
	assert.Empty(t, p.kubectl("get", "configmap", leaving.Turns, "--output", "jsonpath={.data."+three[0]+"}"))

	t.Log("A taint that the provider puts back is lifted again.")
	scaled := p.member("scaled")
	i.running.Go(func() { scaled.KeepUntainted(ctx) })
	for range 2 {
		p.kubectl("taint", "node", "scaled", startupTaint+":NoSchedule")
		p.Eventually("the taint has gone", func() bool { return len(p.node("scaled").taints) == 1 })
	}

	t.Log("A token is good for its own label, taint and pod, and no more.")
	p.install("--set", "state=removed")
	other := p.member(first.node)
	for command, want := range map[string]string{
		"label node scaled " + readyLabel + "-":                "unlabeled",
		"label node " + first.node + " " + readyLabel + "-":    "only its own node",
		"cordon " + first.node:                                 "only its own node",
		"label node scaled role=control":                       "only its own label",
		"label node scaled pool=other --overwrite":             "only its own label",
		"label node scaled pool-":                              "only its own label",
		"annotate node scaled a=b":                             "only its own label",
		"cordon scaled":                                        "but to lift the startup taint",
		"taint node scaled dedicated-":                         "but to lift the startup taint",
		"taint node scaled " + startupTaint + ":NoExecute":     "but to lift the startup taint",
		"delete node scaled":                                   "Forbidden",
		"delete pod --wait=false --now " + other.Pod:           "only its own pod",
		"delete pod --wait=false --now " + scaled.Pod:          "deleted",
		`patch configmap kube-root-ca.crt --patch {"data":{}}`: "Forbidden",
	} {
		assert.Contains(t, p.kubectlAs(scaled, append(strings.Fields(command), "--dry-run=server")...), want, command)
	}
	assert.Empty(t, p.kubectl("get", "validatingadmissionpolicies", "--output", "jsonpath={..expressionWarnings}"))
}
