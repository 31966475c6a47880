package installer

import (
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"log"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/containerd/containerd/v2/plugins"

	"github.com/sandboxshim/sandboxshim/internal/build/version"
	"github.com/sandboxshim/sandboxshim/internal/node/discovery"
)

// A role is what the handler is to CRI.
type role int

const (
	absent role = iota
	// leaving is offered, with no other handler that leads to the shim.
	leaving
	offered
	isDefault
)

func (r role) String() string { return [...]string{"absent", "offered", "offered", "the default"}[r] }

func roleIn(handlers discovery.Handlers) role {
	switch {
	case !handlers.Runtimes[discovery.HandlerName].IsOurs():
		return absent
	case handlers.Default == discovery.HandlerName:
		return isDefault
	}
	return offered
}

// A plan is a configuration that containerd has checked.
type plan struct {
	// files are what is to be on disk, and found is what was there when the plan was made.
	files, found []file
	// handlers are what CRI will run with.
	handlers discovery.Handlers
}

// write fails, rather than undo what another tool has edited since the plan was made.
func (p plan) write() (undo []file, _ error) {
	edited, err := changes(p.found)
	if err != nil {
		return nil, err
	} else if len(edited) > 0 {
		return nil, fmt.Errorf("%s has been edited meanwhile: try again", edited[0].to.path)
	}
	return apply(p.files)
}

// plan finds the files that give the handler a role. It writes none of them.
func (n *node) plan(ctx context.Context, want role) (plan, error) {
	c, before, err := n.withoutHandler(ctx, want)
	if err != nil {
		return plan{}, fmt.Errorf("containerd's configuration is faulty as it stands: %w", err)
	}
	if err := c.requireWithdrawn(before.handlers, want); err != nil {
		return plan{}, err
	}
	if want == absent {
		return plan{append(c.files(), c.bookkeeping(want)...), c.found, before.handlers}, nil
	}
	handler, err := n.handler(before, want)
	if err != nil {
		return plan{}, err
	}
	var refusal error
	for _, draft := range c.drafts(before, handler, want) {
		after, err := draft.load(ctx)
		if err == nil {
			err = after.checkAgainst(before, n.shimPath(), want)
		}
		if err == nil {
			c.sayWhoseDefaultYields(want)
			return plan{append(draft.files(), draft.bookkeeping(want)...), c.found, after.handlers}, draft.requireLasting(c)
		}
		if draft.read[0] != c.read[0] {
			refusal = cmp.Or(refusal, err)
		}
	}
	return plan{}, fmt.Errorf("cannot add the handler to %s, which is left as it was: %w", c.files()[0].path, refusal)
}

// withoutHandler returns the configuration as it would be without the installer, and what containerd makes of that.
func (n *node) withoutHandler(ctx context.Context, want role) (c *config, loaded loadedConfig, err error) {
	if c, err = n.readConfig(); err != nil {
		return nil, loaded, err
	}
	asFound, _ := discovery.ReadConfig(n.containerd.ConfigPath) // A fault that is only in our own lines goes with them.
	c.withdraw(want, asFound.Handlers())
	if loaded, err = c.load(ctx); err != nil {
		return nil, loaded, err
	}
	if _, ok := loaded.handlers.Runtimes[loaded.handlers.Default]; !ok {
		err = fmt.Errorf("its default handler %q is not set up", loaded.handlers.Default) // CRI would fail at the restart
	}
	return c, loaded, err
}

// requireWithdrawn fails for what is in the way, and cannot be edited.
func (c *config) requireWithdrawn(left discovery.Handlers, want role) error {
	const byHand = "take that out by hand, without restarting containerd"
	for name, h := range left.Runtimes {
		if name == discovery.HandlerName && h.IsOurs() || want == absent && c.isInstalledShim(h) {
			return fmt.Errorf("%s or one of its imports leads the handler %q to the shim, in a form that the installer cannot edit, such as an inline table: %s", c.read[0].path, name, byHand)
		}
	}
	if _, taken := left.Runtimes[discovery.HandlerName]; taken && want != absent {
		return fmt.Errorf("%s or one of its imports has a handler %q that is not this shim's: rename it", c.read[0].path, discovery.HandlerName)
	}
	if text := c.template.content; statements(text) == nil && (strings.Contains(text, version.RuntimeName) || strings.Contains(text, version.ShimBinary)) {
		return fmt.Errorf("the template %s names the shim outside the installer's own lines: %s", c.template.path, byHand)
	}
	return nil
}

// requireLasting saves MicroK8s a restart that would undo the edit.
func (c *config) requireLasting(unedited *config) error {
	template := strings.TrimSuffix(c.read[0].path, ".toml") + "-template.toml"
	if _, err := os.Stat(template); err != nil || c.template.path != "" || c.read[0] == unedited.read[0] {
		return nil
	}
	// MicroK8s keeps each revision's files in a directory of its own, so the path that follows a refresh is better.
	return rewrittenError{c.read[0].path, microK8sRevision.ReplaceAllString(template, "${1}current/")}
}

