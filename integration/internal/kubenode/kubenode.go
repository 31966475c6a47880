// Package kubenode makes a harness node into a Kubernetes cluster of one machine:
// etcd, the API server, the controller manager and the kubelet, on the node's loopback.
//
//	c := kubenode.New(t, kubenode.Options{})
//	c.Create(c.Pod("hello", c.Container("main", "echo hello exit 3")))
//	pod := c.AwaitPhase("hello", "Failed")
//
// The runtime under test is CRI's default. Pods name the node, so they need no
// scheduler. SANDBOX_TEST_KUBERNETES_DIR names the directory of the four programs and
// kubectl. The default is .tools/kubernetes/bin, which "make kubernetes-programs" fills.
// The kubelet asks for seccomp, so also set SANDBOX_TEST_OCI_RUNTIME=runc-seccomp.
package kubenode

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/http"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/sandboxshim/sandboxshim/integration/internal/harness"
)

// NodeName is the node's name and address. The kubelet refuses a loopback
// --node-ip, but takes its address from a name like this.
const NodeName = "127.0.0.1"

// Options describe a cluster.
type Options struct {
	// Node is passed to NewCRI.
	Node harness.Options
	// Kubelet is YAML that is appended to the kubelet's configuration.
	Kubelet string
	// Charts adds what a Helm chart relies on: a scheduler, DaemonSets, RBAC, and credentials for pods.
	Charts bool
}

// A Cluster is a node on which Kubernetes runs. Its methods fail the test instead of returning errors.
type Cluster struct {
	*CRI
	api     *http.Client
	token   string
	charts  bool
	daemons map[string]*harness.Cmd
}

// New starts a cluster, and returns when its node is ready. When the test ends, the
// cluster is taken down and the harness checks that its pods have left nothing behind.
func New(t testing.TB, options Options) *Cluster {
	t.Helper()
	for _, name := range []string{"etcd", "kube-apiserver", "kube-controller-manager", "kubelet", "kubectl"} {
		require.FileExists(t, program(name), `run "make kubernetes-programs", or set SANDBOX_TEST_KUBERNETES_DIR`)
	}
	require.NotEmpty(t, os.Getenv("SANDBOX_TEST_OCI_RUNTIME"), "the kubelet asks for seccomp, which the plain runc lacks: set SANDBOX_TEST_OCI_RUNTIME=runc-seccomp")
	c := &Cluster{CRI: NewCRI(t, options.Node), charts: options.Charts, daemons: map[string]*harness.Cmd{}}
	t.Cleanup(c.stop)
	c.makeCredentials()
	c.write("kubelet.yaml", fmt.Sprintf(kubeletConfig, c.Address())+options.Kubelet)
	c.shieldHost()
	c.startKubernetes()
	return c
}

// Reboot cuts the node's power, calls beforeContainerd in the new boot, and starts everything again.
func (c *Cluster) Reboot(beforeContainerd func()) {
	c.T.Helper()
	c.killDaemons()
	c.Output("mv", "/run/etcd", "/run/net.d", c.Dir)
	c.Must(c.CRI.Reboot())
	c.Output("mv", c.file("etcd"), c.file("net.d"), "/run")
	c.shieldHost()
	beforeContainerd()
	c.Up()
	c.startKubernetes()
}

func (c *Cluster) startKubernetes() {
	c.startControlPlane()
	c.start("kubelet", "--config", c.file("kubelet.yaml"), "--kubeconfig", c.file("kubeconfig"), "--hostname-override", NodeName, "--v", "2")
	c.await(func() error {
		var node struct {
			Status struct{ Conditions []Condition }
		}
		err := c.Call(http.MethodGet, "/api/v1/nodes/"+NodeName, nil, &node)
		if err == nil && !slices.Contains(node.Status.Conditions, Condition{"Ready", "True", "KubeletReady"}) {
			err = fmt.Errorf("the node is not ready: %v", node.Status.Conditions)
		}
		return err
	})
}

// For returns the same cluster for use in a subtest.
func (c *Cluster) For(t testing.TB) *Cluster {
	return &Cluster{CRI: c.CRI.For(t), api: c.api, token: c.token, charts: c.charts, daemons: c.daemons}
}

const kubeletConfig = `apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
address: 127.0.0.1
authentication: {anonymous: {enabled: true}, webhook: {enabled: false}}
authorization: {mode: AlwaysAllow}
containerRuntimeEndpoint: unix://%s
cgroupDriver: cgroupfs
failCgroupV1: false
failSwapOn: false
oomScoreAdj: 0 # Lowering it takes CAP_SYS_RESOURCE.
makeIPTablesUtilChains: false
resolvConf: ""
volumePluginDir: /var/lib/kubelet/volume-plugins
imageGCHighThresholdPercent: 100 # There is no registry to pull from again.
evictionHard: {memory.available: 100Mi}
`

func program(name string) string {
	return filepath.Join(cmp.Or(os.Getenv("SANDBOX_TEST_KUBERNETES_DIR"), filepath.Join(harness.ToolsDir(), "../kubernetes/bin")), name)
}

func (c *Cluster) file(name string) string { return filepath.Join(c.Dir, name) }

func (c *Cluster) write(name, content string) string {
	c.Must(os.WriteFile(c.file(name), []byte(content), 0o600))
	return c.file(name)
}

