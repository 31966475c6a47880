package runtime

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"sync"
	"time"

	"github.com/containerd/cgroups/v3"
	"github.com/containerd/cgroups/v3/cgroup1"
	"github.com/containerd/cgroups/v3/cgroup2"
	"github.com/containerd/errdefs"
	"github.com/moby/sys/mountinfo"
	"golang.org/x/sys/unix"
	"google.golang.org/protobuf/proto"
)

const cgroupRoot = "/sys/fs/cgroup"

// Cgroup is where a process is, below the mount of each hierarchy. It is stored
// with the task, so that it is known after the process has gone.
type Cgroup struct {
	// Unified is the path on a cgroup v2 host.
	Unified string `json:"unified,omitempty"`
	// Controllers has the paths on a cgroup v1 or hybrid host.
	Controllers map[string]string `json:"controllers,omitempty"`
}

// v1Mounts maps each controller to its mount. Reading mountinfo takes longer
// with every container, so it is done once.
var v1Mounts = sync.OnceValues(func() (map[string]*mountinfo.Info, error) {
	mounts, err := mountinfo.GetMounts(mountinfo.FSTypeFilter("cgroup"))
	byController := map[string]*mountinfo.Info{}
	for _, m := range mounts {
		if filepath.Dir(m.Mountpoint) != cgroupRoot {
			continue
		}
		for option := range strings.SplitSeq(m.VFSOptions, ",") {
			byController[option] = m
		}
	}
	return byController, err
})

var v1Subsystems = sync.OnceValues(cgroup1.Default)

// CgroupOf returns the cgroup of a live process.
func CgroupOf(pid int) (Cgroup, error) {
	controllers, unified, err := cgroups.ParseCgroupFileUnified(fmt.Sprintf("/proc/%d/cgroup", pid))
	if err != nil {
		return Cgroup{}, err
	}
	if cgroups.Mode() == cgroups.Unified {
		return Cgroup{Unified: unified}, nil
	}
	mounts, err := v1Mounts()
	if err != nil {
		return Cgroup{}, err
	}
	c := Cgroup{Controllers: map[string]string{}}
	for name, path := range controllers {
		if m := mounts[name]; m != nil {
			// A mount may show only part of its hierarchy, as in a container.
			if below, err := filepath.Rel(m.Root, path); err == nil && filepath.IsLocal(below) {
				c.Controllers[name] = filepath.Join("/", below)
			}
		}
	}
	return c, nil
}

// CgroupAt returns the cgroup that has the same path in every hierarchy.
func CgroupAt(path string) (Cgroup, error) {
	if cgroups.Mode() == cgroups.Unified {
		return Cgroup{Unified: path}, nil
	}
	mounts, err := v1Mounts()
	c := Cgroup{Controllers: map[string]string{}}
	for name, m := range mounts {
		if _, err := os.Stat(filepath.Join(m.Mountpoint, path)); err == nil {
			c.Controllers[name] = path
		}
	}
	if err == nil && len(c.Controllers) == 0 {
		err = fmt.Errorf("no hierarchy has the cgroup %s", path)
	}
	return c, err
}

// RemoveCgroup removes the cgroup that a spec names, if it is empty. A runtime
// that is killed while it creates a container has no note of having made it.
// systemd removes an empty cgroup of its own.
func RemoveCgroup(cgroupsPath string) {
	// The runtime's half-made init ends when it finds the runtime gone.
	const patience, interval = 2 * time.Second, 10 * time.Millisecond
	if cgroupsPath = filepath.Clean(cgroupsPath); !filepath.IsAbs(cgroupsPath) || cgroupsPath == "/" {
		return
	}
	hierarchies := []string{cgroupRoot}
	if cgroups.Mode() != cgroups.Unified {
		hierarchies, _ = filepath.Glob(cgroupRoot + "/*")
	}
	deadline := time.Now().Add(patience)
	for _, root := range hierarchies {
		for errors.Is(unix.Rmdir(root+cgroupsPath), unix.EBUSY) && time.Now().Before(deadline) {
			time.Sleep(interval)
		}
	}
}

