//go:build compat

package compat

import (
	"errors"
	"fmt"
	"os"
	"strings"

	"github.com/sandboxshim/sandboxshim/integration/internal/harness"
)

// restartMonitor makes containerd apply restart policies promptly.
const restartMonitor = "[plugins.\"io.containerd.internal.v1.restart\"]\ninterval = \"200ms\""

var ctrClient = frontend{
	name: "ctr",
	cannot: func(r row) bool {
		// A log takes the place of all three streams. A policy needs a log for the next run, and a task that ctr does not delete.
		return !r.has(noLog) && r.hasAny(terminal, withStdin) || !r.has(noRestart) && r.hasAny(noLog, attached)
	},
	options: harness.Options{Config: restartMonitor, Env: []string{"CONTAINERD_SUPPRESS_DEPRECATION_WARNINGS=true"}},
	boot: func(s *site) driver {
		s.Up()
		s.Must(s.ImportImage(s.Ctx, s.Namespace))
		return ctrDriver{s, map[string]string{}}
	},
	hasNoDaemon: true,
}

type ctrDriver struct {
	*site
	// deleted has the last state of each container whose task has been deleted.
	deleted map[string]string
}

func (d ctrDriver) ctr(tty bool, args ...string) *command {
	return d.launch(d.Command(d.Ctx, tool(d.T, "ctr"), args...), tty)
}

func (d ctrDriver) logURI(l *life) string {
	if l.row.has(fileLog) {
		return "file://" + l.logPath()
	}
	return l.loggerURI()
}

func (d ctrDriver) start(l *life) (*command, error) {
	args := []string{"run", "--runtime", d.runtime, "--fifo-dir", d.FIFODir(), "--mount", "type=bind,dst=/shared,options=bind,src=" + d.SharedDir()}
	args = append(args, l.row.flags(map[choice]string{
		terminal:    "--tty",
		detached:    "--detach",
		readOnly:    "--mount type=bind,dst=/v,options=rbind:rro,src=" + d.volume(),
		topReadOnly: "--mount type=bind,dst=/v,options=rbind:ro,src=" + d.volume(),
	})...)
	if !l.row.has(noLog) {
		args = append(args, "--log-uri", d.logURI(l))
	}
	run := d.ctr(l.row.has(terminal), append(append(args, harness.Image, l.name, "/workload"), l.workloadArgs()...)...)
	if l.row.has(attached) {
		return run, nil
	}
	if err := run.succeeds(); err != nil || l.row.has(noRestart) {
		return nil, err
	}
	policy := "always"
	if l.row.has(restartOnce) {
		policy = "on-failure:1"
	}
	return nil, d.setRestartLabels(l, "status=running", "policy="+policy, "loguri="+d.logURI(l))
}

// setRestartLabels instructs containerd's restart monitor.
func (d ctrDriver) setRestartLabels(l *life, labels ...string) error {
	args := []string{"containers", "label", l.name}
	for _, label := range labels {
		args = append(args, "containerd.io/restart."+label)
	}
	return d.ctr(false, args...).succeeds()
}

func (d ctrDriver) id(l *life) (string, error) { return l.name, nil }

func (d ctrDriver) attach(l *life) *command {
	return d.ctr(l.row.has(terminal), "tasks", "attach", l.name)
}

func (d ctrDriver) exec(l *life, tty bool, args ...string) *command {
	flags := []string{"tasks", "exec", "--exec-id", "exec", "--fifo-dir", d.FIFODir(), fmt.Sprint("--tty=", tty), l.name}
	return d.ctr(tty, append(flags, args...)...)
}

func (d ctrDriver) pause(l *life) error  { return d.ctr(false, "tasks", "pause", l.name).succeeds() }
func (d ctrDriver) resume(l *life) error { return d.ctr(false, "tasks", "resume", l.name).succeeds() }

func (d ctrDriver) stop(l *life) *command {
	if l.row.has(restartAlways) {
		d.Must(d.setRestartLabels(l, "explicitly-stopped=true"))
	}
	// ctr cannot give a container a stop signal, so the user names it here.
	return d.ctr(false, append(append([]string{"tasks", "kill"}, l.row.flags(map[choice]string{stopSignal: "--signal USR1"})...), l.name)...)
}

func (d ctrDriver) kill(l *life) *command {
	return d.ctr(false, "tasks", "kill", "--signal", "KILL", l.name)
}

// state deletes a task that has stopped, since ctr has no other way to show its exit code.
func (d ctrDriver) state(l *life) (string, error) {
	if state, ok := d.deleted[l.name]; ok {
		return state, nil
	}
	list, err := d.ctr(false, "tasks", "list").result()
	for line := range strings.Lines(list) {
		fields := strings.Fields(line) // ID, pid, status
		if fields[0] != l.name {
			continue
		}
		if fields[2] != "STOPPED" {
			return strings.ToLower(fields[2]), nil
		}
		deletion := d.ctr(false, "tasks", "delete", l.name)
		if err := deletion.succeeds(); err != nil {
			return "", err
		}
		d.deleted[l.name] = "exited 0"
		if match := quotedCode.FindStringSubmatch(deletion.stderr.String()); match != nil {
			d.deleted[l.name] = "exited " + match[1]
		}
		return d.deleted[l.name], nil
	}
	return noTask, err
}

func (d ctrDriver) log(l *life) (output, error) {
	if !l.row.has(fileLog) {
		return l.loggerOutput()
	}
	both, err := os.ReadFile(l.logPath())
	return unmix(string(both)), err
}

func (d ctrDriver) remove(l *life, force bool) (err error) {
	if force {
		err = d.setRestartLabels(l, "explicitly-stopped=true")
		_, _ = d.ctr(false, "tasks", "delete", "--force", l.name).wait() // there may be no task
	}
	return errors.Join(err, d.ctr(false, "containers", "delete", l.name).succeeds())
}

func (d ctrDriver) awaitContainerd() {}
