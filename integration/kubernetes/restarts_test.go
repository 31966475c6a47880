//go:build kubernetes

package kubernetes

import (
	"flag"
	"math/rand/v2"
	"testing"

	"github.com/sandboxshim/sandboxshim/integration/internal/storm"
)

var (
	podCount     = flag.Int("pods", 2000, "the number of pods in TestExitsAcrossManyRestarts")
	restartCount = flag.Int("restarts", 200, "the number of times that it restarts containerd")
)

// No Job runs twice. Each has a pod of its own, so the stops also hit sandboxes, and keepers that are
// starting or leaving. The storm makes a kubelet's calls itself, which is several times cheaper.
func TestExitsAcrossManyRestarts(t *testing.T) {
	notShort(t)
	seed := uint64(rand.Uint32())
	t.Log("seed", seed)
	t.Log(storm.Run(t, storm.Options{Seed: seed, Containers: *podCount, Restarts: *restartCount, PodSize: 1, Pods: 8}))
}
