package sim

import (
	"testing"
	"time"

	api "github.com/containerd/containerd/api/runtime/task/v3"
	tasktypes "github.com/containerd/containerd/api/types/task"
	"golang.org/x/sys/unix"
	"google.golang.org/protobuf/types/known/anypb"

	"github.com/sandboxshim/sandboxshim/internal/protocol/wire"
	"github.com/sandboxshim/sandboxshim/internal/server/timeouts"
)

func criOutput(*run) string { return criFIFO }

func (w *world) sendKillAll(r *run) *call {
	return w.send(0, r.init, "Kill", &api.KillRequest{ID: r.id, Signal: uint32(unix.SIGKILL), All: true})
}

func TestTheCleanUpOfAStoppingCRIKillsNothing(t *testing.T) {
	withOutput(t, criOutput, func(w *world, r *run) {
		w.script.apiClosed = true
		w.sendKillAll(r)
		w.sleep(time.Second)
		w.stopContainerd(time.Second)
		w.script.apiClosed = false
		if w.sleep(crashSlack); !r.init.lives() {
			w.failf("the task does not outlive containerd")
		}
	})
}

func TestKillGoesAheadIfContainerdStaysWithoutItsSocket(t *testing.T) {
	withOutput(t, criOutput, func(w *world, r *run) {
		w.script.apiClosed = true
		w.sendKillAll(r)
		if w.sleep(2*timeouts.CleanUp + crashSlack); r.init.lives() {
			w.failf("the Kill is held for good")
		}
		w.script.apiClosed = false
	})
}

func TestCRIIsNeverToldCreatedOfATaskThatThenRuns(t *testing.T) {
	for _, lasts := range []time.Duration{0, 100 * time.Microsecond, time.Millisecond, 10 * time.Millisecond} {
		sweepCrashes(t, func(w *world, r *run, begin func()) {
			r.init.stdout, w.script.serverAway = criFIFO, time.Second
			w.mustSucceed("Create", w.create(r))
			begin()
			w.send(0, r.init, "Start", &api.StartRequest{ID: r.id})
			w.sleep(lasts)
			w.stopContainerd(20 * time.Millisecond)
			state := w.send(0, r.init, "State", &api.StateRequest{ID: r.id})
			w.mustSucceed("State", w.awaitAnswer(state))
			w.sleep(crashSlack)
			if told := decode[api.StateResponse](w, state.reply).GetStatus(); r.init.started == (told == tasktypes.Status_CREATED) {
				w.failf("State says %v of a task for which started is %v", told, r.init.started)
			}
			w.script.stepsToCrash = 0
			w.finishRun(r)
		})
	}
}

// The server can see that containerd has gone before the keeper tells it so.
func TestTheCleanUpOfACRIThatHasJustExitedKillsNothing(t *testing.T) {
	withOutput(t, criOutput, func(w *world, r *run) {
		w.script.apiClosed, w.containerd.socketRemoved = true, true
		w.containerd.dropConnections()
		w.sendKillAll(r)
		w.sleep(100 * time.Millisecond)
		w.stopContainerd(time.Second)
		w.script.apiClosed, w.containerd.socketRemoved = false, false
		if w.sleep(crashSlack); !r.init.lives() {
			w.failf("the task does not outlive containerd")
		}
	})
}

// containerd takes no events until it has loaded its shims, and it deletes such a task as part of that.
func TestTaskThatWasKilledBeforeItsStartDoesNotHoldUpContainerd(t *testing.T) {
	playScript(t, 1, func(w *world) {
		r := w.plainRun("a")
		r.init.stdout = criFIFO
		w.mustSucceed("Create", w.create(r))
		w.mustSucceed("Kill", w.awaitAnswer(w.sendKillAll(r)))
		w.sleep(time.Second)
		w.containerd.socketRemoved = true
		w.containerd.dropConnections()
		began := w.now
		w.mustSucceed("Delete", w.awaitAnswer(w.send(0, r.init, "Delete", &api.DeleteRequest{ID: r.id})))
		if took := w.now - began; took >= timeouts.EventFlush {
			w.failf("Delete takes %v", took)
		}
		w.containerd.socketRemoved, r.bundleGone = false, true
	})
}

// containerd deletes the task of a Create that it has canceled. That kills init, whose 137 the next CRI must not see.
func TestCRIIsNeverLeftAStoppedTaskThatItWasDeleting(t *testing.T) {
	for _, lasts := range []time.Duration{0, 100 * time.Microsecond, time.Millisecond, 10 * time.Millisecond} {
		for seed := range uint64(8) {
			playScript(t, seed, func(w *world) {
				r := w.plainRun("a")
				r.init.stdout = criFIFO
				w.mustSucceed("Create", w.create(r))
				w.script.slowVerb, w.script.runtimeLate = "delete", time.Second
				w.send(0, r.init, "Delete", &api.DeleteRequest{ID: r.id})
				w.sleep(lasts)
				w.stopContainerd(20 * time.Millisecond)
				probe := w.send(0, r.init, wire.MethodProbe, &api.PidsRequest{ID: r.id})
				w.mustSucceed("the probe", w.awaitAnswer(probe))
				if w.sleep(crashSlack); len(decode[api.PidsResponse](w, probe.reply).GetProcesses()) > 0 && !r.init.lives() {
					w.failf("containerd has loaded a task that then ends without having run")
				}
				w.finishRun(r)
			})
		}
	}
}

