//go:build kubernetes

package kubernetes

import (
	"fmt"
	"net/http"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sandboxshim/sandboxshim/integration/internal/harness"
	"github.com/sandboxshim/sandboxshim/integration/internal/kubenode"
	"github.com/sandboxshim/sandboxshim/internal/build/version"
)

func TestChart(t *testing.T) {
	t.Parallel()
	f := newFleet(t, "containerd", "runc", olderRelease, newerRelease)
	config := f.Output("cat", f.ConfigPath())
	shim := filepath.Join(f.BinDir(), version.ShimBinary)
	// The chart's pod would preempt this one if it asked for the same port of the node.
	bystander := f.pod("bystander", "", "pause")
	bystander["spec"].(kubenode.Object)["containers"].([]kubenode.Object)[0].With("ports", []kubenode.Object{{"containerPort": 9464}})
	f.Create(bystander)
	require.Equal(t, underStock, f.parentOf("bystander"))

	f.step("the manual's dry run", func(t *testing.T, f fleet) {
		// --attach would miss what is printed before kubectl has attached.
		out := f.kubectl("debug", "node/"+kubenode.NodeName, "--profile=sysadmin", "--image=localhost/containerd-shim-sandbox:"+olderRelease,
			"--", "sandbox-installer", "install", "--dry-run", "--address", f.Address(), "--bin-dir", f.BinDir(), "--restart-command", "false")
		pod := regexp.MustCompile(`node-debugger-\S+`).FindString(out)
		f.AwaitPhase(pod, "Succeeded")
		out = f.kubectl("logs", pod)
		assert.Contains(t, out, "would write "+shim+"\n")
		assert.Contains(t, out, "would restart containerd")
		assert.NoFileExists(t, shim)
	})

	f.step("a faulty configuration is refused before the restart", func(t *testing.T, f fleet) {
		f.Must(os.WriteFile(f.ConfigPath(), []byte("oom_score = 'high'\n"+config), 0o644))
		f.upgrade(olderRelease)
		f.awaitInstallerSays("containerd's configuration is faulty as it stands")
		assert.Zero(t, f.restarter.Count.Load())
		assert.NoFileExists(t, shim)
		assert.False(t, f.labelled())
	})

	f.step("the old configuration is put back if containerd does not return", func(t *testing.T, f fleet) {
		f.rejects.Store(true)
		f.Must(os.WriteFile(f.ConfigPath(), []byte(config), 0o644))
		f.awaitInstallerSays("to try again, delete this pod")
		assert.Contains(t, f.installerLog(), "it runs with the old one again")
		assert.NoFileExists(t, f.dropIn())
		assert.False(t, f.labelled())
		assert.Equal(t, underStock, f.run("later", "", "pause"))
		assert.EqualValues(t, 2, f.restarter.Count.Load())
	})

	f.step("install, with a pod waiting for the startup taint to go", func(t *testing.T, f fleet) {
		assert.Contains(t, f.kubectl("get", "configmaps", "--selector", chartPods, "--output", "jsonpath={..data}"), kubenode.NodeName, "the failed node keeps its turn")
		f.kubectl("taint", "node", kubenode.NodeName, startupTaint+":NoSchedule")
		f.Create(f.pod("job", "sandbox", "await go exit 42"))
		f.rejects.Store(false)
		f.retry()
		f.awaitRollout()
		assert.Equal(t, nodeState{labelled: true}, f.node(kubenode.NodeName))
		assert.Empty(t, f.kubectl("get", "configmaps", "--selector", chartPods, "--output", "jsonpath={..data}"))
		assert.FileExists(t, f.dropIn())
		assert.Equal(t, f.Output("readlink", "/proc/1/ns/net", "/proc/1/ns/uts"), f.Output("cat", f.restartNamespaces()))
		assert.Equal(t, underShim, f.parentOf("job"))
		f.awaitMetric(f.ownPod(".status.podIP"), `sandbox_shim_tasks{status="running"} 2`)
	})

	f.step("the container on the network has no rights and no token", func(t *testing.T, f fleet) {
		metrics := f.AwaitPhase(f.ownPod(".metadata.name"), "Running").Status.ContainerStatuses[0]
		require.Equal(t, "metrics", metrics.Name)
		process := f.process(metrics)
		assert.Regexp(t, `(?s)Uid:\s+65534\s.*CapBnd:\s+0+\n`, f.Output("cat", process+"/status"))
		assert.NotContains(t, f.Output("cat", process+"/mounts"), "secrets")
		assert.NotEqual(t, f.Output("readlink", "/proc/1/ns/net"), f.Output("readlink", process+"/ns/net"))
	})

	f.step("running it again changes nothing", func(t *testing.T, f fleet) {
		state := func() string {
			return fmt.Sprint(f.restarter.Count.Load(), f.Output("stat", "-c", "%i %y", shim, f.dropIn(), f.ConfigPath()), f.server())
		}
		// While another node has failed, this one may be checked but not changed.
		f.Must(f.Call(http.MethodPost, "/api/v1/nodes", kubenode.Object{"apiVersion": "v1", "kind": "Node"}.With("metadata.name", "other"), nil))
		f.kubectl("patch", strings.TrimSpace(f.kubectl("get", "configmaps", "--selector", chartPods, "--output", "name")), "--patch", `{"data": {"other": "failed"}}`)
		before := state()
		f.kubectl("rollout", "restart", "daemonset/sandbox")
		f.awaitRollout()
		assert.Equal(t, before, state())
	})

	f.step("a fault leaves the label that running pods select", func(t *testing.T, f fleet) {
		f.Must(os.WriteFile(f.SettingsPath(), []byte("no such key"), 0o644))
		f.retry()
		f.awaitInstallerSays("keeps its label for the pods that it has")
		assert.True(t, f.labelled())
		f.Must(os.WriteFile(f.SettingsPath(), nil, 0o644))
		f.retry()
		f.awaitRollout()
	})

	f.step("upgrade under running pods", func(t *testing.T, f fleet) {
		restarts := f.restarter.Count.Load()
		require.Equal(t, olderRelease, f.server().Version)
		f.upgrade(newerRelease)
		f.awaitInstallerSays("waiting for a turn, after other")
		assert.Contains(t, f.Output(shim, "-version"), olderRelease)
		f.kubectl("delete", "node", "other")
		f.awaitRollout()
		assert.Equal(t, newerRelease, f.server().Version)
		assert.Equal(t, restarts, f.restarter.Count.Load())
		f.Must(f.Trigger("go"))
		assert.Equal(t, 42, f.AwaitPhase("job", "Failed").Status.ContainerStatuses[0].State.Terminated.ExitCode)
		assert.Regexp(t, `default/job/main .* 42 +exited with an error`, f.sandboxctl("exits", "--pod", "default/job"))
	})

	f.step("a fault takes the label from a node without tasks", func(t *testing.T, f fleet) {
		f.Must(os.WriteFile(f.SettingsPath(), []byte("no such key"), 0o644))
		f.retry()
		f.awaitInstallerSays("does not have the label")
		assert.Contains(t, f.installerLog(), "FAULT  settings")
		assert.False(t, f.labelled())
		f.Must(os.WriteFile(f.SettingsPath(), nil, 0o644))
	})

	f.step("settings reach the node only if they work there", func(t *testing.T, f fleet) {
		const own = "spool_limit = '1MiB'\n"
		f.Must(os.WriteFile(f.SettingsPath(), []byte(own), 0o644))
		f.upgrade(newerRelease, "settings.ledger_max_runs=5000000")
		f.awaitInstallerSays("the node has settings of its own")
		assert.Equal(t, own, f.Output("cat", f.SettingsPath()))

		f.Must(os.WriteFile(f.SettingsPath(), nil, 0o644))
		f.retry()
		f.awaitRollout()
		written := func() string { return f.Output("sh", "-c", `stat -c '%i %y' "$0"; cat "$0"`, f.SettingsPath()) }
		good := written()
		assert.Contains(t, good, "\nledger_max_runs = 5000000\n")

		f.upgrade(newerRelease, "settings.binary_name=no-such-runtime")
		f.awaitInstallerSays("the settings are refused")
		assert.Contains(t, f.installerLog(), "no-such-runtime")
		assert.Equal(t, good, written())
		assert.True(t, f.labelled())
	})

	f.step("as the default", func(t *testing.T, f fleet) {
		f.upgrade(newerRelease, "defaultRuntime=true")
		f.awaitRollout()
		assert.NotContains(t, f.Output("cat", f.SettingsPath()), "ledger_max_runs")
		assert.True(t, f.labelled())
		assert.Equal(t, underShim, f.run("service", "", "pause"))
	})

	f.step("removal is refused while tasks remain", func(t *testing.T, f fleet) {
		f.upgrade(newerRelease, "defaultRuntime=true", "state=removed")
		// The chart's own pod begins under the shim, and must get out of the way.
		f.awaitInstallerSays("the tasks that remain: pod default/service; delete")
		assert.True(t, f.labelled())
		assert.FileExists(t, shim)
		assert.FileExists(t, f.dropIn())
		assert.Equal(t, underStock, f.run("replacement", "", "pause"))
		f.AwaitPhase("service", "Running")
		f.awaitMetric(f.ownPod(".status.podIP"), `sandbox_shim_tasks{status="running"} 2`)
		assert.Equal(t, "0 0", f.ownPod(".status.containerStatuses[*].restartCount"), "the pod waits, and measures meanwhile")
	})

	f.step("removal", func(t *testing.T, f fleet) {
		f.kubectl("delete", "pod", "service")
		f.retry()
		f.awaitRollout()
		assert.False(t, f.labelled())
		assert.NoFileExists(t, shim)
		assert.NoFileExists(t, f.dropIn())
		assert.Equal(t, config, f.Output("cat", f.ConfigPath()))
		assert.Contains(t, f.sandboxctl("exits", "--pod", "job"), " 42 ")
		f.uninstall()
		// A pod that ended under the shim can go without it.
		f.kubectl("delete", "pod", "job")
		f.AwaitPhase("bystander", "Running")
		for _, name := range []string{"bystander", "job", "service"} {
			assert.Equal(t, 1, f.Marks(name), "the runs of %s", name)
		}
	})
}

