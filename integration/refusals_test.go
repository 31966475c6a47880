package integration

import (
	"os"
	"path/filepath"
	"regexp"
	"testing"

	taskapi "github.com/containerd/containerd/api/runtime/task/v3"
	"github.com/containerd/containerd/v2/pkg/cio"
	"github.com/containerd/containerd/v2/pkg/oci"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sandboxshim/sandboxshim/integration/internal/harness"
	"github.com/sandboxshim/sandboxshim/internal/build/version"
)

// refusedCreates returns the counts that are not 0, by cause.
func refusedCreates(f *harness.Fixture) map[string]string {
	f.T.Helper()
	metrics := f.Output("sandboxctl", "--address", f.Address(), "metrics")
	samples := regexp.MustCompile(`(?m)^sandbox_shim_refused_creates_total\{cause="(\w+)"\} (\d+)$`).FindAllStringSubmatch(metrics, -1)
	require.Len(f.T, samples, 8, "each cause has a series from the start")
	counts := map[string]string{}
	for _, sample := range samples {
		if sample[2] != "0" {
			counts[sample[1]] = sample[2]
		}
	}
	return counts
}

// Each refused Create counts once, under its cause, whichever process refuses it.
func TestRefusedCreatesAreCountedByCause(t *testing.T) {
	f := parallelNode(t, harness.Options{PrivateShim: true})
	refuse := func(id, complaint string, spec ...oci.SpecOpts) {
		t.Helper()
		require.ErrorContains(t, refusal(f, harness.Container{ID: id, Steps: "exit 0", Spec: spec}, cio.NullIO), complaint)
	}
	writeSettings(f, "ledger_max_rnus = 20\n")
	refuse("first", "ledger_max_rnus")
	refuse("second", "ledger_max_rnus")
	assert.Empty(t, f.ServerSockets())
	assert.Equal(t, map[string]string{"settings": "2"}, refusedCreates(f))

	writeSettings(f, "")
	keeper := filepath.Join(f.BinDir(), version.KeeperBinary)
	f.Must(os.Rename(keeper, keeper+".good"))
	f.Must(os.WriteFile(keeper, nil, 0o755))
	refuse("no-keeper", "start the keeper")
	f.Must(os.Rename(keeper+".good", keeper))

	writeSettings(f, "binary_name = 'rucn'\n")
	refuse("no-runtime", "rucn")

	writeSettings(f, "")
	missing := oci.WithProcessArgs("/missing")
	refuse("no-program", "/missing", missing)
	refuse("no-pause", "/missing", missing, oci.WithAnnotations(map[string]string{
		"io.kubernetes.cri.container-type": "sandbox", "io.kubernetes.cri.sandbox-name": "pod",
	}))
	requireHealthy(f, "healthy")
	assert.Equal(t, map[string]string{"settings": "2", "keeper": "1", "runtime": "1", "container": "1", "pause": "1"}, refusedCreates(f))
}

func TestCreateIsCountedAsRefusedWhenNoServerStarts(t *testing.T) {
	f := parallelNode(t, harness.Options{PrivateShim: true})
	wrapServer(f, `[ -e "$shared/mended" ] || exit 3`)
	require.ErrorContains(t, refusal(f, harness.Container{ID: "refused", Steps: "exit 0"}, cio.NullIO), "server does not start")
	f.Must(f.Trigger("mended"))
	requireHealthy(f, "next")
	assert.Equal(t, map[string]string{"server": "1"}, refusedCreates(f))
}

// containerd runs no start command for a container that joins a pod, so the server finds the mistake.
func TestCreateInAPodIsCountedAsRefusedForItsSettings(t *testing.T) {
	f := parallelNode(t, harness.Options{})
	pod := f.Run(harness.Container{ID: "pod", Steps: "pause"}, nil)
	writeSettings(f, "ledger_max_rnus = 20\n")
	_, err := f.Shim(pod.ID()).Create(f.Ctx, &taskapi.CreateTaskRequest{ID: "member", Bundle: f.Bundle(pod.ID())})
	require.ErrorContains(t, err, "ledger_max_rnus")
	assert.Equal(t, map[string]string{"settings": "1"}, refusedCreates(f))
}
