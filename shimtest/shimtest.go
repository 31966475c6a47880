// Package shimtest runs a private containerd with this shim, so that a test can
// stop, kill and restart the daemon under real containers.
//
//	node := shimtest.New(t, shimtest.Options{})
//	task, err := node.Run(ctx, shimtest.Container{ID: "job", Steps: "await go exit 42"})
//	err = node.StopContainerd(ctx, syscall.SIGKILL)
//	err = node.Trigger("go")
//	err = node.AwaitExit(ctx, task.Pid())
//	err = node.StartContainerd(ctx)
//	status, err := task.Delete(ctx) // status.ExitCode() is 42
//
// It needs Linux, root, and containerd, runc, the shim and its keeper on PATH or in
// [Options.Path]. It needs no registry, and never touches the machine's own containerd.
//
// A [Node] has its own pid, mount, network, IPC, UTS and cgroup namespaces and its own
// /run, so any number run side by side. Its processes, mounts and cgroups go when it is
// closed, or when the test binary dies. The test itself stays outside: the pids that
// containerd reports are the node's, and must not be given to [syscall.Kill].
package shimtest

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"testing"

	"github.com/sandboxshim/sandboxshim/internal/build/version"
	"github.com/sandboxshim/sandboxshim/internal/testnode"
)

// Options describe a node. The zero value suits most tests.
type Options struct {
	// Path lists directories that come before the test's own PATH in the node.
	Path []string
	// Namespace is the default containerd namespace. The default is "test".
	Namespace string
	// Config is appended to containerd's configuration, which has version 2.
	Config string
	// CRI enables the CRI plugins, which Config must then configure.
	CRI bool
	// Settings is the content of the shim's settings file. The machine's own is not read.
	Settings string
	// Helpers is for a machine without Go. A node needs two small programs, and builds them
	// with the go command unless Helpers names the directory DIR that this has filled:
	//
	//	CGO_ENABLED=0 go build -o DIR/ github.com/sandboxshim/sandboxshim/shimtest/internal/...
	Helpers string
}

// New returns a node in which containerd runs and has [Image], and closes it when the test ends.
// A missing prerequisite fails the test. A test that fails prints the end of containerd's log.
func New(t testing.TB, options Options) *Node {
	t.Helper()
	must := func(err error) {
		t.Helper()
		if err != nil {
			t.Fatal("shimtest:", err)
		}
	}
	must(options.requirePrograms("containerd", "runc", version.ShimBinary, version.KeeperBinary))
	n, err := Boot(t.Context(), options)
	must(err)
	t.Cleanup(func() {
		if t.Failed() {
			t.Logf("containerd's log ends with:\n%s", testnode.Tail(n.files.ContainerdLog()))
		}
		must(n.Close())
	})
	must(n.StartContainerd(t.Context()))
	must(n.ImportImage(t.Context(), n.Namespace))
	return n
}

// searchPath returns the node's PATH. It is absolute because the node has another working directory.
func (o Options) searchPath() ([]string, error) {
	dirs := slices.Concat(o.Path, filepath.SplitList(os.Getenv("PATH")))
	for i, dir := range dirs {
		var err error
		if dirs[i], err = filepath.Abs(dir); err != nil {
			return nil, err
		}
	}
	return dirs, nil
}

func (o Options) requirePrograms(names ...string) error {
	dirs, err := o.searchPath()
	if err != nil {
		return err
	}
	missing := slices.DeleteFunc(names, func(name string) bool {
		return slices.ContainsFunc(dirs, func(dir string) bool {
			_, err := exec.LookPath(filepath.Join(dir, name))
			return err == nil
		})
	})
	if len(missing) > 0 {
		return fmt.Errorf("cannot find %q in %q: install what is missing, or name its directory in Options.Path", missing, dirs)
	}
	return nil
}
