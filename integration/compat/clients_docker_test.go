//go:build compat

package compat

import (
	"bufio"
	"crypto/rand"
	"fmt"
	"net"
	"os"
	"regexp"
	"slices"
	"strings"
	"time"

	"github.com/containerd/containerd/api/events"

	"github.com/sandboxshim/sandboxshim/integration/internal/harness"
)

var (
	docker26Client = dockerClient("docker26", harness.Docker26)
	docker29Client = dockerClient("docker29", harness.Docker29)
)

func dockerClient(name, program string) frontend {
	return frontend{
		name: name,
		// dockerd reads the FIFOs itself, whatever the driver, and never has the shim start a logging binary.
		cannot:  func(r row) bool { return r.hasAny(noLog, binaryLog) },
		options: harness.Options{Namespace: "moby"},
		boot: func(s *site) driver {
			s.Up()
			daemon := harness.NewDocker(s.Fixture, program, nil)
			return &dockerDriver{dockerCLI{s, daemon.DockerCommand}, daemon, map[string]*slowSyslog{}}
		},
	}
}

// dockerCLI has the commands that Docker and nerdctl have in common.
type dockerCLI struct {
	*site
	prepare func(args ...string) *harness.Cmd
}

func (d dockerCLI) call(args ...string) *command { return d.launch(d.prepare(args...), false) }

func (d dockerCLI) startWith(l *life, runtime string, flags ...string) (*command, error) {
	run := d.launch(d.prepare(slices.Concat(
		[]string{"run", "--name", l.name, "--runtime", runtime, "--network", "none", "--pull", "never", "--volume", d.SharedDir() + ":/shared"},
		l.row.flags(map[choice]string{
			terminal:      "--tty",
			withStdin:     "--interactive",
			detached:      "--detach",
			restartOnce:   "--restart on-failure:1",
			restartAlways: "--restart always",
			stopSignal:    "--stop-signal SIGUSR1",
			readOnly:      "--volume " + d.volume() + ":/v:ro",
			topReadOnly:   "--mount type=bind,dst=/v,readonly,bind-recursive=writable,src=" + d.volume(),
		}),
		flags, []string{harness.Image}, l.workloadArgs(),
	)...), l.row.has(terminal, attached))
	if l.row.has(attached) {
		return run, nil
	}
	return nil, run.succeeds()
}

func (d dockerCLI) inspect(l *life, format string) (string, error) {
	out, err := d.call("container", "inspect", "--format", format, l.name).result()
	return strings.TrimSpace(out), err
}

func (d dockerCLI) id(l *life) (string, error) { return d.inspect(l, "{{.ID}}") }

func (d dockerCLI) exec(l *life, tty bool, args ...string) *command {
	return d.launch(d.prepare(append([]string{"exec", "--interactive", fmt.Sprint("--tty=", tty), l.name}, args...)...), tty)
}

func (d dockerCLI) pause(l *life) error   { return d.call("pause", l.name).succeeds() }
func (d dockerCLI) resume(l *life) error  { return d.call("unpause", l.name).succeeds() }
func (d dockerCLI) stop(l *life) *command { return d.call("stop", "-t", "600", l.name) }
func (d dockerCLI) kill(l *life) *command { return d.call("kill", l.name) }

func (d dockerCLI) state(l *life) (string, error) {
	state, err := d.inspect(l, `{{.State.Status}}{{if eq .State.Status "exited"}} {{.State.ExitCode}}{{end}}`)
	if state == "created" || state == "" {
		state = noTask
	}
	return state, err
}

func (d dockerCLI) log(l *life) (output, error) {
	logs := d.call("logs", l.name)
	err := logs.succeeds()
	return logs.output(), err
}

func (d dockerCLI) remove(l *life, force bool) error {
	return d.call("rm", fmt.Sprint("--force=", force), l.name).succeeds()
}

type dockerDriver struct {
	dockerCLI
	daemon  *harness.Docker
	syslogs map[string]*slowSyslog
}

func (d *dockerDriver) start(l *life) (*command, error) {
	if l.row.has(fileLog) {
		return d.startWith(l, d.runtime)
	}
	d.syslogs[l.name] = d.serveSlowly(l.logPath())
	return d.startWith(l, d.runtime, "--log-driver", "syslog", "--log-opt", "syslog-address=unix://"+l.logPath(), "--log-opt", "cache-disabled=true")
}

func (d *dockerDriver) attach(l *life) *command {
	return d.launch(d.prepare("attach", l.name), l.row.has(terminal))
}

func (d *dockerDriver) log(l *life) (output, error) {
	if server := d.syslogs[l.name]; server != nil {
		return output{server.stdout.String(), server.stderr.String()}, nil
	}
	return d.dockerCLI.log(l)
}

// awaitContainerd waits until dockerd has subscribed to events again, since no stock container can exit
// properly before then. It shows that by complaining of an event about a container that it does not have.
func (d *dockerDriver) awaitContainerd() {
	stranger := rand.Text()
	d.Eventually("dockerd gets containerd's events", func() bool {
		d.Must(d.Client.EventService().Publish(d.Ctx, "/tasks/resumed", &events.TaskResumed{ContainerID: stranger}))
		log, err := os.ReadFile(d.daemon.DockerdLog())
		d.Must(err)
		return strings.Contains(string(log), stranger)
	})
}

// A slowSyslog takes its time over the messages of one container.
type slowSyslog struct{ stdout, stderr harness.Buffer }

// syslogMessage matches a priority, a header and the text. Docker gives stderr the priority daemon.err, which is 27.
var syslogMessage = regexp.MustCompile(`^<(\d+)>.*?\]: (.*)`)

func (d *dockerDriver) serveSlowly(path string) *slowSyslog {
	listener, err := net.Listen("unix", path)
	d.Must(err)
	d.T.Cleanup(func() { _ = listener.Close() })
	server := &slowSyslog{}
	go func() {
		// dockerd connects once for each run. Reading one connection at a time keeps the runs in order.
		for conn, err := listener.Accept(); err == nil; conn, err = listener.Accept() {
			server.read(conn)
		}
	}()
	return server
}

func (s *slowSyslog) read(conn net.Conn) {
	defer conn.Close()
	for n, lines := 1, bufio.NewScanner(conn); lines.Scan(); n++ {
		if match := syslogMessage.FindStringSubmatch(lines.Text()); match == nil {
			fmt.Fprintf(&s.stderr, "malformed: %s\n", lines.Text())
		} else if match[1] == "27" {
			fmt.Fprintln(&s.stderr, match[2])
		} else {
			fmt.Fprintln(&s.stdout, match[2])
		}
		if n%250 == 0 {
			time.Sleep(10 * time.Millisecond)
		}
	}
}
