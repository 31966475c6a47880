package reattach

import (
	"fmt"
	"testing"
	"time"

	"github.com/containerd/containerd/v2/core/containers"
	"github.com/stretchr/testify/require"

	"github.com/sandboxshim/sandboxshim/internal/ledger/ledgerstore"
	"github.com/sandboxshim/sandboxshim/internal/ledger/ledgertest"
	"github.com/sandboxshim/sandboxshim/ledger"
)

// crashLoop returns a swept ledger in which one container has had n runs, while the clock went backwards.
func crashLoop(t testing.TB, n int) (runs []ledger.Record, newRun func(identity) *Run) {
	dir, container := t.TempDir(), containers.Container{ID: "job", CreatedAt: time.Now().UTC()}
	for i := range n {
		r := ledgertest.Exited(t, "job", 1, container.CreatedAt.Add(-time.Duration(i)*time.Second))
		r.Pid, r.BootNumber, r.CreatedUptime, r.ContainerCreatedAt = uint32(100+i), 1, time.Duration(i+1), container.CreatedAt
		ledgertest.Put(t, dir, r)
		runs = append(runs, r)
	}
	require.Empty(t, ledgerstore.New(dir).Maintain(ledgerstore.Retention{}))
	node := &liveNode{root: dir}
	require.NoError(t, node.locateLedger(t.Context()))
	return runs, func(id identity) *Run {
		run := newClient(node, "default", Options{}).newRun("default", container)
		run.identity = id
		return run
	}
}

func TestFindingARunReadsFewOfItsIDsRecords(t *testing.T) {
	runs, newRun := crashLoop(t, 50)
	for name, c := range map[string]struct {
		identity
		want, reads int
	}{
		"the latest":             {identity{}, 49, 1},
		"the latest, by its pid": {identity{known: true, pid: 149}, 49, 1},
		"an earlier one":         {identity{known: true, runID: runs[7].RunID}, 7, 2},
		"that one by its pid":    {identity{known: true, pid: 107}, 7, 50},
	} {
		run := newRun(c.identity)
		listing, err := run.listRuns()
		require.NoError(t, err)
		require.Len(t, listing.Records, c.reads, name)
		record, superseded, doubt := run.pick(listing, nil)
		require.NoError(t, doubt)
		require.Equal(t, &runs[c.want], record, name)
		require.Equal(t, c.want != 49, superseded, name)
	}
}

func BenchmarkLatestRun(b *testing.B) {
	for _, n := range []int{1, 4300, 43_000} {
		b.Run(fmt.Sprint(n), func(b *testing.B) {
			_, newRun := crashLoop(b, n)
			for b.Loop() {
				_, err := newRun(identity{}).listRuns()
				require.NoError(b, err)
			}
		})
	}
}
