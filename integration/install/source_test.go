//go:build install

package install

import (
	"fmt"
	"os"
	"path/filepath"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sandboxshim/sandboxshim/internal/build/version"
)

const module = "github.com/sandboxshim/sandboxshim"

// A clone has only what is committed, so this fails if the build needs anything else.
func TestCloneInstallAndImport(t *testing.T) {
	t.Parallel()
	h := newHost(t)
	clone := filepath.Join(h.Dir, "clone")
	// Under sudo the checkout is another user's.
	h.Output("git", "config", "--global", "safe.directory", "*")
	h.Output("git", "clone", "--quiet", "file://"+checkout(t), clone)
	h.Output("make", "-C", clone, "install")
	assert.Contains(t, h.Output(version.ShimBinary, "-version"), run(t, clone, "git", "rev-parse", "HEAD"))
	h.requireRecoverIsWired("/usr/local")

	// An importer does not get a module's replacements.
	assert.NotRegexp(t, `(?m)^replace`, read(t, filepath.Join(clone, "go.mod")))
	// The node has no network, and an importer reads go.mod files that our own build leaves out of the cache.
	run(t, clone, "go", "mod", "download")
	controller := filepath.Join(h.Dir, "controller")
	require.NoError(t, os.CopyFS(controller, os.DirFS("testdata/controller")))
	h.Output("cp", filepath.Join(clone, "go.sum"), controller)
	h.Output("go", "mod", "-C", controller, "init", "example.com/controller")
	h.Output("go", "mod", "-C", controller, "edit", "-require="+module+"@v0.0.0", "-replace="+module+"="+clone)
	h.Output("go", "build", "-C", controller, "-mod=mod", "-o", h.BinDir()+"/controller")
	require.NoError(t, os.RemoveAll(clone))

	// The task is deleted by now, so both answers come from the ledger.
	exit := h.mainJob("job")
	at := exit.At.Format(time.RFC3339Nano)
	assert.Equal(t, fmt.Sprintf("reattach: 42 at %s\nledger: 42 at %[1]s\n", at),
		h.Output("controller", h.Address(), h.Root(), h.Namespace, "job"))
}
