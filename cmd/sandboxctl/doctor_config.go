package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"slices"

	runtimeoptions "github.com/containerd/containerd/api/types/runtimeoptions/v1"
	"github.com/containerd/containerd/v2/plugins"
	"github.com/pelletier/go-toml/v2"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/anypb"

	"github.com/sandboxshim/sandboxshim/internal/node/discovery"
	"github.com/sandboxshim/sandboxshim/internal/settings"
)

const (
	useRuncType = `give the handler runtime_type = "` + plugins.RuntimeRuncV2 + `", the shim's path as runtime_path, and the default handler's options; ` +
		"then restart containerd. The Helm chart does that itself"
	putHandlerBack = "add the handler to whatever writes containerd's configuration; on a node of the Helm chart, deleting its pod puts the handler back for now"
)

// checkServedHandlers compares the handlers that CRI runs with to what the node should have. Without CRI it has nothing to say.
func (c *checkup) checkServedHandlers(ctx context.Context, running discovery.Containerd, d *daemonView) {
	installed, err := discovery.ReadInstallation(d.root)
	if err != nil && !errors.Is(err, fs.ErrPermission) {
		c.warning("config", err, "run the installer again, which rewrites the file")
	}
	d.served, _ = running.Handlers(ctx)
	if lost, _ := running.LostHandler(ctx, installed); lost != "" {
		c.fault("config", lost, putHandlerBack)
	}
}

// checkConfiguration returns the CRI handlers that use the shim.
func (c *checkup) checkConfiguration(d daemonView) []discovery.Handler {
	if d.ConfigPath == "" {
		return nil // containerd is down, which has been said.
	}
	files, err := discovery.ReadConfig(d.ConfigPath)
	ours := map[string]discovery.Handler{}
	for _, file := range files {
		for _, plugin := range slices.Sorted(maps.Keys(file.Plugins)) {
			runtimes := file.Plugins[plugin].Containerd.Runtimes
			for _, name := range slices.Sorted(maps.Keys(runtimes)) {
				if runtimes[name].IsOurs() {
					ours[name] = runtimes[name]
					c.checkHandler(d, file, plugin, name)
				}
			}
		}
	}
	if err != nil {
		c.fault("config", err, "correct the file before containerd next starts")
		return nil
	}
	for _, name := range slices.Sorted(maps.Keys(d.served.Runtimes)) {
		if _, kept := ours[name]; !kept && d.served.Runtimes[name].IsOurs() {
			ours[name] = d.served.Runtimes[name]
			c.fault("config", fmt.Sprintf("%s no longer has the handler %q that containerd runs with, so its pods may lose it at the next start", d.ConfigPath, name), putHandlerBack)
		}
	}
	if len(ours) == 0 {
		c.ok("config", "%s has no CRI handler for the shim; only Kubernetes needs one", d.ConfigPath)
	}
	c.checkOverriddenDefault(files)
	return slices.Collect(maps.Values(ours))
}

func (c *checkup) checkHandler(d daemonView, file discovery.ConfigFile, plugin, name string) {
	handler := file.Plugins[plugin].Containerd.Runtimes[name]
	what := fmt.Sprintf("CRI handler %q in %s", name, file.Path)
	switch {
	case plugin == discovery.OldCRIPlugin && file.Version >= 3 && !d.served.Runtimes[name].IsOurs():
		c.fault("config", fmt.Sprintf("%s is in a table that version %d does not read", what, file.Version),
			fmt.Sprintf("move it under plugins.%q", discovery.NewCRIPlugin))
	case handler.Path != "" && !isProgram(handler.Path):
		c.fault("config", fmt.Sprintf("%s has runtime_path %s, which is not a program", what, handler.Path),
			"install the shim there, or correct runtime_path")
	case d.usesSandboxAPI(handler):
		c.fault("config", what+` has sandboxer = "shim", but the shim does not serve containerd's Sandbox API, so no pod starts`,
			"remove sandboxer and sandbox_mode from the handler")
	case handler.HasOwnType() && d.asksOnlyRuncForFeatures():
		c.fault("config", fmt.Sprintf("%s has the type %s, which containerd %s does not ask for its features: a pod gets no user namespaces, "+
			"and a recursive read-only mount makes containerd panic or stays writable", what, handler.Type, d.version), useRuncType)
	default:
		c.checkHandlerOptions(what, handler)
	}
}

