package integration

// The TestStock tests keep the shim at least as good as io.containerd.runc.v2 where the
// runtime is slow, has lost its state or has been used behind the shim's back.
// SANDBOX_TEST_RUNTIME=io.containerd.runc.v2 shows what that shim does. It fails some.

import (
	"fmt"
	"os"
	"path/filepath"
	"strconv"
	"strings"

	"github.com/sandboxshim/sandboxshim/integration/internal/harness"
)

// runtimeRoot is where runc keeps the state of the node's containers.
func runtimeRoot(f *harness.Fixture) string {
	return filepath.Join(harness.StateDir, "runc", f.Namespace)
}

// A nodeCgroup is a cgroup of the node, in the one hierarchy that matters to a test.
type nodeCgroup struct {
	f   *harness.Fixture
	dir string
}

// cgroupAt finds a cgroup. A container's default path is its namespace and its ID.
func cgroupAt(f *harness.Fixture, controller string, path ...string) nodeCgroup {
	if f.CgroupV2() {
		controller = ""
	}
	return nodeCgroup{f, filepath.Join("/sys/fs/cgroup", controller, filepath.Join(path...))}
}

func (c nodeCgroup) file(name string) string { return c.f.HostPath(filepath.Join(c.dir, name)) }

// moveToChild moves a process to a new cgroup below this one, as a container that manages its own cgroups does.
func (c nodeCgroup) moveToChild(pid uint32) nodeCgroup {
	c.f.T.Helper()
	child := nodeCgroup{c.f, filepath.Join(c.dir, "child")}
	// The kernel reads a pid in the namespace of its writer.
	c.f.Output("sh", "-c", fmt.Sprintf(`mkdir "$0" && echo %d >"$0/cgroup.procs"`, pid), child.dir)
	return child
}

func (c nodeCgroup) pids() (pids []int) {
	c.f.T.Helper()
	for field := range strings.FieldsSeq(c.f.Output("cat", filepath.Join(c.dir, "cgroup.procs"))) {
		pid, err := strconv.Atoi(field)
		c.f.Must(err)
		pids = append(pids, pid)
	}
	return pids
}

func (c nodeCgroup) setFrozen(frozen bool) error {
	if c.f.CgroupV2() {
		return os.WriteFile(c.file("cgroup.freeze"), []byte(map[bool]string{true: "1", false: "0"}[frozen]), 0)
	}
	return os.WriteFile(c.file("freezer.state"), []byte(map[bool]string{true: "FROZEN", false: "THAWED"}[frozen]), 0)
}

// freeze returns once the cgroup is frozen. If it still exists when the test ends, it is thawed.
func (c nodeCgroup) freeze() {
	c.f.T.Helper()
	c.f.T.Cleanup(func() { _ = c.setFrozen(false) })
	// cgroup v1 may need to be asked again.
	c.f.Eventually("the cgroup freezes", func() bool { return c.setFrozen(true) == nil && c.frozen() })
}

func (c nodeCgroup) frozen() bool {
	name, line := "freezer.state", "FROZEN\n"
	if c.f.CgroupV2() {
		name, line = "cgroup.events", "frozen 1\n"
	}
	content, _ := os.ReadFile(c.file(name))
	return strings.Contains(string(content), line)
}
