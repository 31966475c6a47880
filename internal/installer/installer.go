// Package installer puts the shim on a Kubernetes node, and takes it off again.
// docs/helm.md describes what it changes.
//
// Each run compares the node with what is wanted, so a run
// that follows an interrupted one finishes the work, and any other changes nothing.
package installer

import (
	"context"
	"errors"
	"fmt"
	"log"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/sandboxshim/sandboxshim/internal/node/discovery"
)

// Options describe the node, and what is wanted on it.
type Options struct {
	// Release is the directory with the bin and lib of the version to install.
	Release string
	// Address is containerd's socket.
	Address string
	// BinDir is the directory for the programs.
	BinDir string
	// Rancher says that k3s or RKE2 runs containerd. They write its configuration anew at each start.
	Rancher bool
	// Template is the file from which something else, such as MicroK8s, writes it at each start.
	Template string
	// Default makes the handler the one for pods that name no RuntimeClass.
	Default bool
	// Recover has systemd run sandboxctl recover before containerd.
	Recover bool
	// Settings is the text of the settings file, or empty if the chart has none to give.
	Settings string
	// RestartCommand is a shell command. If it is empty, systemd restarts containerd's unit.
	RestartCommand string
	// RestartTimeout is how long containerd may take to return.
	RestartTimeout time.Duration
	// DryRun prints the change, and makes none.
	DryRun bool
	// OutOfTurn has Install fail with ErrNeedsTurn instead of changing the node. It may still put back a lost handler.
	OutOfTurn bool
}

var (
	// ErrRestartFailed means that containerd was restarted in vain. Another try costs another outage.
	ErrRestartFailed = errors.New("the new configuration has failed")
	// ErrUnhealthy means that sandboxctl doctor or a trial pod has found a fault, on a node where the shim has no tasks.
	ErrUnhealthy = errors.New("the node cannot run the shim")
	// ErrTasksRemain means that the shim is still needed. New pods no longer get it by default.
	ErrTasksRemain = errors.New("the shim stays")
	// ErrNeedsTurn means that there is something to change, and that nothing has been.
	ErrNeedsTurn = errors.New("the node needs a turn")
)

// Install installs or upgrades the programs, and adds the handler.
func Install(ctx context.Context, options Options) (err error) {
	n, err := inspect(ctx, options)
	if err != nil {
		return err
	}
	want := offered
	if n.Default {
		want = isDefault
	}
	// Everything is planned first, so that a node which cannot take the change is left untouched.
	if n.newSettings, err = n.planSettings(); err != nil {
		return err
	}
	config, err := n.planChange(ctx, want)
	if err != nil {
		return err
	}
	programs, programsErr := n.programs()
	units, unitsErr := n.units(true)
	if err := errors.Join(programsErr, unitsErr); err != nil {
		return err
	}
	if err := n.admit(programs, units, config); err != nil {
		return err
	}
	if n.DryRun {
		return preview(programs, n.newSettings, units, config)
	}

	var undo []file
	if n.OutOfTurn {
		// A repair that fails would remove the record by which the handler is known to be lost.
		record, err := readFile(discovery.InstallationPath(n.root))
		if err != nil {
			return err
		}
		undo = append(undo, record)
	}
	// Some faults of the programs and the settings show only in use.
	defer func() {
		if err != nil {
			err = errors.Join(err, n.goBack(ctx, undo))
		}
	}()
	oldPrograms, err := n.installPrograms(ctx, programs)
	if err != nil {
		return err
	}
	undo = append(undo, oldPrograms...)
	oldSettings, err := n.changeSettings(ctx, config)
	if err != nil {
		return err
	}
	undo = append(undo, oldSettings...)
	if err := setUnits(ctx, units); err != nil {
		return err
	}
	// No restart must be spent on a shim that cannot run a pod.
	if err := n.doctorBefore(ctx, config); err != nil {
		return n.unhealthy(ctx, err)
	}
	if err := n.change(ctx, config, n.prove); err != nil {
		return err
	}
	findings, err := n.sandboxctl(ctx, "doctor", "--no-records")
	if err != nil {
		return n.unhealthy(ctx, err)
	}
	log.Printf("sandboxctl doctor passes:\n%s", findings)
	if !config.needsRestart() {
		return n.unhealthy(ctx, n.prove(ctx))
	}
	return nil
}