// checkOverriddenDefault finds a tool whose drop-in names a default handler in vain, since ours is read later.
func (c *checkup) checkOverriddenDefault(files discovery.Config) {
	all := files.Handlers()
	if !all.DefaultIsOurs() {
		return
	}
	for _, file := range slices.Backward(files) {
		name := discovery.Config{file}.Handlers().Default
		if name == "" || name == all.Default {
			continue
		}
		if theirs := all.Runtimes[name].BinaryName(); !discovery.IsRunc(theirs) && theirs != all.Runtimes[all.Default].BinaryName() {
			c.warning("config", fmt.Sprintf("%s names the default handler %q, but %q overrides that, so pods do not get %s", file.Path, name, all.Default, theirs),
				"copy that handler's options to ours, and restart containerd; on a node of the Helm chart, deleting its pod does that")
		}
		return
	}
}

// asksOnlyRuncForFeatures leaves out containerd 1.7, which asks no runtime and has no such mounts.
func (d daemonView) asksOnlyRuncForFeatures() bool {
	older := func(numbers ...int) bool { return discovery.OlderThan(d.version, numbers...) }
	return !older(2, 0) && older(2, 2, 7) || !older(2, 3) && older(2, 3, 4)
}

func (d daemonView) usesSandboxAPI(handler discovery.Handler) bool {
	if discovery.OlderThan(d.version, 2, 0) {
		return handler.SandboxMode == "shim" && d.Env.Get("ENABLE_CRI_SANDBOXES") != ""
	}
	return cmp.Or(handler.Sandboxer, handler.SandboxMode) == "shim"
}

func (c *checkup) checkHandlerOptions(what string, handler discovery.Handler) {
	// The settings file has had its own check.
	switch options, err := handlerOptions(settings.Default(), handler); {
	case err != nil:
		c.fault("config", fmt.Errorf("%s: %w", what, err), "correct the options; until then, no pod starts")
	case !c.checkRuntimeOptions("config", what, options):
	case handler.HasOwnType() && len(handler.Options) > 0:
		c.warning("config", what+" has the shim's own type and an options table, with which containerd fails containers that have a user namespace", useRuncType)
	default:
		c.ok("config", "%s", what)
	}
}

// handlerOptions overlays the settings with an options table, as the shim will get it from CRI.
func handlerOptions(node settings.Settings, handler discovery.Handler) (_ settings.Runtime, err error) {
	var message proto.Message
	if handler.Type == plugins.RuntimeRuncV2 {
		message, err = handler.RuncOptions()
	} else {
		generic := new(runtimeoptions.Options)
		generic.ConfigPath, _ = handler.Options["ConfigPath"].(string)
		generic.ConfigBody, err = toml.Marshal(handler.Options)
		message = generic
	}
	if err != nil {
		return settings.Runtime{}, err
	}
	options, err := anypb.New(message)
	if err != nil {
		return settings.Runtime{}, err
	}
	return node.WithOptions(options)
}

// ociRuntimes returns the names of those that the handlers use, or without a handler that of the settings.
func ociRuntimes(node settings.Settings, handlers []discovery.Handler) (names []string) {
	for _, handler := range handlers {
		options, _ := handlerOptions(node, handler) // A fault has been reported.
		names = append(names, options.BinaryName)
	}
	if len(names) == 0 {
		return []string{node.Runtime.BinaryName}
	}
	slices.Sort(names)
	return slices.Compact(names)
}
