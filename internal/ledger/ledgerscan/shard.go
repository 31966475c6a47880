package ledgerscan

import (
	"cmp"
	"errors"
	"io/fs"
	"os"
	"sync"
	"syscall"
	"time"

	"github.com/sandboxshim/sandboxshim/internal/ledger/ledgerfile"
)

// timeStep is the coarsest step of a file system's times. It is a variable, so that tests need not wait.
var timeStep = 2 * time.Second

// minPruned is how many stale entries it takes to be worth a listing.
const minPruned = 16

// A shard is what a Reader has learned of one directory of records.
type shard struct {
	ledgerfile.Shard
	index ledgerfile.Index
	// stored is the index's file as it was when it was read. It is nil if there was none.
	stored fs.FileInfo
	loaded bool
	// quietSince is the directory's change time at the last scan, or zero if that proves nothing.
	quietSince time.Time
	// scanned is when that scan began.
	scanned time.Time
	// unfinished are the records that had not ended or could not be read.
	unfinished []ledgerfile.Key
	size       Size
	// restarts counts those of them that follow a stop, which the index will count once they have ended.
	restarts uint64
	// hadUnseen says that the last scan for a window met a run that had not been seen.
	hadUnseen bool
	// learnedSince is how far back the last scan for attempts went.
	learnedSince time.Time
}

// Size describes the records that a scan found.
type Size struct {
	Records, Unreadable int
	// Bytes is the disk space of the readable ones.
	Bytes int64
}

// Measure returns the ledger's size, and the totals of all runs that have ended in
// it, including those that retention has taken. Of the query, only the namespace counts.
func (r *Reader) Measure() (size Size, totals ledgerfile.Totals, err error) {
	var mu sync.Mutex
	err = r.eachShard(func(sh *shard) error {
		// A sweep saves the index before it removes a record. So if the index is
		// still the same after a scan, that scan has missed no run.
		for done := false; !done; done = !sh.indexReplaced() {
			if sh.indexReplaced() {
				sh.load()
			}
			if r.unchanged(sh) {
				continue
			}
			if err := r.scan(sh, func([]byte, *ledgerfile.Entry) {}); err != nil {
				return err
			}
		}
		mu.Lock()
		defer mu.Unlock()
		size = Size{size.Records + sh.size.Records, size.Unreadable + sh.size.Unreadable, size.Bytes + sh.size.Bytes}
		totals.Add(sh.index.Totals)
		totals.ByReason[ledgerfile.Restarted] += sh.restarts
		return nil
	})
	return size, totals, err
}

// eachShard calls do from several goroutines.
func (r *Reader) eachShard(do func(*shard) error) error {
	dirs, err := r.dirs(true)
	var shards []*shard
	for _, dir := range dirs {
		names, listErr := dir.Shards(r.query.Namespace)
		err = errors.Join(err, listErr)
		for _, name := range names {
			if !r.query.hasNamespace(name.Namespace) {
				continue
			}
			if r.shards[name] == nil {
				r.shards[name] = &shard{Shard: name}
			}
			shards = append(shards, r.shards[name])
		}
	}
	errs := make([]error, len(shards))
	ledgerfile.InParallel(len(shards), func(i int) { errs[i] = do(shards[i]) })
	if err := errors.Join(err, cmp.Or(errs...)); err != nil {
		return readError(err)
	}
	return nil
}

func (sh *shard) load() {
	sh.stored, _ = os.Stat(sh.IndexPath())
	sh.index, sh.loaded, sh.quietSince = sh.ReadIndex(), true, time.Time{}
}

// indexReplaced reports whether a sweep has saved another index since load.
func (sh *shard) indexReplaced() bool {
	now, err := os.Stat(sh.IndexPath())
	return err == nil && (sh.stored == nil || !os.SameFile(now, sh.stored) || !changeTime(now).Equal(changeTime(sh.stored)))
}

