package sim

import (
	"testing"
	"time"

	api "github.com/containerd/containerd/api/runtime/task/v3"
	"github.com/stretchr/testify/assert"
	"golang.org/x/sys/unix"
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
