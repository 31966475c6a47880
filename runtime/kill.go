package runtime

import (
	"bytes"
	"os"
	"path/filepath"
	"slices"

	"golang.org/x/sys/unix"
)

// killRounds bounds the chase of processes that fork while they are being killed.
const killRounds = 16

// Signal sends a signal to the processes in the cgroup and below it, apart from
// those that spare names. It stands in for a runtime that has lost track of a
// container, and returns the number of processes that it signalled.
func (c Cgroup) Signal(signal unix.Signal, spare func(pid int) bool) int {
	seen, sent := map[uint32]bool{}, 0
	for range killRounds {
		pids, _ := c.Pids()
		handles := map[uint32]int{}
		for _, pid := range pids {
			if !seen[pid] && (spare == nil || !spare(int(pid))) {
				if fd, err := unix.PidfdOpen(int(pid), 0); err == nil {
					handles[pid], seen[pid] = fd, true
				}
			}
		}
		// A pid that is still listed now was not a bystander's when it was opened.
		pids, _ = c.Pids()
		for pid, fd := range handles {
			if slices.Contains(pids, pid) && unix.PidfdSendSignal(fd, signal, nil, 0) == nil {
				sent++
			}
			_ = unix.Close(fd)
		}
		if len(handles) == 0 || signal != unix.SIGKILL {
			break
		}
	}
	return sent
}

// Thaw lets killed processes die, whichever of their cgroups is frozen. Only
// cgroup v1 needs it: on v2, SIGKILL ends a frozen process.
func (c Cgroup) Thaw() {
	root := c.dir("freezer")
	if c.Unified != "" || root == "" {
		return
	}
	isSet := func(dir, name string) bool {
		content, _ := os.ReadFile(filepath.Join(dir, name))
		return bytes.HasPrefix(content, []byte("1"))
	}
	_ = eachCgroup(root, func(dir string) error {
		if isSet(dir, "freezer.self_freezing") {
			_ = os.WriteFile(filepath.Join(dir, "freezer.state"), []byte("THAWED"), 0)
		}
		return nil
	})
	// Thawing a frozen parent would wake other containers, so these processes leave it instead.
	if isSet(root, "freezer.parent_freezing") {
		pids, _ := pidsBelow(root)
		for _, pid := range pids {
			_ = Cgroup{Controllers: map[string]string{"freezer": "/"}}.Add(int(pid))
		}
	}
}
