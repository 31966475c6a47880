package sim

import (
	"testing"
	"time"

	api "github.com/containerd/containerd/api/runtime/task/v3"
	"github.com/stretchr/testify/assert"
	"golang.org/x/sys/unix"
	"google.golang.org/grpc/codes"

	"github.com/sandboxshim/sandboxshim/internal/server/timeouts"
)

// These scenarios are about a runtime that hangs. Random worlds ask only that their clients are done in the end, not how soon.

func TestADeleteThatHangsIsReplacedOnceItsCallerHasGone(t *testing.T) {
	withRunningTask(t, func(w *world, r *run) {
		w.stop(r)
		w.slowDown("delete", time.Hour)
		w.send(0, r.init, "Delete", &api.DeleteRequest{ID: r.id})
		w.stopContainerd(2 * timeouts.Abandoned)
		assert.Equal(t, codes.OK, w.requestWithin(time.Minute, r.init, "Delete", &api.DeleteRequest{ID: r.id}))
	})
}

func TestAnExecWhoseStartHangsGoesWithItsTask(t *testing.T) {
	withRunningTask(t, func(w *world, r *run) {
		w.addIdleExec(r, "")
		w.slowDown("exec", time.Hour)
		start := w.send(0, r.execs[0], "Start", &api.StartRequest{ID: r.id, ExecID: r.execs[0].execID})
		w.sleep(time.Second)
		w.stop(r)
		assert.True(t, w.delete(r.init))
		w.sleep(timeouts.Stuck)
		assert.Equal(t, codes.NotFound, start.code)
	})
}

func TestSIGKILLDoesNotWaitForPoststartHooks(t *testing.T) {
	playScript(t, 1, func(w *world) {
		r := w.plainRun("a")
		w.mustSucceed("Create", w.create(r))
		w.slowDownHooks("start", time.Hour)
		w.send(0, r.init, "Start", &api.StartRequest{ID: r.id})
		w.mustSucceed("Kill", w.kill(r.init, unix.SIGKILL, false))
		assert.True(t, w.await(r, 2*timeouts.Poll, w.watch(r.init)))
		w.finishRun(r)
	})
}

// The runtime makes init after the server has given the Create up, since the keeper is slow to kill it.
func TestAnInitThatIsMadeLateGoesWithItsCreate(t *testing.T) {
	for seed := range uint64(8) {
		playScript(t, seed, func(w *world) {
			w.script = script{slowVerb: "create", runtimeLate: 2 * time.Second, hooksLate: time.Hour, interruptLate: 3 * time.Second, deleteFails: true}
			r := w.plainRun("a")
			w.requestWithin(100*time.Millisecond, r.init, "Create", &api.CreateTaskRequest{ID: r.id, Bundle: bundles + r.id})
		})
	}
}

// The keeper's result comes after the server has given the Pause up, so only a replay sees that it had succeeded.
func TestAPauseThatWasUndoneDoesNotSucceedInItsReplay(t *testing.T) {
	atEveryCrashPoint(t, func(w *world, _ *run) {
		w.script = script{slowVerb: "pause", keeperLate: 10 * time.Second, interruptLate: 10 * time.Second}
	}, func(w *world, r *run) {
		w.requestWithin(time.Second, r.init, "Pause", &api.PauseRequest{ID: r.id})
		w.await(r, 0, func() bool { return r.pending == 0 })
		w.script.stepsToCrash = 0
		if frozen := r.frozen; !frozen && w.request(r.init, "Resume", &api.ResumeRequest{ID: r.id}) == codes.OK {
			w.failf("%s counts as paused, but runs", r.runID)
		}
	})
}
