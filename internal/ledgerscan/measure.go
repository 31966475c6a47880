package ledgerscan

import (
	"io/fs"
	"sync"
	"syscall"

	"github.com/sandboxshim/sandboxshim/internal/ledgerfile"
)

// Measure returns the ledger's size, and the totals of all runs that have ended
// in it, including those that retention has taken.
func (s *Scanner) Measure() (size Size, totals ledgerfile.Totals, err error) {
	var mu sync.Mutex
	err = s.eachShard(func(sh *shard) error {
		// A sweep saves the index before it removes a record. So if the index is
		// still the same after a scan, that scan has missed no run.
		for done := false; !done; done = !sh.indexReplaced() {
			if sh.indexReplaced() {
				sh.load()
			}
			if s.unchanged(sh) {
				continue
			}
			if err := s.scan(sh, func([]byte, *ledgerfile.Entry) {}); err != nil {
				return err
			}
		}
		mu.Lock()
		defer mu.Unlock()
		size = Size{size.Records + sh.size.Records, size.Unreadable + sh.size.Unreadable, size.Bytes + sh.size.Bytes}
		totals.Add(sh.index.Totals)
		return nil
	})
	return size, totals, err
}

func blockSize(dir fs.FileInfo) int64 {
	return max(int64(dir.Sys().(*syscall.Stat_t).Blksize), 1) //nolint:unconvert // it has 32 bits on arm64
}
