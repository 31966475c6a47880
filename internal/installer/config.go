package installer

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/sandboxshim/sandboxshim/internal/node/discovery"
)

// These stand for a file that does not exist, and mean the same to its reader.
const (
	emptyConfig   = createdMark + "version = 2\n"
	emptyTemplate = createdMark + "{{ template \"base\" . }}\n"
)

// criPlugins are those whose table may hold CRI's handlers, the newest first.
var criPlugins = []string{discovery.NewCRIPlugin, discovery.OldCRIPlugin, discovery.FirstCRIPlugin}

// A config is a draft of containerd's configuration.
type config struct {
	*node
	// read are the main file and its imports, in the order in which containerd reads them.
	read []file
	// dropIn is the index there of our own file, in the first directory that is imported. It is 0 if there is none.
	dropIn int
	// template is the file from which the main one is written at each start, if it is.
	template file
	// found are the files that exist, as they were read.
	found []file
}

// readConfig returns the configuration without the additions that are marked as ours.
func (n *node) readConfig() (*config, error) {
	c := &config{node: n}
	for paths := []string{n.containerd.ConfigPath}; len(c.read) < len(paths); {
		path, isMain := paths[len(c.read)], len(c.read) == 0
		f, err := c.readUnmarked(path)
		switch {
		case c.dropIn != 0 && len(c.read) == c.dropIn:
			f, err = file{path: path, mode: 0o644}, nil
		case isMain && errors.Is(err, fs.ErrNotExist):
			f, err = file{path: path, content: emptyConfig, mode: 0o644}, nil
		}
		if err != nil {
			return nil, err
		}
		parsed, err := discovery.ParseConfig(path, []byte(f.content))
		if err != nil {
			return nil, err
		}
		c.read = append(c.read, f)
		if paths, err = c.addImports(paths, parsed.Imports); err != nil {
			return nil, err
		}
	}
	return c, c.readTemplate()
}

// addImports adds the paths that patterns match, and that of our drop-in, which need not exist yet.
func (c *config) addImports(paths, patterns []string) (_ []string, err error) {
	for _, pattern := range patterns {
		matches, dropIn := []string{pattern}, ""
		if strings.Contains(pattern, "*") {
			if matches, err = filepath.Glob(pattern); err != nil {
				return nil, fmt.Errorf("the import %s: %w", pattern, err)
			}
		}
		if dir, name := filepath.Split(pattern); c.dropIn == 0 && name == "*.toml" && !strings.Contains(dir, "*") {
			dropIn = filepath.Join(dir, product+".toml")
			matches = append(matches, dropIn)
			slices.Sort(matches)
		}
		for _, path := range matches {
			if !slices.Contains(paths, path) {
				paths = append(paths, path)
			}
		}
		if dropIn != "" {
			c.dropIn = slices.Index(paths, dropIn)
		}
	}
	return paths, nil
}

func (c *config) readTemplate() (err error) {
	switch {
	case c.Template != "":
		c.template, err = c.readUnmarked(c.Template)
	case c.Rancher:
		path := c.rancherTemplate()
		if c.template, err = c.readUnmarked(path); errors.Is(err, fs.ErrNotExist) {
			c.template, err = file{path: path, content: emptyTemplate, mode: 0o644}, nil
		}
	}
	return err
}

// rancherTemplate returns the path of the template that k3s or RKE2 uses, or would use.
// Only releases that write version 3 know the newer name, and they prefer it.
func (c *config) rancherTemplate() string {
	older, newer := c.containerd.ConfigPath+".tmpl", filepath.Join(filepath.Dir(c.containerd.ConfigPath), "config-v3.toml.tmpl")
	_, olderErr := os.Stat(older)
	_, newerErr := os.Stat(newer)
	if c.parsed()[0].Version < 3 || olderErr == nil && newerErr != nil {
		return older
	}
	return newer
}

// readUnmarked reads the file that a path leads to.
func (c *config) readUnmarked(path string) (file, error) {
	target, err := filepath.EvalSymlinks(path)
	if err != nil {
		return file{}, err
	}
	f, err := readFile(target)
	c.found = append(c.found, f)
	f.content = unmarked(f.content)
	return f, err
}

// parse gives nothing for a text that is not TOML. containerd's check reports that where it matters.
func parse(f file) discovery.ConfigFile {
	parsed, _ := discovery.ParseConfig(f.path, []byte(f.content))
	return parsed
}

func (c *config) parsed() (files discovery.Config) {
	for _, f := range c.read {
		files = append(files, parse(f))
	}
	return files
}

// edit passes each of CRI's tables to a function, which returns the new text of its file.
func (c *config) edit(change func(text, plugin string, has discovery.Handlers) string) {
	editFile := func(f *file) {
		for _, plugin := range criPlugins {
			f.content = change(f.content, plugin, parse(*f).Plugins[plugin].Containerd)
		}
	}
	for i := range c.read {
		editFile(&c.read[i])
	}
	editFile(&c.template)
}

func (c *config) clone() *config {
	draft := *c
	draft.read = slices.Clone(c.read)
	return &draft
}

// files returns what must be on disk. A file of ours is not kept if it says nothing.
func (c *config) files() []file {
	files := slices.Clone(c.read)
	if c.template.path != "" {
		files[0] = c.template
	}
	for i, f := range files {
		if f.content == emptyConfig || f.content == emptyTemplate || i != 0 && i == c.dropIn && f.content == "" {
			files[i] = file{path: f.path}
		}
	}
	return files
}