// The commands are those of that release's docs. With --reuse-values, Helm gives the new templates none of their defaults.
func TestChartUpgradesTheLastRelease(t *testing.T) {
	t.Parallel()
	f := newFleet(t, "containerd", "runc", lastRelease, olderRelease)
	config := f.Output("cat", f.ConfigPath())

	f.step("install", func(t *testing.T, f fleet) {
		f.upgrade(lastRelease, "defaultRuntime=true", "maxUnavailable=10%", "podAnnotations.team=nodes", "resources.limits.memory=256Mi",
			`nodeSelector.kubernetes\.io/hostname=`+kubenode.NodeName)
		f.awaitRollout()
		require.Equal(t, underShim, f.run("job", "sandbox", "await go exit 42"))
		require.Equal(t, lastRelease, f.server().Version)
	})

	f.step("upgrade", func(t *testing.T, f fleet) {
		f.reuse(olderRelease, "--reuse-values")
		assert.Equal(t, olderRelease, f.server().Version)
		assert.True(t, f.labelled())
		assert.Equal(t, underStock, f.parentOf(f.ownPod(".metadata.name")))
		assert.Equal(t, underShim, f.run("service", "", "pause"))
		f.awaitMetric(f.ownPod(".status.podIP"), `sandbox_shim_tasks{status="running"} 4`)
		f.Must(f.Trigger("go"))
		assert.Equal(t, 42, f.AwaitPhase("job", "Failed").Status.ContainerStatuses[0].State.Terminated.ExitCode)
		assert.Contains(t, f.sandboxctl("exits", "--pod", "default/job"), " 42 ")
		assert.Equal(t, 1, f.Marks("job"))
	})

	f.step("metrics on the node's address, as before", func(_ *testing.T, f fleet) {
		f.reuse(olderRelease, "--reuse-values", "--set", "hostNetwork=true")
		f.awaitMetric(kubenode.NodeName, `sandbox_shim_source_up{source="server"} 1`)
	})

	f.step("removal", func(t *testing.T, f fleet) {
		f.kubectl("delete", "pods", "job", "service")
		f.reuse(olderRelease, "--reuse-values", "--set", "state=removed")
		assert.False(t, f.labelled())
		assert.NoFileExists(t, f.dropIn())
		assert.Equal(t, config, f.Output("cat", f.ConfigPath()))
		f.uninstall()
	})
}

