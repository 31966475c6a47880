package sim

import (
	"testing"
	"time"

	api "github.com/containerd/containerd/api/runtime/task/v3"
	"golang.org/x/sys/unix"

	"github.com/sandboxshim/sandboxshim/internal/server/timeouts"
)

// These scenarios lead to moments that random worlds seldom reach. The checks of every world apply to them.

func noPreparation(*world, *run) {}

// addIdleExec adds an exec that does not end by itself.
func (w *world) addIdleExec(r *run, stdout string) {
	p := w.newExec(r)
	p.lifetime, p.stdout = 0, stdout
	w.addExec(p)
}

// startIdleExec is addIdleExec for an exec that runs.
func (w *world) startIdleExec(r *run) *process {
	w.addIdleExec(r, "")
	p := r.execs[len(r.execs)-1]
	w.mustSucceed("Start", w.start(p))
	return p
}

func TestAKillThatEndsItsProcessSucceeds(t *testing.T) {
	atEveryCrashPoint(t, noPreparation, func(w *world, r *run) {
		w.mustSucceed("Kill", w.kill(r.init, unix.SIGTERM, false))
	})
}

func TestAResumeThatLetsItsContainerExitSucceeds(t *testing.T) {
	atEveryCrashPoint(t, func(w *world, r *run) {
		w.pause(r)
		w.kill(r.init, unix.SIGTERM, false)
	}, func(w *world, r *run) {
		// Once the exit has been announced, the task is as stopped for a replay as for any request.
		if code := w.resume(r); !r.init.exitTold {
			w.mustSucceed("Resume", code)
		}
	})
}

// A CloseIO stores the task while its exit is being settled, so the next server cannot tell that it was paused.
func TestNoExecStaysPausedAfterItsTaskHasExited(t *testing.T) {
	atEveryCrashPoint(t, func(w *world, r *run) {
		w.addIdleExec(r, "")
		w.pause(r)
	}, func(w *world, r *run) {
		w.meanwhile(r, func() { w.kill(r.init, unix.SIGKILL, false) })
		for !r.init.dead {
			w.sleep(100 * time.Microsecond)
		}
		w.closeInput(r.init)
		w.await(r, 0, w.watch(r.init))
		w.state(r.execs[0])
	})
}

func TestALoggersFIFOsAreRemoved(t *testing.T) {
	atEveryCrashPoint(t, func(w *world, r *run) { w.addIdleExec(r, logger) }, func(w *world, r *run) {
		w.mustSucceed("Start", w.start(r.execs[0]))
	})
}

func TestAnExecThatHasStartedOutlivesTheDeadlineOfItsStart(t *testing.T) {
	atEveryCrashPoint(t, func(w *world, r *run) { w.addIdleExec(r, logger) }, func(w *world, r *run) {
		w.script.serverAway = time.Second
		p := r.execs[0]
		w.requestWithin(w.script.serverAway/2, p, "Start", &api.StartRequest{ID: r.id, ExecID: p.execID})
		started := p.started
		if w.await(r, 0, func() bool { return r.pending == 0 }); started && (p.doomed || !p.startTold) {
			w.failf("%v had started, and is given up", p)
		}
	})
}

func TestInputThatIsClosedBeforeTheStartEnds(t *testing.T) {
	atEveryCrashPoint(t, func(w *world, r *run) { w.addIdleExec(r, "") }, func(w *world, r *run) {
		w.mustSucceed("CloseIO", w.closeInput(r.execs[0]))
		w.mustSucceed("Start", w.start(r.execs[0]))
	})
}

// The keeper counts a command's timeout from when it begins that, which may be long after the server has asked.
func TestALateCleanUpDoesNotReachTheNextContainerOfItsID(t *testing.T) {
	playScript(t, 1, func(w *world) {
		first := w.plainRun("a")
		first.sharesPids = true
		w.whileRunning(first, func() {
			w.script = script{slowVerb: "kill", keeperLate: time.Minute, runtimeLate: timeouts.CleanUp - time.Second}
			w.doom(first.init, 0)
			w.await(first, 0, w.watch(first.init))
		})
		if w.script.keeperLate+w.script.runtimeLate > 0 {
			w.failf("nothing has killed what init left behind")
		}
		w.whileRunning(w.plainRun("a"), func() { w.sleep(timeouts.CleanUp) })
	})
}

func TestARunThatTheLedgerCouldNotTakeAtCreateIsWrittenLater(t *testing.T) {
	sweepCrashes(t, func(w *world, r *run, begin func()) {
		w.ledgerFailsUntil = 10 * time.Second
		begin()
		w.whileRunning(r, func() {
			if w.now >= w.ledgerFailsUntil {
				w.failf("the task has waited for the ledger")
			}
			w.sleep(w.ledgerFailsUntil - w.now + 4*time.Second)
			if !r.held || r.record.Pid != r.init.pid {
				w.failf("the ledger does not hold the running task: %+v", r.record)
			}
			if tries := w.diskOps["ledger.reserve"]; tries > 50 {
				w.failf("the ledger's disk gets no rest: %d tries", tries)
			}
			w.script.stepsToCrash = 0
		})
	})
}

// Nothing has killed the exec, since init's exit crashes the server and the runtime has lost track of the container.
func TestAnExecThatLivesUntilItsTaskIsDeletedGivesItsRealExit(t *testing.T) {
	playScript(t, 1, func(w *world) {
		r := w.plainRun("a")
		r.sharesPids = true
		w.whileRunning(r, func() {
			w.watch(w.startIdleExec(r))
			delete(w.containers, r.id)
			w.crashLog.crashes[jobName("exit of process "+r.init.name)] = condemnedAfter
			w.doom(r.init, 0)
			if w.await(r, 0, w.watch(r.init)); !r.execs[0].lives() {
				w.failf("the exec has not outlived init")
			}
			w.delete(r.init)
		})
	})
}
