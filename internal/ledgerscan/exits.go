package ledgerscan

import (
	"cmp"
	"runtime"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/sandboxshim/sandboxshim/internal/ledgerfile"
)

// Variables, so that a test can reach their limits with few records.
var (
	// windowSize is the most runs whose names are held at once. Each window costs a listing of the ledger.
	windowSize = 50_000
	// batchSize is the most records that are held at once.
	batchSize = 512
)

// Filter selects among the runs that have ended.
type Filter struct {
	// Since and Until bound the time of the end, inclusively. A zero time sets no bound.
	Since, Until time.Time
	Match        func(*ledgerfile.Record) bool
}

// Covers reports whether a time is within the filter's bounds.
func (f Filter) Covers(t time.Time) bool {
	return (f.Since.IsZero() || !t.Before(f.Since)) && (f.Until.IsZero() || !t.After(f.Until))
}

// Compare orders runs by their end, and then by their creation.
func Compare(a, b ledgerfile.Record) int {
	return cmp.Or(a.ExitedAt.Compare(b.ExitedAt), a.CreatedAt.Compare(b.CreatedAt), strings.Compare(a.RunID, b.RunID))
}

// Exits calls emit with the runs that match, oldest first, a batch at a time. It
// leaves out those that an earlier call of Exits or Tail has passed.
func (s *Scanner) Exits(filter Filter, emit func([]ledgerfile.Record) error) error {
	for more := true; more; {
		window, err := s.window(filter, windowSize, oldestFirst)
		if err != nil {
			return err
		}
		more = len(window) == windowSize
		for len(window) > 0 {
			var batch []ledgerfile.Record
			batch, window = s.readBatch(window, batchSize, filter)
			slices.SortFunc(batch, Compare)
			if err := emit(batch); err != nil {
				return err
			}
		}
	}
	return nil
}

// Tail returns the last n runs that match, oldest first, and passes all others.
func (s *Scanner) Tail(filter Filter, n int) (runs []ledgerfile.Record, _ error) {
	for size, more := min(4*batchSize, windowSize), true; more; size = windowSize {
		window, err := s.window(filter, size, func(a, b ref) int { return oldestFirst(b, a) })
		if err != nil {
			return nil, err
		}
		more = len(window) == size
		for len(window) > 0 && len(runs) < n {
			var batch []ledgerfile.Record
			batch, window = s.readBatch(window, min(max(n, 64), batchSize), filter)
			runs = append(runs, batch...)
		}
		more = more && len(runs) < n
	}
	for _, sh := range s.shards {
		for i := range sh.index.Entries {
			sh.index.Entries[i].Seen = true
		}
	}
	slices.SortFunc(runs, Compare)
	return runs[max(len(runs)-n, 0):], nil
}

// A ref names the record of an ended run.
type ref struct {
	endedAt int64
	shard   *shard
	name    []byte
}

func oldestFirst(a, b ref) int { return cmp.Compare(a.endedAt, b.endedAt) }

// window returns the first runs, in the given order, of those that have not been seen.
func (s *Scanner) window(filter Filter, size int, order func(a, b ref) int) (first []ref, _ error) {
	var mu sync.Mutex
	// Once the window has been full, a run must come before its last to get in.
	var last *ref
	trim := func() {
		if slices.SortFunc(first, order); len(first) >= size {
			clear(first[size:])
			first, last = first[:size], new(first[size-1])
		}
	}
	err := s.eachShard(func(sh *shard) error {
		if !sh.hadUnseen && s.unchanged(sh) {
			return nil
		}
		sh.hadUnseen = false
		return s.scan(sh, func(name []byte, e *ledgerfile.Entry) {
			if e.Seen = e.Seen || !filter.Covers(time.Unix(0, e.EndedAt)); e.Seen {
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
	for _, r := range first {
		r.shard.index.Find(r.name).Seen = true
	}
	return first, err
}

// readBatch reads the first records of a window, and returns those that match and the rest of the window.
func (s *Scanner) readBatch(window []ref, size int, filter Filter) ([]ledgerfile.Record, []ref) {
	// Only the records can put runs in order that ended at once, as all do in a reboot.
	size = min(size, len(window))
	for size < len(window) && window[size].endedAt == window[size-1].endedAt {
		size++
	}
	records := make([]ledgerfile.Record, size)
	var readers sync.WaitGroup
	stride := min(runtime.GOMAXPROCS(0), 8)
	for offset := range stride {
		readers.Go(func() {
			for i := offset; i < size; i += stride {
				f, _ := s.read(window[i].shard.Dir, window[i].shard.Key(window[i].name))
				records[i] = f.Record
			}
		})
	}
	readers.Wait()
	return slices.DeleteFunc(records, func(r ledgerfile.Record) bool {
		return r.Reason() == ledgerfile.NotAnExit || !filter.Match(&r)
	}), window[size:]
}
