// Package descriptors keeps new work from using up the file descriptors that
// running containers will need.
package descriptors

import (
	"errors"
	"fmt"
	"os"

	"golang.org/x/sys/unix"
)

// ErrExhausted reports that too few descriptors are left.
var ErrExhausted = errors.New("too many open files")

const dir = "/proc/self/fd"

// Require fails unless this process can open n more descriptors.
func Require(n int) error {
	var limit unix.Rlimit
	if err := unix.Getrlimit(unix.RLIMIT_NOFILE, &limit); err != nil {
		return fmt.Errorf("read the descriptor limit: %w", err)
	}
	open, err := count()
	if errors.Is(err, unix.EMFILE) {
		open = limit.Cur
	} else if err != nil {
		return fmt.Errorf("count descriptors: %w", err)
	}
	if open+uint64(n) > limit.Cur {
		return fmt.Errorf("%w: process %d uses %d of its %d file descriptors, and keeps the rest for running containers; raise containerd's limit (LimitNOFILE)",
			ErrExhausted, os.Getpid(), open, limit.Cur)
	}
	return nil
}

func count() (uint64, error) {
	// From Linux 6.2 the directory's size is the count.
	var st unix.Stat_t
	if err := unix.Stat(dir, &st); err == nil && st.Size > 0 {
		return uint64(st.Size), nil
	}
	f, err := os.Open(dir)
	if err != nil {
		return 0, err
	}
	defer f.Close()
	names, err := f.Readdirnames(0)
	return uint64(len(names)), err
}
