package sim

import (
	"maps"
	"math"
	"slices"
	"testing"
	"time"

	api "github.com/containerd/containerd/api/runtime/task/v3"
	"github.com/containerd/containerd/api/types/runc/options"
	tasktypes "github.com/containerd/containerd/api/types/task"
	"github.com/stretchr/testify/assert"
	"golang.org/x/sys/unix"
	"google.golang.org/grpc/codes"

	"github.com/sandboxshim/sandboxshim/internal/protocol/control"
)

// These scenarios are about the methods, and the parts of their replies, that random worlds leave out.

func TestATaskIsRestoredFromItsCheckpointOnce(t *testing.T) {
	sweepCrashes(t, func(w *world, r *run, begin func()) {
		r.checkpoint = "/image"
		begin()
		w.whileRunning(r, func() {
			w.script.stepsToCrash = 0
			if w.sleep(time.Second); r.record.Pid != r.init.pid {
				w.failf("the ledger does not have the restored pid: %+v", r.record)
			}
		})
	})
}

func TestACheckpointLeavesOnlyTheLogOfAFailure(t *testing.T) {
	withRunningTask(t, func(w *world, r *run) {
		request := &api.CheckpointTaskRequest{ID: r.id, Path: "/image"}
		w.mustSucceed("Checkpoint", w.request(r.init, "Checkpoint", request))
		assert.Empty(t, r.files)

		w.script.criuFails = true
		failed, log := w.send(0, r.init, "Checkpoint", request), bundles+"a/criu-dump.log"
		w.awaitAnswer(failed)
		assert.Contains(t, failed.message, log)
		assert.Equal(t, []string{log}, slices.Collect(maps.Keys(r.files)))
	})
}

func TestResizePty(t *testing.T) {
	withRunningTask(t, func(w *world, r *run) {
		resize := func(width uint32) codes.Code {
			return w.request(r.init, "ResizePty", &api.ResizePtyRequest{ID: r.id, Width: width, Height: 24})
		}
		assert.Equal(t, codes.OK, resize(80))
		assert.Equal(t, codes.InvalidArgument, resize(math.MaxUint16+1))
		terminal := w.keeper.processes[r.init.name]
		assert.Equal(t, []uint32{80, 24}, []uint32{terminal.width, terminal.height})
		w.script.resizeFails = true
		assert.Equal(t, codes.Unknown, resize(100))
	})
}

// pids returns the exec's ID, if any, for each pid of a task.
func (w *world) pids(r *run) map[uint32]string {
	c := w.send(0, r.init, "Pids", &api.PidsRequest{ID: r.id})
	w.mustSucceed("Pids", w.awaitAnswer(c))
	pids := map[uint32]string{}
	for _, info := range decode[api.PidsResponse](w, c.reply).GetProcesses() {
		pids[info.GetPid()] = decode[options.ProcessDetails](w, info.GetInfo().GetValue()).GetExecID()
	}
	return pids
}

func TestPidsNamesTheExecs(t *testing.T) {
	withRunningTask(t, func(w *world, r *run) {
		exec := w.startIdleExec(r)
		assert.Equal(t, map[uint32]string{r.init.pid: "", exec.pid: exec.execID}, w.pids(r))
		w.stop(r)
		assert.Empty(t, w.pids(r))
	})
}

func TestATaskIsNotJudgedByACgroupThatItShares(t *testing.T) {
	playScript(t, 1, func(w *world) {
		r := w.plainRun("a")
		r.sharesCgroup = true
		w.whileRunning(r, func() {
			w.oomKill(r, nil)
			assert.Equal(t, map[uint32]string{r.init.pid: ""}, w.pids(r))
		})
		assert.Zero(t, r.told["/tasks/oom"])
	})
}

func TestStateWaitsForAnExitThatIsBeingRecorded(t *testing.T) {
	withRunningTask(t, func(w *world, r *run) {
		w.script.diskLate = 100 * time.Millisecond
		w.doom(r.init, 0)
		w.sleep(w.script.diskLate / 2)
		c := w.send(0, r.init, "State", &api.StateRequest{ID: r.id})
		w.awaitAnswer(c)
		assert.Equal(t, tasktypes.Status_STOPPED, decode[api.StateResponse](w, c.reply).GetStatus())
	})
}

