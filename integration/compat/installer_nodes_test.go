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

// These have the shape of the files that the distributions write. No test has run on one of their nodes.
const (
	aks = "version = 2\noom_score = 0\n" + criOf3 + `  [plugins."io.containerd.cri.v1.runtime".containerd]
    default_runtime_name = "runc"
    [plugins."io.containerd.cri.v1.runtime".containerd.runtimes.runc]
      runtime_type = "io.containerd.runc.v2"
    [plugins."io.containerd.cri.v1.runtime".containerd.runtimes.runc.options]
      BinaryName = "BINDIR/runc"
      SystemdCgroup = true
    [plugins."io.containerd.cri.v1.runtime".containerd.runtimes.untrusted]
      runtime_type = "io.containerd.runc.v2"
    [plugins."io.containerd.cri.v1.runtime".containerd.runtimes.untrusted.options]
      BinaryName = "BINDIR/runc"
`
	eks = "version = 2\n" + withImports + criOf2 + `[plugins."io.containerd.grpc.v1.cri".containerd]
default_runtime_name = "runc"
discard_unpacked_layers = true
[plugins."io.containerd.grpc.v1.cri".containerd.runtimes.runc]
runtime_type = "io.containerd.runc.v2"
[plugins."io.containerd.grpc.v1.cri".containerd.runtimes.runc.options]
SystemdCgroup = true
`
	gpuOnly = "version = 2\n" + criOf2 + `[plugins."io.containerd.grpc.v1.cri".containerd]
default_runtime_name = "nvidia"
[plugins."io.containerd.grpc.v1.cri".containerd.runtimes.nvidia]
runtime_type = "io.containerd.runc.v2"
[plugins."io.containerd.grpc.v1.cri".containerd.runtimes.nvidia.options]
BinaryName = "BINDIR/nvidia-container-runtime"
SystemdCgroup = true
`
	kubespray = "version = 2\n" + criOf2 + `    [plugins."io.containerd.grpc.v1.cri".containerd]
      default_runtime_name = "runc"
      [plugins."io.containerd.grpc.v1.cri".containerd.runtimes]
        [plugins."io.containerd.grpc.v1.cri".containerd.runtimes.runc]
          runtime_type = "io.containerd.runc.v2"
          runtime_engine = ""
          snapshotter = "overlayfs"
          [plugins."io.containerd.grpc.v1.cri".containerd.runtimes.runc.options]
            systemdCgroup = true
            binaryName = "BINDIR/nvidia-container-runtime"
`
	// A handler that sorts first and has no SystemdCgroup must not decide the kubelet's cgroup driver.
	withAnEarlierHandler = eks + `[plugins."io.containerd.grpc.v1.cri".containerd.runtimes.nvidia]
runtime_type = "io.containerd.runc.v2"
options.BinaryName = "BINDIR/nvidia-container-runtime"
`
)

func TestInstallerCopiesTheDefaultHandlerOfEachDistribution(t *testing.T) {
	t.Parallel()
	for name, c := range map[string]struct {
		daemon, config string
		gpu            bool
	}{
		"AKS on 2.0":             {daemon: v20, config: aks},
		"AKS on 2.4":             {daemon: current, config: aks},
		"EKS on 1.7":             {daemon: v17, config: eks},
		"no runc on 1.7":         {daemon: v17, config: gpuOnly, gpu: true},
		"kubespray on 1.7":       {daemon: v17, config: kubespray, gpu: true},
		"kubespray on 2.0":       {daemon: v20, config: kubespray, gpu: true},
		"an earlier handler":     {daemon: current, config: withAnEarlierHandler},
		"no version on 1.7":      {daemon: v17, config: strings.Replace(criOf2, `"io.containerd.grpc.v1.cri"`, "cri", 1)},
		"no version on 2.0":      {daemon: v20, config: criOf3},
		"saved on Windows (1.7)": {daemon: v17, config: "\ufeff" + strings.ReplaceAll(eks, "\n", "\r\n")},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			n := newBareNode(t, c.daemon, false, map[string]string{"config.toml": c.config})
			original := n.files()
			// As where /usr is read-only, the directory is not on containerd's PATH.
			n.flags = append(n.flags, "--bin-dir", filepath.Join(n.Dir, "opt/containerd/bin"))

			n.mustInstaller("install", "--default")
			assert.Equal(t, c.gpu, n.getsGPU(""))
			if strings.Contains(c.config, "Cgroup = true") {
				assert.FileExists(t, filepath.Join(n.SharedDir(), "systemd"))
				if c.daemon != v17 {
					assert.Contains(t, n.crictl("runtime-config"), "SYSTEMD")
				}
			}
			assert.NotRegexp(t, "writing|removing|restarting", n.mustInstaller("install", "--default"))

			n.mustInstaller("remove")
			assert.Equal(t, original, n.files())
		})
	}
}

func TestInstallerLeavesTheOCIRuntimeOfTheSettingsInForce(t *testing.T) {
	t.Parallel()
	n := newBareNode(t, v20, false, map[string]string{"config.toml": aks})
	n.Must(os.WriteFile(n.SettingsPath(), []byte("binary_name = '"+n.gpuRuntime()+"'"), 0o644))
	n.mustInstaller("install")
	assert.True(t, n.getsGPU("sandbox"))
}

