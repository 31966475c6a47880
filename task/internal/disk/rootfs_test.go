package disk

import (
	"os"
	"testing"

	"github.com/containerd/containerd/v2/core/mount"
	"github.com/moby/sys/mountinfo"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sandboxshim/sandboxshim/task/internal/state"
)

func TestRepeatedPrepareMountsOnce(t *testing.T) {
	for name, target := range map[string]string{"on the root": "", "below it": "below"} {
		task, client := newRun(t), new(Client)
		task.HasRootfs, task.Init = true, state.Process{Status: state.Mounting}
		require.NoError(t, os.MkdirAll(task.Bundle.Rootfs()+"/"+target, 0o700))
		t.Cleanup(func() { _ = mount.UnmountRecursive(task.Bundle.Rootfs(), 0) })
		for range 2 {
			prepare := Prepare{[]mount.Mount{{Type: "tmpfs", Source: "tmpfs", Target: target}}}
			require.NoError(t, errorOf(Await(t.Context(), client, &task, Env{}, prepare, UntilDone)))
			mounts, err := mountinfo.GetMounts(mountinfo.PrefixFilter(task.Bundle.Rootfs()))
			require.NoError(t, err)
			assert.Len(t, mounts, 1, name)
		}
	}
}
