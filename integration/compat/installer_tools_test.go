//go:build compat

package compat

import (
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sandboxshim/sandboxshim/integration/internal/harness"
	"github.com/sandboxshim/sandboxshim/internal/build/version"
)

// ownTypeRelease is the last whose installer gave the handler the shim's own type.
const ownTypeRelease = "3b9055f8b6e956f3c0b96e2998609aabc55691d4"

func (n bareNode) installAsReleased(args ...string) {
	n.T.Helper()
	installer := tool(n.T, "../released/"+ownTypeRelease+"/bin/sandbox-installer")
	n.Output(installer, append(append(n.flags, "install"), args...)...)
}

// configureNVIDIA runs NVIDIA's tool, and restarts containerd as it recommends.
func (n bareNode) configureNVIDIA(args ...string) {
	n.T.Helper()
	n.Output(tool(n.T, "nvidia-ctk"), append([]string{
		"runtime", "configure", "--runtime", "containerd", "--nvidia-runtime-path", n.gpuRuntime(),
		"--config", filepath.Join(n.configDir, "config.toml"), "--drop-in-config", filepath.Join(n.configDir, "conf.d/99-nvidia.toml"),
	}, args...)...)
	require.NotContains(n.T, n.files()["config.toml"], "#", "the test is of a tool that drops comments")
	n.Down(syscall.SIGTERM)
	n.up()
}

func (n bareNode) requireNoTrace() {
	n.T.Helper()
	for name, content := range n.files() {
		assert.NotRegexp(n.T, `shim-sandbox|sandbox\.v2|runtimes\."?sandbox|name = .sandbox`, content, name)
	}
	assert.NoFileExists(n.T, filepath.Join(n.BinDir(), version.ShimBinary))
}

// mainOfEKS imports nothing, so that the handler goes into the file that NVIDIA's tool rewrites.
var mainOfEKS = strings.Replace(eks, withImports, "", 1)

func TestInstallerAfterNVIDIA(t *testing.T) {
	t.Parallel()
	for name, c := range map[string]struct {
		daemon              string
		released, isDefault bool
		nvidia              []string
	}{
		"1.7":                         {daemon: v17},
		"1.7 as the default":          {daemon: v17, isDefault: true},
		"2.0 as released":             {daemon: v20, released: true, isDefault: true},
		"2.4 as the default":          {daemon: current, isDefault: true},
		"2.4 with NVIDIA as default":  {daemon: current, isDefault: true, nvidia: []string{"--set-as-default"}},
		"2.0 with NVIDIA and release": {daemon: v20, released: true, isDefault: true, nvidia: []string{"--set-as-default"}},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			n := newBareNode(t, c.daemon, false, map[string]string{"config.toml": mainOfEKS})
			var flags []string
			if c.isDefault {
				flags = []string{"--default"}
			}
			if c.released {
				n.installAsReleased(flags...)
			} else {
				n.mustInstaller(append([]string{"install"}, flags...)...)
			}
			n.configureNVIDIA(c.nvidia...)
			require.Contains(t, n.files()["conf.d/99-nvidia.toml"], "runtimes.sandbox")
			nodesDefault := map[bool]string{false: "runc", true: "nvidia"}[c.nvidia != nil]

			n.mustInstaller(append([]string{"install"}, flags...)...)
			assert.Equal(t, nodesDefault == "nvidia", n.getsGPU("sandbox"))
			assert.Equal(t, c.isDefault, n.served("{{.defaultRuntimeName}}") == "sandbox")
			assert.NotRegexp(t, "writing|removing|restarting", n.mustInstaller(append([]string{"install"}, flags...)...))

			n.mustInstaller("remove")
			n.requireNoTrace()
			assert.Equal(t, nodesDefault+" "+harness.StockRuntime+" true "+n.gpuRuntime(),
				n.served("{{.defaultRuntimeName}} {{with .runtimes.nvidia}}{{.runtimeType}}{{.runtimePath}} {{.options.SystemdCgroup}} {{.options.BinaryName}}{{end}}"))
		})
	}
}

