package integration

import (
	"flag"
	"fmt"
	"math/rand/v2"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/sandboxshim/sandboxshim/integration/internal/harness"
	"github.com/sandboxshim/sandboxshim/integration/internal/storm"
)

var (
	stormSeed       = flag.Uint64("storm.seed", 0, "the seed of the first round; each later one has the next (default: a new one)")
	stormRounds     = flag.Int("storm.rounds", 1, "rounds, each on a new node")
	stormContainers = flag.Int("storm.containers", 36, "containers in a round")
	stormRestarts   = flag.Int("storm.restarts", 12, "restarts of containerd in a round")
	stormVersions   = flag.String("storm.containerd", "2.4", "the versions that the rounds take in turn, from 1.7,2.0,2.4")
	stormStrict     = flag.Bool("storm.strict", false, "keep containerd's own time limits, which an overloaded machine can miss")
	stormDebug      = flag.Bool("storm.debug", false, "have containerd and the shim log at debug level")
)

// Whenever containerd stops, CRI ends up with each container's real code, reason, time and log, and no job runs twice.
func TestStorm(t *testing.T) {
	t.Parallel()
	require.Positive(t, min(*stormRounds, *stormContainers, *stormRestarts), "-storm.rounds, -storm.containers and -storm.restarts")
	for *stormSeed == 0 {
		*stormSeed = uint64(rand.Uint32())
	}
	versions := strings.Split(*stormVersions, ",")
	var total storm.Tally
	for round := range *stormRounds {
		version, seed := versions[round%len(versions)], *stormSeed+uint64(round)
		daemon, known := map[string]string{"1.7": "containerd-1.7", "2.0": "containerd-2.0", "2.4": "containerd"}[version]
		require.True(t, known, "-storm.containerd names %q, which is not 1.7, 2.0 or 2.4", version)
		t.Run(fmt.Sprintf("containerd %s seed %d", version, seed), func(t *testing.T) {
			total.Add(storm.Run(t, storm.Options{
				Node: harness.Options{Containerd: filepath.Join(harness.ToolsDir(), daemon), Lenient: !*stormStrict, Debug: *stormDebug},
				Seed: seed, Containers: *stormContainers, Restarts: *stormRestarts, PodSize: 12, Pods: 3, KillsAtLoad: version == "2.0",
			}))
		})
		t.Log("so far,", total)
	}
}
