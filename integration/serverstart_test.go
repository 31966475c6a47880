package integration

import (
	"fmt"
	"path/filepath"
	"testing"

	"github.com/containerd/containerd/v2/pkg/cio"
	"github.com/stretchr/testify/assert"

	"github.com/sandboxshim/sandboxshim/integration/internal/harness"
	"github.com/sandboxshim/sandboxshim/internal/build/version"
)

// wrapServer runs shell commands before each start of a server. They find SharedDir in $shared.
func wrapServer(f *harness.Fixture, script string) {
	f.T.Helper()
	// Keepers start the server by the name that the shim was called by, which only bash can pass on.
	f.Must(harness.InstallScript(fmt.Sprintf(`shared='%s'
case " $* " in *" serve "*) %s ;; esac
exec bash -c 'exec -a "$0" "$@"' "$0" '%s' "$@"`, f.SharedDir(), script, filepath.Join(harness.ShimDir(), version.ShimBinary)),
		filepath.Join(f.BinDir(), version.ShimBinary)))
}

func TestServerThatDoesNotStartFailsCreate(t *testing.T) {
	f := parallelNode(t, harness.Options{PrivateShim: true})
	wrapServer(f, `[ -e "$shared/mended" ] || { echo cannot serve today >&2; exit 3; }`)
	err := refusal(f, harness.Container{ID: "refused", Steps: "exit 0"}, cio.NullIO)
	assert.ErrorContains(t, err, "the shim's server does not start")
	assert.ErrorContains(t, err, "cannot serve today")

	f.Must(f.Trigger("mended"))
	requireHealthy(f, "next")
}

func TestCreateOutlastsServersThatAreKilledAsTheyStart(t *testing.T) {
	f := parallelNode(t, harness.Options{PrivateShim: true})
	wrapServer(f, `echo >>"$shared/starts"; [ "$(wc -l <"$shared/starts")" -gt 10 ] || kill -KILL $$`)
	requireHealthy(f, "patient")
	assert.Equal(t, 11, f.Marks("starts"))
}