func TestInstallerSaysWhyThereIsNoCRI(t *testing.T) {
	t.Parallel()
	for _, daemon := range []string{v17, v20} {
		t.Run(daemon, func(t *testing.T) {
			t.Parallel()
			n := newBareNode(t, daemon, false, map[string]string{"config.toml": "version = 2\n" + criOf2})
			places, _, _ := strings.Cut(strings.TrimPrefix(n.files()["config.toml"], "version = 2\n"), "[plugins")
			n.write("config.toml", strings.Replace(places, "disabled_plugins = [", "disabled_plugins = ['cri', 'opt', 'nri', ", 1))
			n.Restart(syscall.SIGTERM)
			out, err := n.installer("install")
			assert.Error(t, err)
			assert.Contains(t, out, "CRI is turned off")
		})
	}
}

func TestInstallerAdoptsAHandlerThatWasSetUpByHand(t *testing.T) {
	t.Parallel()
	const comment = "# why this is here\n"
	n := newBareNode(t, current, false, map[string]string{"config.toml": "version = 3\n" + criOf3 + comment + runcOf3})
	original := n.files()["config.toml"]
	n.write("config.toml", strings.Replace(original, "= 'runc'", "= 'sandbox'", 1)+
		"[plugins.'io.containerd.cri.v1.runtime'.containerd.runtimes.sandbox]\nruntime_type = '"+version.RuntimeName+"' # ours\n")
	n.mustInstaller("install")
	assert.Equal(t, version.RuntimeName, n.shimFor("sandbox"))
	n.mustInstaller("remove")
	assert.Equal(t, strings.Replace(original, "= 'runc'", `= "runc"`, 1), n.files()["config.toml"])
}

func (n bareNode) doctor() string {
	out, _ := n.Command(n.Ctx, "sandboxctl", "doctor").CombinedOutput()
	return string(out)
}

// EKS and GKE write the file at each boot, and kubespray at each run.
func TestRewrittenConfiguration(t *testing.T) {
	t.Parallel()
	n := newBareNode(t, v20, false, map[string]string{"config.toml": aks})
	original := n.files()["config.toml"]
	n.mustInstaller("install", "--default")
	installed := n.files()
	running := n.start(n.runPod("running", "sandbox"), "running", "pause")
	assert.Contains(t, n.Output("sandboxctl", "metrics"), "\nsandbox_shim_handler_missing 0")

	n.write("config.toml", original)
	assert.Regexp(t, `FAULT +config .* no longer has the handler "sandbox"`, n.doctor())
	n.Down(syscall.SIGTERM)
	n.up()
	assert.Regexp(t, `FAULT +config +containerd runs without the handler "sandbox" that the installer added`, n.doctor())
	assert.Contains(t, n.Output("sandboxctl", "metrics"), "\nsandbox_shim_handler_missing 1")

	// This is what the drop-in of containerd's unit runs.
	n.Down(syscall.SIGTERM)
	n.Output("sandboxctl", "--root", n.Root(), "restore-handler")
	n.up()
	assert.Equal(t, installed, n.files())
	assert.Equal(t, "inside", n.crictl("exec", running, "/workload", "echo", "inside"))
	assert.NotRegexp(t, "writing|removing|restarting", n.mustInstaller("install", "--default"))

	// On a node that was set up by hand, the pods tell.
	n.Must(os.Remove(filepath.Join(n.Root(), version.RuntimeName+".handler.json")))
	n.write("config.toml", original)
	n.Down(syscall.SIGTERM)
	n.Output("sandboxctl", "--root", n.Root(), "restore-handler")
	n.up()
	assert.Regexp(t, `FAULT +config .* which pod default/running needs`, n.doctor())
	assert.Contains(t, n.Output("sandboxctl", "metrics"), "\nsandbox_shim_handler_missing 1")
	n.mustInstaller("install")
	n.crictl("rmp", "--all", "--force")
}

// A tool has added the import, which the next boot drops and the tool may add again.
func TestInstallerLeavesNoDropInThatIsNoLongerImported(t *testing.T) {
	t.Parallel()
	n := newBareNode(t, current, false, map[string]string{"config.toml": "version = 3\n" + withImports + criOf3})
	booted := strings.Replace(n.files()["config.toml"], withImports, "", 1)
	n.mustInstaller("install", "--default")
	require.Contains(t, n.files(), dropIn)
	n.write("config.toml", booted)
	n.mustInstaller("remove")
	assert.Equal(t, map[string]string{"config.toml": booted}, n.files())
}

