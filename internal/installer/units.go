package installer

import (
	"context"
	"errors"
	"fmt"
	"log"
	"os"
	"path/filepath"
	"regexp"
	"slices"
)

const (
	systemUnitDir = "/etc/systemd/system"
	recoverUnit   = "sandbox-recover.service"

	// A unit of its own could run before the one that writes the configuration at a boot.
	restoreDropIn = `# Puts the shim's handler back if another tool has rewritten containerd's configuration.
[Service]
ExecStartPre=%q --root %q restore-handler
`
)

// units returns the files of systemd's that must change, for the shim to be installed or not.
func (n *node) units(installed bool) ([]file, error) {
	if n.containerd.Unit == "" {
		if installed && n.Recover {
			log.Print("containerd is not a service of systemd: see to it that 'sandboxctl recover' runs before it starts")
		}
		return nil, nil
	}
	shipped := filepath.Join(n.Release, "lib/systemd/system")
	service, serviceErr := os.ReadFile(filepath.Join(shipped, recoverUnit))
	order, orderErr := os.ReadFile(filepath.Join(shipped, "containerd.service.d/sandbox-recover.conf"))
	if err := errors.Join(serviceErr, orderErr); err != nil {
		return nil, err
	}
	unit := func(name, content string) file {
		return file{path: filepath.Join(n.unitDir, name), content: content, mode: 0o644}
	}
	sandboxctl := filepath.Join(n.BinDir, "sandboxctl")
	recovery := []file{
		unit(recoverUnit, string(service)),
		unit(recoverUnit+".d/10-installer.conf", fmt.Sprintf(
			"[Unit]\nRequiresMountsFor=%[3]q\n\n[Service]\nExecStart=\nExecStart=%[1]q --address %[2]q --root %[3]q recover\n", sandboxctl, n.Address, n.root)),
		unit(n.containerd.Unit+".d/sandbox-recover.conf", string(order)),
	}
	if !installed || !n.Recover {
		recovery = without(recovery)
	}
	// With the dash, containerd starts even if the command fails.
	restoration := []file{unit(n.containerd.Unit+".d/sandbox-handler.conf", fmt.Sprintf(restoreDropIn, "-"+sandboxctl, n.root))}
	// Where no unit can be written, doctor and an alert report a lost handler.
	if !installed || n.hasTemplate() || isReadOnly(n.unitDir) {
		restoration = without(restoration)
	}
	return slices.DeleteFunc(append(recovery, restoration...), func(f file) bool {
		// The operator has masked a unit that leads to /dev/null.
		old, _ := os.ReadFile(f.path)
		return sameFile(f.path, os.DevNull) || directives(string(old)) == directives(f.content)
	}), nil
}

var commentOrBlank = regexp.MustCompile(`(?m)^\s*([#;].*)?\n`)

// directives returns what systemd reads of a unit.
func directives(unit string) string { return commentOrBlank.ReplaceAllString(unit, "") }

// setUnits has systemd reload only for a change of meaning. A reload can take their GPUs from running containers.
func setUnits(ctx context.Context, units []file) error {
	undo, err := apply(units)
	if len(undo) == 0 {
		return err
	}
	log.Print("running systemctl daemon-reload")
	if _, err := run(ctx, "systemctl", "daemon-reload"); err != nil {
		_, undoErr := apply(undo) // Otherwise the next run would see no reason to reload.
		return errors.Join(err, undoErr)
	}
	return nil
}
