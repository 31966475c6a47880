package sim

import (
	"testing"
	"time"

	api "github.com/containerd/containerd/api/runtime/task/v3"
	"github.com/stretchr/testify/assert"
	"google.golang.org/grpc/codes"

	"github.com/sandboxshim/sandboxshim/internal/server/timeouts"
	"github.com/sandboxshim/sandboxshim/task/internal/disk"
)

// These scenarios hold package replay to what it promises of turns, steps and blame.

// slowDown has the next run of a verb take longer to have its effect.
func (w *world) slowDown(verb string, by time.Duration) {
	w.script.slowVerb, w.script.runtimeLate = verb, by
}

// slowDownHooks has the next run of a verb take longer after its effect.
func (w *world) slowDownHooks(verb string, by time.Duration) {
	w.script.slowVerb, w.script.hooksLate = verb, by
}

// stop has a task's init exit, and waits until that has been told.
func (w *world) stop(r *run) {
	w.doom(r.init, 0)
	w.await(r, 0, w.watch(r.init))
}

func TestChangesRunInTheOrderOfTheirArrival(t *testing.T) {
	atEveryCrashPoint(t, noPreparation, func(w *world, r *run) {
		pause := w.send(0, r.init, "Pause", &api.PauseRequest{ID: r.id})
		w.mustSucceed("Resume", w.resume(r))
		if w.mustSucceed("Pause", pause.code); r.frozen {
			w.failf("the Resume has overtaken the Pause")
		}
	})
}

func TestAChangeOutlastsContainerdAndAWaitDoesNot(t *testing.T) {
	withRunningTask(t, func(w *world, r *run) {
		w.slowDown("pause", timeouts.Abandoned/2)
		wait := w.send(0, r.init, "Wait", &api.WaitRequest{ID: r.id})
		w.send(0, r.init, "Pause", &api.PauseRequest{ID: r.id})
		w.stopContainerd(time.Second)
		w.sleep(time.Second)
		assert.True(t, wait.answered)
		w.sleep(timeouts.Abandoned)
		assert.Equal(t, 1, r.told["/tasks/paused"])
	})
}

// The next server finds the deadline past, and fails the request before it comes to the step.
func TestAFailedReplayEndsTheCommandOfAnEarlierServer(t *testing.T) {
	atEveryCrashPoint(t, noPreparation, func(w *world, r *run) {
		w.script.serverAway = time.Second
		w.slowDown("update", time.Minute)
		w.requestWithin(w.script.serverAway/2, r.init, "Update", &api.UpdateTaskRequest{ID: r.id, Resources: emptyJSON})
	})
}

func TestARetryOfDeleteJoinsItsHooks(t *testing.T) {
	atEveryCrashPoint(t, (*world).stop, func(w *world, r *run) {
		w.slowDownHooks("delete", 3*time.Second)
		w.requestWithin(2*time.Second, r.init, "Delete", &api.DeleteRequest{ID: r.id})
		w.mustSucceed("Delete", w.requestWithin(0, r.init, "Delete", &api.DeleteRequest{ID: r.id}))
	})
}

func TestARequestThatCrashesTheServerIsAborted(t *testing.T) {
	for _, panics := range []bool{false, true} {
		withRunningTask(t, func(w *world, r *run) {
			first := w.server
			w.script.poisonedMethod, w.script.poisonPanics = "Pause", panics
			assert.Equal(t, codes.Aborted, w.requestWithin(0, r.init, "Pause", &api.PauseRequest{ID: r.id}))
			assert.False(t, r.frozen)
			assert.Equal(t, panics, w.server == first, "a server survives a panic, and only that")
		})
	}
}

func TestACreateThatCrashesTheServerIsUndone(t *testing.T) {
	for _, faults := range []script{
		{poisonedOp: disk.NameOf(disk.Prepare{})},
		{poisonedMethod: "Create", slowVerb: "create", runtimeLate: time.Hour},
	} {
		playScript(t, 1, func(w *world) {
			w.script = faults
			assert.Equal(t, codes.Aborted, w.create(w.plainRun("a")))
		})
	}
}

func TestAServerThatCrashesAtEveryStartBlamesNoRequest(t *testing.T) {
	withRunningTask(t, func(w *world, r *run) {
		pause := w.send(0, r.init, "Pause", &api.PauseRequest{ID: r.id})
		w.script.doomedStarts = 4 * condemnedAfter
		w.keeper.link.crash()
		w.mustSucceed("Pause", w.awaitAnswer(pause))
		assert.Zero(t, w.script.doomedStarts)
	})
}

func TestADeleteDoesNotOvertakeAWaitThatBacksOff(t *testing.T) {
	withRunningTask(t, func(w *world, r *run) {
		p := w.startIdleExec(r)
		wait := w.send(0, p, "Wait", &api.WaitRequest{ID: r.id, ExecID: p.execID})
		w.crashLog.crashes[jobName(wait.job())], w.script.serverAway = 1, time.Second
		w.keeper.link.crash()
		w.doom(p, 0)
		assert.True(t, w.delete(p))
		w.mustSucceed("Wait", w.awaitAnswer(wait))
	})
}
