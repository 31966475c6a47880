package sim

import (
	"testing"
	"time"

	api "github.com/containerd/containerd/api/runtime/task/v3"
	"golang.org/x/sys/unix"
	"google.golang.org/grpc/codes"

	"github.com/sandboxshim/sandboxshim/internal/protocol/wire"
	"github.com/sandboxshim/sandboxshim/internal/server/timeouts"
	"github.com/sandboxshim/sandboxshim/ledger"
	"github.com/sandboxshim/sandboxshim/task/internal/disk"
	"github.com/sandboxshim/sandboxshim/task/internal/state"
	"github.com/sandboxshim/sandboxshim/task/internal/taskapi"
)

// endElsewhere makes a run one that has ended under a keeper which is gone, and returns what sandboxctl recover makes of it.
func (w *world) endElsewhere(r *run) *state.Task {
	p, why := r.init, []state.Recovery{state.AfterReboot, state.AfterLostKeeper}[w.rand.IntN(2)]
	w.spawn(p)
	w.tally.recovered++
	r.recovered, r.poisonedExit, r.held = true, false, true
	p.started, p.doomed, p.dead, p.diedAt, p.backlog = true, true, true, w.Now(), 0
	if p.status, p.oomKilled = unix.WaitStatus(p.code<<8), w.chance(0.3); p.oomKilled {
		p.status, r.oomKills = unix.WaitStatus(unix.SIGKILL), 1
	}
	// No client outlasts a reboot, so an exit event would be one too many.
	p.createTold, p.startTold, p.exitTold = true, true, why == state.AfterReboot

	record := ledger.Record{
		Namespace: "sim", ID: r.id, RunID: r.runID, Bundle: bundles + r.id, Pid: p.pid, StartedAt: epoch,
		ExitedAt: p.diedAt, ExitCode: new(p.exitCode()), OOMKilled: p.oomKilled, Source: ledger.SourceWait,
	}
	t := state.FromRecord(record, why)
	t.FormerStdout, p.flushed = p.stdout, true
	if t.Recorded = w.chance(0.5); t.Recorded {
		r.record = &record
	} else {
		r.record, r.exitWriteTroubled = &ledger.Record{}, true // its ending is written after it is given back
	}
	return t
}

// recover asks until the keeper has the task.
func (w *world) recover(r *run) {
	request := taskapi.RecoverRequest(w.endElsewhere(r))
	for w.request(r.init, taskapi.MethodRecover, request) != codes.OK {
		w.await(r, 0, func() bool { return r.pending == 0 })
	}
}

// recoveredLifecycle has containerd load a task that sandboxctl recover has given back.
func (w *world) recoveredLifecycle(r *run) {
	w.recover(r)
	w.request(r.init, wire.MethodProbe, &api.PidsRequest{ID: r.id})
	w.state(r.init)
	for range w.rand.IntN(3) {
		w.meanwhile(r, func() { w.meddle(r) })
	}
	w.end(r.init, w.watch(r.init))
	w.askAgain(r.init)
	w.removeBundle(r)
}

// containerd removes the bundle without a call if the container has been deleted.
func TestARecoveredTaskGoesWithItsBundle(t *testing.T) {
	sweepCrashes(t, func(w *world, r *run, begin func()) {
		begin()
		w.recover(r)
		if w.sleep(5 * time.Second); !r.recorded() {
			w.failf("the ledger has not been given the ending of %s", r.runID)
		}
		r.bundleGone = true
		r.notifyBundle(true)
	})
}

func TestRecoveredOutputIsCutOnlyForAReaderThatHasHadItsTime(t *testing.T) {
	for stdout, wantedCuts := range map[string]int{criFIFO: 1, "/fifo": 0} {
		playScript(t, 1, func(w *world) {
			r := w.plainRun("a")
			r.init.stdout = stdout
			task := w.endElsewhere(r)
			task.Init.Stdio.Stdout = wire.UnreadStdout
			w.mustSucceed("Recover", w.requestWithin(0, r.init, taskapi.MethodRecover, taskapi.RecoverRequest(task)))
			cuts := func() int { return w.diskOps[disk.NameOf(disk.Truncate{})] }
			// The second Kill is that of a containerd which has been started again.
			for range 2 {
				w.awaitAnswer(w.sendKillAll(r))
				if w.sleep(timeouts.CRIDrain * 2 / 3); cuts() > 0 {
					w.failf("the output is cut early")
				}
			}
			if w.sleep(timeouts.CRIDrain); cuts() != wantedCuts {
				w.failf("the output for %s is cut %d times", stdout, cuts())
			}
			w.finishRun(r)
		})
	}
}
