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

func TestInstallerFindsTheDefaultInAnySpelling(t *testing.T) {
	t.Parallel()
	const table, line = `[plugins."io.containerd.grpc.v1.cri".containerd]` + "\n", `default_runtime_name = "nvidia"` + "\n"
	for name, c := range map[string]struct {
		daemon, config string
		gpu            bool
	}{
		"quoted":                 {v17, strings.Replace(gpuOnly, line, `"default_runtime_name"='nvidia' # GPUs`+"\n", 1), true},
		"in capitals":            {current, strings.Replace(gpuOnly, line, "DEFAULT_RUNTIME_NAME = 'nvidia'\n", 1), true},
		"dotted":                 {v20, strings.Replace(gpuOnly, table, "containerd.", 1), true},
		"beside a dotted key":    {v17, "version = 2\n" + criOf2 + "containerd.snapshotter = 'overlayfs'\n", false},
		"after an unread table":  {current, "version = 3\n" + criOf3 + "[plugins.unread.containerd]\n" + line + runcOf3, false},
		"with CRLF and comments": {v20, strings.ReplaceAll(strings.Replace(gpuOnly, line, "# "+line+"\t"+line, 1), "\n", " # note\r\n"), true},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			n := newBareNode(t, c.daemon, false, map[string]string{"config.toml": c.config})
			original := n.files()
			n.mustInstaller("install", "--default")
			assert.Equal(t, c.gpu, n.getsGPU(""))
			assert.NotRegexp(t, "writing|removing|restarting", n.mustInstaller("install", "--default"))
			n.mustInstaller("remove")
			assert.Equal(t, original, n.files())
		})
	}
}

// containerd 2 would not return from a restart, with our edit or without it.
func TestInstallerRefusesAByteOrderMarkThatContainerdWould(t *testing.T) {
	t.Parallel()
	n := newBareNode(t, v20, false, map[string]string{"config.toml": aks})
	n.write("config.toml", "\ufeff"+n.files()["config.toml"])
	out, err := n.installer("install", "--dry-run")
	assert.Error(t, err)
	assert.Contains(t, out, "faulty as it stands")
}

// The members of a group may edit the files of MicroK8s.
func TestInstallerLeavesAFileItsOwnerAndItsLink(t *testing.T) {
	t.Parallel()
	n := newBareNode(t, current, false, map[string]string{"config.toml": aks})
	n.Output("sh", "-ec", `cd "$0"; mv config.toml real; ln -s real config.toml; chown 7:8 real; chmod 660 real`, n.configDir)
	n.mustInstaller("install")
	assert.Contains(t, n.files()["real"], version.ShimBinary)
	assert.Equal(t, "7:8 660\nreal\n", n.Output("sh", "-ec", `cd "$0"; stat -c '%u:%g %a' real; readlink config.toml`, n.configDir))
}

func TestInstallerOnReadOnlyFileSystems(t *testing.T) {
	t.Parallel()
	n := newBareNode(t, current, false, map[string]string{"config.toml": "version = 3\nimports = ['../writable/*.toml']\n" + criOf3})
	importing, opt := n.files()["config.toml"], filepath.Join(n.Dir, "opt/containerd/bin")
	readOnly := func(dir string) (undo func()) {
		n.Output("mount", "--bind", "--read-only", dir, dir)
		return func() { n.Output("umount", "--lazy", dir) }
	}
	refused := func(want string, flags ...string) {
		for _, dryRun := range []string{"--dry-run=true", "--dry-run=false"} {
			out, err := n.installer(append([]string{"install", dryRun}, flags...)...)
			assert.Error(t, err)
			assert.Regexp(t, want, out)
			assert.NotContains(t, out, "writing")
		}
	}
	defer readOnly(n.BinDir())()
	refused("read-only file system: give another --bin-dir")

	n.write("config.toml", strings.Replace(importing, "imports", "# imports", 1))
	undo := readOnly(n.configDir)
	refused("config.toml is on a read-only file system: have containerd", "--bin-dir", opt)
	undo()

	n.write("config.toml", importing)
	defer readOnly(n.configDir)()
	n.mustInstaller("install", "--bin-dir", opt)
	assert.Equal(t, version.RuntimeName, n.shimFor("sandbox"))
	n.mustInstaller("remove", "--bin-dir", opt)
}

