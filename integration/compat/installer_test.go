//go:build compat

package compat

import (
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync/atomic"
	"syscall"
	"testing"
	"text/template"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sandboxshim/sandboxshim/integration/internal/harness"
	"github.com/sandboxshim/sandboxshim/internal/build/version"
)

// The parts of the configurations. PLACES stands for the node's directories and socket, and BINDIR for that of its programs.
const (
	withImports = "imports = ['conf.d/*.toml']\n"
	criOf2      = `PLACES
[plugins."io.containerd.grpc.v1.cri"] # the operator's comment
  sandbox_image = "` + harness.Image + `"
  restrict_oom_score_adj = true
  disable_apparmor = true
  cni.conf_dir = "/run/net.d"
`
	criOf3 = `PLACES
[plugins.'io.containerd.cri.v1.images'.pinned_images]
  sandbox = "` + harness.Image + `"
[plugins.'io.containerd.cri.v1.runtime'] # the operator's comment
  restrict_oom_score_adj = true
  disable_apparmor = true
  cni.conf_dir = "/run/net.d"
`
	runcOf2 = `[plugins."io.containerd.grpc.v1.cri".containerd]
  discard_unpacked_layers = false
[plugins."io.containerd.grpc.v1.cri".containerd.runtimes.runc]
  runtime_type = "io.containerd.runc.v2"
`
	runcOf3 = `[plugins.'io.containerd.cri.v1.runtime'.containerd]
  default_runtime_name = 'runc'
[plugins.'io.containerd.cri.v1.runtime'.containerd.runtimes.runc]
  runtime_type = 'io.containerd.runc.v2'
  pod_annotations = ['example.com/*']
  options.NoNewKeyring = true
`
	dropIn = "conf.d/containerd-shim-sandbox.toml"
)

// A bareNode has the stock shim only, and its configuration in a directory of its own.
type bareNode struct {
	criNode
	configDir string
	restarter *harness.Restarter
	// beforeStart runs in each restart that the installer asks for, while containerd is down.
	beforeStart *atomic.Pointer[func()]
	flags       []string
}

// newBareNode takes the files of the configuration. Under k3s, config.toml is the base of the template.
func newBareNode(t *testing.T, daemon string, k3s bool, files map[string]string) bareNode {
	t.Helper()
	n := bareNode{criNode: criNode{Fixture: harness.New(t, harness.Options{NoContainerd: true, PrivateShim: true, Namespace: "k8s.io"})}}
	n.Output("sh", "-c", `cd "$0" && rm containerd-shim-sandbox-* sandboxctl`, n.BinDir())
	n.configDir, n.beforeStart = filepath.Join(n.Dir, "etc"), new(atomic.Pointer[func()])
	root := n.Root()
	if k3s {
		n.configDir, root = filepath.Join(n.Dir, "k3s/agent/etc/containerd"), filepath.Join(n.Dir, "k3s/agent/containerd")
		n.Output("sh", "-c", `mkdir -p "$0" "${1%/*}" && ln -s "$0" "$1"`, n.Root(), root)
	}
	disabled := "'io.containerd.internal.v1.opt', 'io.containerd.nri.v1.nri'"
	if !strings.Contains(files["config.toml"], "version = ") {
		disabled += ", 'opt', 'nri'"
	}
	places := fmt.Sprintf("root = %q\nstate = %q\ndisabled_plugins = [%s]\n[grpc]\naddress = %q", root, harness.StateDir, disabled, n.Address())
	if strings.Contains(strings.ToLower(files["config.toml"]), "systemdcgroup = true") {
		n.pretendSystemd()
	}
	n.Must(harness.InstallScript(fmt.Sprintf(`echo "$@" >>%s/gpu.log; exec %s/runc "$@"`, n.Dir, n.BinDir()), n.gpuRuntime()))
	n.Must(os.MkdirAll(filepath.Join(n.configDir, "conf.d"), 0o755))
	for name, content := range files {
		n.write(name, strings.NewReplacer("PLACES", places, "BINDIR", n.BinDir()).Replace(content))
	}
	base := n.files()["config.toml"]
	n.restarter = n.NewRestarter(func() bool {
		if step := n.beforeStart.Load(); step != nil {
			(*step)()
		}
		return !k3s || assert.NoError(t, renderAsK3s(n.configDir, base))
	})
	n.flags = []string{"--bin-dir", n.BinDir(), "--restart-command", n.restarter.Command, fmt.Sprint("--rancher=", k3s)}

	wrapper := filepath.Join(n.Dir, "containerd")
	n.Must(harness.InstallScript(fmt.Sprintf(`exec bash -c 'exec -a "$0" %s -c %s/config.toml' "$0"`, tool(t, daemon), n.configDir), wrapper))
	n.SetContainerd(wrapper)
	n.up()
	n.Must(n.ImportImage(n.Ctx, n.Namespace))
	n.until("inspecti", harness.Image)
	return n
}

