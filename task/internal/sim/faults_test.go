package sim

import (
	"math"
	"time"
)

type fault int

const (
	serverCrash fault = iota
	serverPanic
	poisonedRequest
	poisonedExit
	slowLink
	slowReader
	outputBacklog
	runtimeStall
	runtimeHang
	runtimeFailure
	lostState
	frozenCgroup
	diskStall
	diskFailure
	ledgerOutage
	shortDeadline
	lostReply
	eventStall
	eventFailure
	containerdRestart
	faultKinds
)

// faults has each kind's name, and its greatest chance at a step where it can strike.
var faults = [faultKinds]struct {
	name   string
	chance float64
}{
	serverCrash:       {"server crash", 0.03},
	serverPanic:       {"panic", 0.005},
	poisonedRequest:   {"poisoned request", 0.1},
	poisonedExit:      {"poisoned exit", 0.3},
	slowLink:          {"slow link", 0.02},
	slowReader:        {"slow reader", 0.4},
	outputBacklog:     {"output backlog", 1},
	runtimeStall:      {"runtime stall", 0.2},
	runtimeHang:       {"runtime hang", 0.1},
	runtimeFailure:    {"runtime failure", 0.15},
	lostState:         {"lost runtime state", 0.05},
	frozenCgroup:      {"frozen cgroup", 0.3},
	diskStall:         {"disk stall", 0.1},
	diskFailure:       {"disk failure", 0.1},
	ledgerOutage:      {"ledger outage", 0.3},
	shortDeadline:     {"short deadline", 0.3},
	lostReply:         {"lost reply", 0.1},
	eventStall:        {"event stall", 0.05},
	eventFailure:      {"event failure", 0.2},
	containerdRestart: {"containerd restart", 0.08},
}

// drawFaults gives a world only some kinds, since one that has all seldom gets far.
func (w *world) drawFaults() {
	share := w.rand.Float64() * 0.7
	for kind := range faults {
		if w.chance(share) {
			w.rates[kind] = faults[kind].chance * w.rand.Float64()
		}
	}
	w.faultsLeft = w.rand.IntN(60)
}

// strikes decides whether a fault happens now.
func (w *world) strikes(kind fault) bool {
	if w.faultsLeft == 0 || w.rates[kind] == 0 || !w.chance(w.rates[kind]) {
		return false
	}
	w.faultsLeft--
	w.tally.faults[kind]++
	w.tracef("FAULT %s", faults[kind].name)
	return true
}

func (w *world) chance(p float64) bool { return w.rand.Float64() < p }

// between draws a duration, with every order of magnitude as likely as the next.
func (w *world) between(least, most time.Duration) time.Duration {
	return time.Duration(float64(least) * math.Pow(float64(most)/float64(least), w.rand.Float64()))
}

// delay is the time that a step takes: up to usual, or far longer if the fault strikes.
func (w *world) delay(usual time.Duration, stall fault) time.Duration {
	if w.strikes(stall) {
		return w.between(100*time.Millisecond, time.Minute)
	}
	return w.between(usual/100, usual)
}
