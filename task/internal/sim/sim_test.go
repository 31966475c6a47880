package sim

import (
	"flag"
	"fmt"
	"runtime/debug"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

var (
	firstSeed  = flag.Uint64("sim.seed", 1, "the seed of the first world; the next worlds count up from it")
	lifecycles = flag.Int("sim.lifecycles", 0, "how many tasks to take through their lives; 0 for a short run")
)

func TestMain(m *testing.M) {
	// The heap is tiny, so the collector would otherwise run all the time.
	debug.SetGCPercent(1600)
	m.Run()
}

func TestSimulation(t *testing.T) {
	wanted, began := *lifecycles, time.Now()
	if wanted == 0 {
		wanted = shortRun
	}
	maxFailures := 1
	if wanted > shortRun {
		maxFailures = 50 // A long run is worth more than one fault.
	}
	var total tally
	seed := *firstSeed
	for failures := 0; total.lifecycles < wanted && failures < maxFailures; seed++ {
		w := simulate(seed, false)
		if total.add(w.tally); w.failure != "" {
			if failures++; failures == 1 {
				t.Errorf("after %d lifecycles: %s", total.lifecycles, report(seed))
			} else {
				t.Errorf("seed %d fails too: %s", seed, w.failure)
			}
		}
	}
	t.Logf("seeds %d to %d in %v: %d lifecycles, %d execs, %d exits, %d requests, of which %d were blamed for crashes", *firstSeed, seed-1,
		time.Since(began).Round(time.Millisecond), total.lifecycles, total.execs, total.exits, total.requests, total.blamed)
	for kind, n := range total.faults {
		t.Logf("%9d × %s", n, faults[kind].name)
	}
	if total.lifecycles >= shortRun {
		assert.NotContains(t, total.faults, 0, "a kind of fault never struck")
		assert.Greater(t, total.exits, total.lifecycles*3/4, "too few tasks got as far as an exit")
		assert.Positive(t, total.execs)
		assert.Positive(t, total.recovered)
		assert.Positive(t, total.blamed)
	}
}

func TestASeedRepeatsExactly(t *testing.T) {
	var last []string
	for seed := range uint64(20) {
		first, second := simulate(seed, true), simulate(seed, true)
		require.Equal(t, first.trace, second.trace, "seed %d", seed)
		require.Equal(t, first.now, simulate(seed, false).now, "tracing changes the world of seed %d", seed)
		require.NotEqual(t, last, first.trace)
		last = first.trace
	}
}

// report runs a world that has failed again, with its trace.
func report(seed uint64) string {
	const maxLines = 2000
	w := simulate(seed, true)
	return fmt.Sprintf("%s\n%s\n\nFAILED: %s\nRepeat it with: make sim SEED=%d LIFECYCLES=1",
		w.failure, strings.Join(w.trace[:min(len(w.trace), maxLines)], "\n"), w.failure, seed)
}