// shieldHost gives the node its own copy of what the kubelet and CNI write to by a fixed name.
func (c *Cluster) shieldHost() {
	for _, target := range []string{"/var/lib", "/var/log"} {
		source := c.file("var-" + filepath.Base(target))
		c.Must(os.MkdirAll(source, 0o755))
		c.Must(c.Mount(source, target, "", unix.MS_BIND, ""))
		// A peer group of its own, or each mount below it would also show below its source.
		c.Must(errors.Join(c.Mount("", target, "", unix.MS_PRIVATE, ""), c.Mount("", target, "", unix.MS_SHARED, "")))
	}
	for _, name := range []string{
		"vm/overcommit_memory", "vm/panic_on_oom", "kernel/panic", "kernel/panic_on_oops", "kernel/keys/root_maxkeys", "kernel/keys/root_maxbytes",
	} {
		value, err := os.ReadFile("/proc/sys/" + name)
		c.Must(err)
		c.Must(c.Mount(c.write("sysctl-"+filepath.Base(name), string(value)), "/proc/sys/"+name, "", unix.MS_BIND, ""))
	}
}

const etcd = "http://127.0.0.1:2379"

func (c *Cluster) startControlPlane() {
	controllers := "job,garbagecollector"
	if c.charts {
		controllers += ",daemonset,root-ca-cert-publisher"
		// There is no kube-proxy, so the node takes the service's address itself. Pods still need the port, 6443.
		c.Output("ip", "address", "add", serviceIP, "dev", "lo")
	}
	c.start("etcd", "--data-dir", "/run/etcd", "--listen-client-urls", etcd, "--advertise-client-urls", etcd,
		"--listen-peer-urls", "http://127.0.0.1:2380")
	c.startAPIServer()
	c.start("kube-controller-manager", "--kubeconfig", c.file("kubeconfig"), "--leader-elect=false", "--secure-port", "0",
		"--controllers", controllers, "--root-ca-file", c.file("cert"))
	if c.charts {
		c.start("kube-scheduler", "--kubeconfig", c.file("kubeconfig"), "--leader-elect=false", "--secure-port", "0")
	}
}

func (c *Cluster) startAPIServer() {
	authorization, listen := "AlwaysAllow", NodeName
	if c.charts {
		authorization, listen = "RBAC", "0.0.0.0"
	}
	c.start("kube-apiserver", "--etcd-servers", etcd, "--bind-address", listen, "--advertise-address", NodeName,
		"--endpoint-reconciler-type", "none", "--service-cluster-ip-range", "10.96.0.0/24", "--token-auth-file", c.file("tokens"),
		"--tls-cert-file", c.file("cert"), "--tls-private-key-file", c.file("key"), "--service-account-issuer", apiServer,
		"--service-account-key-file", c.file("key"), "--service-account-signing-key-file", c.file("key"),
		"--disable-admission-plugins", "ServiceAccount,TaintNodesByCondition", "--kubelet-preferred-address-types", "InternalIP",
		"--authorization-mode", authorization, "--allow-privileged")
	c.await(func() error { return c.Call(http.MethodGet, "/readyz", nil, nil) })
}

// WithoutAPIServer kills the API server, calls meanwhile, and starts it again.
func (c *Cluster) WithoutAPIServer(meanwhile func()) {
	c.kill("kube-apiserver")
	meanwhile()
	c.startAPIServer()
}

// start runs a daemon until the test ends, with its output in NAME.log.
func (c *Cluster) start(name string, args ...string) {
	log, err := os.Create(c.file(name + ".log"))
	c.Must(err)
	defer log.Close()
	cmd := c.Command(context.Background(), program(name), args...)
	cmd.Stdout, cmd.Stderr = log, log
	c.Must(cmd.Start())
	c.daemons[name] = cmd
}

func (c *Cluster) killDaemons() {
	for name := range c.daemons {
		c.kill(name)
	}
}

func (c *Cluster) kill(name string) {
	_ = c.daemons[name].Process.Kill()
	_ = c.daemons[name].Wait()
	delete(c.daemons, name)
}

func (c *Cluster) stop() {
	c.killDaemons()
	if !c.T.Failed() {
		c.CRI.For(c.T).RemovePods()
		c.removeKubeletCgroups()
		return
	}
	for name, count := range map[string]int{"etcd": 3, "kube-apiserver": 5, "kube-controller-manager": 5, "kubelet": 40} {
		log, _ := os.ReadFile(c.file(name + ".log"))
		lines := slices.Collect(strings.Lines(string(log)))
		c.T.Logf("--- %s\n%s", name, strings.Join(lines[max(0, len(lines)-count):], ""))
	}
}

// removeKubeletCgroups removes the cgroups of pods and classes. One that still has a container's stays, and counts as a leak.
func (c *Cluster) removeKubeletCgroups() {
	root := "/sys/fs/cgroup/*/kubepods/"
	if c.CgroupV2() {
		root = "/sys/fs/cgroup/kubepods/"
	}
	for _, pattern := range []string{"b*/pod*", "pod*", "besteffort", "burstable"} {
		dirs, _ := filepath.Glob(c.HostPath(root + pattern))
		for _, dir := range dirs {
			_ = unix.Rmdir(dir)
		}
	}
}

// Kubectl prepares kubectl to run against the cluster.
func (c *Cluster) Kubectl(args ...string) *harness.Cmd {
	line := c.KubectlLine(args...)
	return c.Command(c.Ctx, line[0], line[1:]...)
}

// KubectlLine returns Kubectl's command line, for a script.
func (c *Cluster) KubectlLine(args ...string) []string {
	return append([]string{program("kubectl"), "--kubeconfig", c.file("kubeconfig")}, args...)
}

// Helm prepares Helm to run against the cluster.
func (c *Cluster) Helm(args ...string) *harness.Cmd {
	return c.Command(c.Ctx, filepath.Join(harness.ToolsDir(), "helm"), append([]string{"--kubeconfig", c.file("kubeconfig")}, args...)...)
}
