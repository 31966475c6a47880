package chaos

import (
	"context"
	"flag"
	"fmt"
	"math/rand/v2"
	"regexp"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/containerd/containerd/v2/core/runtime"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/sandboxshim/sandboxshim/integration/internal/harness"
	"github.com/sandboxshim/sandboxshim/internal/ledger/ledgerstore"
	"github.com/sandboxshim/sandboxshim/ledger"
)

var (
	seed       = flag.Uint64("chaos.seed", 0, "the seed of the plans and the kills (default: a new one)")
	lifecycles = flag.Int("chaos.lifecycles", 80, "containers to run")
	kills      = flag.Int("chaos.kills", 50, "the least number of SIGKILLs of containerd and the server")
	workers    = flag.Int("chaos.workers", 8, "lifecycles at once")
	strict     = flag.Bool("chaos.strict", false, "keep containerd's own time limits, which an overloaded machine can miss")
)

// maxFailures ends a run early. Each failure can leave a container behind, or take minutes.
const maxFailures = 10

// Concurrent lifecycles and execs with known codes run while containerd and the server are killed at random. What the
// clients were told is checked against a model.
func TestChaos(t *testing.T) {
	require.Positive(t, min(*lifecycles, *workers), "-chaos.lifecycles and -chaos.workers")
	for *seed == 0 {
		*seed = rand.Uint64()
	}
	t.Logf("-chaos.seed %d", *seed)
	a := &arena{Node: harness.New(t, harness.Options{Lenient: !*strict}).Node}
	// Not the fixture's context, which is too short for a soak.
	ctx := a.Context(t.Context())

	began := time.Now()
	histories := play(ctx, t, a)
	took := time.Since(began)
	halfRemoved, err := a.FinishRemovals()
	require.NoError(t, err)
	t.Logf("%d bundles that containerd was killed in the midst of removing", halfRemoved)
	_ = a.AwaitNoLeaks(ctx)
	leaks := a.Leaks()
	held, err := ledgerstore.New(a.LedgerDir()).Held()
	assert.NoError(t, err)
	for _, r := range held {
		leaks = append(leaks, "a hold on the ledger's record of "+r.ID)
	}
	assert.Empty(t, leaks, "left behind")

	addEventsAndRecords(ctx, t, a, histories)
	counts := map[breach]int{}
	for _, h := range histories {
		violations := check(h)
		for _, v := range violations {
			counts[v.breach]++
			t.Errorf("%s: %s", v.breach, v.detail)
		}
		if len(violations) > 0 {
			t.Logf("the history:\n%v%s", h, logLines(a, h.Processes[0].ID))
		}
	}
	printFigures(a, histories, counts, len(leaks), took)
}

// play runs the lifecycles, with the faults spread evenly among them.
func play(ctx context.Context, t *testing.T, a *arena) []*taskHistory {
	resident := newLifecycle(ctx, a, residentPlan)
	resident.begin()
	require.NoError(t, resident.Failure)

	var failures atomic.Int32
	var running sync.WaitGroup
	due := make(chan fault)
	running.Go(func() {
		for f := range due {
			if !assert.NoError(t, a.inflict(ctx, f)) {
				failures.Add(maxFailures)
			}
		}
	})

	var histories []*taskHistory
	faults, inflicted := planFaults(*seed, *kills), 0
	slots := make(chan struct{}, *workers)
	for i := 0; i < *lifecycles && failures.Load() < maxFailures; i++ {
		slots <- struct{}{}
		l := newLifecycle(ctx, a, planTask(*seed, i))
		histories = append(histories, &l.taskHistory)
		running.Go(func() {
			defer func() { <-slots }()
			l.begin()
			if l.complete(); l.Failure != nil {
				failures.Add(1)
			}
		})
		for ; inflicted < len(faults)*(i+1) / *lifecycles && failures.Load() < maxFailures; inflicted++ {
			due <- faults[inflicted]
		}
		if (i+1)%500 == 0 {
			t.Logf("%d lifecycles begun, %d failed", i+1, failures.Load())
		}
	}
	close(due)
	running.Wait()
	resident.complete()
	return append(histories, &resident.taskHistory)
}

func addEventsAndRecords(ctx context.Context, t *testing.T, a *arena, histories []*taskHistory) {
	byID := map[string]*taskHistory{}
	for _, h := range histories {
		byID[h.Processes[0].ID] = h
	}
	require.NoError(t, a.SyncEvents(ctx))
	for _, e := range a.Events.All() {
		if h := byID[e.ContainerID]; assert.NotNil(t, h, "an event of no task: %v", e) {
			h.Events = append(h.Events, reduce(e))
		}
	}
	listing, err := a.Ledger(ledger.Query{})
	require.NoError(t, err)
	assert.Empty(t, listing.Problems)
	for _, r := range listing.Records {
		if h := byID[r.ID]; assert.NotNil(t, h, "a record of no task: %v", r) {
			h.Records = append(h.Records, r)
		}
	}
}

func reduce(e harness.Event) event {
	reduced := event{Topic: e.Topic, ExecID: e.ExecID}
	if p, ok := e.Payload.(interface{ GetPid() uint32 }); ok {
		reduced.Pid = p.GetPid()
	}
	if p, ok := e.Payload.(interface {
		GetExitStatus() uint32
		GetExitedAt() *timestamppb.Timestamp
	}); ok {
		reduced.Exit = *exitOf(p.GetExitStatus(), p.GetExitedAt())
	}
	return reduced
}

// logLines returns what the logs say of a container. Their ends, which the harness prints, are long past it.
func logLines(a *arena, id string) string {
	return strings.Join(regexp.MustCompile(`(?m)^.*\b`+id+`\b.*$`).FindAllString(a.Logs(), -1), "\n")
}

func printFigures(a *arena, histories []*taskHistory, counts map[breach]int, leaks int, took time.Duration) {
	var execs, interrupted, lines, unheard int
	for _, h := range histories {
		execs += len(h.Processes) - 1
		heard := map[string]bool{}
		for _, e := range h.Events {
			heard[e.ExecID] = heard[e.ExecID] || e.Topic == runtime.TaskExitEventTopic
		}
		for _, p := range h.Processes {
			lines += p.Output.Lines
			if !heard[p.ExecID] {
				unheard++
			}
			for _, s := range p.Steps {
				if s.Interrupted {
					interrupted++
				}
			}
		}
	}
	row := func(label, value any) { fmt.Printf("| %v | %v |\n", label, value) }
	fmt.Print("\n| Figure | Value |\n|---|--:|\n")
	row("Seed", *seed)
	row("Duration", took.Round(time.Second))
	row("Lifecycles, besides the container that runs throughout", len(histories)-1)
	row("Execs", execs)
	row("Lines of output checked", lines)
	row("SIGKILLs of the server", a.serverKills)
	row("SIGKILLs of containerd", a.epoch.Load())
	row("Calls cut off by containerd's death, and sent again", interrupted)
	row("Exit events that no subscriber got, around containerd's death", unheard)
	for _, b := range breaches {
		row(b, counts[b])
	}
	row("Leaks", leaks)
	fmt.Println()
}