// goBack puts files back, and the server too if they include its program.
func (n *node) goBack(ctx context.Context, undo []file) error {
	written, err := apply(undo)
	if err != nil || !slices.ContainsFunc(written, func(f file) bool { return f.mode == programMode }) {
		return err
	}
	return n.upgradeServer(ctx)
}

// Remove undoes Install, unless the shim is still in use. It leaves the ledger and the settings file.
func Remove(ctx context.Context, options Options) error {
	n, err := inspect(ctx, options)
	if err != nil {
		return err
	}
	served, servedErr := n.served(ctx)
	programs, programsErr := n.programs()
	units, unitsErr := n.units(false)
	if err := errors.Join(servedErr, programsErr, unitsErr, n.requireNoOtherContainerd()); err != nil {
		return err
	}
	if n.DryRun {
		config, err := n.planChange(ctx, absent)
		if err != nil {
			return err
		}
		return errors.Join(preview(without(programs), nil, units, config), n.requireUnused(ctx, roleIn(served)))
	}

	if n.reachesUnasked(served) {
		if err := n.configure(ctx, leaving); err != nil {
			return err
		}
	}
	if err := n.requireUnused(ctx, roleIn(served)); err != nil {
		return err
	}
	if err := n.configure(ctx, absent); err != nil {
		return err
	}
	// A pod may have started just before the restart.
	if err := n.requireUnused(ctx, roleIn(served)); err != nil {
		return errors.Join(err, n.configure(ctx, min(roleIn(served), leaving)))
	}
	if err := setUnits(ctx, units); err != nil {
		return err
	}
	if err := n.removePrograms(programs); err != nil {
		return err
	}
	log.Print("the shim is not on this node; its ledger stays")
	return nil
}

// reachesUnasked reports whether pods get the shim without naming its handler. Each of them that is replaced would come back to it.
func (n *node) reachesUnasked(served discovery.Handlers) bool {
	for name, handler := range served.Runtimes {
		if name != discovery.HandlerName && n.isInstalledShim(handler) {
			return true
		}
	}
	return roleIn(served) == isDefault
}

// RestoreHandler puts back the handler that Install added to the containerd with this root, as a copy
// of today's default handler. It is for the moment before containerd starts, and restarts nothing.
func RestoreHandler(ctx context.Context, root string) error {
	installed, err := discovery.ReadInstallation(root)
	if installed == nil || installed.Generated {
		return err
	}
	n := &node{
		Options: Options{BinDir: filepath.Dir(installed.Shim)}, root: root,
		containerd: discovery.Process{Executable: installed.Containerd, ConfigPath: installed.Config, Env: os.Environ()},
	}
	// As the default, a handler without its shim would keep every pod from starting.
	if _, err := os.Stat(installed.Shim); err != nil {
		return err
	}
	want := offered
	if installed.Default {
		want = isDefault
	}
	p, err := n.plan(ctx, want)
	if err == nil {
		_, err = p.write()
	}
	return err
}

// A node is the machine, with what is known of its containerd.
type node struct {
	Options
	containerd    discovery.Process
	root, unitDir string
	// newSettings is the coming change of the settings file, if there is one.
	newSettings []file
}

func (n *node) hasTemplate() bool { return n.Rancher || n.Template != "" }

func inspect(ctx context.Context, options Options) (*node, error) {
	if !filepath.IsAbs(options.BinDir) || !filepath.IsAbs(options.Address) {
		return nil, fmt.Errorf("the programs' directory %q and containerd's address %q must be absolute paths", options.BinDir, options.Address)
	}
	if options.Template != "" && !filepath.IsAbs(options.Template) {
		return nil, fmt.Errorf("the template %q must be an absolute path", options.Template)
	}
	n := &node{Options: options, unitDir: systemUnitDir}
	n.BinDir = filepath.Clean(n.BinDir)
	if err := n.findContainerd(ctx); err != nil {
		return nil, err
	}
	if n.Rancher != strings.HasSuffix(n.containerd.ConfigPath, discovery.RancherConfig) {
		return nil, fmt.Errorf("containerd reads %s, which does not fit the preset: only k3s and RKE2 keep it in %s", n.containerd.ConfigPath, discovery.RancherConfig[1:])
	}
	return n, nil
}
