package harness

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"

	containerd "github.com/containerd/containerd/v2/client"
	"github.com/containerd/containerd/v2/pkg/namespaces"
	"github.com/containerd/errdefs"
	"github.com/moby/sys/mountinfo"

	"github.com/sandboxshim/sandboxshim/internal/testnode"
)

// RemoveContainers kills and deletes every task and container, in all namespaces.
func (n *Node) RemoveContainers(ctx context.Context) error {
	names, err := n.Client.NamespaceService().List(ctx)
	if err != nil {
		return err
	}
	var failures []error
	for _, namespace := range names {
		ctx := namespaces.WithNamespace(ctx, namespace)
		containers, err := n.Client.Containers(ctx)
		failures = append(failures, err)
		for _, c := range containers {
			if err := removeContainer(ctx, c); err != nil {
				failures = append(failures, fmt.Errorf("remove %s/%s: %w", namespace, c.ID(), err))
			}
		}
	}
	return errors.Join(failures...)
}

func removeContainer(ctx context.Context, c containerd.Container) error {
	task, err := c.Task(ctx, nil)
	if err == nil {
		_, err = task.Delete(ctx, containerd.WithProcessKill)
	}
	if err == nil || errdefs.IsNotFound(err) {
		err = c.Delete(ctx, containerd.WithSnapshotCleanup)
	}
	if errdefs.IsNotFound(err) {
		return nil
	}
	return err
}

// FinishRemovals removes the bundles that containerd had renamed to a hidden name when it
// was stopped, and returns their number. It never looks at those again, and no shim is told of them.
func (n *Node) FinishRemovals() (int, error) {
	hidden, err := filepath.Glob(n.HostPath(filepath.Dir(n.Bundle("any"))) + "/.*")
	for _, dir := range hidden {
		err = errors.Join(err, os.RemoveAll(dir))
	}
	return len(hidden), err
}

// AwaitNoLeaks waits until Leaks finds nothing. That includes the server's idle time.
func (n *Node) AwaitNoLeaks(ctx context.Context) error {
	return Until(ctx, func() error {
		if leaks := n.Leaks(); len(leaks) > 0 {
			return fmt.Errorf("left behind:\n  %s", strings.Join(leaks, "\n  "))
		}
		return nil
	})
}

// Leaks names each process, mount, socket, cgroup and piece of runtime state that a node without tasks should not have.
func (n *Node) Leaks() []string {
	var leaks []string
	for _, p := range n.Processes() {
		// A parent outside the node has no pid in it.
		if p.Parent != 0 || len(p.Args) == 0 || p.Args[0] != n.Containerd[0] {
			leaks = append(leaks, "process "+p.String())
		}
	}
	for _, socket := range append(n.walk("/run", fs.ModeSocket), n.walk(n.ServerDir(), fs.ModeSocket)...) {
		if !strings.HasPrefix(socket, "/run/nri/") && !strings.HasPrefix(socket, StateDir+"/containerd.sock") {
			leaks = append(leaks, "socket "+socket)
		}
	}
	return append(leaks, n.TaskLeaks()...)
}

// TaskLeaks is the part of Leaks that names the task to which each belongs: mounts, cgroups and runtime state.
func (n *Node) TaskLeaks() []string {
	var leaks []string
	mounts, err := n.Mounts()
	if err != nil {
		leaks = append(leaks, err.Error())
	}
	for _, m := range mounts {
		// ip and CNI make /run/netns a mount point for good.
		if !n.bootMounts[m.ID] && m.Mountpoint != "/run/netns" {
			leaks = append(leaks, "mount "+m.Mountpoint)
		}
	}
	// Runtimes leave the parents that they made, such as the namespace's.
	cgroups := "/sys/fs/cgroup/*/*/*"
	if n.CgroupV2() {
		cgroups = "/sys/fs/cgroup/*/*"
	}
	work := n.Root() + "/io.containerd.runtime.v2.task/*/*"
	if n.rebooted {
		// containerd keeps the work directories of an earlier boot until it restarts with tasks in their namespace.
		work += "/*"
	}
	for _, kind := range []struct{ name, pattern string }{
		{"cgroup", cgroups},
		{"runtime state", StateDir + "/runc/*/*"},
		{"bundle", StateDir + "/io.containerd.runtime.v2.task/*/*"},
		{"work directory", work},
	} {
		paths, _ := filepath.Glob(n.HostPath(kind.pattern))
		for _, path := range paths {
			if info, err := os.Lstat(path); err == nil && info.IsDir() {
				leaks = append(leaks, kind.name+" "+strings.TrimPrefix(path, n.HostPath("")))
			}
		}
	}
	return leaks
}

// CgroupV2 reports whether the node has only the unified hierarchy.
func (n *Node) CgroupV2() bool {
	_, err := os.Stat(n.HostPath("/sys/fs/cgroup/cgroup.controllers"))
	return err == nil
}

// Mounts lists the node's mounts.
func (n *Node) Mounts() ([]*mountinfo.Info, error) {
	f, err := os.Open(n.ProcPath(1, "mountinfo"))
	if err != nil {
		return nil, err
	}
	defer f.Close()
	return mountinfo.GetMountsFromReader(f, nil)
}

// walk lists the files of one type below a directory in the node.
func (n *Node) walk(dir string, kind fs.FileMode) []string {
	var found []string
	_ = filepath.WalkDir(n.HostPath(dir), func(path string, entry fs.DirEntry, err error) error {
		if err == nil && entry.Type() == kind {
			found = append(found, strings.TrimPrefix(path, n.HostPath("")))
		}
		return nil
	})
	return found
}

// ServerSockets lists the sockets in ServerDir.
func (n *Node) ServerSockets() []string { return n.walk(n.ServerDir(), fs.ModeSocket) }

func (n *Node) raceLog() string { return filepath.Join(n.Dir, "race") }

// Races returns what the race detector has reported about programs in the node.
func (n *Node) Races() string {
	var reports []byte
	paths, _ := filepath.Glob(n.raceLog() + ".*")
	for _, path := range paths {
		report, _ := os.ReadFile(path)
		reports = append(reports, report...)
	}
	return string(reports)
}

// ServerLog returns all that servers have logged outside containerd's log.
func (n *Node) ServerLog() string {
	var log []byte
	for _, path := range n.serverLogs() {
		content, _ := os.ReadFile(path)
		log = append(log, content...)
	}
	return string(log)
}

// Logs returns all that containerd and the shim have logged. The shim writes to either place.
func (n *Node) Logs() string {
	log, _ := os.ReadFile(n.ContainerdLog())
	return string(log) + n.ServerLog()
}

func (n *Node) serverLogs() []string {
	return slices.DeleteFunc(n.walk(n.ServerDir(), 0), func(path string) bool { return !strings.Contains(filepath.Base(path), "log") })
}

// Diagnostics returns the node's processes and the ends of its logs.
func (n *Node) Diagnostics() string {
	var out strings.Builder
	out.WriteString("--- processes\n")
	for _, p := range n.Processes() {
		fmt.Fprintln(&out, p)
	}
	for _, path := range append(n.serverLogs(), n.ContainerdLog()) {
		fmt.Fprintf(&out, "--- %s\n%s", path, testnode.Tail(path))
	}
	return out.String()
}