// The comment that named the former default has gone, and that default was not runc.
func TestRemovalStraightAfterNVIDIA(t *testing.T) {
	t.Parallel()
	config := strings.ReplaceAll(mainOfEKS, `"runc"`, `"tuned"`) + `[plugins."io.containerd.grpc.v1.cri".containerd.runtimes.tuned]
runtime_type = "io.containerd.runc.v2"
options = {SystemdCgroup = true, NoNewKeyring = true}
`
	n := newBareNode(t, v17, false, map[string]string{"config.toml": config})
	n.mustInstaller("install", "--default")
	n.configureNVIDIA()
	// NVIDIA's handler is now a copy of ours, so its pods have the shim.
	n.runPod("gpu", "nvidia")
	out, err := n.installer("remove")
	assert.Error(t, err)
	assert.Contains(t, out, "the tasks that remain: pod default/gpu")
	assert.Equal(t, "tuned", n.served("{{.defaultRuntimeName}}{{.runtimes.nvidia.runtimePath}}"), "its replacement will not come back to the shim")

	n.crictl("rmp", "--all", "--force")
	n.mustInstaller("remove")
	n.requireNoTrace()
}

func TestAnotherDropInNamesItsOwnDefault(t *testing.T) {
	t.Parallel()
	n := newBareNode(t, current, false, map[string]string{"config.toml": eks})
	n.mustInstaller("install", "--default")
	n.configureNVIDIA("--set-as-default")
	assert.Regexp(t, `warn +config .*99-nvidia.toml names the default handler "nvidia", but "sandbox" overrides that`, n.doctor())

	assert.Regexp(t, `99-nvidia.toml names the default handler "nvidia"; "sandbox" takes its place`, n.mustInstaller("install", "--default"))
	assert.True(t, n.getsGPU(""))
	assert.NotRegexp(t, "warn +config", n.doctor())
	n.mustInstaller("install")
	assert.Equal(t, "nvidia", n.served("{{.defaultRuntimeName}}"))

	// This one is read after ours.
	n.Must(os.Rename(filepath.Join(n.configDir, "conf.d/99-nvidia.toml"), filepath.Join(n.configDir, "conf.d/nvidia.toml")))
	theirs := n.files()["conf.d/nvidia.toml"]
	assert.Regexp(t, `/nvidia.toml names the default handler "nvidia"`, n.mustInstaller("install", "--default"))
	assert.True(t, n.getsGPU(""))
	n.mustInstaller("remove")
	n.requireNoTrace()
	assert.Equal(t, theirs, n.files()["conf.d/nvidia.toml"])
}

func TestInstallerMovesAReleasedNodeOverUnderRunningPods(t *testing.T) {
	t.Parallel()
	for name, c := range map[string]struct {
		daemon, config string
		k3s            bool
	}{
		"1.7":      {daemon: v17, config: "version = 2\n" + criOf2},
		"2.0":      {daemon: v20, config: eks},
		"2.4":      {daemon: current, config: mainOfEKS},
		"like k3s": {daemon: v20, config: "version = 3\n" + criOf3, k3s: true},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			n := newBareNode(t, c.daemon, c.k3s, map[string]string{"config.toml": c.config})
			original := n.files()
			n.installAsReleased("--default")
			require.Equal(t, version.RuntimeName, n.served("{{.runtimes.sandbox.runtimeType}}"))
			classed, plain := n.runPod("classed", "sandbox"), n.runPod("plain", "")
			first, second := n.start(classed, "first", "await go exit 41"), n.start(plain, "second", "await go exit 42")

			n.mustInstaller("install", "--default")
			assert.Equal(t, "sandbox "+harness.StockRuntime, n.served("{{.defaultRuntimeName}} {{.runtimes.sandbox.runtimeType}}"))
			assert.Equal(t, "inside", n.crictl("exec", first, "/workload", "echo", "inside"))
			assert.Equal(t, version.RuntimeName, n.shimOf(classed, "late"))
			third := n.start(n.runPod("new", ""), "third", "await go exit 43")
			endDuringOutage(n.Fixture, syscall.SIGKILL, n.inspect(first).Info.Pid, n.inspect(second).Info.Pid, n.inspect(third).Info.Pid)
			n.up()
			for code, id := range map[int]string{41: first, 42: second, 43: third} {
				assert.Equal(t, code, n.awaitExit(id).Status.ExitCode)
			}

			n.crictl("rmp", "--all", "--force")
			n.mustInstaller("remove")
			assert.Equal(t, original, n.files())
		})
	}
}

func TestInstallerLeavesAReleasedNodeAsItWasIfTheMoveFails(t *testing.T) {
	t.Parallel()
	n := newBareNode(t, current, false, map[string]string{"config.toml": mainOfEKS})
	original := n.files()
	n.installAsReleased("--default")
	released := n.files()
	n.Must(n.WrapRuntime(`[ "$verb" != create ] || exit 1`))
	out, err := n.installer("install", "--default")
	assert.Error(t, err)
	assert.Contains(t, out, "it runs with the old one again")
	assert.Equal(t, released, n.files())

	n.mustInstaller("remove")
	assert.Equal(t, original, n.files())
}
