package stdio

import (
	"errors"
	"math"
	"math/rand/v2"
	"os"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/sandboxshim/sandboxshim/internal/sys/filelock"
)

const (
	// shareSize is the unit in which spools take from the node's total.
	shareSize = 256 << 10
	// shareTries bounds the search for a free share, which is repeated while the writer is blocked.
	shareTries = 64
)

var errQuota = errors.New("the node allows no more spooled output")

// quota keeps one spool within the limits that hold for the whole node.
//
// Each share of the total is a lock on one byte of a file that all keepers know. So
// the count needs no server, and the kernel takes back the shares of a keeper that dies.
type quota struct {
	lockFile       string // empty if there is no total
	total, minFree int64

	locks  *os.File
	shares []int64
}

// allow returns how many bytes the spool in dir may write at an offset, which is at least one.
func (q *quota) allow(dir string, offset int64) (int64, error) {
	allowed, err := q.free(dir)
	if err != nil {
		return 0, err
	}
	if allowed > 0 && q.lockFile != "" {
		if offset >= q.held() {
			if err := q.takeShare(); err != nil {
				return 0, err
			}
		}
		allowed = min(allowed, q.held()-offset)
	}
	if allowed <= 0 {
		return 0, errQuota
	}
	return allowed, nil
}

// free returns how many bytes may be written in dir before it has too little space left.
func (q *quota) free(dir string) (int64, error) {
	var disk unix.Statfs_t
	if err := unix.Statfs(dir, &disk); err != nil {
		return 0, err
	}
	if disk.Blocks == 0 { // a tmpfs without a size reports none
		return math.MaxInt64, nil
	}
	return int64(disk.Bavail)*int64(disk.Frsize) - q.minFree, nil //nolint:unconvert // 32 bits on some machines
}

func (q *quota) held() int64 { return int64(len(q.shares)) * shareSize }

func (q *quota) takeShare() (err error) {
	if q.locks == nil {
		if q.locks, err = os.OpenFile(q.lockFile, os.O_WRONLY|os.O_CREATE|unix.O_NOFOLLOW, 0o600); err != nil {
			return err
		}
	}
	count := q.total / shareSize
	for range shareTries {
		if int64(len(q.shares)) >= count {
			break
		}
		share := rand.Int64N(count)
		if !slices.Contains(q.shares, share) && filelock.TryLockByte(q.locks, share) == nil {
			q.shares = append(q.shares, share)
			return nil
		}
	}
	return errQuota
}

func (q *quota) release() {
	if q.locks != nil {
		_ = q.locks.Close()
	}
	q.locks, q.shares = nil, nil
}