// handler returns a copy of the node's default handler that leads to the shim.
// Its type stays runc's, since containerd and the kubelet treat no other alike.
func (n *node) handler(before loadedConfig, want role) (table, error) {
	runsRunc := func(name string) bool {
		h := before.handlers.Runtimes[name]
		return strings.HasPrefix(h.Type, "io.containerd.runc.") && (h.Path == "" || h.IsOurs() || filepath.Base(h.Path) == "containerd-shim-runc-v2")
	}
	model, handler := before.handlers.Default, table{}
	if !runsRunc(model) {
		if want == isDefault {
			return nil, fmt.Errorf("the default handler %q does not use the runc shim, so this shim cannot take its place: leave the default as it is", model)
		}
		model = "runc"
	}
	if runsRunc(model) {
		handler = before.handler(model)
	}
	if options := handler.table("options"); n.ownOCIRuntime() != "" && discovery.IsRunc(before.handlers.Runtimes[model].BinaryName()) {
		// Many distributions spell out the path of runc. That is no reason to overrule the operator's choice for the shim.
		maps.DeleteFunc(options, func(key string, _ any) bool { return strings.EqualFold(key, "BinaryName") })
	}
	delete(handler, "sandboxer")
	delete(handler, "sandbox_mode")
	handler["runtime_type"], handler["runtime_path"] = plugins.RuntimeRuncV2, n.shimPath()
	return handler, nil
}

// drafts returns the ways to add the handler, the least intrusive first. Which of them
// works depends on containerd's version: in 1.7, an import replaces a plugin's whole table.
func (c *config) drafts(before loadedConfig, handler table, want role) (drafts []*config) {
	files := c.parsed()
	additionTo := func(f discovery.ConfigFile, plugin string) addition {
		add := addition{plugin: plugin, handlers: map[string]table{discovery.HandlerName: handler}, isDefault: want == isDefault}
		// containerd 1.7 drops its built-in handler as soon as a file names one.
		if runc := before.handler("runc"); before.plugin() == discovery.OldCRIPlugin && f.Plugins[plugin].Containerd.Runtimes == nil && len(runc) > 0 {
			add.handlers["runc"] = runc
		}
		return add
	}
	for _, plugin := range tablesToTry(files[0]) {
		add := additionTo(files[0], plugin)
		if c.dropIn != 0 {
			draft, text := c.clone(), dropInMark
			if files[0].Version != 0 {
				text += fmt.Sprintf("version = %d\n", files[0].Version)
			}
			draft.read[c.dropIn].content = text + add.text()
			drafts = append(drafts, draft)
		}

		inMain, edit := c.clone(), add.mergedInto
		if c.Rancher {
			// Their template need not have the lines of its result, so only an edit at the end is the same in both.
			edit = add.appendedTo
		}
		inMain.read[0].content, inMain.template.content = edit(c.read[0].content), edit(c.template.content)

		everywhere := inMain.clone()
		for i, f := range files {
			if at := slices.IndexFunc(criPlugins, func(p string) bool { _, has := f.Plugins[p]; return has }); i > 0 && at >= 0 {
				everywhere.read[i].content = additionTo(f, criPlugins[at]).mergedInto(c.read[i].content)
			}
		}
		drafts = append(drafts, inMain, everywhere)
	}
	return drafts
}

// tablesToTry allows for files whose tables are not those of their version: AKS writes the tables
// of version 3 under version 2, and containerd 2.0 reads only those in a file without a version.
func tablesToTry(main discovery.ConfigFile) []string {
	tables := []string{main.CRIPlugin()}
	if main.Plugins[discovery.NewCRIPlugin].Containerd.Runtimes != nil {
		tables = []string{discovery.NewCRIPlugin}
	}
	for _, plugin := range []string{discovery.NewCRIPlugin, discovery.OldCRIPlugin} {
		if plugin != tables[0] {
			tables = append(tables, plugin)
		}
	}
	return tables
}

// sayWhoseDefaultYields tells of a drop-in that names a default, since the tool that wrote it will not notice.
func (c *config) sayWhoseDefaultYields(want role) {
	for _, f := range slices.Backward(c.parsed()[1:]) {
		if name := (discovery.Config{f}).Handlers().Default; name != "" && want == isDefault {
			log.Printf("%s names the default handler %q; %q takes its place, as a copy of it", f.Path, name, discovery.HandlerName)
			return
		}
	}
}

// bookkeeping returns the record of the installation, and the removal of a drop-in that is no longer
// imported. That would name a shim that has gone, if another tool brought the import back some day.
func (c *config) bookkeeping(want role) (files []file) {
	var dropIn string
	if c.dropIn != 0 {
		dropIn = c.read[c.dropIn].path
	}
	if former, _ := discovery.ReadInstallation(c.root); former != nil && former.DropIn != "" && former.DropIn != dropIn {
		files = append(files, file{path: former.DropIn})
	}
	record := file{path: discovery.InstallationPath(c.root)}
	if want != absent {
		content, _ := json.Marshal(discovery.Installation{
			Shim: c.shimPath(), Default: want == isDefault,
			Containerd: c.containerd.Executable, Config: c.containerd.ConfigPath, DropIn: dropIn, Generated: c.hasTemplate(),
		})
		record.content, record.mode = string(content)+"\n", 0o644
	}
	return append(files, record)
}
