package sim

import (
	"strings"
	"testing"
	"time"

	api "github.com/containerd/containerd/api/runtime/task/v3"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc/codes"

	"github.com/sandboxshim/sandboxshim/internal/protocol/wire"
)

// script has the faults that a scenario orders. A random world leaves it empty.
type script struct {
	// stepsToCrash counts down to the step at which the server crashes.
	stepsToCrash int
	crashed      bool
	// serverAway is the time from a crash to the next server.
	serverAway time.Duration
	// doomedStarts is the number of servers that crash as they start, through no fault of a job.
	doomedStarts int

	// No server survives a step of poisonedMethod, or the disk operation named poisonedOp. With poisonPanics, only the pod dies.
	poisonedMethod, poisonedOp string
	poisonPanics               bool

	// The keeper begins the next run of slowVerb late by keeperLate, and that takes runtimeLate more than usual
	// to have its effect, and hooksLate more to end.
	slowVerb                           string
	keeperLate, runtimeLate, hooksLate time.Duration
	// diskLate is added to the time of each disk operation.
	diskLate time.Duration

	// These hold the keeper up before it takes the next Interrupt, the next reply to a call, and the next other commit.
	interruptLate, replyLate, commitLate time.Duration

	criuFails, startFails, deleteFails, resizeFails bool

	// apiClosed says that containerd has got SIGTERM, and has yet to exit.
	apiClosed bool

	// outboxOverflows allows the loss of events.
	outboxOverflows bool
}

func (s *script) crashesNow() bool {
	s.stepsToCrash--
	s.crashed = s.crashed || s.stepsToCrash == 0
	return s.stepsToCrash == 0
}

func (s *script) holdUp(frame wire.Frame) (late time.Duration) {
	if run, ok := frame.Message.(*wire.Run); ok && verbAndArgs(run)[0] == s.slowVerb {
		late, s.keeperLate = s.keeperLate, 0
	} else if _, ok := frame.Message.(*wire.Interrupt); ok {
		late, s.interruptLate = s.interruptLate, 0
	} else if commit, ok := frame.Message.(*wire.Commit); ok && commit.Call != 0 {
		late, s.replyLate = s.replyLate, 0
	} else if ok {
		late, s.commitLate = s.commitLate, 0
	}
	return late
}

func (s *script) stall(verb string) (late, hooksLate time.Duration) {
	if verb == s.slowVerb {
		late, hooksLate, s.runtimeLate, s.hooksLate = s.runtimeLate, s.hooksLate, 0, 0
	}
	return late, hooksLate
}

// playScript runs one client in a world that has no faults but those of its script.
func playScript(t *testing.T, seed uint64, client func(*world)) *world {
	t.Helper()
	play := func(tracing bool) *world {
		w := newWorld(seed, tracing)
		w.play(func() { w.startActivity(func() { client(w) }) })
		return w
	}
	w := play(false)
	if w.failure != "" {
		require.FailNowf(t, w.failure, "seed %d:\n%s", seed, strings.Join(play(true).trace, "\n"))
	}
	return w
}

func (w *world) mustSucceed(method string, code codes.Code) {
	if code != codes.OK {
		w.failf("%s fails with %v", method, code)
	}
}

// plainRun is a run of runc with a pid namespace of its own, whose init has no output and does not end by itself.
func (w *world) plainRun(id string) *run {
	r := w.newRun(id)
	r.native, r.sharesPids, r.init.lifetime, r.init.stdout = true, false, 0, ""
	return r
}

// whileRunning creates and starts a task, calls client, and then ends the task.
func (w *world) whileRunning(r *run, client func()) {
	w.mustSucceed("Create", w.create(r))
	w.mustSucceed("Start", w.requestWithin(0, r.init, "Start", &api.StartRequest{ID: r.id}))
	client()
	w.finishRun(r)
}

func (w *world) create(r *run) codes.Code {
	return w.requestWithin(0, r.init, "Create", &api.CreateTaskRequest{ID: r.id, Bundle: bundles + r.id, Stdout: r.init.stdout, Checkpoint: r.checkpoint})
}

// finishRun ends a task once nothing else is being done to it.
func (w *world) finishRun(r *run) {
	w.await(r, 0, func() bool { return r.pending+r.activities == 0 })
	w.end(r.init, w.watch(r.init))
	r.bundleGone = true
}

// withRunningTask runs a client in a world without faults, and then ends its task.
func withRunningTask(t *testing.T, client func(*world, *run)) {
	t.Helper()
	playScript(t, 1, func(w *world) {
		r := w.plainRun("a")
		w.whileRunning(r, func() { client(w, r) })
	})
}

// sweepCrashes plays a client once for each step that the server takes, with a crash at that
// step. It does so for a few timings. The steps count from when the client calls begin.
func sweepCrashes(t *testing.T, client func(w *world, r *run, begin func())) {
	t.Helper()
	for seed := range uint64(4) {
		for step := 1; ; step++ {
			w := playScript(t, seed, func(w *world) {
				r := w.plainRun("a")
				r.native = seed%2 == 0
				client(w, r, func() { w.script.stepsToCrash = step })
			})
			if !w.script.crashed {
				require.Greater(t, step, 1, "the client has made the server do nothing")
				break
			}
		}
	}
}

// atEveryCrashPoint sweeps over the steps that the server takes for a client of a running task.
func atEveryCrashPoint(t *testing.T, prepare, client func(*world, *run)) {
	t.Helper()
	sweepCrashes(t, func(w *world, r *run, begin func()) {
		w.whileRunning(r, func() {
			prepare(w, r)
			begin()
			client(w, r)
			w.script.stepsToCrash = 0
		})
	})
}