// pretendSystemd lets a handler have SystemdCgroup, as nearly all real ones do. runc is not told, but leaves a mark.
func (n bareNode) pretendSystemd() {
	n.Must(os.MkdirAll(n.HostPath("/run/systemd/system"), 0o755))
	n.Must(n.WrapRuntime(`for word; do shift; if [ "$word" = --systemd-cgroup ]; then : >"$shared/systemd"; else set -- "$@" "$word"; fi; done`))
}

// gpuRuntime stands in for nvidia-container-runtime, which also wraps runc.
func (n bareNode) gpuRuntime() string { return filepath.Join(n.BinDir(), "nvidia-container-runtime") }

// getsGPU reports whether a new pod of the handler gets this shim and the GPU runtime.
func (n bareNode) getsGPU(handler string) bool {
	n.T.Helper()
	defer n.crictl("rmp", "--all", "--force")
	p := n.runPod("pod", handler)
	assert.Equal(n.T, version.RuntimeName, n.shimOf(p, "container"))
	calls, _ := os.ReadFile(filepath.Join(n.Dir, "gpu.log"))
	return strings.Contains(string(calls), p.id)
}

// served evaluates a template on the handlers that CRI runs with.
func (n bareNode) served(template string) string {
	n.T.Helper()
	return n.crictl("info", "--output", "go-template", "--template", "{{with .config.containerd}}"+template+"{{end}}")
}

// renderAsK3s writes config.toml as k3s and RKE2 do at each start.
func renderAsK3s(dir, base string) error {
	text := []byte(base)
	for _, name := range []string{"config.toml.tmpl", "config-v3.toml.tmpl"} {
		if own, err := os.ReadFile(filepath.Join(dir, name)); err == nil {
			text = own
		}
	}
	main, err := template.Must(template.New("base").Parse(base)).New("main").Parse(string(text))
	if err != nil {
		return err
	}
	var config strings.Builder
	if err := main.Execute(&config, nil); err != nil {
		return err
	}
	return os.WriteFile(filepath.Join(dir, "config.toml"), []byte(config.String()), 0o600)
}

func (n bareNode) write(name, content string) {
	n.T.Helper()
	n.Must(os.WriteFile(filepath.Join(n.configDir, name), []byte(content), 0o600))
}

func (n bareNode) files() map[string]string {
	n.T.Helper()
	files := map[string]string{}
	n.Must(fs.WalkDir(os.DirFS(n.configDir), ".", func(name string, entry fs.DirEntry, err error) error {
		if err != nil || entry.IsDir() {
			return err
		}
		content, err := os.ReadFile(filepath.Join(n.configDir, name))
		files[name] = string(content)
		return err
	}))
	return files
}

func (n bareNode) installer(args ...string) (string, error) {
	out, err := n.Command(n.Ctx, filepath.Join(harness.ShimDir(), "sandbox-installer"), append(n.flags, args...)...).CombinedOutput()
	return string(out), err
}

func (n bareNode) mustInstaller(args ...string) string {
	n.T.Helper()
	out, err := n.installer(args...)
	require.NoError(n.T, err, out)
	return out
}

// shimFor returns the runtime that a new pod of the handler gets.
func (n bareNode) shimFor(handler string) string {
	n.T.Helper()
	defer n.crictl("rmp", "--all", "--force")
	return n.shimOf(n.runPod("pod", handler), "container")
}

