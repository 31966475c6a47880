// Package storm runs short CRI containers with known exits, as a kubelet would, while containerd is
// stopped again and again. It compares what CRI reports with what the containers themselves wrote down.
package storm

import (
	"fmt"
	"math/rand/v2"
	"syscall"
	"testing"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/sandboxshim/sandboxshim/integration/internal/harness"
	"github.com/sandboxshim/sandboxshim/integration/internal/kubenode"
)

// Options describe a storm on one node.
type Options struct {
	Node harness.Options
	// Seed decides what each container does, and how each stop is aimed. The scheduler decides what a stop hits.
	Seed                 uint64
	Containers, Restarts int
	// PodSize is the number of containers that a pod runs in its life, and Pods the number of pods at once.
	PodSize, Pods int
	// KillsAtLoad makes each stop a SIGKILL while containerd loads its shims. At a SIGTERM
	// then, containerd 2.0 can remove the bundles of running tasks without calling any shim.
	KillsAtLoad bool
}

// atOnceInPod is how many of a pod's containers are under way together.
const atOnceInPod = 2

// A job is work that must run once. The kubelet makes a container for each attempt at it.
type job struct {
	name     string
	lasts    time.Duration
	code     int32
	oom      bool
	attempts []*attempt
}

func planJobs(random *rand.Rand, count int) []*job {
	jobs := make([]*job, count)
	for i := range jobs {
		j := &job{name: fmt.Sprint("job", i), lasts: time.Duration(max(0, random.IntN(500)-100)) * time.Millisecond}
		switch choice := random.IntN(10); {
		case choice == 0:
			j.code, j.oom = killedCode, true
		case choice > 3:
			j.code = 1 + random.Int32N(90) // No runtime and no failed step gives one of these.
		}
		jobs[i] = j
	}
	return jobs
}

// A restart is the plan of one stop of containerd.
type restart struct {
	signal syscall.Signal
	// after is a line in the log of a containerd that is still starting. If it is empty, containerd gets to serve.
	after string
	delay time.Duration
}

func planRestarts(random *rand.Rand, options Options) []restart {
	restarts := make([]restart, options.Restarts)
	for i := range restarts {
		r := restart{signal: []syscall.Signal{syscall.SIGTERM, syscall.SIGKILL}[random.IntN(2)], delay: time.Duration(random.Int64N(int64(400 * time.Millisecond)))}
		if i > 0 && random.IntN(5) == 0 {
			r.after, r.delay = []string{loadingShims, recoveringCRI, recoveringCRI}[random.IntN(3)], r.delay/8
		}
		if r.after == loadingShims && options.KillsAtLoad {
			r.signal = syscall.SIGKILL
		}
		restarts[i] = r
	}
	return restarts
}

// Run runs a storm on a new node. Each fault fails the test, with all that is known of its container.
func Run(t *testing.T, options Options) Tally {
	n := kubenode.NewCRI(t, options.Node)
	n.Ctx = n.Context(t.Context()) // The fixture's own context is too short for a storm.
	random := rand.New(rand.NewPCG(options.Seed, 0))
	jobs, restarts := planJobs(random, options.Containers), planRestarts(random, options)

	d := takeOver(n)
	group, ctx := errgroup.WithContext(n.Ctx)
	k := &kubelet{node: n, daemon: d, begun: make(chan struct{}, options.Pods*atOnceInPod)}
	group.Go(func() error { return k.runPods(ctx, jobs, options.PodSize, options.Pods) })
	group.Go(func() error { return d.inflict(ctx, restarts, k.begun, len(jobs)) })
	err := group.Wait()
	d.handBack()

	v := &verdict{node: n, daemon: d, tally: Tally{restarts: len(d.stops)}}
	v.judgeJobs(jobs)
	v.judgePods(k.pods)
	if err != nil {
		t.Error("the storm broke off:", err)
		return v.tally
	}
	v.judgeLeaks(k.pods)
	return v.tally
}
