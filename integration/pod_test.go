package integration

import (
	"fmt"
	"syscall"
	"testing"

	"github.com/containerd/containerd/v2/pkg/oci"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"

	"github.com/sandboxshim/sandboxshim/integration/internal/harness"
)

func TestPodsShareAKeeperAndAllShareAServer(t *testing.T) {
	f := parallelNode(t, harness.Options{})
	sandbox := []oci.SpecOpts{oci.WithAnnotations(map[string]string{"io.kubernetes.cri.sandbox-id": "sandbox"})}
	for _, c := range []struct {
		harness.Container
		group string
	}{
		{harness.Container{ID: "alone"}, "alone"},
		{harness.Container{ID: "grouped-1", Pod: "group"}, "group"},
		{harness.Container{ID: "grouped-2", Pod: "group"}, "group"},
		{harness.Container{ID: "cri-1", Spec: sandbox}, "sandbox"},
		{harness.Container{ID: "cri-2", Spec: sandbox}, "sandbox"},
		{harness.Container{ID: "both", Pod: "group", Spec: sandbox}, "group"},
	} {
		c.Steps = "pause"
		init, exists := f.Process(int(f.Run(c.Container, nil).Pid()))
		require.True(t, exists)
		assert.Equal(t, keeperPid(f, c.group), init.Parent, c.ID)
	}
	assert.Len(t, f.Keepers(), 3)
	assert.Len(t, awaitServer(f).Keepers, 3)
}

func TestKeeperStaysForItsLastTask(t *testing.T) {
	f := parallelNode(t, harness.Options{})
	founder := f.Run(harness.Container{ID: "founder", Pod: "pod", Steps: "await founder exit 1"}, nil)
	early := f.Run(harness.Container{ID: "early", Pod: "pod", Steps: "await early exit 2"}, nil)
	last := f.Run(harness.Container{ID: "last", Pod: "pod", Steps: "await last exit 3"}, nil)
	keeper := keeperPid(f, "pod")

	// The keeper was started in this task's bundle, which now goes.
	endNow(f, "founder")
	requireExit(f, founder, 1)
	f.Down(syscall.SIGKILL)
	f.Must(f.KillServer(f.Ctx))
	ended := endNow(f, "early", early)
	f.Up()
	ended.check(t, requireExit(f, early, 2).At)
	requireRunning(f, last)
	requireExit(f, f.Run(harness.Container{ID: "late", Pod: "pod", Steps: "exit 4"}, nil), 4)
	assert.Equal(t, keeper, keeperPid(f, "pod"))

	endNow(f, "last")
	requireExit(f, last, 3)
	f.Must(f.AwaitEnd(f.Ctx, keeper))
}

func TestMembersJoinAPodThatIsLeaving(t *testing.T) {
	f := parallelNode(t, harness.Options{})
	var group errgroup.Group
	group.SetLimit(2)
	for i := range 24 {
		group.Go(func() error {
			exit, err := runToEnd(f.Ctx, f.Node, harness.Container{ID: fmt.Sprint("member-", i), Pod: "pod", Steps: fmt.Sprint("exit ", i)})
			if err == nil {
				assert.EqualValues(t, i, exit.Code)
			}
			return err
		})
	}
	f.Must(group.Wait())
}

func TestServerComesBackAfterItHasLeft(t *testing.T) {
	f := parallelNode(t, harness.Options{})
	requireHealthy(f, "first")
	f.Must(f.AwaitNoLeaks(f.Ctx))
	requireHealthy(f, "second")
}