func TestInstallerChangesAndRestoresTheConfiguration(t *testing.T) {
	t.Parallel()
	for name, c := range map[string]struct {
		daemon, config, changed string
		k3s                     bool
	}{
		"2.4 with imports":        {daemon: current, config: "version = 3\n" + withImports + criOf3 + runcOf3, changed: dropIn},
		"2.4 without imports":     {daemon: current, config: "version = 3\n" + criOf3 + runcOf3, changed: "config.toml"},
		"2.4 importing itself":    {daemon: current, config: "version = 3\nimports = ['config.toml']\n" + criOf3 + runcOf3, changed: "config.toml"},
		"2.0 with version 2":      {daemon: v20, config: "version = 2\n" + withImports + criOf2, changed: dropIn},
		"1.7 with imports":        {daemon: v17, config: "version = 2\n" + withImports + criOf2 + runcOf2, changed: "config.toml"},
		"1.7 with no handler":     {daemon: v17, config: "version = 2\n" + criOf2, changed: "config.toml"},
		"like k3s with imports":   {daemon: v20, config: "version = 3\n" + withImports + criOf3, changed: dropIn, k3s: true},
		"like k3s with templates": {daemon: v20, config: "version = 3\n" + criOf3, changed: "config-v3.toml.tmpl", k3s: true},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			n := newBareNode(t, c.daemon, c.k3s, map[string]string{"config.toml": c.config})
			original := n.files()

			n.mustInstaller("install")
			installed := n.files()
			assert.Contains(t, installed[c.changed], version.ShimBinary)
			assert.Equal(t, c.changed == dropIn, installed["config.toml"] == original["config.toml"])
			_, handler, _ := strings.Cut(installed[c.changed], `runtimes."sandbox"`)
			assert.Equal(t, strings.Contains(c.config, "pod_annotations"), strings.Contains(handler, "example.com/*"), "it takes after the default handler")
			assert.Equal(t, strings.Contains(c.config, "NoNewKeyring"), strings.Contains(handler, "NoNewKeyring = true"))
			assert.Equal(t, version.RuntimeName, n.shimFor("sandbox"))
			// The tools have no stock shim that an older containerd can start.
			assert.Equal(t, "runc "+harness.StockRuntime, n.served("{{.defaultRuntimeName}} {{.runtimes.runc.runtimeType}}"))
			assert.NotRegexp(t, "writing|removing|restarting|handed", n.mustInstaller("install"))

			n.mustInstaller("install", "--default")
			assert.Equal(t, version.RuntimeName, n.shimFor(""))
			assert.EqualValues(t, 2, n.restarter.Count.Load())

			n.mustInstaller("remove")
			assert.Equal(t, original, n.files())
			assert.NoFileExists(t, filepath.Join(n.BinDir(), version.ShimBinary))
			assert.NotRegexp(t, "writing|removing|restarting", n.mustInstaller("remove"))
		})
	}
}

func TestInstallerExtendsTheTemplateThatK3sUses(t *testing.T) {
	t.Parallel()
	config := "version = 3\n" + criOf3
	n := newBareNode(t, current, true, map[string]string{"config.toml": config, "config.toml.tmpl": config})
	n.mustInstaller("install")
	assert.Contains(t, n.files()["config.toml.tmpl"], version.ShimBinary)
	assert.NotContains(t, n.files(), "config-v3.toml.tmpl", "it would hide the operator's")
}

func TestInstallerRefusesWithoutChangingAnything(t *testing.T) {
	t.Parallel()
	plain := "version = 2\n" + withImports + criOf2 + runcOf2
	n := newBareNode(t, v17, false, map[string]string{"config.toml": plain})
	running := n.files()["config.toml"]
	for want, c := range map[string]struct {
		main, imported string
		flags          []string
	}{
		"faulty as it stands: .*config.toml": {main: running + "[unclosed\n"},
		"faulty as it stands: .*dump":        {imported: "oom_score = 'high'\n"},
		"faulty as it stands: .*missing":     {main: strings.Replace(running, "conf.d/*", "missing", 1)},
		"is not this shim's":                 {main: running + `[plugins."io.containerd.grpc.v1.cri".containerd.runtimes.sandbox]` + "\nruntime_type = 'io.containerd.runsc.v1'\n"},
		"such as an inline table": {main: strings.Replace(running, runcOf2, `[plugins."io.containerd.grpc.v1.cri".containerd]`+
			"\nruntimes = {runc = {runtime_type = 'io.containerd.runc.v2'}, sandbox = {runtime_type = '"+version.RuntimeName+"'}}\n", 1)},
		`default handler "gone" is not`:    {main: strings.Replace(running, "discard_unpacked_layers = false", "default_runtime_name = 'gone'", 1)},
		"does not use the runc shim":       {main: strings.Replace(running, harness.StockRuntime, "io.containerd.kata.v2", 1), flags: []string{"--default"}},
		"none.toml: no such file":          {flags: []string{"--config-template", n.Dir + "/none.toml"}},
		"give a restart command":           {flags: []string{"--restart-command="}},
		"does not fit the preset":          {flags: []string{"--rancher"}},
		"check the preset and the address": {flags: []string{"--address", n.Dir + "/none.sock"}},
	} {
		if c.main == "" {
			c.main = running
		}
		n.write("config.toml", c.main)
		n.write("conf.d/other.toml", c.imported)
		before := n.files()
		out, err := n.installer(append([]string{"install"}, c.flags...)...)
		assert.Error(t, err)
		assert.Regexp(t, want, out)
		assert.Equal(t, before, n.files())
		assert.NoFileExists(t, filepath.Join(n.BinDir(), version.KeeperBinary))
	}
	assert.Zero(t, n.restarter.Count.Load())
}

