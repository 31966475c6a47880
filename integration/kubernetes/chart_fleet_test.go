//go:build kubernetes

package kubernetes

import (
	"encoding/json"
	"fmt"
	"net/http"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"sync/atomic"
	"syscall"
	"testing"

	"github.com/containerd/containerd/api/services/tasks/v1"
	"github.com/stretchr/testify/require"

	"github.com/sandboxshim/sandboxshim/integration/internal/harness"
	"github.com/sandboxshim/sandboxshim/integration/internal/kubenode"
	"github.com/sandboxshim/sandboxshim/internal/build/version"
)

const (
	// The versions that "make chart-releases" builds, and that of the last real release.
	olderRelease, newerRelease, lastRelease = "1.0.0", "1.0.1-dev.20260101000000.0.g0123456789ab", "0.0.0+unknown"

	readyLabel   = "sandboxshim.github.io/ready"
	startupTaint = "startup-taint.cluster-autoscaler.kubernetes.io/sandbox"
	chartPods    = "app.kubernetes.io/instance=sandbox"

	// The parents of a container under each shim.
	underStock, underShim = "containerd-shim-runc-v2", version.KeeperBinary

	// routedNetwork lets pods and the node reach each other.
	routedNetwork = `{"cniVersion": "1.0.0", "name": "test", "plugins": [
		{"type": "bridge", "isDefaultGateway": true, "ipam": {"type": "host-local", "subnet": "10.88.0.0/16"}}]}`
)

// A fleet is a cluster whose node has only the stock shim at first.
type fleet struct {
	*kubenode.Cluster
	restarter *harness.Restarter
	// rejects makes containerd fail to start while its configuration has the handler.
	rejects *atomic.Bool
}

func newFleet(t *testing.T, containerd, stockHandler string, releases ...string) fleet {
	t.Helper()
	c := kubenode.New(t, kubenode.Options{Charts: true, Node: harness.Options{PrivateShim: true, Containerd: filepath.Join(harness.ToolsDir(), containerd)}})
	c.Output("sh", "-c", `cd "$0" && rm containerd-shim-sandbox-* sandboxctl`, c.BinDir())
	config, err := os.ReadFile(c.ConfigPath())
	c.Must(err)
	stock := strings.NewReplacer(`"sandbox"`, strconv.Quote(stockHandler), "runtimes.sandbox", "runtimes."+stockHandler, harness.Runtime(), harness.StockRuntime,
		"imports = []", "imports = ['conf.d/*.toml']")
	c.Must(os.WriteFile(c.ConfigPath(), []byte(stock.Replace(string(config))), 0o644))
	c.Must(os.WriteFile(c.HostPath("/run/net.d/test.conflist"), []byte(routedNetwork), 0o644))
	c.Restart(syscall.SIGTERM)
	f := fleet{Cluster: c, rejects: new(atomic.Bool)}
	f.restarter = c.NewRestarter(func() bool {
		_, err := os.Stat(f.dropIn())
		return err != nil || !f.rejects.Load()
	})
	for _, release := range releases {
		c.Output(strings.Replace(containerd, "containerd", "ctr", 1), "images", "import", releaseFile(t, release, "*.oci.tar"))
		require.Contains(t, c.Output("ctr", "images", "list", "--quiet"), "localhost/containerd-shim-sandbox:"+strings.ReplaceAll(release, "+", "_")+"\n")
	}
	return f
}

func (f fleet) dropIn() string { return filepath.Join(f.Dir, "conf.d/containerd-shim-sandbox.toml") }

func releaseFile(t testing.TB, release, pattern string) string {
	t.Helper()
	dir := filepath.Join(filepath.Dir(harness.Workload()), "release-"+release)
	if release == lastRelease {
		dir = filepath.Join(os.Getenv("SANDBOX_TEST_RELEASED_DIR"), "dist")
	}
	paths, _ := filepath.Glob(filepath.Join(dir, pattern))
	require.Len(t, paths, 1, `run this through "make test-chart"`)
	return paths[0]
}

// step runs a subtest on which the later ones depend.
func (f fleet) step(name string, test func(*testing.T, fleet)) {
	f.T.Helper()
	passed := f.T.(*testing.T).Run(name, func(t *testing.T) {
		f := fleet{f.For(t), f.restarter, f.rejects}
		t.Cleanup(func() {
			if t.Failed() {
				t.Log(f.installerLog(), f.kubectl("describe", "pods"))
			}
		})
		test(t, f)
	})
	if !passed {
		f.T.FailNow()
	}
}

func (f fleet) must(cmd *harness.Cmd) string {
	f.T.Helper()
	out, err := cmd.Output()
	f.Must(err)
	return string(out)
}

func (f fleet) kubectl(args ...string) string {
	f.T.Helper()
	return f.must(f.Kubectl(args...))
}

// upgrade installs or upgrades the chart, and does not wait for its pod.
func (f fleet) upgrade(release string, values ...string) {
	f.T.Helper()
	args := []string{"upgrade", "--install", "sandbox", releaseFile(f.T, release, "*.tgz"),
		"--set-literal", "containerd.restartCommand=readlink /proc/$$/ns/net /proc/$$/ns/uts >" + f.restartNamespaces() + "; " + f.restarter.Command,
		"--set-json", `env=[{"name":"KUBERNETES_SERVICE_PORT","value":"6443"}]`}
	for _, value := range append(values, "containerd.address="+f.Address(), "containerd.binDir="+f.BinDir(), "containerd.restartTimeoutSeconds=20") {
		args = append(args, "--set", value)
	}
	f.must(f.Helm(args...))
}

