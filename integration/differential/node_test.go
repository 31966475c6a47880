package differential

import (
	"context"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/containerd/containerd/api/services/tasks/v1"
	"github.com/containerd/containerd/api/types"
	runcoptions "github.com/containerd/containerd/api/types/runc/options"
	"github.com/containerd/containerd/v2/core/containers"
	"github.com/containerd/containerd/v2/pkg/oci"
	"github.com/containerd/typeurl/v2"
	"github.com/opencontainers/runtime-spec/specs-go"

	"github.com/sandboxshim/sandboxshim/integration/internal/harness"
)

// wrapperScript runs runc, with the fault that the file ID.fault names for a verb.
const wrapperScript = `for argument; do
	[ "$previous" = --log ] && log=$argument
	[ -f "$shared/$argument.fault" ] && read -r verb fault <"$shared/$argument.fault"
	previous=$argument
done
case " $* " in *" $verb "*) ;; *) fault= ;; esac
case $fault in
fails)
	echo '{"level":"error","msg":"` + injected + `"}' >>"${log:-/dev/null}"
	echo '` + injected + `' >&2
	exit 1 ;;
begins-late) sleep 0.1 ;;
returns-late) runc "$@" || exit; exec sleep 0.2 ;;
esac
exec runc "$@"`

const injected = "injected fault"

// A node runs all sequences, under both shims.
type node struct {
	*harness.Node
	tasks tasks.TasksClient
}

func newNode(t *testing.T) *node {
	// The test compares what the shims answer, not how soon they do on a busy machine.
	f := harness.New(t, harness.Options{Lenient: true})
	n := &node{Node: f.Node, tasks: f.Client.TaskService()}
	f.Must(os.Mkdir(n.rootfsDir(), 0o755))
	f.Must(harness.Install(harness.Workload(), filepath.Join(n.rootfsDir(), "workload")))
	f.Must(harness.InstallScript(fmt.Sprintf("shared='%s'\n%s", n.SharedDir(), wrapperScript), n.wrapper()))
	return n
}

func (n *node) wrapper() string           { return filepath.Join(n.BinDir(), "wrapped-runc") }
func (n *node) rootfsDir() string         { return filepath.Join(n.Dir, "rootfs") }
func (n *node) shared(name string) string { return filepath.Join(n.SharedDir(), name) }

// rootfs is one directory for all containers, which costs less than a snapshot for each.
func (n *node) rootfs() []*types.Mount {
	return []*types.Mount{{Type: "bind", Source: n.rootfsDir(), Options: []string{"bind", "rw"}}}
}

func (n *node) addContainer(ctx context.Context, id, runtime string, wrapped bool, opts ...oci.SpecOpts) error {
	c := containers.Container{ID: id, Runtime: containers.RuntimeInfo{Name: runtime}}
	shared := specs.Mount{Type: "bind", Source: n.SharedDir(), Destination: "/shared", Options: []string{"bind", "rw"}}
	opts = append(opts, oci.WithMounts([]specs.Mount{shared}),
		// No shim has a part in these, and they take runc and the kernel long to make.
		oci.WithHostNamespace(specs.NetworkNamespace), oci.WithHostNamespace(specs.IPCNamespace),
		oci.WithoutMounts("/sys", "/dev/mqueue", "/dev/shm", "/run"), oci.WithMaskedPaths(nil), oci.WithReadonlyPaths(nil),
	)
	spec, err := oci.GenerateSpec(ctx, n.Client, &c, opts...)
	if err != nil {
		return err
	}
	if c.Spec, err = typeurl.MarshalAny(spec); err != nil {
		return err
	}
	if wrapped {
		if c.Runtime.Options, err = typeurl.MarshalAny(&runcoptions.Options{BinaryName: n.wrapper()}); err != nil {
			return err
		}
	}
	_, err = n.Client.ContainerService().Create(ctx, c)
	return err
}

// population counts the processes in a container's cgroup.
func (n *node) population(id string) int {
	hierarchy := "/sys/fs/cgroup/pids"
	if n.CgroupV2() {
		hierarchy = "/sys/fs/cgroup"
	}
	pids, _ := os.ReadFile(n.HostPath(filepath.Join(hierarchy, n.Namespace, id, "cgroup.procs")))
	return len(strings.Fields(string(pids)))
}

// leftovers names the processes that a container has, its shim included. Once
// those are gone, it names its mounts, cgroups and directories.
func (n *node) leftovers(id string) (found []string) {
	for _, p := range n.Processes() {
		if slices.ContainsFunc(p.Args, func(arg string) bool { return arg == id || strings.HasPrefix(arg, id+".") }) {
			found = append(found, "process "+p.String())
		}
	}
	if len(found) > 0 {
		return found
	}
	return slices.DeleteFunc(n.TaskLeaks(), func(leak string) bool { return !strings.Contains(leak+"/", "/"+id+"/") })
}
