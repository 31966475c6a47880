package main

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/docker/go-units"
	"golang.org/x/sys/unix"

	"github.com/sandboxshim/sandboxshim/internal/ledger/ledgerfile"
	"github.com/sandboxshim/sandboxshim/internal/node/discovery"
	"github.com/sandboxshim/sandboxshim/ledger"
	"github.com/sandboxshim/sandboxshim/runtime"
)

const (
	// recordSpace is what a record takes on most file systems.
	recordSpace = 4 << 10
	// Room for fewer runs than these is a fault, and a warning.
	noRoom, littleRoom = 16, 4096
	// namedProblems bounds the list of a ledger that is damaged throughout.
	namedProblems = 10
	zfsMagic      = 0x2fc12fc1

	cgroupMount = "/sys/fs/cgroup"
)

func kernelRelease() string {
	var name unix.Utsname
	_ = unix.Uname(&name) // It fails only for a bad pointer.
	return unix.ByteSliceToString(name.Release[:])
}

func (c *checkup) checkKernel(release string) {
	if discovery.OlderThan(release, 5, 10) {
		c.fault("kernel", "Linux "+release+" is too old", "boot Linux 5.10 or later")
	} else {
		c.ok("kernel", "Linux %s", release)
	}
}

func (c *checkup) checkCgroups(mount string) {
	const noMemory = "has no memory controller, so there are no memory limits, OOM reports or peak figures"
	const enableMemory = "boot with cgroup_enable=memory; if containerd is rootless, delegate the controller to its user"
	controllers, err := os.ReadFile(filepath.Join(mount, "cgroup.controllers"))
	hierarchies, _ := filepath.Glob(filepath.Join(mount, "*", "cgroup.procs"))
	switch {
	case err == nil && slices.Contains(strings.Fields(string(controllers)), "memory"):
		c.ok("cgroups", "v2, with the memory controller")
	case err == nil:
		c.warning("cgroups", "v2 "+noMemory, enableMemory)
	case len(hierarchies) == 0:
		c.fault("cgroups", "none are mounted on "+mount, "mount -t cgroup2 none "+mount)
	case exists(filepath.Join(mount, "memory", "cgroup.procs")):
		c.ok("cgroups", "v1, with the memory controller")
	default:
		c.warning("cgroups", "v1 "+noMemory, enableMemory)
	}
}

func cgroupExists(path string) bool {
	// On cgroup v1, CgroupAt looks for itself.
	cgroup, err := runtime.CgroupAt(path)
	return err == nil && (cgroup.Unified == "" || exists(filepath.Join(cgroupMount, cgroup.Unified, "cgroup.procs")))
}

func (c *checkup) checkLedger(root, configured string) {
	const remedy = "give containerd's root directory with --root, and run sandboxctl as containerd's user"
	if root == "" {
		c.warning("ledger", "not checked, because containerd's root is not known", remedy)
		return
	}
	history, err := ledger.OpenRoot(root)
	if err != nil {
		c.fault("ledger", err, remedy)
		return
	}
	c.checkLedgerSpace(cmp.Or(configured, string(ledgerfile.DefaultDir(root))))
	if c.noRecords {
		return
	}
	listing, err := history.List(ledger.Query{})
	if err != nil {
		c.fault("ledger", err, remedy)
		return
	}
	if len(listing.Problems) == 0 {
		c.ok("ledger", "%s, all readable", counted(len(listing.Records), "record"))
	}
	for i, p := range listing.Problems {
		switch {
		case i == namedProblems:
			c.fault("ledger", counted(len(listing.Problems)-i, "more record")+" with problems", "list them with 'sandboxctl exits --all-namespaces'")
			return
		case errors.Is(p, ledger.ErrNewerFormat):
			c.warning("ledger", p, "read it with the sandboxctl of the version that wrote it")
		case errors.Is(p, ledger.ErrTorn):
			c.warning("ledger", p, "none is needed: the shim writes the record again")
		case errors.Is(p, ledger.ErrDamaged):
			c.fault("ledger", p, "check the disk; save what you need from the file, and delete it")
		default:
			c.fault("ledger", p, "check the disk, and the file's owner")
		}
	}
}

func (c *checkup) checkLedgerSpace(dir string) {
	const move = "or move the ledger in the settings file"
	// The shim makes whatever is missing of the path.
	nearest := dir
	for !exists(nearest) && nearest != filepath.Dir(nearest) {
		nearest = filepath.Dir(nearest)
	}
	var disk unix.Statfs_t
	if err := cmp.Or(unix.Access(nearest+"/.", unix.W_OK), unix.Statfs(nearest, &disk)); err != nil {
		c.fault("ledger", &fs.PathError{Op: "cannot write to", Path: nearest, Err: err}, "make it a writable directory, "+move)
		return
	}
	free := disk.Bavail * uint64(disk.Bsize)
	room := free / recordSpace
	if disk.Files > 0 { // Some file systems have no fixed number of inodes.
		room = min(room, disk.Ffree)
	}
	what := fmt.Sprintf("%s has %s free, room for %d runs", dir, units.BytesSize(float64(free)), room)
	switch kind := uint32(disk.Type); {
	case room < noRoom:
		c.fault("ledger", what+"; new runs are not recorded until there is room", "free blocks and inodes on its file system, "+move)
	case room < littleRoom:
		c.warning("ledger", what, "free blocks and inodes on its file system, "+move)
	case kind == unix.TMPFS_MAGIC:
		c.warning("ledger", dir+" is in memory, and will not outlast a reboot", "put containerd's root on a disk, "+move)
	case kind == unix.BTRFS_SUPER_MAGIC, kind == zfsMagic:
		c.warning("ledger", dir+" is on a copy-on-write file system, where space for an exit cannot be reserved",
			"keep that file system from filling up, "+move)
	default:
		c.ok("ledger", "%s", what)
	}
}

func exists(path string) bool {
	_, err := os.Stat(path)
	return err == nil
}
