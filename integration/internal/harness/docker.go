package harness

import (
	"bytes"
	"context"
	"encoding/json"
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"time"

	"github.com/containerd/containerd/v2/core/mount"

	"github.com/sandboxshim/sandboxshim/internal/testnode"
)

// The Docker daemons' names in ToolsDir.
const (
	Docker26 = "dockerd-26"
	Docker29 = "dockerd-29"
)

// The daemon's files in the node's own /run.
const (
	dockerHost     = "unix:///run/docker.sock"
	dockerExecRoot = "/run/docker"
)

// Docker is a dockerd in a node, which uses the node's containerd and has no networks.
type Docker struct {
	*Fixture
	program string
	daemon  *daemon
}

// A daemon is one run of dockerd.
type daemon struct {
	process *os.Process
	exited  chan struct{}
}

// DockerState is the part of "docker inspect" that tells how a container is.
type DockerState struct {
	Status        string
	Pid, ExitCode int
	OOMKilled     bool
	FinishedAt    time.Time
}

// NewDocker starts one of the daemons above and gives it the test image. config is
// laid over a daemon.json that has live-restore on, and Runtime as the default.
// When the test ends, the containers are removed and the daemon is stopped.
func NewDocker(f *Fixture, name string, config map[string]any) *Docker {
	f.T.Helper()
	d := &Docker{Fixture: f, program: filepath.Join(ToolsDir(), name)}
	if _, err := os.Stat(d.program); err != nil {
		f.T.Fatalf(`%v: run "make compat-binaries"`, err)
	}
	settings := map[string]any{
		"hosts": []string{dockerHost}, "pidfile": "/run/docker.pid", "exec-root": dockerExecRoot,
		"data-root": filepath.Join(f.Dir, "docker"), "containerd": f.Address(),
		"default-runtime": Runtime(), "live-restore": true, "exec-opts": []string{"native.cgroupdriver=cgroupfs"},
		"bridge": "none", "iptables": false, "ip6tables": false, "ip-forward": false, "userland-proxy": false,
	}
	maps.Copy(settings, config)
	content, err := json.Marshal(settings)
	f.Must(err)
	f.Must(os.WriteFile(d.DockerdConfig(), content, 0o644))
	f.T.Cleanup(d.cleanUp)
	d.StartDockerd()

	archive, err := ImageArchive()
	f.Must(err)
	load := d.DockerCommand("load")
	load.Stdin = bytes.NewReader(archive)
	_, err = load.Output()
	f.Must(err)
	return d
}

// DockerdConfig is its daemon.json.
func (d *Docker) DockerdConfig() string { return filepath.Join(d.Dir, "daemon.json") }

// DockerdLog is the file that every run of dockerd logs to.
func (d *Docker) DockerdLog() string { return filepath.Join(d.Dir, "dockerd.log") }

// StartDockerd returns once dockerd has restored its containers and serves. It also works after Reboot.
func (d *Docker) StartDockerd() {
	d.T.Helper()
	log, err := os.OpenFile(d.DockerdLog(), os.O_WRONLY|os.O_APPEND|os.O_CREATE, 0o644)
	d.Must(err)
	defer log.Close()
	cmd := d.Command(context.Background(), d.program, "--config-file", d.DockerdConfig())
	cmd.Stdout, cmd.Stderr = log, log
	cmd.SysProcAttr = &syscall.SysProcAttr{Setsid: true}
	d.Must(cmd.Start())

	ctx, cancel := context.WithCancel(d.Ctx)
	defer cancel()
	started := &daemon{process: cmd.Process, exited: make(chan struct{})}
	d.daemon = started
	go func() {
		_ = cmd.Wait()
		cancel()
		close(started.exited)
	}()
	d.Must(Until(ctx, func() error {
		// The socket comes early, and a request on it waits for the daemon to be ready.
		if _, err := os.Stat(d.HostPath(strings.TrimPrefix(dockerHost, "unix://"))); err != nil {
			return err
		}
		_, err := d.DockerCommand("version").Output()
		return err
	}))
}

// StopDockerd sends dockerd the signal, and waits until it is gone.
func (d *Docker) StopDockerd(signal syscall.Signal) {
	d.T.Helper()
	d.Must(d.daemon.process.Signal(signal))
	d.Eventually("dockerd ends", func() bool { return !d.dockerdRunning() })
}

func (d *Docker) dockerdRunning() bool {
	select {
	case <-d.daemon.exited:
		return false
	default:
		return true
	}
}

// DockerCommand prepares a run of Docker's client.
func (d *Docker) DockerCommand(args ...string) *Cmd {
	return d.Command(d.Ctx, filepath.Join(ToolsDir(), "docker"), append([]string{"--host", dockerHost}, args...)...)
}

// Docker runs the client, which must succeed, and returns its stdout without the space around it.
func (d *Docker) Docker(args ...string) string {
	d.T.Helper()
	out, err := d.DockerCommand(args...).Output()
	d.Must(err)
	return strings.TrimSpace(string(out))
}

// RunArgs are those of "docker run" for a workload. Flags and steps are separated by spaces.
func (d *Docker) RunArgs(name, flags, steps string) []string {
	return strings.Fields(fmt.Sprintf("run --name %s --network none --pull never -v %s:/shared %s %s %s", name, d.SharedDir(), flags, Image, steps))
}

// Inspect returns what Docker believes of a container.
func (d *Docker) Inspect(name string) (state DockerState) {
	d.T.Helper()
	d.Must(json.Unmarshal([]byte(d.Docker("container", "inspect", "--format", "{{json .State}}", name)), &state))
	return state
}

// cleanUp takes away all that is Docker's, so that what the node then finds is a leak.
func (d *Docker) cleanUp() {
	defer func() {
		if d.T.Failed() {
			d.T.Logf("--- %s\n%s", d.DockerdLog(), testnode.Tail(d.DockerdLog()))
		}
	}()
	if d.T.Failed() {
		return
	}
	d.Fixture = d.For(d.T) // a long test may have used up its time
	if !d.ContainerdRunning() {
		d.Up()
	}
	if !d.dockerdRunning() {
		d.StartDockerd()
	}
	if containers := strings.Fields(d.Docker("ps", "--all", "--quiet")); len(containers) > 0 {
		d.Docker(append([]string{"rm", "--force"}, containers...)...)
	}
	d.StopDockerd(syscall.SIGTERM)
	d.Must(d.Do(func() error {
		// dockerd leaves its data directory mounted, and the host's network namespace once a container has used that.
		for _, path := range []string{filepath.Join(d.Dir, "docker"), dockerExecRoot + "/netns/default"} {
			if err := mount.UnmountAll(path, 0); err != nil {
				return err
			}
		}
		return os.RemoveAll(dockerExecRoot)
	}))
}
