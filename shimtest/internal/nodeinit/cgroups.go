package main

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/moby/sys/mountinfo"
	"golang.org/x/sys/unix"
)

const (
	cgroupRoot = "/sys/fs/cgroup"
	// daemonCgroup holds all but the containers: cgroup v2 allows no process in a group that delegates controllers.
	daemonCgroup = "daemons"
)

// A cgroup is the node's private parent in one hierarchy.
type cgroup struct {
	mountpoint string
	dir        string
}

type cgroups []cgroup

// nodeCgroups places the node below the caller on v1 and hybrid hosts. On v2 it
// goes below the root, since the caller's group has processes and cannot delegate.
func nodeCgroups(name string) (cgroups, error) {
	if unified(cgroupRoot) {
		return cgroups{{cgroupRoot, filepath.Join(cgroupRoot, name)}}, nil
	}
	own, err := os.ReadFile("/proc/self/cgroup")
	if err != nil {
		return nil, err
	}
	mounts, err := mountinfo.GetMounts(mountinfo.PrefixFilter(cgroupRoot))
	if err != nil {
		return nil, err
	}
	var groups cgroups
	for line := range strings.Lines(string(own)) {
		fields := strings.SplitN(strings.TrimSpace(line), ":", 3)
		controller, _, _ := strings.Cut(fields[1], ",")
		i := slices.IndexFunc(mounts, func(m *mountinfo.Info) bool {
			if controller == "" {
				return m.FSType == "cgroup2"
			}
			return m.FSType == "cgroup" && slices.Contains(strings.Split(m.VFSOptions, ","), controller)
		})
		if i >= 0 {
			m := mounts[i]
			groups = append(groups, cgroup{m.Mountpoint, filepath.Join(m.Mountpoint, strings.TrimPrefix(fields[2], m.Root), name)})
		}
	}
	if len(groups) == 0 {
		return nil, errors.New("no cgroup hierarchy is mounted: mount -t cgroup2 none " + cgroupRoot)
	}
	return groups, nil
}

func unified(dir string) bool {
	var stat unix.Statfs_t
	return unix.Statfs(dir, &stat) == nil && stat.Type == unix.CGROUP2_SUPER_MAGIC
}

func (groups cgroups) create() error {
	if unified(cgroupRoot) {
		available, err := os.ReadFile(cgroupRoot + "/cgroup.controllers")
		if err != nil {
			return err
		}
		for controller := range strings.FieldsSeq(string(available)) {
			// As runc does for any container. Only the memory controller is indispensable.
			if err := write(cgroupRoot, "cgroup.subtree_control", "+"+controller); err != nil && controller == "memory" {
				return fmt.Errorf("enable the memory controller (in a container, first move its processes out of the root cgroup): %w", err)
			}
		}
	}
	for _, g := range groups {
		for _, dir := range []string{g.dir, filepath.Join(g.dir, daemonCgroup)} {
			if err := os.Mkdir(dir, 0o755); err != nil {
				return err
			}
			// A v1 cpuset starts empty, and takes no process until it is filled.
			for _, file := range []string{"cpuset.cpus", "cpuset.mems"} {
				if value, err := os.ReadFile(filepath.Join(dir, "..", file)); err == nil && !unified(dir) {
					if err := write(dir, file, string(value)); err != nil {
						return err
					}
				}
			}
		}
	}
	return nil
}

// becomeRoot makes the node's groups look like the roots of their hierarchies,
// so that whatever path a container asks for lies below them.
func (groups cgroups) becomeRoot() error {
	trees := make([]int, len(groups))
	for i, g := range groups {
		err := write(g.dir, "cgroup.procs", "0")
		if err != nil {
			return err
		}
		if trees[i], err = unix.OpenTree(unix.AT_FDCWD, g.dir, unix.OPEN_TREE_CLONE|unix.OPEN_TREE_CLOEXEC); err != nil {
			return fmt.Errorf("clone the mount of %s: %w", g.dir, err)
		}
	}
	if err := unix.Unshare(unix.CLONE_NEWCGROUP); err != nil {
		return fmt.Errorf("create a cgroup namespace: %w", err)
	}
	for i, g := range groups {
		if err := unix.Unmount(g.mountpoint, unix.MNT_DETACH); err != nil {
			return fmt.Errorf("unmount the node's copy of %s: %w", g.mountpoint, err)
		}
		if err := unix.MoveMount(trees[i], "", unix.AT_FDCWD, g.mountpoint, unix.MOVE_MOUNT_F_EMPTY_PATH); err != nil {
			return fmt.Errorf("mount %s: %w", g.mountpoint, err)
		}
	}
	return joinDaemonCgroups("/")
}

func joinDaemonCgroups(nodeRoot string) error {
	dirs := []string{filepath.Join(nodeRoot, cgroupRoot, daemonCgroup)}
	if !unified(dirs[0]) {
		dirs, _ = filepath.Glob(filepath.Join(nodeRoot, cgroupRoot, "*", daemonCgroup))
	}
	for _, dir := range dirs {
		if err := write(dir, "cgroup.procs", "0"); err != nil {
			return err
		}
	}
	return nil
}

// kill ends the node as a power cut would: it is frozen first, so that no
// process sees another die. A process frozen by cgroup v1 dies only once thawed.
func (groups cgroups) kill(init *os.Process) {
	for _, g := range groups {
		_ = write(g.dir, "freezer.state", "FROZEN")
		_ = write(g.dir, "cgroup.freeze", "1")
	}
	_ = init.Kill()
	for _, dir := range groups.deepestFirst() {
		procs, _ := os.ReadFile(filepath.Join(dir, "cgroup.procs"))
		for field := range strings.FieldsSeq(string(procs)) {
			if pid, err := strconv.Atoi(field); err == nil && pid > 0 {
				_ = unix.Kill(pid, unix.SIGKILL)
			}
		}
	}
	for _, dir := range groups.deepestFirst() {
		_ = write(dir, "freezer.state", "THAWED")
	}
}

func (groups cgroups) remove() error {
	// The kernel may take a moment to notice that a group is empty.
	for deadline := time.Now().Add(30 * time.Second); ; time.Sleep(10 * time.Millisecond) {
		var failed error
		for _, dir := range groups.deepestFirst() {
			failed = errors.Join(failed, os.Remove(dir))
		}
		if failed == nil || time.Now().After(deadline) {
			return failed
		}
	}
}

func (groups cgroups) deepestFirst() []string {
	var dirs []string
	for _, g := range groups {
		_ = filepath.WalkDir(g.dir, func(path string, entry fs.DirEntry, err error) error {
			if err == nil && entry.IsDir() {
				dirs = append(dirs, path)
			}
			return nil
		})
	}
	slices.Reverse(dirs)
	return dirs
}

func write(dir, file, value string) error {
	f, err := os.OpenFile(filepath.Join(dir, file), os.O_WRONLY, 0)
	if err != nil {
		return err
	}
	_, err = f.WriteString(value)
	return errors.Join(err, f.Close())
}
