//go:build released

package integration

import (
	"testing"

	"github.com/containerd/containerd/v2/pkg/cio"
	"github.com/containerd/containerd/v2/pkg/oci"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sandboxshim/sandboxshim/integration/internal/harness"
)

func TestReleasedReadersTakeAFailedStartForNeitherExitNorDamage(t *testing.T) {
	f := parallelNode(t, harness.Options{Settings: "ledger_max_runs = 1"})
	inPod := []oci.SpecOpts{oci.WithAnnotations(map[string]string{"io.kubernetes.cri.sandbox-name": "web", "io.kubernetes.cri.container-name": "app"})}
	for _, id := range []string{"evicted", "member"} {
		requireExit(f, f.Run(harness.Container{ID: id, Steps: "exit 3", Spec: inPod}, nil), 3)
	}
	container, err := f.NewContainer(f.Ctx, harness.Container{ID: "doomed", Spec: missingExecutable})
	f.Must(err)
	require.Error(t, errorOf(container.NewTask(f.Ctx, cio.NullIO)))
	f.Eventually("retention has run, and so there is an index", func() bool { return sample(f, "ledger_runs") == 2 })
	require.Contains(t, f.Output("sandboxctl", "exits", "--all"), "failed to start")

	requireSameJSON(f, "exits", "--json")
	assert.Contains(t, releasedCtl(f, "doctor"), "1 record, all readable")
	for _, program := range []string{releasedPath(t, "bin", "sandboxctl"), "sandboxctl"} {
		out, err := f.Command(f.Ctx, program, "wait", "doomed").CombinedOutput()
		require.Error(t, err)
		assert.Regexp(t, "(never|not been|not) started", string(out))
	}
}
