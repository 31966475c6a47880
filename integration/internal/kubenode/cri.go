package kubenode

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"golang.org/x/sync/errgroup"
	cri "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/sandboxshim/sandboxshim/integration/internal/harness"
)

const criConfig = `
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = %q
restrict_oom_score_adj = true # so that CAP_SYS_RESOURCE is not needed
disable_apparmor = true
[plugins."io.containerd.grpc.v1.cri".cni]
bin_dir = "/usr/lib/cni"
conf_dir = "/run/net.d"
[plugins."io.containerd.grpc.v1.cri".containerd]
default_runtime_name = "sandbox"
[plugins."io.containerd.grpc.v1.cri".containerd.runtimes.sandbox]
%s
[plugins."io.containerd.nri.v1.nri"]
disable = true
`

// network is for pods that are not on the node's. They need Debian's containernetworking-plugins.
const network = `{"cniVersion": "1.0.0", "name": "test", "plugins": [{"type": "bridge", "ipam": {"type": "host-local", "subnet": "10.88.0.0/16"}}]}`

// CRI is a node whose containerd serves CRI. Without a Cluster, the test is its kubelet.
type CRI struct {
	*harness.Fixture
	Runtime cri.RuntimeServiceClient
}

// NewCRI starts a node whose default runtime handler, "sandbox", is the runtime under test.
func NewCRI(t testing.TB, options harness.Options) *CRI {
	t.Helper()
	options.CRI, options.NoContainerd, options.Namespace = true, true, "k8s.io"
	options.Config = fmt.Sprintf(criConfig, harness.Image, options.Handler()) + options.Config
	n := &CRI{Fixture: harness.New(t, options)}
	n.Must(os.Mkdir(n.HostPath("/run/net.d"), 0o755))
	n.Must(os.WriteFile(n.HostPath("/run/net.d/test.conflist"), []byte(network), 0o644))
	conn, err := n.Dial()
	n.Must(err)
	n.Runtime = cri.NewRuntimeServiceClient(conn)
	t.Cleanup(func() {
		defer conn.Close()
		if !t.Failed() {
			n.For(t).RemovePods()
		}
	})
	n.Up()
	n.Must(n.ImportImage(n.Ctx, n.Namespace))
	n.Eventually("CRI has the image", func() bool {
		status, _ := cri.NewImageServiceClient(conn).ImageStatus(n.Ctx, &cri.ImageStatusRequest{Image: &cri.ImageSpec{Image: harness.Image}})
		return status.GetImage() != nil
	})
	return n
}

// For returns the same node for use in a subtest.
func (n *CRI) For(t testing.TB) *CRI { return &CRI{n.Fixture.For(t), n.Runtime} }

// Up starts containerd, and waits until CRI has recovered.
func (n *CRI) Up() {
	n.T.Helper()
	n.Fixture.Up()
	n.Must(harness.Until(n.Ctx, func() error {
		_, err := n.Runtime.ListPodSandbox(n.Ctx, &cri.ListPodSandboxRequest{})
		return err
	}))
}

// await is for the steps of Kubernetes, which backs off for many seconds. It polls gently, and for longer than the harness.
func (n *CRI) await(condition func() error) {
	n.T.Helper()
	deadline := time.Now().Add(3 * harness.Patience())
	for err := condition(); err != nil; err = condition() {
		if n.Ctx.Err() != nil || time.Now().After(deadline) {
			n.T.Fatalf("gave up waiting: %v", err)
		}
		time.Sleep(200 * time.Millisecond)
	}
}

// RemovePods removes every pod through CRI.
func (n *CRI) RemovePods() {
	n.T.Helper()
	if !n.ContainerdRunning() {
		n.Up()
	}
	pods, err := n.Runtime.ListPodSandbox(n.Ctx, &cri.ListPodSandboxRequest{})
	n.Must(err)
	var removals errgroup.Group
	removals.SetLimit(8)
	for _, pod := range pods.Items {
		removals.Go(func() error {
			// A call of a kubelet that has just been stopped may still be under way.
			return harness.Until(n.Ctx, func() error {
				_, err := n.Runtime.RemovePodSandbox(n.Ctx, &cri.RemovePodSandboxRequest{PodSandboxId: pod.Id})
				return err
			})
		})
	}
	n.Must(removals.Wait())
}

// PodConfig describes a pod on the node's network.
func (n *CRI) PodConfig(name string) *cri.PodSandboxConfig {
	return &cri.PodSandboxConfig{
		Metadata:     &cri.PodSandboxMetadata{Name: name, Namespace: "default", Uid: name},
		LogDirectory: filepath.Join(n.Dir, "logs", name),
		Linux:        &cri.LinuxPodSandboxConfig{SecurityContext: &cri.LinuxSandboxSecurityContext{NamespaceOptions: namespaces()}},
	}
}

func namespaces() *cri.NamespaceOption {
	return &cri.NamespaceOption{Network: cri.NamespaceMode_NODE, Pid: cri.NamespaceMode_CONTAINER}
}

// ContainerConfig describes a container that runs the workload's steps.
func (n *CRI) ContainerConfig(name, steps string) *cri.ContainerConfig {
	return &cri.ContainerConfig{
		Metadata: &cri.ContainerMetadata{Name: name},
		Image:    &cri.ImageSpec{Image: harness.Image},
		Args:     strings.Fields(steps),
		LogPath:  name + ".log",
		Mounts:   []*cri.Mount{{HostPath: n.SharedDir(), ContainerPath: "/shared"}},
		Linux:    &cri.LinuxContainerConfig{SecurityContext: &cri.LinuxContainerSecurityContext{NamespaceOptions: namespaces()}},
	}
}

// RunPod starts a pod with a container for each list of steps, and returns the containers' IDs.
func (n *CRI) RunPod(name string, steps ...string) (ids []string) {
	n.T.Helper()
	config := n.PodConfig(name)
	pod, err := n.Runtime.RunPodSandbox(n.Ctx, &cri.RunPodSandboxRequest{Config: config})
	n.Must(err)
	for i, steps := range steps {
		created, err := n.Runtime.CreateContainer(n.Ctx, &cri.CreateContainerRequest{
			PodSandboxId: pod.PodSandboxId, SandboxConfig: config, Config: n.ContainerConfig(fmt.Sprint("c", i), steps),
		})
		n.Must(err)
		_, err = n.Runtime.StartContainer(n.Ctx, &cri.StartContainerRequest{ContainerId: created.ContainerId})
		n.Must(err)
		ids = append(ids, created.ContainerId)
	}
	return ids
}

// ContainerStatus returns what CRI says of a container.
func (n *CRI) ContainerStatus(id string) *cri.ContainerStatus {
	n.T.Helper()
	reply, err := n.Runtime.ContainerStatus(n.Ctx, &cri.ContainerStatusRequest{ContainerId: id})
	n.Must(err)
	return reply.Status
}

// AwaitExit waits until CRI no longer says that a container runs.
func (n *CRI) AwaitExit(id string) (status *cri.ContainerStatus) {
	n.T.Helper()
	n.await(func() error {
		if status = n.ContainerStatus(id); status.State == cri.ContainerState_CONTAINER_RUNNING {
			return errors.New("the container is still running")
		}
		return nil
	})
	return status
}