// restartNamespaces is the file in which the restart command names its namespaces.
func (f fleet) restartNamespaces() string { return filepath.Join(f.Dir, "restart-namespaces") }

// reuse upgrades the chart with no values but those of args, and waits for its pod.
func (f fleet) reuse(release string, args ...string) {
	f.T.Helper()
	f.must(f.Helm(append([]string{"upgrade", "sandbox", releaseFile(f.T, release, "*.tgz")}, args...)...))
	f.awaitRollout()
}

// uninstall does its own waiting, since that of Helm 4.2 sometimes gives up at once.
func (f fleet) uninstall() {
	f.T.Helper()
	f.must(f.Helm("uninstall", "sandbox"))
	f.Eventually("nothing of the chart is left", func() bool {
		return f.kubectl("get", "pods,runtimeclasses,configmaps,roles,clusterroles,validatingadmissionpolicies", "--selector", "app.kubernetes.io/name=containerd-shim-sandbox", "--output", "name") == ""
	})
}

func (f fleet) awaitRollout() {
	f.T.Helper()
	f.kubectl("rollout", "status", "daemonset/sandbox", "--timeout", (3 * harness.Patience()).String())
}

// retry replaces the chart's pod, and so saves waiting for the installer's next try.
func (f fleet) retry() {
	f.T.Helper()
	f.kubectl("delete", "pods", "--selector", chartPods)
}

// installerLog reads the files, since kubectl cannot while containerd is down.
func (f fleet) installerLog() string {
	paths, _ := filepath.Glob(f.HostPath("/var/log/pods/default_sandbox-*/*/*.log"))
	var all []byte
	for _, path := range paths {
		log, _ := os.ReadFile(path)
		all = append(all, log...)
	}
	return string(all)
}

func (f fleet) awaitInstallerSays(text string) {
	f.T.Helper()
	f.Eventually("the installer says: "+text, func() bool { return strings.Contains(f.installerLog(), text) })
}

// A nodeState is what the installer may change of a Node.
type nodeState struct {
	labelled bool
	taints   []string
}

func (f fleet) node(name string) (state nodeState) {
	f.T.Helper()
	var node struct {
		Metadata struct{ Labels map[string]string }
		Spec     struct{ Taints []struct{ Key string } }
	}
	f.Must(f.Call(http.MethodGet, "/api/v1/nodes/"+name, nil, &node))
	for _, taint := range node.Spec.Taints {
		state.taints = append(state.taints, taint.Key)
	}
	state.labelled = node.Metadata.Labels[readyLabel] == "true"
	return state
}

func (f fleet) labelled() bool { return f.node(kubenode.NodeName).labelled }

// pod describes one that the scheduler places.
func (f fleet) pod(name, class, steps string) kubenode.Object {
	pod := f.Pod(name, f.Container("main", "mark "+name+" "+steps)).With("spec.nodeName", "").With("spec.terminationGracePeriodSeconds", 1)
	if class != "" {
		pod.With("spec.runtimeClassName", class)
	}
	return pod
}

// run starts a pod, and returns what parentOf does.
func (f fleet) run(name, class, steps string) string {
	f.T.Helper()
	f.Create(f.pod(name, class, steps))
	return f.parentOf(name)
}

// parentOf waits for a pod to run, and returns the program of its first container's parent.
func (f fleet) parentOf(pod string) string {
	f.T.Helper()
	process := f.process(f.AwaitPhase(pod, "Running").Status.ContainerStatuses[0])
	cmdline := f.Output("sh", "-c", `cat /proc/$(awk '/^PPid/ {print $2}' $0/status)/cmdline`, process)
	return filepath.Base(strings.Split(cmdline, "\x00")[0])
}

// process returns a container's directory in the node's /proc.
func (f fleet) process(container kubenode.ContainerStatus) string {
	f.T.Helper()
	reply, err := f.Client.TaskService().Get(f.Ctx, &tasks.GetRequest{ContainerID: container.ID()})
	f.Must(err)
	return fmt.Sprint("/proc/", reply.Process.Pid)
}

// ownPod returns a field of the chart's pod.
func (f fleet) ownPod(field string) string {
	f.T.Helper()
	return f.kubectl("get", "pods", "--selector", chartPods, "--output", "jsonpath={.items[0]"+field+"}")
}

// awaitMetric waits until a scrape from the node has a line.
func (f fleet) awaitMetric(ip, line string) {
	f.T.Helper()
	f.Must(harness.Until(f.Ctx, func() error {
		out, err := f.Command(f.Ctx, "bash", "-c", `exec 3<>/dev/tcp/$0/9464; printf 'GET /metrics HTTP/1.0\r\n\r\n' >&3; cat <&3`, ip).Output()
		if err == nil && !strings.Contains(string(out), "\n"+line+"\n") {
			err = fmt.Errorf("no %s in %s", line, out)
		}
		return err
	}))
}

// sandboxctl runs that program through the chart's pod.
func (f fleet) sandboxctl(args ...string) string {
	f.T.Helper()
	return f.kubectl(append([]string{"exec", "daemonset/sandbox", "--container", "node", "--", "sandboxctl"}, args...)...)
}

type server struct {
	Pid     int
	Version string
}

func (f fleet) server() server {
	f.T.Helper()
	var status struct{ Server server }
	f.Must(json.Unmarshal([]byte(f.sandboxctl("status", "--json")), &status))
	return status.Server
}
