package integration

import (
	"fmt"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	cri "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/sandboxshim/sandboxshim/integration/internal/harness"
)

// criNode returns a node whose CRI plugin runs pods on the runtime under test, and a function that waits for it after a restart.
func criNode(t *testing.T) (_ *harness.Fixture, _ cri.RuntimeServiceClient, await func()) {
	f := parallelNode(t, harness.Options{CRI: true, Namespace: "k8s.io", Config: fmt.Sprintf(`
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = %q
restrict_oom_score_adj = true
disable_apparmor = true
[plugins."io.containerd.grpc.v1.cri".cni]
conf_dir = "/run/no-networks"
[plugins."io.containerd.grpc.v1.cri".containerd]
default_runtime_name = "sandbox"
[plugins."io.containerd.grpc.v1.cri".containerd.runtimes.sandbox]
%s
[plugins."io.containerd.nri.v1.nri"]
disable = true
`, harness.Image, harness.Options{}.Handler())})
	conn, err := f.Dial()
	f.Must(err)
	t.Cleanup(func() { _ = conn.Close() })
	runtime, images := cri.NewRuntimeServiceClient(conn), cri.NewImageServiceClient(conn)
	image := &cri.ImageSpec{Image: harness.Image}
	awaitCRI := func() {
		f.Eventually("CRI serves, and has the image", func() bool {
			status, _ := images.ImageStatus(f.Ctx, &cri.ImageStatusRequest{Image: image})
			return status.GetImage() != nil && errorOf(runtime.ListPodSandbox(f.Ctx, &cri.ListPodSandboxRequest{})) == nil
		})
	}
	awaitCRI()
	return f, runtime, awaitCRI
}

// CRI's recovery gives State 2 s, and leaves a pod NotReady if it gets no answer.
func TestStoppedServerLeavesCRIPodsReady(t *testing.T) {
	f, runtime, awaitCRI := criNode(t)
	image := &cri.ImageSpec{Image: harness.Image}
	onNode := &cri.NamespaceOption{Network: cri.NamespaceMode_NODE, Pid: cri.NamespaceMode_CONTAINER}
	config := &cri.PodSandboxConfig{
		Metadata: &cri.PodSandboxMetadata{Name: "pod", Namespace: "default", Uid: "1"},
		Linux:    &cri.LinuxPodSandboxConfig{SecurityContext: &cri.LinuxSandboxSecurityContext{NamespaceOptions: onNode}},
	}
	pod, err := runtime.RunPodSandbox(f.Ctx, &cri.RunPodSandboxRequest{Config: config})
	f.Must(err)
	container, err := runtime.CreateContainer(f.Ctx, &cri.CreateContainerRequest{
		PodSandboxId:  pod.PodSandboxId,
		SandboxConfig: config,
		Config: &cri.ContainerConfig{
			Metadata: &cri.ContainerMetadata{Name: "member"},
			Image:    image,
			Linux:    &cri.LinuxContainerConfig{SecurityContext: &cri.LinuxContainerSecurityContext{NamespaceOptions: onNode}},
		},
	})
	f.Must(err)
	f.Must(errorOf(runtime.StartContainer(f.Ctx, &cri.StartContainerRequest{ContainerId: container.ContainerId})))

	suspend(f, serverPid(f))
	f.Restart(syscall.SIGKILL)
	awaitCRI()

	podStatus, err := runtime.PodSandboxStatus(f.Ctx, &cri.PodSandboxStatusRequest{PodSandboxId: pod.PodSandboxId})
	f.Must(err)
	assert.Equal(t, cri.PodSandboxState_SANDBOX_READY, podStatus.Status.State)
	status, err := runtime.ContainerStatus(f.Ctx, &cri.ContainerStatusRequest{ContainerId: container.ContainerId})
	f.Must(err)
	assert.Equal(t, cri.ContainerState_CONTAINER_RUNNING, status.Status.State)
	f.Must(errorOf(runtime.RemovePodSandbox(f.Ctx, &cri.RemovePodSandboxRequest{PodSandboxId: pod.PodSandboxId})))
}
