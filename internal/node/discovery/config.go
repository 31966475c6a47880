package discovery

import (
	"bytes"
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/containerd/containerd/v2/defaults"
	"github.com/pelletier/go-toml/v2"
)

// DefaultConfig is the main file of a containerd that is given no other.
const DefaultConfig = defaults.DefaultConfigDir + "/config.toml"

// The plugin whose table holds CRI's runtimes, in configuration version 1 or none, in 2, and from 3.
const (
	FirstCRIPlugin = "cri"
	OldCRIPlugin   = "io.containerd.grpc.v1.cri"
	NewCRIPlugin   = "io.containerd.cri.v1.runtime"
)

// Where k3s and RKE2 keep containerd's configuration and root, below their data directory.
const (
	RancherConfig = "/agent/etc/containerd/config.toml"
	rancherRoot   = "/agent/containerd"
)

// FlagValue returns the value that a command line gives to a flag with these spellings, or "".
func FlagValue(args []string, spellings ...string) string {
	for i, arg := range args {
		flag, value, joined := strings.Cut(arg, "=")
		if !slices.Contains(spellings, flag) {
			continue
		}
		if joined {
			return value
		} else if i+1 < len(args) {
			return args[i+1]
		}
	}
	return ""
}

// configPath returns the main file of the containerd that has these arguments and this root.
func configPath(args []string, root string) string {
	if path := FlagValue(args, "-c", "--c", "-config", "--config"); path != "" {
		return path
	}
	// The containerd of k3s overwrites its arguments as it starts.
	if data, ok := strings.CutSuffix(root, rancherRoot); ok {
		return data + RancherConfig
	}
	return DefaultConfig
}

// A ConfigFile has the few keys that we need of the main file or an import, in any version.
// containerd's own loader merges the files, and so cannot say which of them has a fault.
type ConfigFile struct {
	Path    string `toml:"-"`
	Version int
	// Imports are patterns. ParseConfig resolves those that are relative to the file.
	Imports []string
	Root    string
	// From version 4 the addresses are those of plugins.
	GRPC, TTRPC struct{ Address string }
	Plugins     map[string]struct {
		Address    string
		Containerd Handlers
	}
}

// CRIPlugin returns the plugin whose table holds CRI's runtimes in this file's version.
func (f ConfigFile) CRIPlugin() string {
	switch {
	case f.Version >= 3:
		return NewCRIPlugin
	case f.Version == 2:
		return OldCRIPlugin
	}
	return FirstCRIPlugin
}

// ByteOrderMark may start a file, which containerd 1.7 accepts.
const ByteOrderMark = "\ufeff"

// ParseConfig reads the content of the file at path.
func ParseConfig(path string, content []byte) (ConfigFile, error) {
	f := ConfigFile{Path: path}
	if err := toml.Unmarshal(bytes.TrimPrefix(content, []byte(ByteOrderMark)), &f); err != nil {
		if syntax, ok := errors.AsType[*toml.DecodeError](err); ok {
			line, _ := syntax.Position()
			path = fmt.Sprintf("%s:%d", path, line)
		}
		return ConfigFile{}, fmt.Errorf("%s: %w", path, err)
	}
	for i, pattern := range f.Imports {
		if !filepath.IsAbs(pattern) {
			pattern = filepath.Join(filepath.Dir(path), pattern)
		}
		f.Imports[i] = filepath.Clean(pattern)
	}
	return f, nil
}

// A Config is a main file and its imports. Later files override earlier ones.
type Config []ConfigFile

// ReadConfig reads a main file, which may be missing, and then those that it imports.
// With an error it returns the files that came before the faulty one.
func ReadConfig(path string) (files Config, _ error) {
	for paths := []string{path}; len(files) < len(paths); {
		next := paths[len(files)]
		content, err := os.ReadFile(next)
		if err != nil && !errors.Is(err, fs.ErrNotExist) {
			return files, err
		}
		f, err := ParseConfig(next, content)
		if err != nil {
			return files, err
		}
		files = append(files, f)
		for _, pattern := range f.Imports {
			matches, _ := filepath.Glob(pattern) // containerd judges the pattern.
			paths = append(paths, slices.DeleteFunc(matches, func(m string) bool { return slices.Contains(paths, m) })...)
		}
	}
	return files, nil
}

// Handlers returns each handler as the last file that has it gives it, and the last default that is named.
func (c Config) Handlers() Handlers {
	all := Handlers{Runtimes: map[string]Handler{}}
	for _, f := range c {
		for _, plugin := range []string{FirstCRIPlugin, OldCRIPlugin, NewCRIPlugin} {
			all.Default = cmp.Or(f.Plugins[plugin].Containerd.Default, all.Default)
			maps.Copy(all.Runtimes, f.Plugins[plugin].Containerd.Runtimes)
		}
	}
	return all
}

// Places are where a containerd listens and keeps its files.
type Places struct{ Address, TTRPCAddress, Root string }

// Places returns those that the files name, or else the defaults.
func (c Config) Places() Places {
	at := Places{Address: defaults.DefaultAddress, Root: defaults.DefaultRootDir}
	for _, f := range c {
		at.Root = cmp.Or(f.Root, at.Root)
		at.Address = cmp.Or(f.Plugins["io.containerd.server.v1.grpc"].Address, f.GRPC.Address, at.Address)
		at.TTRPCAddress = cmp.Or(f.Plugins["io.containerd.server.v1.ttrpc"].Address, f.TTRPC.Address, at.TTRPCAddress)
	}
	at.Address = strings.TrimPrefix(at.Address, "unix://")
	at.TTRPCAddress = strings.TrimPrefix(cmp.Or(at.TTRPCAddress, at.Address+".ttrpc"), "unix://")
	return at
}
