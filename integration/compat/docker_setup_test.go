//go:build compat

package compat

import (
	"archive/tar"
	"bytes"
	"encoding/json"
	"errors"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sandboxshim/sandboxshim/integration/internal/harness"
)

// What doctor says.
const (
	dockerGetsOurShim   = `(?m)^ok +docker +a new container gets this shim`
	dockerGetsStockShim = `(?m)^warn +docker +a new container gets the stock shim`
)

// examplesOf returns the code blocks of one language in a page of the manual.
func examplesOf(t *testing.T, page, language string) (blocks []string) {
	t.Helper()
	content, err := os.ReadFile("../../docs/" + page)
	require.NoError(t, err)
	for _, match := range regexp.MustCompile("(?s)```"+language+"\n(.*?)```").FindAllStringSubmatch(string(content), -1) {
		blocks = append(blocks, match[1])
	}
	return blocks
}

// A dockerHost has the shim installed as by a package, outside /usr/local/bin. Its Docker has run a container under the stock shim.
type dockerHost struct{ *harness.Docker }

func newDockerHost(t *testing.T, dockerd string) dockerHost {
	t.Helper()
	path := []string{"/usr/local/bin", harness.ToolsDir(), "/usr/sbin", "/usr/bin", "/sbin", "/bin"}
	f := harness.New(t, harness.Options{Namespace: "moby", Lenient: true, Path: path})
	f.Must(f.Mount("tmpfs", "/usr/local/bin", "tmpfs", 0, ""))
	f.Must(harness.InstallScript(`exec env -u CONTAINERD_NAMESPACE "$@"`, filepath.Join(f.BinDir(), "sudo")))
	f.Must(harness.InstallScript(`printf %s "$*" >$0.new; mv $0.new $0.asked; while [ -e $0.asked ]; do sleep 0.05; done`, filepath.Join(f.BinDir(), "systemctl")))
	h := dockerHost{harness.NewDocker(f, dockerd, map[string]any{"default-runtime": "runc"})}
	require.False(t, h.getsOurShim())
	require.Regexp(t, dockerGetsStockShim, h.doctor())
	return h
}

func (h dockerHost) doctor() string {
	report, _ := h.Command(h.Ctx, "sandboxctl", "doctor").CombinedOutput() // The callers look for faults.
	return string(report)
}

func (h dockerHost) getsOurShim() bool {
	h.T.Helper()
	id := h.Docker.Docker("run", "--detach", "--network", "none", harness.Image, "exit", "3")
	assert.Equal(h.T, "3", h.Docker.Docker("wait", id))
	runs, _ := h.Records(id) // There may be no ledger yet.
	return len(runs) > 0
}

func (h dockerHost) configure(addition string) {
	h.T.Helper()
	var config map[string]any
	content, err := os.ReadFile(h.DockerdConfig())
	h.Must(err)
	h.Must(json.Unmarshal(content, &config))
	h.Must(json.Unmarshal([]byte(addition), &config))
	h.Must(os.Rename(writeJSON(h.Fixture, "edited", config), h.DockerdConfig()))
}

// shell runs commands, and does what they ask of systemctl.
func (h dockerHost) shell(commands string) string {
	h.T.Helper()
	var output harness.Buffer
	cmd, ended := h.Command(h.Ctx, "sh", "-ec", commands), make(chan error, 1)
	cmd.Stdout, cmd.Stderr = &output, &output
	h.Must(cmd.Start())
	go func() { ended <- cmd.Wait() }()
	asked := filepath.Join(h.BinDir(), "systemctl.asked")
	h.Must(harness.Until(h.Ctx, func() error {
		if request, err := os.ReadFile(asked); err == nil {
			h.systemctl(string(request))
			h.Must(os.Remove(asked))
		}
		if len(ended) == 0 {
			return errors.New("the commands have not ended")
		}
		return nil
	}))
	require.NoError(h.T, <-ended, output.String())
	return output.String()
}

func (h dockerHost) systemctl(request string) {
	h.T.Helper()
	switch request {
	case "stop containerd":
		h.Down(syscall.SIGTERM)
	case "start containerd":
		h.Up()
	case "restart containerd":
		h.Restart(syscall.SIGTERM)
		h.Eventually("dockerd has reconnected", func() bool {
			return h.Docker.Docker("info", "--format", "{{.ContainerdCommit.ID}}") != "N/A"
		})
	case "reload docker":
		reloads := func() int {
			logged, _ := os.ReadFile(h.DockerdLog())
			return strings.Count(string(logged), "Reloaded configuration")
		}
		before := reloads()
		h.Must(h.Signal(dockerdPid(h.Docker), syscall.SIGHUP))
		h.Eventually("dockerd has reloaded", func() bool { return reloads() > before })
	default:
		h.T.Fatalf("the test cannot do systemctl %s", request)
	}
}

func (h dockerHost) importBusybox() {
	h.T.Helper()
	path, err := exec.LookPath("busybox")
	require.NoError(h.T, err, `run "make compat-packages"`)
	program, err := os.ReadFile(path)
	h.Must(err)
	var archive bytes.Buffer
	files := tar.NewWriter(&archive)
	for _, name := range []string{"bin/sh", "bin/sleep"} {
		h.Must(files.WriteHeader(&tar.Header{Name: name, Mode: 0o755, Size: int64(len(program))}))
		_, err = files.Write(program)
		h.Must(err)
	}
	h.Must(files.Close())
	cmd := h.DockerCommand("import", "-", "busybox")
	cmd.Stdin = &archive
	_, err = cmd.Output()
	h.Must(err)
}

