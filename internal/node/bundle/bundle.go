// Package bundle knows the directory that containerd makes for each task.
package bundle

import (
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"slices"

	"github.com/containerd/containerd/v2/pkg/identifiers"
	"github.com/opencontainers/runtime-spec/specs-go"
)

// TaskPlugin is the directory, in containerd's state and root directories, that
// has each task's bundle and work directory as <namespace>/<id>.
const TaskPlugin = "io.containerd.runtime.v2.task"

// ShimFile is the file of a bundle in which containerd notes the path of its shim.
const ShimFile = "shim-binary-path"

// Dir is the path of a bundle.
type Dir string

// Join returns the path of a file in the bundle.
func (d Dir) Join(name string) string { return filepath.Join(string(d), name) }

// Rootfs returns where the root file system is mounted.
func (d Dir) Rootfs() string { return d.Join("rootfs") }

// Log returns the FIFO that containerd copies to its own log.
func (d Dir) Log() string { return d.Join("log") }

// Private returns the shim's own directory in the bundle, or a file in it.
func (d Dir) Private(name string) string { return filepath.Join(string(d), "sandbox-shim", name) }

// Work returns a directory of the task's that is on disk, if containerd gave it one.
func (d Dir) Work() string {
	if _, err := os.Stat(d.Join("work")); err != nil {
		return d.Private("")
	}
	return d.Join("work")
}

// MadeByContainerd reports whether the bundle is where a starting containerd looks
// for its tasks: <state>/io.containerd.runtime.v2.task/<namespace>/<id>.
func (d Dir) MadeByContainerd() bool {
	return filepath.Base(filepath.Dir(filepath.Dir(string(d)))) == TaskPlugin
}

// ContainerdRoot returns the root directory of the containerd that made the
// bundle. The work link reveals it: <root>/io.containerd.runtime.v2.task/<namespace>/<id>.
// Without that link it returns "", since the default root may be another containerd's.
func (d Dir) ContainerdRoot() string {
	work, err := os.Readlink(d.Join("work"))
	plugin := filepath.Dir(filepath.Dir(work))
	if err != nil || !filepath.IsAbs(work) || filepath.Base(plugin) != TaskPlugin {
		return ""
	}
	return filepath.Dir(plugin)
}

// InheritShim gives a pod's member the file in which containerd notes the shim of the pod's first task.
//
// containerd 2.3 and later write none for a task that joins a running shim. After a restart they go by the
// container's runtime name instead, and under a runtime_path that would have the runc shim clean up our task.
func (d Dir) InheritShim(pod string) {
	if identifiers.Validate(pod) == nil {
		// It fails if the bundle has the file already, or if the group is not named after a task.
		_ = os.Link(filepath.Join(filepath.Dir(string(d)), pod, ShimFile), d.Join(ShimFile))
	}
}

// Spec is the little that the shim needs of config.json.
type Spec struct {
	Annotations map[string]string `json:"annotations"`
	Root        specs.Root        `json:"root"`
	Mounts      []mount           `json:"mounts"`
	Linux       struct {
		CgroupsPath string                 `json:"cgroupsPath"`
		Namespaces  []specs.LinuxNamespace `json:"namespaces"`
		UIDMappings []specs.LinuxIDMapping `json:"uidMappings"`
		GIDMappings []specs.LinuxIDMapping `json:"gidMappings"`
	} `json:"linux"`
}

type mount struct {
	Source      string   `json:"source"`
	Destination string   `json:"destination"`
	Options     []string `json:"options"`
}

// Spec reads config.json.
func (d Dir) Spec() (Spec, error) {
	var spec Spec
	path := d.Join("config.json")
	content, err := os.ReadFile(path)
	if err != nil {
		return spec, fmt.Errorf("read the container's spec: %w", err)
	}
	if err := json.Unmarshal(content, &spec); err != nil {
		return spec, fmt.Errorf("parse %s: %w", path, err)
	}
	return spec, nil
}

// Group returns the name that the tasks of one keeper share.
func (s Spec) Group(id string) string {
	for _, key := range []string{"io.containerd.runc.v2.group", "io.kubernetes.cri.sandbox-id"} {
		if group, ok := s.Annotations[key]; ok {
			return group
		}
	}
	return id
}

// Name returns the name that nerdctl gave the container, if any.
func (s Spec) Name() string { return s.Annotations["nerdctl/name"] }

// RootOnHost returns the IDs that the container's root has outside its user namespace, or else 0.
func (s Spec) RootOnHost() (uid, gid uint32) {
	if !slices.ContainsFunc(s.Linux.Namespaces, func(ns specs.LinuxNamespace) bool { return ns.Type == specs.UserNamespace }) {
		return 0, 0
	}
	root := func(mappings []specs.LinuxIDMapping) uint32 {
		for _, m := range mappings {
			if m.ContainerID == 0 && m.Size > 0 {
				return m.HostID
			}
		}
		return 0
	}
	return root(s.Linux.UIDMappings), root(s.Linux.GIDMappings)
}

// SharesPids reports whether the container's processes can outlive its init.
func (s Spec) SharesPids() bool {
	for _, ns := range s.Linux.Namespaces {
		if ns.Type == specs.PIDNamespace {
			return ns.Path != ""
		}
	}
	return true
}
