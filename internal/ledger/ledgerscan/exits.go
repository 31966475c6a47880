package ledgerscan

import (
	"cmp"
	"iter"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/sandboxshim/sandboxshim/internal/ledger/ledgerfile"
)

// Variables, so that a test can reach their limits with few records.
var (
	// windowSize is the most runs whose names are held at once. Each window costs a listing of the ledger.
	windowSize = 50_000
	// batchSize is the most records that are held at once.
	batchSize = 512
)

// Compare orders runs by their end, and then by their creation.
func Compare(a, b *ledgerfile.Record) int {
	return cmp.Or(a.ExitedAt.Compare(b.ExitedAt), a.CreatedAt.Compare(b.CreatedAt), strings.Compare(a.RunID, b.RunID))
}

// Exits yields the runs that have ended and match, oldest first, in little memory
// however many there are. It leaves out those that an earlier Exits or Tail has passed.
// But with Query.Restarts, a run that was passed as stopped comes once more if it has been restarted since.
func (r *Reader) Exits(filter Filter) iter.Seq2[*ledgerfile.Record, error] {
	return func(yield func(*ledgerfile.Record, error) bool) {
		r.retryUnread()
		r.restarts.expire()
		restarted, err := r.newRestarts()
		if err != nil {
			yield(nil, err)
			return
		}
		for _, run := range filter.keep(restarted) {
			if !yield(run, nil) {
				return
			}
		}
		for batch, err := range r.batches(filter, oldestFirst, windowSize, batchSize) {
			if err != nil {
				yield(nil, err)
				return
			}
			slices.SortFunc(batch, Compare)
			for _, run := range batch {
				if !yield(run, nil) {
					return
				}
			}
		}
	}
}

// retryUnread puts the unread runs back. Within the pass that failed, they would come again in every window.
func (r *Reader) retryUnread() {
	for _, run := range r.unread {
		if e := run.shard.index.Find(run.name); e != nil {
			e.Seen, run.shard.hadUnseen = false, true
		}
	}
	r.unread = nil
}

// Tail returns the last n runs that Exits would yield, and passes all others.
func (r *Reader) Tail(filter Filter, n int) (runs []*ledgerfile.Record, _ error) {
	// Most often the last few runs match, so it starts small.
	for batch, err := range r.batches(filter, newestFirst, min(4*batchSize, windowSize), min(max(n, 64), batchSize)) {
		if err != nil {
			return nil, err
		}
		if runs = append(runs, batch...); len(runs) >= n {
			break
		}
	}
	for _, sh := range r.shards {
		for i := range sh.index.Entries {
			sh.index.Entries[i].Seen = true
		}
	}
	slices.SortFunc(runs, Compare)
	return runs[max(len(runs)-n, 0):], nil
}

// batches reads the ended runs in an order, and yields those of each batch that match. An error comes last.
func (r *Reader) batches(filter Filter, order func(a, b ref) int, firstWindow, batch int) iter.Seq2[[]*ledgerfile.Record, error] {
	return func(yield func([]*ledgerfile.Record, error) bool) {
		for size, more := firstWindow, true; more; size = windowSize {
			window, err := r.window(filter, size, order)
			if err != nil {
				yield(nil, err)
				return
			}
			more = len(window) == size
			for len(window) > 0 {
				// Only the records can put runs in order that ended at once, as all do in a reboot.
				n := min(batch, len(window))
				for n < len(window) && window[n].endedAt == window[n-1].endedAt {
					n++
				}
				runs, errs := r.readMatching(filter, n, func(i int) (ledgerfile.Dir, ledgerfile.Key) { return window[i].locate() })
				if err := r.markRestarts(runs); err != nil {
					yield(nil, err)
					return
				}
				// Only now, so that the call after a failed one misses nothing.
				for i, run := range window[:n] {
					run.shard.index.Find(run.name).Seen = true
					if worthRetrying(errs[i]) {
						r.unread = append(r.unread, run)
					}
				}
				r.watchForRestarts(runs)
				if !yield(slices.DeleteFunc(filter.keep(runs), func(run *ledgerfile.Record) bool { return !run.Ended() }), nil) {
					return
				}
				window = window[n:]
			}
		}
	}
}

// A ref names the record of an ended run.
type ref struct {
	endedAt int64
	shard   *shard
	name    []byte
}

func (r ref) locate() (ledgerfile.Dir, ledgerfile.Key) { return r.shard.Dir, r.shard.Key(r.name) }

func oldestFirst(a, b ref) int { return cmp.Compare(a.endedAt, b.endedAt) }
func newestFirst(a, b ref) int { return oldestFirst(b, a) }

// window returns the first runs, in the given order, of those that have not been seen.
func (r *Reader) window(filter Filter, size int, order func(a, b ref) int) (first []ref, _ error) {
	var mu sync.Mutex
	// Once the window has been full, a run must come before its last to get in.
	var last *ref
	trim := func() {
		if slices.SortFunc(first, order); len(first) >= size {
			clear(first[size:])
			first, last = first[:size], new(first[size-1])
		}
	}
	err := r.eachShard(func(sh *shard) error {
		if !sh.hadUnseen && r.unchanged(sh) {
			return nil
		}
		sh.hadUnseen = false
		return r.scan(sh, func(name []byte, e *ledgerfile.Entry) {
			if e.Seen = e.Seen || !filter.covers(time.Unix(0, e.EndedAt)); e.Seen {
				return
			}
			sh.hadUnseen = true
			mu.Lock()
			defer mu.Unlock()
			if last != nil && order(ref{endedAt: e.EndedAt}, *last) >= 0 {
				return
			}
			if first = append(first, ref{e.EndedAt, sh, slices.Clone(name)}); len(first) > size+size/2 {
				trim()
			}
		})
	})
	trim()
	return first, err
}