func withEachDockerHost(t *testing.T, test func(t *testing.T, h dockerHost)) {
	t.Helper()
	t.Parallel()
	for _, dockerd := range []string{harness.Docker26, harness.Docker29} {
		t.Run(dockerd, func(t *testing.T) {
			t.Parallel()
			test(t, newDockerHost(t, dockerd))
		})
	}
}

func TestDockerPageWorksAsPrinted(t *testing.T) {
	commands := examplesOf(t, "docker.md", "sh")
	require.Len(t, commands, 2, "each example needs a test")
	withEachDockerHost(t, func(t *testing.T, h dockerHost) {
		h.configure(examplesOf(t, "docker.md", "json")[0])
		assert.Regexp(t, dockerGetsStockShim+".*has not read.*\n +remedy: .*reload", h.doctor())
		assert.Regexp(t, dockerGetsOurShim, h.shell(commands[0]))
		h.importBusybox()
		assert.Regexp(t, `(?ms)^42$.* demo .* 42 `, h.shell(commands[1]))

		h.configure(`{"default-runtime": "runc"}`)
		assert.Regexp(t, dockerGetsStockShim, h.shell(commands[0]))
		assert.False(t, h.getsOurShim())
	})
}

func TestDockerUnderTheLinkAsPrinted(t *testing.T) {
	commands := examplesOf(t, "containerd.md", "sh")
	require.Len(t, commands, 2, "each example needs a test")
	// firstLineAlone is a user who leaves out the restart.
	firstLineAlone := func(h dockerHost, block string) (rest string) {
		first, rest, _ := strings.Cut(block, "\n")
		h.shell(first)
		return rest
	}
	withEachDockerHost(t, func(t *testing.T, h dockerHost) {
		h.shell("ln -s containerd-shim-sandbox-v2 /usr/local/bin/containerd-shim-runc-v2")
		assert.Regexp(t, `(?m)^warn +shim .*leads to no program`, h.doctor())
		h.shell("rm /usr/local/bin/containerd-shim-runc-v2")

		rest := firstLineAlone(h, commands[0])
		assert.False(t, h.getsOurShim())
		assert.Regexp(t, `(?ms)^warn +shim +a new task [^\n]* gets the stock shim[^\n]*\n +remedy: restart containerd.*`+dockerGetsStockShim, h.doctor())
		assert.Regexp(t, dockerGetsOurShim, h.shell(rest))
		assert.True(t, h.getsOurShim())

		rest = firstLineAlone(h, commands[1])
		assert.Regexp(t, `(?m)^FAULT +shim +no new task .*\n +remedy: restart containerd`, h.doctor())
		h.shell(rest)
		assert.False(t, h.getsOurShim())
		assert.Regexp(t, dockerGetsStockShim, h.doctor())
	})
}

// containerd 1.7 cannot be asked which shim it would start.
func TestDoctorJudgesTheLinkByItsAgeUnderAnOldContainerd(t *testing.T) {
	t.Parallel()
	f := harness.New(t, harness.Options{Containerd: tool(t, v17)})
	linkAsStockShim(f)
	assert.Regexp(t, `(?m)^warn +shim .* is newer than containerd`, f.Output("sandboxctl", "doctor"))
	f.Restart(syscall.SIGTERM)
	assert.Regexp(t, `(?m)^ok +shim +a new task of io.containerd.runc.v2 gets this shim`, f.Output("sandboxctl", "doctor"))
}

func TestDockersOwnContainerdAfterAReboot(t *testing.T) {
	unit, err := os.ReadFile("../../packaging/systemd/sandbox-recover-docker.service")
	require.NoError(t, err)
	execStart := strings.Fields(regexp.MustCompile(`(?m)^ExecStart=(.*)`).FindStringSubmatch(string(unit))[1])
	withEachDocker(t, func(t *testing.T, f *harness.Fixture, dockerd string) {
		f.Down(syscall.SIGTERM)
		f.Environ = slices.DeleteFunc(f.Environ, func(v string) bool { return strings.HasPrefix(v, "CONTAINERD_") })
		hideMachine := func() {
			f.Must(f.Mount("tmpfs", "/opt", "tmpfs", 0, "")) // containerd makes a directory there.
			f.Must(f.Mount("tmpfs", "/var/lib", "tmpfs", 0, ""))
		}
		hideMachine()
		d := harness.NewDocker(f, dockerd, map[string]any{"containerd": ""})
		d.Docker(d.RunArgs("succeeds", "-d --restart=on-failure", "mark succeeds await go exit 0")...)
		d.Docker(d.RunArgs("fails", "-d", "await go exit 42")...)
		assert.Regexp(t, `(?ms)^warn +recover [^\n]*did not run.*`+dockerGetsOurShim, f.Output("sandboxctl", "doctor"))
		d.StopDockerd(syscall.SIGKILL)
		f.Must(f.Trigger("go"))
		f.Eventually("the ledger has the exits", func() bool {
			return strings.Count(f.Output("sandboxctl", "--root", f.Dir+"/docker/containerd/daemon", "exits", "--all-namespaces", "--json"), "\n") == 2
		})
		f.Must(f.Reboot())
		hideMachine()

		assert.Contains(t, f.Output(execStart[0], append(execStart[1:], "--config", d.DockerdConfig(), "--timeout", harness.Patience().String())...), "put back: 2")
		d.StartDockerd()
		assert.Equal(t, "0\n42", d.Docker("wait", "succeeds", "fails"))
		assert.Equal(t, 1, f.Marks("succeeds"))
		assert.Regexp(t, `(?m)^ok +recover `, f.Output("sandboxctl", "doctor"))
		f.Eventually("the server leaves Docker's directory", func() bool { return len(f.Servers()) == 0 })
	})
}
