package main

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"

	containerd "github.com/containerd/containerd/v2/client"
	"github.com/containerd/containerd/v2/defaults"

	"github.com/sandboxshim/sandboxshim/internal/node/discovery"
)

// daemonView is what containerd sees, which is seldom what the operator's shell does.
type daemonView struct {
	// Only Env and ConfigPath are set if the process could not be looked at.
	discovery.Process
	// borrowed says that Env is our own, because containerd's could not be read.
	borrowed bool
	// untrusted says that another user runs containerd, and that nothing was learned from it.
	untrusted bool
	version   string
	root      string
	// served are the handlers that CRI runs with, and handlers are those that use the shim.
	served   discovery.Handlers
	handlers []discovery.Handler
}

func (c *checkup) checkContainerd(ctx context.Context, socket string) daemonView {
	const subject = "containerd"
	d := daemonView{Process: discovery.Process{Env: os.Environ()}, borrowed: true}
	if socket == defaults.DefaultAddress {
		d.root, d.ConfigPath = defaults.DefaultRootDir, discovery.DefaultConfig
	}
	ctx, cancel := context.WithTimeout(ctx, discovery.AnswerTimeout)
	defer cancel()
	running, err := discovery.Connect(ctx, socket)
	if errors.Is(err, fs.ErrPermission) {
		c.fault(subject, err, "run sandboxctl as the user that containerd runs as")
		return d
	} else if err != nil {
		c.fault(subject, err, "start containerd, or give its socket with --address")
		return d
	}
	defer running.Close()
	// The checks run the programs on containerd's PATH, in its environment, and quote its files.
	if !discovery.Trusted(running.UID) {
		c.fault(subject, fmt.Sprintf("%s belongs to user %d, whose programs and files are not checked with the rights of user %d", socket, running.UID, os.Geteuid()),
			"run sandboxctl as the user that containerd runs as")
		return daemonView{untrusted: true}
	}
	release, err := running.Version(ctx)
	switch {
	case err != nil:
		c.fault(subject, fmt.Errorf("%s does not answer: %w", socket, err), "look in containerd's log, and restart it")
		return d
	case discovery.OlderThan(release.Version, 1, 7):
		c.fault(subject, "version "+release.Version+" is too old", "upgrade containerd to 1.7 or later")
	default:
		c.ok(subject, "%s at %s", release.Version, socket)
	}
	d.version = release.Version
	if d.root, err = running.Root(ctx); err != nil {
		c.warning(subject, err, "give its root directory with --root, and to package reattach in Options.Root")
	}
	if err := d.inspect(running); err != nil {
		c.warning(subject, fmt.Errorf("going by this shell's environment, not containerd's: %w", err),
			"run sandboxctl as containerd's user, in its pid namespace")
	}
	d.addManagedPath(ctx, running.Client)
	c.checkPlugins(ctx, running.Client)
	c.checkServedHandlers(ctx, running, &d)
	return d
}

func (d *daemonView) inspect(running discovery.Containerd) error {
	process, err := running.Process(d.root)
	if err != nil {
		return err
	}
	d.Process, d.borrowed = process, false
	// The containerd of k3s overwrites its environment as it starts, and has runc beside it.
	if d.Env.Erased() && d.Env.Get("PATH") == "" {
		d.Env, d.borrowed = append(d.Env, "PATH="+os.Getenv("PATH")+":"+filepath.Dir(d.Executable)), true
	}
	return nil
}

func (c *checkup) checkPlugins(ctx context.Context, client *containerd.Client) {
	response, err := client.IntrospectionService().Plugins(ctx, "type==io.containerd.runtime.v2,id==task")
	const remedy = "take it out of disabled_plugins, and look in containerd's log for why it did not load"
	switch {
	case err != nil:
		c.warning("containerd", fmt.Errorf("cannot list its plugins: %w", err), "look in containerd's log")
	case len(response.Plugins) == 0:
		c.fault("containerd", "plugin io.containerd.runtime.v2.task is not loaded", remedy)
	case response.Plugins[0].InitErr != nil:
		c.fault("containerd", "plugin io.containerd.runtime.v2.task failed: "+response.Plugins[0].InitErr.Message, remedy)
	}
}

// addManagedPath does what containerd's opt plugin does to its PATH, which /proc does not show.
func (d *daemonView) addManagedPath(ctx context.Context, client *containerd.Client) {
	response, _ := client.IntrospectionService().Plugins(ctx, "type==io.containerd.internal.v1,id==opt")
	for _, plugin := range response.GetPlugins() {
		if dir := plugin.Exports["path"]; dir != "" && plugin.InitErr == nil {
			path := "PATH=" + filepath.Join(dir, "bin") + ":" + d.Env.Get("PATH")
			d.Env = append(slices.DeleteFunc(d.Env, func(entry string) bool { return strings.HasPrefix(entry, "PATH=") }), path)
		}
	}
}