// The chart's pod tries this first on a node that is ready.
func TestInstallerOutOfTurnOnlyRepairs(t *testing.T) {
	t.Parallel()
	n := newBareNode(t, current, false, map[string]string{"config.toml": "version = 3\n" + criOf3})
	original := n.files()["config.toml"]
	waits := func(flags ...string) {
		out, err := n.installer(append([]string{"install", "--out-of-turn"}, flags...)...)
		assert.Error(t, err)
		assert.Contains(t, out, "the node needs a turn")
		assert.NotRegexp(t, "writing|restarting", out)
	}
	waits()
	n.mustInstaller("install")
	n.mustInstaller("install", "--out-of-turn")
	waits("--default")
	waits("--settings", "ledger_max_runs = 5")
	n.Must(os.Remove(filepath.Join(n.BinDir(), "sandboxctl")))
	waits()

	n.write("config.toml", original)
	n.Down(syscall.SIGTERM)
	n.up()
	waits("--default")
	n.Must(harness.InstallScript("exit 0", filepath.Join(n.BinDir(), "sandboxctl")))
	waits()
	n.Must(os.Remove(filepath.Join(n.BinDir(), "sandboxctl")))

	// After a repair that has failed, the handler is still known to be lost.
	n.Must(n.WrapRuntime(`[ "$verb" != create ] || exit 1`))
	out, err := n.installer("install", "--out-of-turn")
	assert.Error(t, err)
	assert.Contains(t, out, "it runs with the old one again")
	assert.Contains(t, n.Output("sandboxctl", "metrics"), "\nsandbox_shim_handler_missing 1")

	n.Must(n.WrapRuntime(""))
	n.mustInstaller("install", "--out-of-turn")
	assert.Equal(t, version.RuntimeName, n.shimFor("sandbox"))
}

// On a new GPU node, NVIDIA's toolkit starts beside the installer.
func TestInstallerKeepsAnEditThatIsMadeWhileItRuns(t *testing.T) {
	t.Parallel()
	n := newBareNode(t, current, false, map[string]string{"config.toml": "version = 3\n" + criOf3})
	config := filepath.Join(n.configDir, "config.toml")
	// doctor runs the OCI runtime after the configuration has been planned.
	n.Must(n.WrapRuntime(`grep -q 'another tool' ` + config + ` || echo '# another tool' >>` + config))
	out, err := n.installer("install")
	assert.Error(t, err)
	assert.Contains(t, out, "config.toml has been edited meanwhile")
	n.mustInstaller("install")
	assert.Contains(t, n.files()["config.toml"], "# another tool")
}

// An operator who moves to containerd 2 has it print the file anew, with all imports merged in and no comments.
func TestInstallerAfterContainerdHasMigratedTheFile(t *testing.T) {
	t.Parallel()
	for _, daemon := range []string{v17, v20, current} {
		t.Run(daemon, func(t *testing.T) {
			t.Parallel()
			n := newBareNode(t, daemon, false, map[string]string{"config.toml": kubespray})
			n.mustInstaller("install", "--default")
			n.write("config.toml", n.Output(tool(t, daemon), "--config", filepath.Join(n.configDir, "config.toml"), "config", "dump"))
			n.Down(syscall.SIGTERM)
			n.up()

			n.mustInstaller("install", "--default")
			assert.True(t, n.getsGPU(""))
			assert.EqualValues(t, 1, n.restarter.Count.Load())
			n.mustInstaller("remove")
			n.requireNoTrace()
			assert.Equal(t, "runc", n.served("{{.defaultRuntimeName}}"))
		})
	}
}

func TestDoctorJudgesOurOwnTypeByContainerdsVersion(t *testing.T) {
	t.Parallel()
	for daemon, faulty := range map[string]bool{v17: false, v20: true, current: false} {
		t.Run(daemon, func(t *testing.T) {
			t.Parallel()
			n := newBareNode(t, daemon, false, map[string]string{"config.toml": "version = 2\n" + criOf2 + runcOf2 +
				`[plugins."io.containerd.grpc.v1.cri".containerd.runtimes.sandbox]` + "\nruntime_type = '" + version.RuntimeName + "'\n"})
			n.Output("sh", "-c", `cd "$0" && cp containerd-shim-sandbox-* sandboxctl "$1"`, harness.ShimDir(), n.BinDir())
			require.Equal(t, version.RuntimeName, n.shimFor("sandbox"))
			assert.Regexp(t, map[bool]string{true: "FAULT +config .*recursive read-only mount", false: `ok +config +CRI handler "sandbox"`}[faulty], n.doctor())
		})
	}
}
