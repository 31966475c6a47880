//go:build compat

package compat

import (
	"os"
	"path/filepath"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/sandboxshim/sandboxshim/integration/internal/harness"
)

// ctr 1.7 has a type of task options of its own for every runtime but runc's.
// containerd 2.x refuses that type before it calls a shim.
func TestOlderCtrsTaskOptions(t *testing.T) {
	t.Parallel()
	f := harness.New(t, harness.Options{
		Containerd:     tool(t, v17),
		RuntimeWrapper: `[ "$verb" != create ] || echo "$@" >"$shared/$id"`,
	})
	run := func(id string, flags []string, steps ...string) string {
		args := append([]string{"run", "--runtime", harness.Runtime(), "--fifo-dir", f.FIFODir()}, flags...)
		return f.Output(tool(t, "ctr-1.7"), append(append(args, harness.Image, id, "/workload"), steps...)...)
	}

	assert.Equal(t, "hello\n", run("unpivoted", []string{"--rm", "--no-pivot"}, "echo", "hello"))
	arguments, err := os.ReadFile(filepath.Join(f.SharedDir(), "unpivoted"))
	f.Must(err)
	assert.Contains(t, string(arguments), " --no-pivot ")

	run("mapped", []string{"--detach", "--uidmap", "0:100000:65536", "--gidmap", "0:200000:65536"}, "pause")
	container, err := f.Client.LoadContainer(f.Ctx, "mapped")
	f.Must(err)
	task, err := container.Task(f.Ctx, nil)
	f.Must(err)
	var stdout syscall.Stat_t
	f.Must(syscall.Stat(f.ProcPath(int(task.Pid()), "fd/1"), &stdout))
	assert.Equal(t, []uint32{100000, 200000}, []uint32{stdout.Uid, stdout.Gid}, "the owner of the container's stdout")
}