// MicroK8s fills in the variables of a template at each start.
func TestInstallerAsksForTheTemplateOfAGeneratedFile(t *testing.T) {
	t.Parallel()
	for name, restarts := range map[string]int{"config-template.toml": 0, "source.toml": 1} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			n := newBareNode(t, v17, false, map[string]string{
				"config.toml": eks, name: strings.Replace(eks, `default_runtime_name = "runc"`, `default_runtime_name = "${RUNTIME}"`, 1),
			})
			original, template := n.files(), filepath.Join(n.configDir, name)
			n.beforeStart.Store(new(func() {
				text, err := os.ReadFile(template)
				assert.NoError(t, err)
				assert.NoError(t, os.WriteFile(filepath.Join(n.configDir, "config.toml"), []byte(strings.ReplaceAll(string(text), "${RUNTIME}", "runc")), 0o600))
			}))

			out, err := n.installer("install")
			require.Error(t, err)
			assert.Regexp(t, "config.toml is written anew at each start of containerd: give .* as --config-template", out)
			assert.Equal(t, restarts == 0, strings.Contains(out, template))
			assert.EqualValues(t, restarts, n.restarter.Count.Load())
			assert.Equal(t, original, n.files())

			n.mustInstaller("install", "--default", "--config-template", template)
			assert.Equal(t, version.RuntimeName, n.shimFor(""))
			n.mustInstaller("remove", "--config-template", template)
			assert.Equal(t, original, n.files())
		})
	}
}

func TestRemovalWaitsForFinishedPodsWhereStatisticsNeedTheirHandler(t *testing.T) {
	t.Parallel()
	for daemon, waits := range map[string]bool{v20: true, current: false} {
		t.Run(daemon, func(t *testing.T) {
			t.Parallel()
			n := newBareNode(t, daemon, false, map[string]string{"config.toml": "version = 3\n" + criOf3})
			n.mustInstaller("install")
			job := n.runPod("job", "sandbox")
			n.shimOf(job, "main")
			n.crictl("stopp", job.id)

			out, err := n.installer("remove")
			assert.Equal(t, waits, err != nil, out)
			assert.Equal(t, waits, strings.Contains(out, "finished pods are listed: default/job"))
			n.crictl("stats", "--all", "--output", "json")
			assert.Contains(t, n.Output(filepath.Join(harness.ShimDir(), "sandboxctl"), "metrics"), "\nsandbox_shim_handler_missing 0")
			n.crictl("rmp", job.id)
			n.mustInstaller("remove")
		})
	}
}

func TestInstallerDryRun(t *testing.T) {
	t.Parallel()
	n := newBareNode(t, current, false, map[string]string{"config.toml": "version = 3\n" + criOf3 + runcOf3 + "# password\n"})
	original, shim := n.files(), filepath.Join(n.BinDir(), version.ShimBinary)

	out := n.mustInstaller("install", "--default", "--dry-run")
	for _, line := range []string{"would write " + shim, "-  default_runtime_name = 'runc'", "+runtime_path = '" + shim + "'", "would restart containerd, after which the handler is the default"} {
		assert.Contains(t, out, line+"\n")
	}
	assert.NotContains(t, out, "password")
	assert.Equal(t, original, n.files())
	assert.NoFileExists(t, shim)
	assert.Zero(t, n.restarter.Count.Load())

	n.mustInstaller("install")
	installed := n.files()
	assert.Contains(t, n.mustInstaller("install", "--dry-run"), "nothing would change")
	assert.Contains(t, n.mustInstaller("remove", "--dry-run"), "would remove "+shim)
	assert.Equal(t, installed, n.files())
	assert.FileExists(t, shim)
}

func TestInstallerRunsATrialPod(t *testing.T) {
	t.Parallel()
	n := newBareNode(t, current, false, map[string]string{"config.toml": "version = 3\n" + criOf3})
	original := n.files()
	// doctor finds no fault with this runtime.
	const broken = `[ "$verb" != create ] || { echo no containers today >&2; exit 1; }`

	n.Must(n.WrapRuntime(broken))
	out, err := n.installer("install", "--default")
	assert.Error(t, err)
	assert.Regexp(t, "a trial pod of the handler did not start.*it runs with the old one again", out)
	assert.Equal(t, original, n.files())
	assert.Equal(t, "runc", n.served("{{.defaultRuntimeName}}"))

	n.Must(n.WrapRuntime(""))
	assert.Contains(t, n.mustInstaller("install"), "the ledger has its exit")
	assert.Empty(t, n.crictl("pods", "--quiet"))

	n.Must(n.WrapRuntime(broken))
	out, err = n.installer("install")
	assert.Error(t, err)
	assert.Contains(t, out, "the node cannot run the shim: a trial pod")
}

func TestDoctorKnowsTheDirectoryThatContainerdAddsToItsPath(t *testing.T) {
	t.Parallel()
	n := newBareNode(t, current, false, map[string]string{"config.toml": "version = 3\n" + criOf3})
	opt := filepath.Join(n.Dir, "opt")
	n.write("config.toml", strings.Replace(n.files()["config.toml"], "'io.containerd.internal.v1.opt', ", "", 1)+
		"[plugins.'io.containerd.internal.v1.opt']\npath = '"+opt+"'\n")
	n.Restart(syscall.SIGTERM)
	n.Output("sh", "-c", `cp "$0"/containerd-shim-sandbox-* "$1/bin"`, harness.ShimDir(), opt)
	assert.Regexp(t, "ok +shim +"+opt+"/bin/", n.Output(filepath.Join(harness.ShimDir(), "sandboxctl"), "doctor"))
}