func TestInstallerFinishesWhatWasBegun(t *testing.T) {
	t.Parallel()
	n := newBareNode(t, current, false, map[string]string{"config.toml": "version = 3\n" + criOf3})
	original := n.files()

	// A run is killed after it has written the configuration. The next one cannot restart containerd either.
	_, err := n.installer("install", "--restart-command", "kill -KILL $PPID")
	require.Error(t, err)
	require.NotEqual(t, original, n.files())
	out, err := n.installer("install", "--restart-command", "false")
	require.Error(t, err, out)
	assert.Equal(t, original, n.files(), "the way back leads to what containerd ran with")

	// The kubelet's SIGTERM does not stop a restart halfway.
	n.mustInstaller("install", "--restart-command", "kill -TERM $PPID; "+n.restarter.Command)
	assert.Equal(t, version.RuntimeName, n.shimFor("sandbox"))

	// To the installer, a handler whose lines the operator has taken out is one that it need only write again.
	installed := n.files()
	n.write("config.toml", original["config.toml"])
	n.mustInstaller("install")
	assert.Equal(t, installed, n.files())
	assert.EqualValues(t, 1, n.restarter.Count.Load())
}

func TestInstallerSparesATaskThatStartsDuringTheRemoval(t *testing.T) {
	t.Parallel()
	n := newBareNode(t, current, false, map[string]string{"config.toml": "version = 3\n" + criOf3})
	n.mustInstaller("install")
	installed := n.files()
	_, err := n.NewContainer(n.Ctx, harness.Container{ID: "late", Steps: "pause"})
	n.Must(err)

	out, err := n.installer("remove", "--restart-command", tool(t, "ctr")+" tasks start --detach --null-io late; "+n.restarter.Command)
	assert.Error(t, err)
	assert.Contains(t, out, "the tasks that remain: container k8s.io/late")
	assert.Equal(t, installed, n.files())
	assert.Equal(t, version.RuntimeName, n.shimFor("sandbox"))
}

func TestInstallerKeepsTheProgramsIfTheNewOnesAreBroken(t *testing.T) {
	t.Parallel()
	n := newBareNode(t, current, false, map[string]string{"config.toml": "version = 3\n" + criOf3})
	n.mustInstaller("install")
	n.runPod("running", "sandbox")
	broken := filepath.Join(n.Dir, "broken/bin")
	n.Output("sh", "-ec", `mkdir -p "$1"; cd "$0"; cp sandbox-installer sandboxctl containerd-shim-sandbox-keeper "$1"`, harness.ShimDir(), broken)
	for _, c := range []struct{ program, script, want string }{
		{version.ShimBinary, `[ "$1" = -version ]`, "goes on serving"},
		{version.KeeperBinary, "exit 1", "this release does not run on the node"},
	} {
		n.Must(harness.InstallScript(c.script, filepath.Join(broken, c.program)))
		_, err := n.Command(n.Ctx, filepath.Join(broken, "sandbox-installer"), append(n.flags, "install")...).Output()
		assert.ErrorContains(t, err, c.want)
	}
	assert.Equal(t, version.RuntimeName, n.shimFor("sandbox"))
}

// As the default, such a release would also keep the pod of helm rollback from starting.
func TestInstallerGoesBackFromAReleaseThatCannotRunAPod(t *testing.T) {
	t.Parallel()
	n := newBareNode(t, current, false, map[string]string{"config.toml": "version = 3\n" + criOf3})
	n.mustInstaller("install", "--default")
	n.runPod("running", "")
	broken := filepath.Join(n.Dir, "broken/bin")
	n.Output("sh", "-ec", `mkdir -p "$1"; cd "$0"; cp sandbox-installer sandboxctl containerd-shim-sandbox-keeper "$1"
		cp containerd-shim-sandbox-v2 "$1"/server; echo differs >>"$1"/server`, harness.ShimDir(), broken)
	n.Must(harness.InstallScript(`case "$*" in *" start") exit 1; esac; exec bash -c 'exec -a "$0" `+broken+`/server "$@"' "$0" "$@"`,
		filepath.Join(broken, version.ShimBinary)))

	out, err := n.Command(n.Ctx, filepath.Join(broken, "sandbox-installer"), append(n.flags, "install", "--default")...).CombinedOutput()
	assert.Error(t, err)
	assert.Contains(t, string(out), "a trial pod of the handler did not start")
	server, err := n.ServerPid(n.Ctx)
	require.NoError(t, err)
	n.Output("cmp", filepath.Join(harness.ShimDir(), version.ShimBinary), fmt.Sprintf("/proc/%d/exe", server))
	assert.Equal(t, version.RuntimeName, n.shimFor(""))
}

