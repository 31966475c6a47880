package differential

import (
	"flag"
	"sync"
	"testing"
)

var (
	firstSeed = flag.Uint64("differential.seed", 1, "the seed of the first sequence")
	sequences = flag.Uint64("differential.sequences", 24, "how many sequences to run, each from the next seed")
	workers   = flag.Int("differential.workers", 4, "how many sequences run at once")
	printAll  = flag.Bool("differential.print", false, "print the sequences that pass too")
)

const (
	// maxFailures ends a run early, since a failed sequence leaves its containers on the node.
	maxFailures = 20
	// thorough is a number of sequences in which every listed difference shows.
	thorough = 2000
)

func TestSameAsTheRuncShim(t *testing.T) {
	n := newNode(t)
	ctx := n.Context(t.Context())
	var (
		mu                     sync.Mutex
		begun, steps, failures uint64
		met                    = map[string]int{}
	)
	nextSeed := func() (uint64, bool) {
		mu.Lock()
		defer mu.Unlock()
		if begun == *sequences || failures >= maxFailures {
			return 0, false
		}
		begun++
		return *firstSeed + begun - 1, true
	}
	report := func(seed uint64, q *sequence, err error) {
		mu.Lock()
		defer mu.Unlock()
		steps += uint64(q.steps)
		for name := range q.met {
			met[name]++
		}
		if err != nil {
			failures++
			t.Errorf("seed %d\n%s%v\nTo run it again: make differential SEED=%[1]d SEQUENCES=1", seed, &q.transcript, err)
		} else if *printAll {
			t.Logf("seed %d\n%s", seed, &q.transcript)
		}
	}

	var pool sync.WaitGroup
	for range *workers {
		pool.Go(func() {
			for seed, more := nextSeed(); more; seed, more = nextSeed() {
				q := newSequence(n, seed)
				report(seed, q, q.run(ctx))
			}
		})
	}
	pool.Wait()

	t.Logf("%d sequences from seed %d, with %d steps: %d failed", begun, *firstSeed, steps, failures)
	for _, d := range differences {
		t.Logf("%5d met: %s", met[d.name], d.name)
		if begun >= thorough && met[d.name] == 0 {
			t.Errorf("%q no longer differs: take it off the list", d.name)
		}
	}
}
