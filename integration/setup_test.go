package integration

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"github.com/containerd/containerd/v2/pkg/cio"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	cri "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/sandboxshim/sandboxshim/integration/internal/harness"
	"github.com/sandboxshim/sandboxshim/internal/build/version"
)

// relativeAddressNode returns a node whose containerd names its socket from its working directory.
func relativeAddressNode(t *testing.T) *harness.Fixture {
	f := parallelNode(t, harness.Options{NoContainerd: true})
	config, err := os.ReadFile(f.ConfigPath())
	f.Must(err)
	require.Contains(t, string(config), f.Address())
	f.Must(os.WriteFile(f.ConfigPath(), []byte(strings.Replace(string(config), f.Address(), "run/containerd.sock", 1)), 0o644))
	f.Up()
	f.Must(f.ImportImage(f.Ctx, f.Namespace))
	return f
}

func TestRelativeAddressRunsTasks(t *testing.T) {
	f := relativeAddressNode(t)
	assert.EqualValues(t, 42, f.Wait(f.Run(harness.Container{ID: "runs", Steps: "exit 42"}, nil)).Code)
	// A server that cannot reach containerd would also take it to be stopping, and hold each of CRI's clean-ups.
	assert.NotZero(t, f.Record("runs").ContainerCreatedAt, "the server has not reached containerd")
}

func TestRelativeAddressKeepsEventsAndCommandsWorking(t *testing.T) {
	f := relativeAddressNode(t)
	task := f.Run(harness.Container{ID: "steady", Steps: "await go exit 42"}, nil)
	environment, err := os.ReadFile(f.ProcPath(keeperPid(f, "steady"), "environ"))
	f.Must(err)
	assert.Contains(t, strings.Split(string(environment), "\x00"), "TTRPC_ADDRESS="+f.Address()+".ttrpc")
	assert.Equal(t, serverPid(f), statusByCtl(f).Server.Pid)
	assert.Contains(t, f.Output("sandboxctl", "--address", "run/containerd.sock", "upgrade"), "handed 1 keeper over")

	// A wrapper that stays the shim's parent has the bundle as its working directory.
	f.Must(harness.InstallScript(filepath.Join(harness.ShimDir(), version.ShimBinary)+` "$@"; exit`, installedShim(f)))
	f.Restart(syscall.SIGKILL)
	requireHealthy(f, "wrapped")
	endNow(f, "go")
	requireExit(f, task, 42)
}

func TestDoctorNamesSettingsUnderWhichNoTaskStarts(t *testing.T) {
	f := parallelNode(t, harness.Options{})
	// A node's /run is its own, so it has no systemd whatever the machine has.
	for id, c := range map[string]struct{ settings, fault string }{
		"cgroup":  {`shim_cgroup = "/absent"`, "shim_cgroup to /absent, which does not exist"},
		"systemd": {"systemd_cgroup = true", "systemd is not running"},
	} {
		writeSettings(f, c.settings)
		_ = refusal(f, harness.Container{ID: id, Steps: "exit 0"}, cio.NullIO)
		report, _ := failingCtl(f, "doctor")
		assert.Regexp(t, "(?m)^FAULT +settings .*"+c.fault+".*\n +remedy: ", report)
	}

	f.Must(os.MkdirAll(f.HostPath("/run/systemd/system"), 0o755))
	writeSettings(f, "systemd_cgroup = true")
	assert.Regexp(t, "(?m)^warn +settings .*ctr run", f.Output("sandboxctl", "doctor"))
	f.Must(os.RemoveAll(f.HostPath("/run/systemd")))
	writeSettings(f, `shim_cgroup = "/"`)
	assert.Regexp(t, "(?m)^ok +settings ", f.Output("sandboxctl", "doctor"))
}

func TestHandlerThatAsksForTheSandboxAPIIsNamed(t *testing.T) {
	f := parallelNode(t, harness.Options{CRI: true, Namespace: "k8s.io", Config: fmt.Sprintf(`
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = %q
[plugins."io.containerd.grpc.v1.cri".cni]
conf_dir = "/run/no-networks"
[plugins."io.containerd.grpc.v1.cri".containerd.runtimes.sandbox]
runtime_type = %q
sandboxer = "shim"
[plugins."io.containerd.nri.v1.nri"]
disable = true
`, harness.Image, harness.Runtime())})
	conn, err := f.Dial()
	f.Must(err)
	defer conn.Close()
	runtime, images := cri.NewRuntimeServiceClient(conn), cri.NewImageServiceClient(conn)
	f.Eventually("CRI serves, and has the image", func() bool {
		status, _ := images.ImageStatus(f.Ctx, &cri.ImageStatusRequest{Image: &cri.ImageSpec{Image: harness.Image}})
		return status.GetImage() != nil && errorOf(runtime.ListPodSandbox(f.Ctx, &cri.ListPodSandboxRequest{})) == nil
	})

	_, err = runtime.RunPodSandbox(f.Ctx, &cri.RunPodSandboxRequest{RuntimeHandler: "sandbox", Config: &cri.PodSandboxConfig{
		Metadata: &cri.PodSandboxMetadata{Name: "pod", Namespace: "default", Uid: "1"},
		Linux: &cri.LinuxPodSandboxConfig{SecurityContext: &cri.LinuxSandboxSecurityContext{
			NamespaceOptions: &cri.NamespaceOption{Network: cri.NamespaceMode_NODE},
		}},
	}})
	assert.ErrorContains(t, err, `sandboxer = "shim"`)
	report, _ := failingCtl(f, "doctor")
	assert.Regexp(t, `(?m)^FAULT +config .*"sandbox".*sandboxer = "shim".*\n +remedy: `, report)
}