// prune drops the entries of runs that retention has taken, once they are the majority. A follower would keep them for ever.
func (sh *shard) prune() {
	if sh.scanned.IsZero() || len(sh.index.Entries) <= 2*sh.size.Records+minPruned {
		return
	}
	var kept []ledgerfile.Entry
	if sh.EachName(func(name []byte) {
		if e := sh.index.Find(name); e != nil {
			kept = append(kept, *e)
		}
	}) == nil {
		sh.index.Entries = kept
		sh.index.Sort()
	}
}

// scan adds the shard's ended runs to its index in memory, and calls visit for each.
func (r *Reader) scan(sh *shard, visit func(name []byte, e *ledgerfile.Entry)) error {
	if !sh.loaded {
		sh.load()
	}
	info, err := os.Stat(sh.Path())
	if errors.Is(err, fs.ErrNotExist) {
		sh.size, sh.restarts = Size{}, 0
		return nil
	} else if err != nil {
		return err
	}
	sh.prune()
	if sh.scanned, sh.quietSince = time.Now(), changeTime(info); sh.scanned.Sub(sh.quietSince) < timeStep {
		sh.quietSince = time.Time{} // A further change might leave the time as it is.
	}
	block := max(int64(info.Sys().(*syscall.Stat_t).Blksize), 1) //nolint:unconvert // it has 32 bits on arm64
	sh.size, sh.unfinished, sh.restarts = Size{}, nil, 0
	count := func(size uint32) {
		sh.size.Records++
		sh.size.Bytes += (int64(size) + block - 1) / block * block
	}
	var learned []ledgerfile.Entry
	err = sh.EachName(func(name []byte) {
		if e := sh.index.Find(name); e != nil {
			count(e.Size)
			visit(name, e)
			return
		}
		f, err := r.read(sh.Dir, sh.Key(name))
		r.reportTorn(sh.Dir, f)
		switch {
		case errors.Is(err, fs.ErrNotExist):
		case err != nil:
			count(0)
			sh.size.Unreadable++
			sh.unfinished = append(sh.unfinished, sh.Key(name))
		case !f.Ended():
			count(f.Size())
			sh.unfinished = append(sh.unfinished, sh.Key(name))
			// Until it has a pid, the record may yet give way to that of a failed start.
			if f.FollowsStop && f.Pid != 0 {
				sh.restarts++
			}
		default:
			count(f.Size())
			sh.index.Totals.Count(f.Record)
			learned = append(learned, ledgerfile.NewEntry(name, f))
			visit(name, &learned[len(learned)-1])
		}
	})
	sh.index.Add(learned)
	if err != nil {
		sh.quietSince = time.Time{}
	}
	return err
}

// unchanged reports whether a scan would find what the last one did.
func (r *Reader) unchanged(sh *shard) bool {
	if info, err := os.Stat(sh.Path()); err != nil || sh.quietSince.IsZero() || !changeTime(info).Equal(sh.quietSince) || setBackSince(sh.scanned) {
		return false
	}
	unreadable, restarts := 0, uint64(0)
	for _, k := range sh.unfinished {
		f, err := r.read(sh.Dir, k)
		r.reportTorn(sh.Dir, f)
		switch {
		case err != nil:
			unreadable++
		case f.Ended():
			return false
		case f.FollowsStop && f.Pid != 0:
			restarts++
		}
	}
	return unreadable == sh.size.Unreadable && restarts == sh.restarts
}

// changeTime returns when a file last changed. Unlike the modification time, no program can choose it.
func changeTime(info fs.FileInfo) time.Time {
	return time.Unix(info.Sys().(*syscall.Stat_t).Ctim.Unix())
}

// setBackSince reports whether the wall clock has fallen behind the monotonic one
// since a reading of both. A file could then get a change time that it has had before.
func setBackSince(reading time.Time) bool {
	now := time.Now()
	return now.Sub(reading)-now.Round(0).Sub(reading) > time.Second
}
