//go:build compat

package compat

import (
	"fmt"
	"os"
	"path/filepath"

	"github.com/sandboxshim/sandboxshim/integration/internal/harness"
	"github.com/sandboxshim/sandboxshim/internal/build/version"
)

var nerdctlClient = frontend{
	name: "nerdctl",
	// A detached container has a logger in place of FIFOs, so nothing could write to its input.
	cannot:  func(r row) bool { return r.has(noLog) || r.has(detached, withStdin) },
	options: harness.Options{Env: []string{"NERDCTL_TOML=/run/nerdctl.toml"}, Config: restartMonitor},
	boot: func(s *site) driver {
		s.Up()
		s.Must(s.ImportImage(s.Ctx, s.Namespace))
		s.Must(os.WriteFile(s.HostPath("/run/nerdctl.toml"), fmt.Appendf(nil,
			"data_root = %q\ncni_netconfpath = '/run/net.d'\ncgroup_manager = 'cgroupfs'\n", filepath.Join(s.Dir, "nerdctl")), 0o644))
		return nerdctlDriver{dockerCLI{s, func(args ...string) *harness.Cmd { return s.Command(s.Ctx, tool(s.T, "nerdctl"), args...) }}}
	},
	hasNoDaemon:        true,
	stopsReadingAtExit: true,
}

// A nerdctlDriver's file log is nerdctl's default, which nerdctl itself writes as a logging binary.
type nerdctlDriver struct{ dockerCLI }

func (d nerdctlDriver) start(l *life) (*command, error) {
	runtime := d.runtime
	// Under our first name, nerdctl hides from the shim that a submount is to stay writable, and read-only wins.
	if runtime == version.RuntimeName && l.row.has(topReadOnly) {
		runtime = version.RuncRuntimeName
	}
	if l.row.has(fileLog) {
		return d.startWith(l, runtime)
	}
	return d.startWith(l, runtime, "--log-driver", l.loggerURI())
}

func (d nerdctlDriver) attach(l *life) *command {
	return d.launch(d.prepare("attach", l.name), l.row.has(terminal))
}

func (d nerdctlDriver) log(l *life) (output, error) {
	if l.row.has(fileLog) {
		return d.dockerCLI.log(l)
	}
	return l.loggerOutput()
}

func (d nerdctlDriver) awaitContainerd() {}
