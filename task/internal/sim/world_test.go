package sim

import (
	"fmt"
	"math/rand/v2"
	"time"

	"github.com/sandboxshim/sandboxshim/task/internal/loop"
)

// maxTicks is far more than any world needs that comes to an end.
const maxTicks = 200_000

// world is all that one seed brings about.
type world struct {
	clock
	rand       *rand.Rand
	rates      [faultKinds]float64
	faultsLeft int
	script     script

	keeper     keeper
	server     *server
	crashLog   crashLog
	containerd containerd
	events     map[eventKey]*event
	threads    threads // those of the outboxes
	clients    *loop.Loop
	busy       int                   // client activities that have not ended
	containers map[string]*run       // the runtime's state, by ID
	diskQueues map[string]*diskQueue // by disk.Op.Queue
	// ledgerFailsUntil is the end of a time in which nothing can be written to the ledger.
	ledgerFailsUntil time.Duration
	diskOps          map[string]int // how often servers have asked for each
	runtimePath      string         // where the runtime is installed
	lastPid          uint32

	runs    []*run
	current map[string]*run // by task ID

	tally   tally
	failure string
	tracing bool
	trace   []string
}

// tally counts what has happened, to show that the simulation is not idle.
type tally struct {
	lifecycles, recovered, exits, execs, requests, blamed int
	faults                                                [faultKinds]int
}

func (t *tally) add(other tally) {
	t.lifecycles += other.lifecycles
	t.recovered += other.recovered
	t.exits += other.exits
	t.execs += other.execs
	t.requests += other.requests
	t.blamed += other.blamed
	for kind, n := range other.faults {
		t.faults[kind] += n
	}
}

// simulate runs the world of a seed.
func simulate(seed uint64, tracing bool) *world {
	w := newWorld(seed, tracing)
	if w.chance(0.1) {
		w.keeper.protocol = removesTemporaryFiles - 1
	}
	w.containerd.unidentified = w.chance(0.1)
	w.drawFaults()
	w.play(w.startClients)
	return w
}

func newWorld(seed uint64, tracing bool) *world {
	w := &world{
		rand: rand.New(rand.NewPCG(seed, 0)), tracing: tracing, lastPid: 100, runtimePath: "/runc", diskOps: map[string]int{},
		containers: map[string]*run{}, diskQueues: map[string]*diskQueue{}, current: map[string]*run{}, events: map[eventKey]*event{},
	}
	w.keeper, w.crashLog, w.containerd = newKeeper(w), newCrashLog(), newContainerd()
	w.threads.world = w
	w.clients = loop.New(&w.clock, func(_ string, value any, stack []byte) { w.failf("a client panicked: %v\n%s", value, stack) })
	return w
}

// play runs the world to its end, or to its first failure.
func (w *world) play(startClients func()) {
	w.keeper.connect()
	w.clients.Do(startClients)

	for ticks := 0; w.failure == "" && w.tick(); ticks++ {
		if w.threads.poll(); ticks == maxTicks {
			w.failf("the world does not come to rest, with these calls unanswered: %v", w.keeper.calls)
		}
	}
	w.checkNothingIsLeft()

	w.clients.Stop(func() {})
	if l := w.keeper.link; l != nil {
		w.checkPodIsEmpty(l)
	}
}

func (w *world) tracef(format string, args ...any) {
	if w.tracing && w.failure == "" {
		w.trace = append(w.trace, fmt.Sprintf("%11.6f ", float64(w.now)/float64(time.Second))+fmt.Sprintf(format, args...))
	}
}

func (w *world) failf(format string, args ...any) {
	if w.failure == "" {
		w.failure = fmt.Sprintf(format, args...)
	}
}
