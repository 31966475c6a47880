package keeper

import (
	"bytes"
	"fmt"
	"os"
	"strconv"

	"golang.org/x/sys/unix"

	"github.com/sandboxshim/sandboxshim/internal/protocol/rendezvous"
	"github.com/sandboxshim/sandboxshim/internal/sys/proc"
)

// openServerExecutable opens the executable of process pid, if that process is
// this user's and holds the lock of dir.
func openServerExecutable(pid int, dir rendezvous.Dir) (*os.File, error) {
	// Like a pidfd, the open directory stays with its process if the pid is reused.
	process, err := os.Open(proc.Path(pid, ""))
	if err != nil {
		return nil, err
	}
	defer process.Close()
	entry := func(name string) string { return "/proc/self/fd/" + strconv.Itoa(int(process.Fd())) + "/" + name }

	// The directory's owner would not do: it is root for any process that is not dumpable.
	status, _ := os.ReadFile(entry("status"))
	if !bytes.Contains(status, fmt.Appendf(nil, "\nUid:\t%d\t%d\t", os.Getuid(), os.Geteuid())) {
		return nil, fmt.Errorf("process %d is not this user's", pid)
	}
	lockFD := strconv.Itoa(rendezvous.LockFD)
	held, heldErr := os.Stat(entry("fd/" + lockFD))
	wanted, wantedErr := os.Lstat(string(dir))
	locks, _ := os.ReadFile(entry("fdinfo/" + lockFD))
	if heldErr != nil || wantedErr != nil || !os.SameFile(held, wanted) || !bytes.Contains(locks, []byte("FLOCK  ADVISORY  WRITE")) {
		return nil, fmt.Errorf("process %d does not hold the lock of %s", pid, dir)
	}
	return os.OpenFile(entry("exe"), unix.O_PATH, 0)
}
