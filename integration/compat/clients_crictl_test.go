//go:build compat

package compat

import (
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"strings"

	cri "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/sandboxshim/sandboxshim/integration/internal/harness"
)

var crictlClient = frontend{
	name: "crictl",
	cannot: func(r row) bool {
		// CRI has one kind of log and no pause, and restarts are the kubelet's work. Without input
		// there is no telling when crictl has attached, and so what output it should get.
		return !r.has(fileLog, noPause, noRestart) || r.has(attached, noStdin)
	},
	options: harness.Options{Namespace: "k8s.io", Env: []string{"CRI_CONFIG_FILE=" + os.DevNull}},
	boot: func(s *site) driver {
		d := crictlDriver{s, criNode{Fixture: s.Fixture}}
		s.Must(os.Symlink(tool(s.T, "crictl"), filepath.Join(s.BinDir(), "crictl")))
		d.node.configure(fmt.Sprintf(`version = 2
[plugins."io.containerd.grpc.v1.cri".containerd]
default_runtime_name = "undertest"
runtimes.undertest.runtime_type = %q
[timeouts]
"io.containerd.timeout.shim.load" = "%[2]v"
"io.containerd.timeout.shim.cleanup" = "%[2]v"
"io.containerd.timeout.shim.shutdown" = "%[2]v"
"io.containerd.timeout.task.state" = "%[2]v"
`, s.runtime, harness.Patience()))
		d.node.up()
		s.Must(s.ImportImage(s.Ctx, s.Namespace))
		d.node.until("inspecti", harness.Image)
		return d
	},
}

// A crictlDriver gives each container a pod of its own.
type crictlDriver struct {
	*site
	node criNode
}

func (d crictlDriver) crictl(args ...string) *command {
	return d.launch(d.node.command(args...), false)
}

func (d crictlDriver) start(l *life) (*command, error) {
	config := &cri.ContainerConfig{
		Metadata:  &cri.ContainerMetadata{Name: l.name},
		Image:     &cri.ImageSpec{Image: harness.Image},
		Args:      l.workloadArgs(),
		LogPath:   l.name + ".log",
		Mounts:    []*cri.Mount{{HostPath: d.SharedDir(), ContainerPath: "/shared"}},
		Tty:       l.row.has(terminal),
		Stdin:     l.row.has(withStdin),
		StdinOnce: l.inputCanEnd(),
		Linux: &cri.LinuxContainerConfig{SecurityContext: &cri.LinuxContainerSecurityContext{
			NamespaceOptions: &cri.NamespaceOption{Pid: cri.NamespaceMode_CONTAINER},
		}},
	}
	if l.row.has(stopSignal) {
		config.StopSignal = cri.Signal_SIGNAL_SIGUSR1
	}
	if !l.row.has(noVolume) {
		config.Mounts = append(config.Mounts, &cri.Mount{HostPath: d.volume(), ContainerPath: "/v", Readonly: true, RecursiveReadOnly: l.row.has(readOnly)})
	}
	p := d.node.runPod(l.name, "")
	id, err := d.crictl("create", "--no-pull", p.id, writeJSON(d.Fixture, "container-"+l.name, config), p.config).result()
	l.pod, l.id = p.id, strings.TrimSpace(id)
	if err == nil {
		err = d.crictl("start", l.id).succeeds()
	}
	if err != nil || l.row.has(detached) {
		return nil, err
	}
	return d.attach(l), nil
}

func (d crictlDriver) id(l *life) (string, error) { return l.id, nil }

func (d crictlDriver) attach(l *life) *command {
	tty := l.row.has(terminal)
	return d.launch(d.node.command("attach", "--stdin", fmt.Sprint("--tty=", tty), l.id), tty)
}

func (d crictlDriver) exec(l *life, tty bool, args ...string) *command {
	return d.launch(d.node.command(append([]string{"exec", "--interactive", fmt.Sprint("--tty=", tty), l.id}, args...)...), tty)
}

func (d crictlDriver) stop(l *life) *command { return d.crictl("stop", "--timeout", "600", l.id) }
func (d crictlDriver) kill(l *life) *command { return d.crictl("stop", "--timeout", "0", l.id) }

func (d crictlDriver) state(l *life) (string, error) {
	out, err := d.crictl("inspect", l.id).result()
	if err != nil {
		return "", err
	}
	var c criContainer
	err = json.Unmarshal([]byte(out), &c)
	state := strings.ToLower(strings.TrimPrefix(c.Status.State, "CONTAINER_"))
	if state == "exited" {
		state = fmt.Sprint("exited ", c.Status.ExitCode)
	}
	return state, err
}

func (d crictlDriver) log(l *life) (output, error) {
	logs := d.crictl("logs", l.id)
	err := logs.succeeds()
	return logs.output(), err
}

func (d crictlDriver) remove(l *life, force bool) error {
	if !force {
		if err := d.crictl("rm", l.id).succeeds(); err != nil {
			return err
		}
		if err := d.crictl("stopp", l.pod).succeeds(); err != nil {
			return err
		}
	}
	return d.crictl("rmp", fmt.Sprint("--force=", force), l.pod).succeeds()
}

func (d crictlDriver) awaitContainerd() { d.node.until("pods") }
