package installer

import (
	"cmp"
	"log"
	"maps"
	"path/filepath"
	"slices"
	"strconv"
	"strings"

	"github.com/containerd/containerd/v2/plugins"
	"google.golang.org/protobuf/proto"

	"github.com/sandboxshim/sandboxshim/internal/node/discovery"
)

// Other tools rewrite containerd's files without their comments, and copy from one file to another.
// NVIDIA's copies all handlers into its drop-in, and makes its own from the default one, which may be ours.
// So this file finds our traces by their content.

// A withdrawal takes the handler out of a configuration, to make room for the wanted one or for none.
type withdrawal struct {
	*node
	want role
	// usual is the handler from which ours was copied, as far as can be told.
	usualName string
	usual     discovery.Handler
	// named is the default so far, in the order in which containerd reads the files.
	named string
	// foreign says that our handler's name is in use for another runtime.
	foreign bool
}

// withdraw edits the files in c, and none on disk.
func (c *config) withdraw(want role, asFound discovery.Handlers) {
	ours, exists := asFound.Runtimes[discovery.HandlerName]
	w := withdrawal{node: c.node, want: want, foreign: exists && ours.Type != "" && !ours.IsOurs()}
	all := c.parsed().Handlers()
	w.usualName = c.originalOf(ours, all.Runtimes)
	w.usual = all.Runtimes[w.usualName]

	c.edit(w.removeHandler)
	lastDefault := c.parsed().Handlers().Default
	c.edit(func(text, plugin string, has discovery.Handlers) string {
		for _, name := range slices.Sorted(maps.Keys(has.Runtimes)) {
			if w.isInstalledShim(has.Runtimes[name]) {
				text = w.redirect(text, criKey(plugin, "runtimes", name), has.Runtimes[name], name == lastDefault)
			}
		}
		return text
	})
}

func (w *withdrawal) removeHandler(text, plugin string, has discovery.Handlers) string {
	if has.Runtimes[discovery.HandlerName].IsOurs() {
		text = withoutKey(text, criKey(plugin, "runtimes", discovery.HandlerName))
	}
	if has.Default != discovery.HandlerName || w.foreign {
		w.named = cmp.Or(has.Default, w.named)
		return text
	}
	if w.named == "" {
		w.named = w.usualName
		log.Printf("no file says any more which handler was the default before ours; %q is most like ours", w.named)
	}
	return withValue(text, criKey(plugin, defaultKey), strconv.Quote(w.named))
}

// redirect gives another handler that leads to the shim the form of ours, or sends it back to the runc shim.
func (w *withdrawal) redirect(text string, key []string, h discovery.Handler, isNodesDefault bool) string {
	below := func(names ...string) []string { return slices.Concat(key, names) }
	switch {
	case w.want <= leaving || w.want == offered && isNodesDefault:
		text = withoutKey(text, below("runtime_path"))
	case h.HasOwnType() && !hasShimOnlyOptions(h):
		text = withValue(text, below("runtime_path"), strconv.Quote(w.shimPath()))
	default:
		return text
	}
	if !h.HasOwnType() {
		return text
	}
	// The shim finds the cgroup driver by itself. The runc shim does not, and CRI tells the kubelet what runc's options say.
	if usual, _ := w.usual.RuncOptions(); usual.SystemdCgroup {
		text = withValue(text, below("options", "SystemdCgroup"), "true")
	}
	return withValue(text, below("runtime_type"), strconv.Quote(plugins.RuntimeRuncV2))
}

// hasShimOnlyOptions reports whether CRI would drop some of the options under runc's type.
func hasShimOnlyOptions(h discovery.Handler) bool {
	return slices.ContainsFunc(slices.Collect(maps.Keys(h.Options)), func(key string) bool { return key == "ConfigPath" || strings.Contains(key, "_") })
}

// isInstalledShim reports whether a handler needs the programs that the installer looks after.
func (n *node) isInstalledShim(h discovery.Handler) bool {
	return h.Path == "" && h.HasOwnType() || h.Path == n.shimPath() || sameFile(h.Path, n.shimPath())
}

// originalOf returns the handler of which ours is most likely a copy.
func (n *node) originalOf(ours discovery.Handler, all map[string]discovery.Handler) string {
	ociRuntime := func(name string) string { return filepath.Base(cmp.Or(name, "runc")) }
	ourOptions, _ := ours.RuncOptions()
	if ours.HasOwnType() {
		// A handler of that type has no options. It became the default only if the settings named the same OCI runtime.
		ourOptions.BinaryName = n.ownOCIRuntime()
	}
	best, bestLikeness := "runc", -1
	for _, name := range slices.Sorted(maps.Keys(all)) {
		h := all[name]
		if name == discovery.HandlerName || h.Type != plugins.RuntimeRuncV2 {
			continue
		}
		options, _ := h.RuncOptions()
		likeness := 0
		// Each likeness outweighs all that follow it.
		for _, alike := range []bool{
			ociRuntime(options.BinaryName) == ociRuntime(ourOptions.BinaryName),
			h.BaseSpec == ours.BaseSpec,
			!ours.HasOwnType() && proto.Equal(options, ourOptions),
			name == "runc",
		} {
			if likeness *= 2; alike {
				likeness++
			}
		}
		if likeness > bestLikeness {
			best, bestLikeness = name, likeness
		}
	}
	return best
}