// dir returns the cgroup's directory for a controller, or "" if it has none.
func (c Cgroup) dir(controller string) string {
	if c.Unified != "" {
		return filepath.Join(cgroupRoot, c.Unified)
	}
	mounts, _ := v1Mounts()
	if path, ok := c.Controllers[controller]; ok && mounts[controller] != nil {
		return filepath.Join(mounts[controller].Mountpoint, path)
	}
	return ""
}

// Apart reports whether the cgroup accounts for its processes apart from other's.
// A rootless container may have no cgroup of its own.
func (c Cgroup) Apart(other Cgroup) bool {
	return c.dir("memory") != "" && c.dir("memory") != other.dir("memory")
}

// Add moves a process into the cgroup.
func (c Cgroup) Add(pid int) error {
	dirs := map[string]struct{}{c.dir(""): {}}
	for controller := range c.Controllers {
		dirs[c.dir(controller)] = struct{}{}
	}
	delete(dirs, "")
	var errs []error
	for dir := range dirs {
		errs = append(errs, os.WriteFile(filepath.Join(dir, "cgroup.procs"), []byte(strconv.Itoa(pid)), 0))
	}
	return errors.Join(errs...)
}

// Pids lists the processes in the cgroup and below it.
func (c Cgroup) Pids() ([]uint32, error) { return pidsBelow(c.dir("memory")) }

// Holds reports whether a process is in the cgroup itself, and not below it.
func (c Cgroup) Holds(pid int) bool {
	pids, _ := appendPids(nil, c.dir("memory"))
	return slices.Contains(pids, uint32(pid))
}

func pidsBelow(root string) (pids []uint32, err error) {
	err = eachCgroup(root, func(dir string) (err error) {
		pids, err = appendPids(pids, dir)
		return err
	})
	return pids, err
}

func appendPids(pids []uint32, dir string) ([]uint32, error) {
	content, err := os.ReadFile(filepath.Join(dir, "cgroup.procs"))
	for field := range strings.FieldsSeq(string(content)) {
		if pid, err := strconv.ParseUint(field, 10, 32); err == nil {
			pids = append(pids, uint32(pid))
		}
	}
	return pids, err
}

// eachCgroup visits a cgroup's directory and those below it, parents first.
func eachCgroup(root string, visit func(dir string) error) error {
	return filepath.WalkDir(root, func(path string, entry fs.DirEntry, err error) error {
		if err == nil && entry.IsDir() {
			err = visit(path)
		}
		// The container may remove a child cgroup, or make it threaded, as we look.
		if errors.Is(err, fs.ErrNotExist) || errors.Is(err, errors.ErrUnsupported) {
			return nil
		}
		return err
	})
}

// Stats returns the metrics of cgroup v1 or v2, as containerd's clients expect them.
func (c Cgroup) Stats() (proto.Message, error) {
	errMissing := fmt.Errorf("cgroup does not exist: %w", errdefs.ErrNotFound)
	if c.Unified != "" {
		if _, err := os.Stat(c.dir("")); errors.Is(err, fs.ErrNotExist) {
			return nil, errMissing
		}
		manager, err := cgroup2.Load(c.Unified)
		if err != nil {
			return nil, err
		}
		return manager.Stat()
	}
	manager, err := cgroup1.Load(func(name cgroup1.Name) (string, error) {
		if path, ok := c.Controllers[string(name)]; ok {
			return path, nil
		}
		return "", cgroup1.ErrControllerNotActive
	}, cgroup1.WithHierarchy(v1Subsystems), func(config *cgroup1.InitConfig) error {
		config.InitCheck = cgroup1.AllowAny
		return nil
	})
	if errors.Is(err, cgroup1.ErrCgroupDeleted) {
		return nil, errMissing
	} else if err != nil {
		return nil, err
	}
	return manager.Stat(cgroup1.IgnoreNotExist)
}

// EnableAccounting turns on the v2 controllers that the runtime left off, so that
// Stats has every figure. Without delegation that fails, and some are missing.
func (c Cgroup) EnableAccounting() error {
	if c.Unified == "" {
		return nil
	}
	manager, err := cgroup2.Load(c.Unified)
	if err != nil {
		return err
	}
	available, err := manager.RootControllers()
	if err != nil {
		return err
	}
	if enabled, err := manager.Controllers(); err != nil || len(enabled) == len(available) {
		return err
	}
	return manager.ToggleControllers(available, cgroup2.Enable)
}