// A restore that fails leaves no process, whose exit could end the wait of a CRI that took it to be running.
func TestCRIIsNotToldThatARestoreRunsBeforeItHasAProcess(t *testing.T) {
	playScript(t, 1, func(w *world) {
		r := w.plainRun("a")
		r.init.stdout, r.checkpoint = criFIFO, "/checkpoint"
		w.script.slowVerb, w.script.runtimeLate = "restore", 2*timeouts.Abandoned
		w.mustSucceed("Create", w.create(r))
		w.send(0, r.init, "Start", &api.StartRequest{ID: r.id})
		w.sleep(time.Second)
		w.stopContainerd(time.Second)
		state := w.send(0, r.init, "State", &api.StateRequest{ID: r.id})
		w.mustSucceed("State", w.awaitAnswer(state))
		w.sleep(timeouts.Abandoned + crashSlack)
		if told := decode[api.StateResponse](w, state.reply).GetStatus(); told != tasktypes.Status_CREATED {
			w.failf("State says %v of a task for which started is %v", told, r.init.started)
		}
		w.mustSucceed("Start", w.requestWithin(0, r.init, "Start", &api.StartRequest{ID: r.id}))
		w.finishRun(r)
	})
}

// The keeper answers the successor from what it has, while the server's news of the failure is on its way.
func TestTaskThatCRITakesToRunEndsIfItsStartFails(t *testing.T) {
	for name, fault := range map[string]func(*script){
		"the failure comes after the restart": func(s *script) { s.slowVerb, s.runtimeLate = "start", time.Second },
		"the keeper is late to hear of it":    func(s *script) { s.replyLate = time.Second },
	} {
		t.Run(name, func(t *testing.T) {
			withCreatedCRITask(t, func(w *world, r *run) {
				w.script.startFails = true
				fault(&w.script)
				w.send(0, r.init, "Start", &api.StartRequest{ID: r.id})
				w.sleep(200 * time.Millisecond)
				w.stopContainerd(20 * time.Millisecond)
				state := w.send(0, r.init, "State", &api.StateRequest{ID: r.id})
				w.mustSucceed("State", w.awaitAnswer(state))
				w.sleep(crashSlack)
				if told := decode[api.StateResponse](w, state.reply).GetStatus(); told != tasktypes.Status_RUNNING || r.init.lives() {
					w.failf("State says %v, and later it is %v that init lives", told, r.init.lives())
				}
			})
		})
	}
}

// withCreatedCRITask runs a client once the task's Create has left no work behind, and then ends the task.
func withCreatedCRITask(t *testing.T, client func(*world, *run)) {
	t.Helper()
	playScript(t, 1, func(w *world) {
		r := w.plainRun("a")
		r.init.stdout = criFIFO
		w.mustSucceed("Create", w.create(r))
		w.sleep(time.Second)
		client(w, r)
		w.finishRun(r)
	})
}

func TestCRIIsToldTheTruthOfAStartThatIsHeldUp(t *testing.T) {
	for name, holdUp := range map[string]func(*world, *run){
		"in the keeper": func(w *world, _ *run) { w.script.commitLate = time.Second },
		"behind another request": func(w *world, r *run) {
			w.script.slowVerb, w.script.runtimeLate = "update", time.Second
			w.send(0, r.init, "Update", &api.UpdateTaskRequest{ID: r.id, Resources: &anypb.Any{Value: []byte("{}")}})
		},
	} {
		t.Run(name, func(t *testing.T) {
			withCreatedCRITask(t, func(w *world, r *run) {
				holdUp(w, r)
				w.send(0, r.init, "Start", &api.StartRequest{ID: r.id})
				w.sleep(200 * time.Millisecond)
				w.stopContainerd(20 * time.Millisecond)
				state := w.send(0, r.init, "State", &api.StateRequest{ID: r.id})
				w.mustSucceed("State", w.awaitAnswer(state))
				w.sleep(crashSlack)
				if told := decode[api.StateResponse](w, state.reply).GetStatus(); r.init.started == (told == tasktypes.Status_CREATED) {
					w.failf("State says %v of a task for which started is %v", told, r.init.started)
				}
			})
		})
	}
}

func TestDeleteThatOutlastsCRILeavesACreatedTaskAlive(t *testing.T) {
	for name, holdUp := range map[string]func(*script){
		"containerd is stopping": func(s *script) { s.apiClosed = true },
		"the keeper is held up":  func(s *script) { s.commitLate = time.Second },
	} {
		t.Run(name, func(t *testing.T) {
			withCreatedCRITask(t, func(w *world, r *run) {
				holdUp(&w.script)
				w.send(0, r.init, "Delete", &api.DeleteRequest{ID: r.id})
				w.sleep(200 * time.Millisecond)
				w.stopContainerd(20 * time.Millisecond)
				w.script.apiClosed = false
				if w.sleep(crashSlack); !r.init.lives() {
					w.failf("the task does not outlive containerd")
				}
			})
		})
	}
}
