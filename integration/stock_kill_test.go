package integration

import (
	"os"
	"path/filepath"
	"syscall"
	"testing"
	"time"

	containerd "github.com/containerd/containerd/v2/client"
	"github.com/containerd/containerd/v2/pkg/cio"
	"github.com/containerd/containerd/v2/pkg/oci"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sandboxshim/sandboxshim/integration/internal/harness"
)

// forcedEnds are the ways in which clients end a container for certain. Each also deletes the task.
var forcedEnds = map[string]func(*harness.Fixture, containerd.Task){
	"SIGKILL": func(f *harness.Fixture, task containerd.Task) {
		require.NoError(f.T, task.Kill(within(f, deleteDeadline), syscall.SIGKILL), "Kill")
		awaitRecorded(f, requireToldExit(f, task, 137))
	},
	"forced delete": func(f *harness.Fixture, task containerd.Task) {
		status, err := task.Delete(within(f, 2*deleteDeadline), containerd.WithProcessKill)
		require.NoError(f.T, err, "Delete")
		require.EqualValues(f.T, 137, status.ExitCode())
		awaitRecorded(f, endedTask{task, harness.NewExit(status.ExitCode(), status.ExitTime())})
	},
}

// runWithCompany runs a container whose init has a child, and an exec. It returns the pids of all three.
func runWithCompany(f *harness.Fixture, id string, spec ...oci.SpecOpts) (containerd.Task, []int) {
	f.T.Helper()
	task := f.Run(harness.Container{ID: id, Steps: "trap TERM 42 background pause mark " + id + " pause", Spec: spec}, nil)
	f.AwaitMark(id)
	f.Exec(task, "exec", "pause", nil)
	processes, err := task.Pids(f.Ctx)
	f.Must(err)
	var pids []int
	for _, p := range processes {
		pids = append(pids, int(p.Pid))
	}
	require.Len(f.T, pids, 3)
	return task, pids
}

func requireAllGone(f *harness.Fixture, id string, pids []int) {
	f.T.Helper()
	for _, pid := range pids {
		f.Must(f.AwaitEnd(within(f, deleteDeadline), pid))
	}
	requireNoTrace(f, id)
}

// Under cgroup v1 a frozen process does not die of SIGKILL until it is thawed.
func TestStockKillOfAContainerFrozenBehindOurBack(t *testing.T) {
	t.Parallel()
	for frozen, freeze := range map[string]func(*harness.Fixture, containerd.Task){
		"by runc": func(f *harness.Fixture, task containerd.Task) {
			f.Output("runc", "--root", runtimeRoot(f), "pause", task.ID())
		},
		"in a child cgroup": func(f *harness.Fixture, task containerd.Task) {
			cgroupAt(f, "freezer", task.ID()+"-parent", task.ID()).moveToChild(task.Pid()).freeze()
		},
		"with its parent cgroup": func(f *harness.Fixture, task containerd.Task) {
			parent := task.ID() + "-parent"
			neighbour := f.Run(harness.Container{ID: "beside-" + task.ID(), Steps: "pause", Spec: inCgroup(parent, "neighbour")}, nil)
			cgroupAt(f, "freezer", parent).freeze()
			// This runs before the thaw that freeze has arranged.
			f.T.Cleanup(func() {
				own := cgroupAt(f, "freezer", parent, "neighbour")
				assert.True(f.T, own.frozen(), "the neighbour was thawed")
				assert.Equal(f.T, []int{int(neighbour.Pid())}, own.pids())
			})
		},
	} {
		for how, end := range forcedEnds {
			t.Run(frozen+"/"+how, func(t *testing.T) {
				node := parallelNode(t, harness.Options{})
				for id, pidNamespace := range map[string][]oci.SpecOpts{"own-pids": nil, "shared-pids": sharedPids} {
					t.Run(id, func(t *testing.T) {
						f := node.For(t)
						task, pids := runWithCompany(f, id, append(inCgroup(id+"-parent", id), pidNamespace...)...)
						freeze(f, task)
						end(f, task)
						requireAllGone(f, id, pids)
					})
				}
			})
		}
	}
}

func inCgroup(parent, name string) []oci.SpecOpts {
	return []oci.SpecOpts{oci.WithCgroup(filepath.Join("/", parent, name))}
}

func loseRuntimeState(f *harness.Fixture, id string) {
	f.T.Helper()
	dir := f.HostPath(filepath.Join(runtimeRoot(f), id))
	require.DirExists(f.T, dir)
	f.Must(os.RemoveAll(dir))
}

// In a shared pid namespace the end of init does not end the others, and runc no longer knows of any.
func TestStockStopAfterTheRuntimeLostItsState(t *testing.T) {
	t.Parallel()
	for how, end := range map[string]func(*harness.Fixture, containerd.Task){
		"SIGTERM": func(f *harness.Fixture, task containerd.Task) {
			require.NoError(f.T, task.Kill(within(f, deleteDeadline), syscall.SIGTERM), "Kill")
			awaitRecorded(f, requireToldExit(f, task, 42))
		},
		"SIGKILL":       forcedEnds["SIGKILL"],
		"forced delete": forcedEnds["forced delete"],
	} {
		t.Run(how, func(t *testing.T) {
			f := parallelNode(t, harness.Options{})
			task, pids := runWithCompany(f, "forgotten", sharedPids...)
			loseRuntimeState(f, "forgotten")
			end(f, task)
			requireAllGone(f, "forgotten", pids)
		})
	}
}

func TestStockFailedCreateLeavesNoProcess(t *testing.T) {
	t.Parallel()
	freeze := func(f *harness.Fixture) { cgroupAt(f, "freezer", f.Namespace, "doomed").freeze() }
	for name, c := range map[string]struct {
		hangs     bool
		meanwhile func(*harness.Fixture)
	}{
		"fails":                    {},
		"fails in a frozen cgroup": {meanwhile: freeze},
		"fails and has no state":   {meanwhile: func(f *harness.Fixture) { loseRuntimeState(f, "doomed") }},
		"hangs":                    {hangs: true},
		"hangs in a frozen cgroup": {hangs: true, meanwhile: freeze},
	} {
		t.Run(name, func(t *testing.T) {
			f := parallelNode(t, harness.Options{
				RuntimeWrapper: `[ "$verb" = create ] && { "$runtime" "$@" || exit; echo >>"$shared/made"; ` + awaitShared("fail") + `; exit 1; }`,
			})
			container, err := f.NewContainer(f.Ctx, harness.Container{ID: "doomed", Steps: "mark ran"})
			f.Must(err)
			ctx := f.Ctx
			if c.hangs {
				ctx = within(f, 6*time.Second)
			}
			created := inBackground(func() error { return errorOf(container.NewTask(ctx, cio.NullIO)) })
			f.AwaitMark("made")
			pids := cgroupAt(f, "freezer", f.Namespace, "doomed").pids()
			require.NotEmpty(t, pids)
			if c.meanwhile != nil {
				c.meanwhile(f)
			}
			if !c.hangs {
				f.Must(f.Trigger("fail"))
			}

			require.Error(t, created())
			for _, pid := range pids {
				f.Must(f.AwaitEnd(f.Ctx, pid))
			}
			requireNoTrace(f, "doomed")
			assert.Zero(t, f.Marks("ran"))
		})
	}
}
