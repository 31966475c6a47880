package main

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"

	containerd "github.com/containerd/containerd/v2/client"
	"github.com/containerd/containerd/v2/defaults"
	"github.com/pelletier/go-toml/v2"

	"github.com/sandboxshim/sandboxshim/internal/daemon"
	"github.com/sandboxshim/sandboxshim/internal/version"
)

// daemonView is what containerd sees, which is seldom what the operator's shell does.
type daemonView struct {
	env []string
	// borrowed says that env is our own, because containerd's could not be read.
	borrowed   bool
	executable string
	configPath string
	root       string
}

func (d daemonView) getenv(name string) string {
	for _, pair := range d.env {
		if value, ok := strings.CutPrefix(pair, name+"="); ok {
			return value
		}
	}
	return ""
}

func (c *checkup) checkContainerd(ctx context.Context, socket string) daemonView {
	const subject = "containerd"
	d := daemonView{env: os.Environ(), borrowed: true}
	if socket == defaults.DefaultAddress {
		d.root, d.configPath = defaults.DefaultRootDir, configPathIn(nil)
	}
	ctx, cancel := context.WithTimeout(ctx, answerTimeout)
	defer cancel()
	pid, err := probe(ctx, socket)
	if errors.Is(err, fs.ErrPermission) {
		c.fault(subject, err, "run sandboxctl as the user that containerd runs as")
		return d
	} else if err != nil {
		c.fault(subject, err, "start containerd, or give its socket with --address")
		return d
	}
	client, err := containerd.New(socket)
	var release containerd.Version
	if err == nil {
		defer client.Close()
		release, err = client.Version(ctx)
	}
	switch {
	case err != nil:
		c.fault(subject, fmt.Errorf("%s does not answer: %w", socket, err), "look in containerd's log, and restart it")
		return d
	case olderThan(release.Version, 1, 7):
		c.fault(subject, "version "+release.Version+" is too old", "upgrade containerd to 1.7 or later")
	default:
		c.ok(subject, "%s at %s", release.Version, socket)
	}
	if d.root, err = daemon.Root(ctx, client); err != nil {
		c.warning(subject, err, "give its root directory with --root, and to package reattach in Options.Root")
	}
	if err := d.inspect(pid); err != nil {
		c.warning(subject, fmt.Errorf("going by this shell's environment, not containerd's: %w", err),
			"run sandboxctl as containerd's user, in its pid namespace")
	}
	c.checkPlugins(ctx, client)
	return d
}

func (d *daemonView) inspect(pid int) error {
	dir := fmt.Sprintf("/proc/%d/", pid)
	environ, err := os.ReadFile(dir + "environ")
	if err != nil {
		return err
	}
	cmdline, err := os.ReadFile(dir + "cmdline")
	if err != nil {
		return err
	}
	d.env, d.borrowed = strings.FieldsFunc(string(environ), func(r rune) bool { return r == 0 }), false
	d.executable, _ = os.Readlink(dir + "exe") // It only adds a place to look in.
	if d.configPath = configPathIn(strings.Split(string(cmdline), "\x00")); !filepath.IsAbs(d.configPath) {
		d.configPath = dir + "cwd/" + d.configPath
	}
	return nil
}

func configPathIn(args []string) string {
	for i, arg := range args {
		flag, value, joined := strings.Cut(arg, "=")
		if !slices.Contains([]string{"-c", "--c", "-config", "--config"}, flag) {
			continue
		}
		if joined {
			return value
		} else if i+1 < len(args) {
			return args[i+1]
		}
	}
	return filepath.Join(defaults.DefaultConfigDir, "config.toml")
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

// The plugin whose table holds CRI's runtimes, up to configuration version 2 and from 3.
const (
	oldCRIPlugin = "io.containerd.grpc.v1.cri"
	newCRIPlugin = "io.containerd.cri.v1.runtime"
)

type daemonConfig struct {
	Version int
	Imports []string
	Plugins map[string]struct {
		Containerd struct{ Runtimes map[string]criHandler }
	}
}

type criHandler struct {
	Type    string         `toml:"runtime_type"`
	Path    string         `toml:"runtime_path"`
	Options map[string]any `toml:"options"`
}

func (c *checkup) checkConfiguration(path string) {
	if path == "" {
		return // containerd is down, which has been said.
	}
	files, handlers := []string{path}, 0
	for i := 0; i < len(files); i++ {
		config, err := readDaemonConfig(files[i])
		if err != nil {
			c.fault("config", err, "correct the file before containerd next starts")
			return
		}
		handlers += c.checkHandlers(files[i], config)
		for _, pattern := range config.Imports {
			if !filepath.IsAbs(pattern) {
				pattern = filepath.Join(filepath.Dir(files[i]), pattern)
			}
			matches, _ := filepath.Glob(pattern) // containerd judges the pattern.
			files = append(files, slices.DeleteFunc(matches, func(m string) bool { return slices.Contains(files, m) })...)
		}
	}
	if handlers == 0 {
		c.ok("config", "%s has no CRI handler for %s; only Kubernetes needs one", path, version.RuntimeName)
	}
}

func readDaemonConfig(path string) (config daemonConfig, err error) {
	data, err := os.ReadFile(path)
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return config, err
	}
	if err := toml.Unmarshal(data, &config); err != nil {
		if syntax, ok := errors.AsType[*toml.DecodeError](err); ok {
			line, _ := syntax.Position()
			path = fmt.Sprintf("%s:%d", path, line)
		}
		return config, fmt.Errorf("%s: %w", path, err)
	}
	if config.Imports == nil && filepath.Dir(path) == defaults.DefaultConfigDir {
		config.Imports = []string{defaults.DefaultConfigIncludePattern}
	}
	return config, nil
}

// checkHandlers returns how many CRI handlers in a file use the shim.
func (c *checkup) checkHandlers(path string, config daemonConfig) (count int) {
	for _, plugin := range slices.Sorted(maps.Keys(config.Plugins)) {
		runtimes := config.Plugins[plugin].Containerd.Runtimes
		for _, name := range slices.Sorted(maps.Keys(runtimes)) {
			handler := runtimes[name]
			if handler.Type != version.RuntimeName {
				continue
			}
			count++
			what := fmt.Sprintf("CRI handler %q in %s", name, path)
			switch {
			case config.Version >= 3 && plugin == oldCRIPlugin:
				c.fault("config", fmt.Sprintf("%s is in a table that version %d does not read", what, config.Version),
					fmt.Sprintf("move it under plugins.%q", newCRIPlugin))
			case handler.Path != "" && !isProgram(handler.Path):
				c.fault("config", fmt.Sprintf("%s has runtime_path %s, which is not a program", what, handler.Path),
					"correct or remove runtime_path")
			case len(handler.Options) > 0:
				c.warning("config", what+" has an options table, with which containerd fails containers that have a user namespace",
					"move the options to the shim's settings file")
			default:
				c.ok("config", "%s", what)
			}
		}
	}
	return count
}

// olderThan compares the start of a version such as v2.4.2 or 5.10.0-8. One that it cannot read is not older.
func olderThan(release string, major, minor int) bool {
	var have [2]int
	if _, err := fmt.Sscanf(strings.TrimPrefix(release, "v"), "%d.%d", &have[0], &have[1]); err != nil {
		return false
	}
	return slices.Compare(have[:], []int{major, minor}) < 0
}
