package ledgerscan

import (
	"hash/maphash"
	"slices"
	"sync"
	"time"

	"github.com/sandboxshim/sandboxshim/internal/ledger/ledgerfile"
)

// The kubelet stops a container that fails a probe just as it stops one whose pod is
// deleted, and tells the node nothing of why. Only the next attempt tells the two
// apart. So the record of the stopped run cannot say it, and a reader looks for that attempt.

// restartHorizon is how long a Reader goes on looking for a stopped run's next attempt, which the
// kubelet's back-off delays by 5 minutes at most. It is also the step of the clock that the search allows for.
const restartHorizon = time.Hour

// restarts knows the attempts of pods' containers.
type restarts struct {
	searches map[string]*search   // by namespace
	attempts map[uint64][]attempt // by container, in order of creation
	// began is when the first of the searches did.
	began time.Time
	// undecided are the stopped runs that Exits or Tail has passed, and whose next attempt may yet come.
	undecided []*ledgerfile.Record
}

// expire drops what has been learned once that is old, or a follower would know every pod that the node has ever had.
func (r *restarts) expire() {
	if time.Since(r.began) > restartHorizon {
		r.searches, r.attempts = nil, nil
	}
}

// A search reads the runs of one namespace that were not over by a time, whatever the query is.
type search struct {
	*Reader
	// first is the time that it was first asked for, and since how far back it goes now.
	first, since time.Time
}

type attempt struct {
	number  *uint32
	created ledgerfile.Creation
}

var containerSeed = maphash.MakeSeed()

// containerOf stands for one container of one pod. It includes the boot, since a
// container that was stopped for a reboot has not failed.
func containerOf(r *ledgerfile.Record) uint64 {
	return maphash.Comparable(containerSeed, [...]string{r.Namespace, r.BootID, r.PodUID, r.PodNamespace, r.PodName, r.ContainerName})
}

func inPod(r *ledgerfile.Record) bool { return r.PodName != "" && !r.Pause }

// find returns the place of a run among its container's attempts, and whether it is one of them yet.
func (r *restarts) find(run *ledgerfile.Record) (attempts []attempt, place int, known bool) {
	attempts = r.attempts[containerOf(run)]
	place, known = slices.BinarySearchFunc(attempts, ledgerfile.CreationOf(*run), func(a attempt, c ledgerfile.Creation) int { return a.created.Compare(c) })
	return attempts, place, known
}

func (r *restarts) add(run *ledgerfile.Record) {
	if attempts, place, known := r.find(run); !known {
		r.attempts[containerOf(run)] = slices.Insert(attempts, place, attempt{run.Attempt, ledgerfile.CreationOf(*run)})
	}
}

// restarted goes by the next attempt alone, since a static pod that is removed and added again keeps its UID, but counts from 0.
func (r *restarts) restarted(run *ledgerfile.Record) bool {
	attempts, next, known := r.find(run)
	if known {
		next++
	}
	return next < len(attempts) && (attempts[next].number == nil || run.Attempt == nil || *attempts[next].number > *run.Attempt)
}

// markRestarts sets Restarted in those of the runs that a client stopped, and that have a later attempt.
func (r *Reader) markRestarts(runs []*ledgerfile.Record) error {
	if !r.query.Restarts {
		return nil
	}
	stopped := slices.DeleteFunc(slices.Clone(runs), func(run *ledgerfile.Record) bool { return !mayBeRestarted(run) })
	firstEnd := map[string]time.Time{}
	for _, run := range stopped {
		if end, ok := firstEnd[run.Namespace]; !ok || run.ExitedAt.Before(end) {
			firstEnd[run.Namespace] = run.ExitedAt
		}
	}
	for namespace, end := range firstEnd {
		if err := r.learnAttempts(namespace, end.Add(-restartHorizon)); err != nil {
			return err
		}
	}
	for _, run := range stopped {
		run.Restarted = r.restarts.restarted(run)
	}
	return nil
}

func mayBeRestarted(r *ledgerfile.Record) bool {
	return inPod(r) && slices.Contains([]ledgerfile.Reason{ledgerfile.Stopped, ledgerfile.Killed, ledgerfile.StopIgnored}, ledgerfile.ReasonOf(*r))
}

// learnAttempts reads the runs of a namespace that were not over by a time, unless it has read them before.
func (r *Reader) learnAttempts(namespace string, since time.Time) error {
	if r.restarts.searches == nil {
		r.restarts.searches, r.restarts.attempts, r.restarts.began = map[string]*search{}, map[uint64][]attempt{}, time.Now()
	}
	all := r.restarts.searches[namespace]
	if all == nil {
		reader := &Reader{dir: r.dir, query: Query{Namespace: namespace}, boot: r.boot, shards: map[ledgerfile.Shard]*shard{}, report: func(ledgerfile.Key, string, error) {}}
		all = &search{reader, since, since}
		r.restarts.searches[namespace] = all
	} else if since.Before(all.since) {
		// Tail goes back batch by batch, and each step here lists the ledger again. So the steps double.
		all.since = since.Add(since.Sub(all.first))
	}
	var mu sync.Mutex
	learn := func(sh *shard, k ledgerfile.Key) error {
		f, err := sh.Dir.Read(k)
		if err == nil && inPod(&f.Record) {
			mu.Lock()
			defer mu.Unlock()
			r.restarts.add(&f.Record)
		}
		return err
	}
	return all.eachShard(func(sh *shard) error {
		if sh.learnedSince.Equal(all.since) && all.unchanged(sh) {
			return nil
		}
		sh.learnedSince = all.since
		err := all.scan(sh, func(name []byte, e *ledgerfile.Entry) {
			if !e.Seen && !time.Unix(0, e.EndedAt).Before(all.since) {
				if e.Seen = !worthRetrying(learn(sh, sh.Key(name))); !e.Seen {
					sh.learnedSince = time.Time{}
				}
			}
		})
		for _, k := range sh.unfinished {
			_ = learn(sh, k) // Each scan reads these again.
		}
		return err
	})
}

// watchForRestarts keeps those of the runs whose reason a next attempt would change.
func (r *Reader) watchForRestarts(runs []*ledgerfile.Record) {
	for _, run := range runs {
		if r.query.Restarts && mayBeRestarted(run) && !ledgerfile.ReasonOf(*run).IsFailure() && time.Since(run.ExitedAt) < restartHorizon {
			r.restarts.undecided = append(r.restarts.undecided, new(*run))
		}
	}
}

// newRestarts returns the runs that were passed as stopped, and have been restarted since.
func (r *Reader) newRestarts() ([]*ledgerfile.Record, error) {
	runs := r.restarts.undecided
	if err := r.markRestarts(runs); err != nil {
		return nil, err
	}
	r.restarts.undecided = nil
	r.watchForRestarts(runs)
	return slices.DeleteFunc(runs, func(run *ledgerfile.Record) bool { return !run.Restarted }), nil
}
