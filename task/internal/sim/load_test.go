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

func TestAFloodOfStatsTakesFewThreads(t *testing.T) {
	const requests = 500
	withRunningTask(t, func(w *world, r *run) {
		for range requests {
			w.meanwhile(r, func() { w.request(r.init, "Stats", &api.StatsRequest{ID: r.id}) })
		}
		w.await(r, 0, func() bool { return r.activities == 0 })
		assert.Equal(t, requests, r.succeeded["Stats"])
		assert.Less(t, w.keeper.link.mostGoroutines, 10)
	})
}

func TestRepeatedKillsOfAnInitThatCannotDieDoNotAddUp(t *testing.T) {
	withRunningTask(t, func(w *world, r *run) {
		r.init.stuck = true
		for range 100 {
			w.kill(r.init, unix.SIGKILL, false)
		}
		w.sleep(time.Minute)
		assert.Less(t, r.thaws, 20)
		r.init.stuck = false
		w.dieSoon(r.init)
	})
}

func TestAnExecThatRunsOutOfTimeBehindAFloodIsNotAdded(t *testing.T) {
	withRunningTask(t, func(w *world, r *run) {
		request := func(p *process) *api.ExecProcessRequest {
			return &api.ExecProcessRequest{ID: r.id, ExecID: p.execID, Spec: emptyJSON, Stdout: p.stdout, Terminal: p.terminal}
		}
		for range 1500 {
			p := w.newExec(r)
			w.send(0, p, "Exec", request(p))
		}
		w.sleep(timeouts.Poll / 2) // By then containerd has taken a few of their events.
		late := w.newExec(r)
		if w.requestWithin(timeouts.Poll/2, late, "Exec", request(late)) == codes.OK {
			w.failf("the Exec is added although the flood has used up its time")
		}
		w.await(r, 0, func() bool { return r.pending == 0 })
		w.mustSucceed("The Exec's retry", w.requestWithin(0, late, "Exec", request(late)))
	})
}
