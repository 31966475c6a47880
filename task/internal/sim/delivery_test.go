package sim

import (
	"fmt"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"golang.org/x/sys/unix"

	"github.com/sandboxshim/sandboxshim/internal/server/timeouts"
)

// These scenarios are about when an exit reaches its client. Those of random worlds kill and delete a task whether it does or not.

// crashSlack is more than one crash can delay anything.
const crashSlack = 3 * time.Second

// awaitExitEvent reports whether containerd gets the exit of a process between now and the limit.
func (w *world) awaitExitEvent(p *process, limit time.Duration) bool {
	since := w.now
	w.sleep(limit)
	return p.exitEvent != nil && slices.ContainsFunc(p.exitEvent.arrivals, func(at time.Duration) bool { return at >= since })
}

// withOutput sweeps over the steps that the server takes for a client of a task with the given stdout.
func withOutput(t *testing.T, stdout func(*run) string, client func(*world, *run)) {
	t.Helper()
	sweepCrashes(t, func(w *world, r *run, begin func()) {
		r.init.stdout = stdout(r)
		w.whileRunning(r, func() {
			begin()
			client(w, r)
			w.script.stepsToCrash = 0
		})
	})
}

func TestAnExitWaitsForTheBacklogOfCRIOrDockerd(t *testing.T) {
	for _, stdout := range []func(*run) string{criOutput, (*run).dockerFIFO} {
		withOutput(t, stdout, func(w *world, r *run) {
			r.init.backlog = time.Minute
			exited := w.watch(r.init)
			w.doom(r.init, 0)
			if w.sleep(crashSlack); !r.recorded() {
				w.failf("the ledger waits for the reader too")
			}
			w.state(r.init)
			w.mustSucceed("Kill", w.kill(r.init, unix.SIGTERM, false))
			if !w.awaitExitEvent(r.init, w.unread(r.init)+crashSlack) || !exited() {
				w.failf("the exit is withheld from a reader that has caught up")
			}
		})
	}
}

func TestAnExitWaitsForNoOtherReader(t *testing.T) {
	withOutput(t, func(*run) string { return "/fifo" }, func(w *world, r *run) {
		r.init.backlog = time.Minute
		if w.doom(r.init, 0); !w.awaitExitEvent(r.init, crashSlack) {
			w.failf("the exit is withheld")
		}
	})
}

func TestSIGKILLEndsTheWaitForAReader(t *testing.T) {
	withOutput(t, (*run).dockerFIFO, func(w *world, r *run) {
		r.init.backlog = time.Minute
		exited := w.watch(r.init)
		w.doom(r.init, 0)
		w.sleep(crashSlack)
		if w.kill(r.init, unix.SIGKILL, false); !w.await(r, crashSlack, exited) {
			w.failf("the exit is withheld from a client that has killed the task")
		}
	})
}

func TestAWithheldExitWaitsForADockerdThatStarts(t *testing.T) {
	withOutput(t, (*run).dockerFIFO, func(w *world, r *run) {
		const restoring = 8 * time.Second
		r.init.backlog, w.containerd.dockerdRestoredAt = crashSlack, w.now+restoring
		if w.doom(r.init, 0); w.awaitExitEvent(r.init, restoring) {
			w.failf("dockerd hears of the exit while it starts")
		}
		if !w.awaitExitEvent(r.init, crashSlack) {
			w.failf("dockerd never hears of the exit")
		}
	})
}

func TestADockerdThatSubscribesLateHearsOfAnExit(t *testing.T) {
	withOutput(t, (*run).dockerFIFO, func(w *world, r *run) {
		const outage, backOff = 5 * time.Second, 72 * time.Second
		w.stopContainerd(outage)
		w.oomKill(r, r.init)
		w.sleep(outage + backOff)
		if !w.awaitExitEvent(r.init, timeouts.DockerRepeat+crashSlack) {
			w.failf("the exit is not repeated")
		}
		if w.sleep(timeouts.DockerReconnect); !w.awaitExitEvent(r.init, timeouts.DockerRepeat+crashSlack) {
			w.failf("the repeats end while dockerd has the task as running")
		}
	})
}

// Docker 26 acts on every copy of an exit, and calls Delete only at the end of the output.
func TestAnExitIsNotRepeatedWhileDockerdReads(t *testing.T) {
	playScript(t, 1, func(w *world) {
		r := w.plainRun("a")
		r.init.stdout, r.init.backlog = r.dockerFIFO(), time.Minute
		w.whileRunning(r, func() {
			w.sleep(time.Second) // for the start event, which would otherwise hold the exit up
			w.stopContainerd(time.Second)
			w.kill(r.init, unix.SIGKILL, false)
			assert.True(t, w.awaitExitEvent(r.init, time.Second))
			assert.False(t, w.awaitExitEvent(r.init, w.unread(r.init)+timeouts.DockerDrain))
			assert.True(t, w.awaitExitEvent(r.init, timeouts.DockerRepeat))
		})
	})
}

func TestEventsThatContainerdDoesNotTakeHaveBounds(t *testing.T) {
	const mostDeletedTasks, mostOfOneTask = 100, 10_000
	// overflow returns how many of a client's events arrive, and how many the keeper has had to hold for that.
	overflow := func(client func(*world)) (arrived, held int) {
		w := playScript(t, 1, func(w *world) {
			w.script.outboxOverflows, w.containerd.socketRemoved = true, true
			client(w)
			w.sleep(2 * timeouts.DeletedEvents)
			held, w.containerd.socketRemoved = len(w.keeper.records), false
		})
		for _, e := range w.events {
			arrived += len(e.arrivals)
		}
		return arrived, held
	}

	arrived, held := overflow(func(w *world) {
		for i := range mostDeletedTasks + 5 {
			w.whileRunning(w.plainRun(fmt.Sprint("t", i)), func() {})
		}
	})
	const eventsOfALife = 4
	assert.Equal(t, mostDeletedTasks*eventsOfALife, arrived)
	assert.Equal(t, arrived, held)

	arrived, held = overflow(func(w *world) {
		r := w.plainRun("a")
		w.whileRunning(r, func() {
			for range mostOfOneTask/2 + 5 {
				w.pause(r)
				w.resume(r)
			}
		})
	})
	assert.Equal(t, mostOfOneTask, arrived)
	assert.Equal(t, arrived, held)
}
