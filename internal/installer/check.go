package installer

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"os"
	"os/exec"
	"path/filepath"
	"reflect"
	"slices"
	"strings"

	"github.com/pelletier/go-toml/v2"

	"github.com/sandboxshim/sandboxshim/internal/node/discovery"
)

// A table is one of TOML's.
type table map[string]any

// table returns the one at a path of keys, or nil.
func (t table) table(keys ...string) table {
	for _, key := range keys {
		t, _ = t[key].(map[string]any)
	}
	return t
}

// difference returns the path of the first key in which two tables differ, or "". Values may be passwords.
func (t table) difference(other table) string {
	keys := slices.AppendSeq(slices.Collect(maps.Keys(t)), maps.Keys(other))
	slices.Sort(keys)
	for _, key := range keys {
		switch ours, theirs := t.table(key), other.table(key); {
		case reflect.DeepEqual(t[key], other[key]):
		case ours == nil && theirs == nil:
			return key
		case ours.difference(theirs) != "":
			return key + "." + ours.difference(theirs)
		}
	}
	return ""
}

// A loadedConfig is what containerd makes of its files, with its defaults filled in.
type loadedConfig struct {
	all      table
	handlers discovery.Handlers
}

// load has the node's own containerd read copies of the files.
func (c *config) load(ctx context.Context) (loaded loadedConfig, err error) {
	dir, err := os.MkdirTemp("", product)
	if err != nil {
		return loaded, err
	}
	defer os.RemoveAll(dir)
	// The copy of the main file imports all the others, in their order.
	var copies, names []string
	for i, f := range slices.Backward(c.read) {
		text := withoutKey(f.content, []string{"imports"})
		if i == 0 {
			imports, _ := toml.Marshal(table{"imports": copies})
			// A byte order mark stays in front, since containerd 2 does not start with one.
			body := strings.TrimPrefix(text, discovery.ByteOrderMark)
			text = strings.TrimSuffix(text, body) + string(imports) + body
		} else if text == "" {
			continue
		}
		path := filepath.Join(dir, fmt.Sprint(i, ".toml"))
		copies, names = slices.Insert(copies, 0, path), append(names, path, f.path)
		if err := os.WriteFile(path, []byte(text), 0o600); err != nil {
			return loaded, err
		}
	}

	cmd := exec.CommandContext(ctx, c.containerd.Executable, "--config", copies[0], "config", "dump")
	cmd.Args[0] = "containerd" // k3s is many programs in one file.
	dump, err := output(cmd)
	if err != nil {
		return loaded, errors.New(strings.NewReplacer(names...).Replace(err.Error()))
	}
	err = toml.Unmarshal([]byte(dump), &loaded.all)
	delete(loaded.all, "imports")
	loaded.handlers = parse(file{content: dump}).Plugins[loaded.plugin()].Containerd
	return loaded, err
}

func (l loadedConfig) plugin() string {
	if l.all.table("plugins", discovery.NewCRIPlugin) != nil {
		return discovery.NewCRIPlugin
	}
	return discovery.OldCRIPlugin
}

func (l loadedConfig) cri() table { return l.all.table(criKey(l.plugin())...) }

// handler returns a copy of a handler's table, without the keys that are unset. Its options stay as they
// are, since of two spellings of a key the later one counts, and CRI tells an empty table from none.
func (l loadedConfig) handler(name string) table {
	handler := table{}
	for key, value := range l.cri().table("runtimes", name) {
		options, isTable := value.(map[string]any)
		switch {
		case isTable && (len(options) > 0 || l.plugin() == discovery.NewCRIPlugin): // containerd 1.7 prints an empty table for none.
			handler[key] = maps.Clone(options)
		case !slices.Contains([]string{"", "false", "0", "[]", "map[]"}, fmt.Sprint(value)):
			handler[key] = value
		}
	}
	return handler
}

// checkAgainst makes sure that the handler has the wanted role, and that nothing else has changed. It uses l.all up.
func (l loadedConfig) checkAgainst(before loadedConfig, shim string, want role) error {
	if l.handlers.Runtimes[discovery.HandlerName].Path != shim || want == isDefault && l.handlers.Default != discovery.HandlerName {
		return errors.New("containerd would not take it up")
	}
	delete(l.cri().table("runtimes"), discovery.HandlerName)
	// containerd 2 derives this from a handler's snapshotter.
	delete(l.all.table("plugins", "io.containerd.cri.v1.images", "runtime_platforms"), discovery.HandlerName)
	if want == isDefault {
		l.cri()[defaultKey] = before.handlers.Default
	}
	if key := l.all.difference(before.all); key != "" {
		return fmt.Errorf("that would also change %s", key)
	}
	return nil
}