func TestInstallerPassesOverADamagedRecord(t *testing.T) {
	t.Parallel()
	n := newBareNode(t, current, false, map[string]string{"config.toml": "version = 3\n" + criOf3})
	n.mustInstaller("install")
	n.shimFor("sandbox")
	n.Output("find", filepath.Join(n.LedgerDir(), "runs"), "-type", "f", "-exec", "sed", "-i", "s/k8s/k9s/", "{}", "+")
	findings, _ := n.Command(n.Ctx, "sandboxctl", "doctor").CombinedOutput()
	require.Regexp(t, "FAULT +ledger", string(findings))
	n.mustInstaller("install")
}

func TestInstallerSparesTheTasksOfAnotherContainerd(t *testing.T) {
	t.Parallel()
	n := newBareNode(t, current, false, map[string]string{"config.toml": "version = 3\n" + criOf3})
	n.mustInstaller("install")
	other := filepath.Join(n.Dir, "other.sock")
	n.Output("sh", "-ec", `cd "$0"; mkdir rootfs; cp "$3" rootfs
		printf 'version = 3\ndisabled_plugins = ["io.containerd.grpc.v1.cri", "io.containerd.internal.v1.opt", "io.containerd.nri.v1.nri"]' >other.toml
		"$4" -c other.toml --address "$1" --root "$0/other" --state /run/other >other.log 2>&1 &
		echo $! >other.pid
		until [ -S "$1" ]; do sleep 0.1; done
		ctr --address "$1" run --detach --null-io --runtime "$2" --rootfs "$0/rootfs" job /workload pause`,
		n.Dir, other, version.RuntimeName, harness.Workload(), tool(t, current))
	defer n.Output("sh", "-ec", `ctr --address "$1" tasks delete --force job; kill $(cat "$0/other.pid")`, n.Dir, other)

	out, err := n.installer("remove")
	assert.Error(t, err)
	assert.Contains(t, out, "the containerd at "+other+" has tasks")
	assert.Equal(t, version.RuntimeName, n.shimFor("sandbox"))
}

// k3s links a library that zeroes a process's arguments and environment, and puts only its name back.
func TestInstallerCopesWithTheProcessOfK3s(t *testing.T) {
	t.Parallel()
	n := newBareNode(t, current, true, map[string]string{"config.toml": "version = 3\n" + criOf3})
	wipe := func() {
		processes := n.Processes()
		pid := processes[slices.IndexFunc(processes, func(p harness.Process) bool { return slices.Contains(p.Args, n.configDir+"/config.toml") })].Pid
		// The fields are arg_start and env_end.
		n.Output("sh", "-ec", `set -- $(cut -d ' ' -f 48,51 /proc/$0/stat) $(head -z -n 1 /proc/$0/cmdline | wc -c)
			dd if=/dev/zero of=/proc/$0/mem bs=1 seek=$(($1 + $3)) count=$(($2 - $1 - $3)) conv=notrunc`, fmt.Sprint(pid))
	}
	wipe()
	n.mustInstaller("install")
	wipe()
	assert.NotRegexp(t, "writing|removing|restarting", n.mustInstaller("install"))
	assert.Equal(t, version.RuntimeName, n.shimFor("sandbox"))
}

// The scripts of k3s and RKE2 kill each process whose command line matches, and its descendants.
func TestKillAllScriptsFindTheKeepers(t *testing.T) {
	t.Parallel()
	n := newBareNode(t, current, true, map[string]string{"config.toml": "version = 3\n" + criOf3})
	n.mustInstaller("install")
	p := n.runPod("running", "sandbox")
	keeper, err := n.KeeperPid(p.id)
	n.Must(err)
	for _, data := range []string{n.Dir + "/k3s", "k3s"} {
		assert.Regexp(t, fmt.Sprintf(`(?m)^ *%d `, keeper), n.Output("sh", "-c", `ps -e -ww -o pid= -o args= | grep -w "$0/data/[^/]*/bin/containerd-shim"`, data))
	}
	assert.NoDirExists(t, filepath.Join(n.Dir, "k3s/data"), "RKE2 prunes this directory")

	n.Restart(syscall.SIGTERM)
	n.until("rmp", "--all", "--force")
	n.mustInstaller("remove")
	assert.Empty(t, n.Output("find", filepath.Join(n.Dir, "libexec"), "-mindepth", "1"))
}
