//go:build released

package integration

import (
	"path/filepath"
	"testing"

	"github.com/containerd/containerd/v2/pkg/cio"
	"github.com/containerd/containerd/v2/pkg/oci"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sandboxshim/sandboxshim/integration/internal/harness"
	"github.com/sandboxshim/sandboxshim/internal/build/version"
	"github.com/sandboxshim/sandboxshim/reattach"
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

	requireSameJSON(f, "exits", "--json", "member")
	assert.NotContains(t, releasedCtl(f, "exits", "--json"), "doomed")
	assert.Contains(t, releasedCtl(f, "doctor"), "1 record, all readable")
	for _, program := range []string{releasedPath(t, "bin", "sandboxctl"), "sandboxctl"} {
		out, err := f.Command(f.Ctx, program, "wait", "doomed").CombinedOutput()
		require.Error(t, err)
		assert.Regexp(t, "(never|not been|not) started", string(out))
	}
}

// A release removes runs without a trace: before the upgrade, and again after a way back.
func TestReleasedRetentionMakesNoContainerSeemUnstarted(t *testing.T) {
	f := releasedNode(t)
	writeSettings(f, "ledger_max_runs = 2\n")
	runAndEvict := func(id string) {
		for _, suffix := range []string{"", "-b", "-c"} {
			exit42AndDelete(f, id+suffix)
		}
		f.Eventually("retention takes the run", func() bool {
			records, err := f.Records(id)
			return err == nil && len(records) == 0
		})
		f.Must(f.AwaitNoLeaks(f.Ctx))
	}
	for _, id := range []string{"before", "after"} {
		for _, program := range []string{version.ShimBinary, version.KeeperBinary} {
			f.Must(harness.Install(releasedPath(t, "bin", program), filepath.Join(f.BinDir(), program)))
		}
		runAndEvict(id)
		require.ErrorIs(t, errorOf(waitUnder(f, f.Root(), id)), reattach.ErrLost, id)
		exit, err := waitUnder(f, f.Root(), id+"-c")
		f.Must(err)
		assert.EqualValues(t, 42, exit.Code)

		installOverRelease(f)
		assert.Equal(t, id+"-b 42\n"+id+"-c 42\n", f.Output("sandboxctl", "exits", "--failed", "--format", "{{.ID}} {{.ExitCode}}"))
		runAndEvict(id + "-upgraded")
		requireInDoubt(f, id, "retention")
		requireNewContainerIsNotStarted(f, id+"-new")
	}
}