// containerd 1.7 has only the handlers that its file names, and on a node with GPUs that may not be runc.
func TestChartOnANodeWithoutRunc(t *testing.T) {
	t.Parallel()
	f := newFleet(t, "containerd-1.7", "nvidia", lastRelease, olderRelease)
	f.Must(os.Symlink(filepath.Join(harness.ToolsDir(), underStock+"-1.7"), filepath.Join(f.BinDir(), underStock)))

	f.step("the last release's pod cannot start", func(_ *testing.T, f fleet) {
		f.upgrade(lastRelease, "defaultRuntime=true")
		f.Eventually("the kubelet says why", func() bool { return strings.Contains(f.kubectl("get", "events"), `no runtime for "runc"`) })
	})

	f.step("an upgrade installs", func(t *testing.T, f fleet) {
		f.reuse(olderRelease, "--reset-then-reuse-values")
		assert.True(t, f.labelled())
		assert.Equal(t, underShim, f.run("service", "", "pause"))
	})

	f.step("removal, by a pod that begins under the shim", func(t *testing.T, f fleet) {
		f.kubectl("delete", "pod", "service")
		f.reuse(olderRelease, "--reset-then-reuse-values", "--set", "state=removed")
		assert.False(t, f.labelled())
		assert.NoFileExists(t, filepath.Join(f.BinDir(), version.ShimBinary))
		assert.Equal(t, underStock+"-1.7", f.run("replacement", "", "pause"))
		f.uninstall()
	})
}