func TestAnExecThatIsRefusedLeavesNoSpec(t *testing.T) {
	playScript(t, 1, func(w *world) {
		r := w.plainRun("a")
		r.largeExecSpecs = true // so that the disk worker writes the spec
		w.whileRunning(r, func() {
			w.script.diskLate = 100 * time.Millisecond
			w.meanwhile(r, func() { w.addIdleExec(r, "") })
			w.sleep(w.script.diskLate / 2)
			w.pause(r)
			w.sleep(time.Second)
			assert.False(t, r.execs[0].createTold)
			assert.Empty(t, r.files)
		})
	})
}

// The ID may be another container's by then.
func TestAnExecIsNotLaunchedAgainOnceTheBundleIsGone(t *testing.T) {
	withRunningTask(t, func(w *world, r *run) {
		w.addIdleExec(r, "")
		exec := r.execs[0]
		w.runtimePath, r.bundleGone = "/upgraded/runc", true
		assert.NotEqual(t, codes.OK, w.start(exec))
		assert.Zero(t, exec.pid)
		r.bundleGone = false
	})
}

func TestAnExecNeedsNoDiskWorker(t *testing.T) {
	withRunningTask(t, func(w *world, r *run) {
		clear(w.diskOps)
		w.startIdleExec(r)
		assert.Empty(t, w.diskOps)
	})
}

func TestATaskThatNeverStartedIsDeletedAtTheFirstTry(t *testing.T) {
	sweepCrashes(t, func(w *world, r *run, begin func()) {
		w.mustSucceed("Create", w.create(r))
		w.script.diskLate = 100 * time.Millisecond // so that Delete has to wait for init's exit
		begin()
		w.mustSucceed("Delete", w.requestWithin(0, r.init, "Delete", &api.DeleteRequest{ID: r.id}))
		r.bundleGone = true
	})
}

func TestARuntimeThatHasMovedIsFound(t *testing.T) {
	atEveryCrashPoint(t, func(w *world, _ *run) { w.runtimePath = "/upgraded/runc" }, func(w *world, r *run) {
		assert.NotZero(t, w.startIdleExec(r).pid)
		w.mustSucceed("Pause", w.pause(r))
	})
}

func TestATaskThatIsDeletedAtOnceWaitsForNoUpkeep(t *testing.T) {
	playScript(t, 1, func(w *world) {
		r := w.plainRun("a")
		w.mustSucceed("Create", w.create(r))
		w.mustSucceed("Start", w.start(r.init))
		w.kill(r.init, unix.SIGKILL, false)
		w.await(r, 0, w.watch(r.init))
		assert.Zero(t, w.diskOps["inspect"], "the check of the bundle is ahead of the Delete")
		assert.True(t, w.delete(r.init))
		assert.Zero(t, w.keeper.link.tracked, "a tombstone holds nothing")

		r.bundleGone = true
		r.notifyBundle(true)
		w.sleep(10 * time.Millisecond)
		assert.Empty(t, w.keeper.records)
	})
}

func TestStatusDescribesThePod(t *testing.T) {
	withRunningTask(t, func(w *world, r *run) {
		w.addIdleExec(r, "")
		w.keeper.spooled = 42
		var reports []*control.Keeper
		w.keeper.link.pod.Describe(func(k *control.Keeper) { reports = append(reports, k) })
		w.sleep(time.Second)
		assert.Equal(t, []*control.Keeper{{
			Pid: 1, Namespace: "sim", SpooledBytes: 42,
			Tasks: []control.Task{{ID: r.id, RunID: r.runID, Pid: r.init.pid, Status: "running", Execs: 1}},
		}}, reports)
	})
}

func TestRelistenIsDoneWhenTheSocketIsBack(t *testing.T) {
	withRunningTask(t, func(w *world, _ *run) {
		back := false
		w.keeper.socketRemoved = true
		w.keeper.link.pod.Relisten(func() { back = !w.keeper.socketRemoved })
		w.sleep(time.Second)
		assert.True(t, back)
	})
}
