package proc

import (
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"syscall"

	"github.com/sandboxshim/sandboxshim/internal/sys/unixsock"
)

// Peer returns the process at the other end of a Unix socket, or the zero Identity if that cannot be seen.
func Peer(socket syscall.Conn) Identity {
	if peer, err := unixsock.Credentials(socket); err == nil {
		if id, err := Identify(int(peer.Pid)); err == nil {
			return id
		}
	}
	return Identity{}
}

// LockHolder returns the process that holds an exclusive flock on a file, or ErrGone.
func LockHolder(path string) (Identity, error) {
	file, err := os.Stat(path)
	if err != nil {
		return Identity{}, err
	}
	locks, err := os.ReadFile("/proc/locks")
	if err != nil {
		return Identity{}, err
	}
	// A line is "1: FLOCK ADVISORY WRITE PID MAJOR:MINOR:INODE 0 EOF". On some file systems that
	// device is not the one that stat gives, so the process's descriptors have the last word.
	inode := fmt.Sprint(":", file.Sys().(*syscall.Stat_t).Ino)
	for line := range strings.Lines(string(locks)) {
		if f := strings.Fields(line); len(f) > 5 && f[1] == "FLOCK" && f[3] == "WRITE" && strings.HasSuffix(f[5], inode) {
			if pid, _ := strconv.Atoi(f[4]); hasOpen(pid, file) {
				return Identify(pid)
			}
		}
	}
	return Identity{}, ErrGone
}

func hasOpen(pid int, file os.FileInfo) bool {
	descriptors, _ := filepath.Glob(Path(pid, "fd/*"))
	return slices.ContainsFunc(descriptors, func(descriptor string) bool {
		// Reading the link first spares a look at other files, whose file systems may hang.
		if target, _ := os.Readlink(descriptor); filepath.Base(target) != file.Name() {
			return false
		}
		open, err := os.Stat(descriptor)
		return err == nil && os.SameFile(open, file)
	})
}
