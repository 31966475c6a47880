package main

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"time"

	"github.com/sandboxshim/sandboxshim/integration/internal/harness"
)

// usage is what processes hold, and have used so far.
type usage struct {
	// pssKiB shares the executable among those who run it. anonymousKiB leaves it out, so shows a leak sooner.
	pssKiB, anonymousKiB          int
	threads, descriptors, inotify int
	// wakeUps counts the times that a thread got a CPU.
	wakeUps int
	cpu     time.Duration
}

func usageOf(n *harness.Node, processes ...harness.Process) (u usage, err error) {
	for _, p := range processes {
		if err := u.add(n.ProcPath(p.Pid, "")); err != nil {
			return u, fmt.Errorf("%v: %w", p, err)
		}
	}
	return u, nil
}

func (u *usage) add(proc string) error {
	rollup, err := os.ReadFile(filepath.Join(proc, "smaps_rollup"))
	if err != nil {
		return err
	}
	u.pssKiB += field(rollup, "Pss")
	u.anonymousKiB += field(rollup, "Anonymous")

	descriptors, err := os.ReadDir(filepath.Join(proc, "fd"))
	if err != nil {
		return err
	}
	u.descriptors += len(descriptors)
	for _, fd := range descriptors {
		if target, _ := os.Readlink(filepath.Join(proc, "fd", fd.Name())); target == "anon_inode:inotify" {
			u.inotify++
		}
	}

	threads, err := os.ReadDir(filepath.Join(proc, "task"))
	u.threads += len(threads)
	for _, thread := range threads {
		status, _ := os.ReadFile(filepath.Join(proc, "task", thread.Name(), "status"))
		u.wakeUps += field(status, "voluntary_ctxt_switches") + field(status, "nonvoluntary_ctxt_switches")
		schedstat, _ := os.ReadFile(filepath.Join(proc, "task", thread.Name(), "schedstat"))
		running, _, _ := strings.Cut(string(schedstat), " ")
		nanoseconds, _ := strconv.ParseInt(running, 10, 64)
		u.cpu += time.Duration(nanoseconds)
	}
	return err
}

// field returns the number in a line such as "Pss: 12 kB".
func field(content []byte, name string) (value int) {
	_, rest, _ := strings.Cut(string(content), "\n"+name+":")
	_, _ = fmt.Sscan(rest, &value)
	return value
}

// shimUsage returns the usage of all keepers together, and of the server.
func shimUsage(n *harness.Node) (keepers, server usage, err error) {
	servers := n.Servers()
	if len(servers) != 1 {
		return keepers, server, fmt.Errorf("want one server, have %v", servers)
	}
	keepers, keepersErr := usageOf(n, n.Keepers()...)
	server, err = usageOf(n, servers...)
	return keepers, server, errors.Join(keepersErr, err)
}

// stateFiles lists the files wherever the shim and runc write, with their total size.
func stateFiles(n *harness.Node) (paths []string, bytes int64) {
	for _, dir := range []string{"/run", n.ServerDir(), n.LedgerDir(), filepath.Join(n.Root(), "io.containerd.runtime.v2.task")} {
		_ = filepath.WalkDir(n.HostPath(dir), func(path string, entry fs.DirEntry, err error) error {
			if err != nil {
				return nil
			}
			if entry.IsDir() && entry.Name() == "rootfs" {
				return filepath.SkipDir
			}
			if info, err := entry.Info(); err == nil && info.Mode().IsRegular() {
				bytes += info.Size()
			}
			paths = append(paths, strings.TrimPrefix(path, n.HostPath("")))
			return nil
		})
	}
	return paths, bytes
}
