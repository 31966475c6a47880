package sim

import (
	"testing"
	"time"

	api "github.com/containerd/containerd/api/runtime/task/v3"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
)

// withRunningTask runs a client in a world without faults, and then ends its task.
func withRunningTask(t *testing.T, client func(*world, *run)) {
	w := newWorld(1, false)
	w.play(func() {
		w.startActivity(func() {
			r := w.newRun("a")
			r.native, r.sharesPids, r.init.lifetime = true, false, 0
			w.request(r.init, "Create", &api.CreateTaskRequest{ID: r.id, Bundle: bundles + r.id})
			w.start(r.init)
			client(w, r)
			w.await(r, 0, func() bool { return r.activities == 0 })
			w.end(r.init, w.watch(r.init))
			r.bundleGone = true
		})
	})
	require.Empty(t, w.failure)
}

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
