package integration

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	runcoptions "github.com/containerd/containerd/api/types/runc/options"
	"github.com/containerd/containerd/v2/pkg/oci"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sandboxshim/sandboxshim/integration/internal/harness"
)

// A package upgrade can move runc, as from /usr/sbin to /usr/bin.
func TestStockRuntimeMovesOnPath(t *testing.T) {
	elsewhere := t.TempDir()
	f := parallelNode(t, harness.Options{Path: []string{elsewhere}})
	task := f.Run(harness.Container{ID: "steady", Steps: "pause"}, nil)
	f.Must(os.Rename(filepath.Join(f.BinDir(), "runc"), filepath.Join(elsewhere, "runc")))
	awaitRecorded(f, requireOthersServed(f, task)...)
}

// cgroup v1 counts an OOM kill only in the victim's own cgroup, not in the one whose limit was reached.
func TestStockOOMKillInAChildCgroup(t *testing.T) {
	t.Parallel()
	for name, outage := range map[string]bool{"containerd is up": false, "containerd is down": true} {
		t.Run(name, func(t *testing.T) {
			f := parallelNode(t, harness.Options{})
			limit := []oci.SpecOpts{oci.WithMemoryLimit(32 << 20), oci.WithMemorySwap(32 << 20)}
			task := f.Run(harness.Container{ID: "nested", Steps: "await go alloc 256", Spec: limit}, nil)
			cgroupAt(f, "memory", f.Namespace, "nested").moveToChild(task.Pid())
			if outage {
				f.Down(syscall.SIGKILL)
			}
			endNow(f, "go", task)
			if outage {
				f.Up()
			}

			awaitRecorded(f, requireToldExit(f, task, 137))
			f.AwaitEvent(topicDelete, "nested", "")
			told := story(harness.Distinct(f.Events.Of("nested")))
			assert.Equal(t, []string{"oom", "exit", "delete"}, told[max(len(told)-3, 0):])
			if hasLedger() {
				record := f.Record("nested")
				assert.True(t, record.OOMKilled, "the ledger's OOMKilled")
				assert.Positive(t, record.OOMKills, "the ledger's OOMKills")
			}
		})
	}
}

// cgroup v1 forgets a kill with the child cgroup that it was in.
func TestStockOOMKillOfInitAfterOneInAChildCgroupThatIsGone(t *testing.T) {
	f := parallelNode(t, harness.Options{})
	limit := []oci.SpecOpts{oci.WithMemoryLimit(32 << 20), oci.WithMemorySwap(32 << 20)}
	task := f.Run(harness.Container{ID: "nested", Steps: "await init alloc 256", Spec: limit}, nil)
	exec := f.Exec(task, "exec", "await exec alloc 256", nil)
	child := cgroupAt(f, "memory", f.Namespace, "nested").moveToChild(exec.Pid())
	endNow(f, "exec", exec)
	f.AwaitEvent(topicOOM, "nested", "")
	f.Wait(exec)
	f.Delete(exec)
	f.Eventually("the child cgroup is removed", func() bool { return os.Remove(child.file("")) == nil })
	f.Must(f.SyncEvents(f.Ctx))
	before := len(f.Events.Of("nested"))

	endNow(f, "init", task)
	awaitRecorded(f, requireToldExit(f, task, 137))
	assert.Contains(t, story(eventsOf(f, "nested")[before:]), "oom")
	if hasLedger() {
		assert.True(t, f.Record("nested").OOMKilled, "the ledger's OOMKilled")
	}
}

// The kernel counts kills without naming the victim.
func TestStockOOMKillOfAnExecIsNotBlamedForInitsDeath(t *testing.T) {
	f := parallelNode(t, harness.Options{})
	limit := []oci.SpecOpts{oci.WithMemoryLimit(32 << 20), oci.WithMemorySwap(32 << 20)}
	for round := range 5 {
		id := fmt.Sprint("round", round)
		task := f.Run(harness.Container{ID: id, Steps: "pause", Spec: limit}, nil)
		require.EqualValues(t, 137, f.Wait(f.Exec(task, "hog", "alloc 256", nil)).Code)
		f.Must(f.Signal(int(task.Pid()), syscall.SIGKILL))
		assert.EqualValues(t, 137, f.Wait(task).Code)
		f.AwaitEvent(topicOOM, id, "")
		if hasLedger() {
			record := f.Record(id)
			assert.False(t, record.OOMKilled, "the ledger's OOMKilled")
			assert.Positive(t, record.OOMKills, "the ledger's OOMKills")
		}
	}
}

func TestStockRestoreWorksInTheTasksWorkDirectory(t *testing.T) {
	f := parallelNode(t, harness.Options{RuntimeWrapper: withoutCRIU})
	f.Run(harness.Container{ID: "restored", Steps: "pause"}, nil, asTaskOptions(&runcoptions.Options{CriuImagePath: "/run/image"}))
	path := recordedCall(f, "restore", "restored").value("--work-path")
	require.NotEmpty(t, path, "restore got no --work-path")
	// The bundle has a link to the work directory.
	assert.Equal(t, f.Output("realpath", filepath.Join(f.Bundle("restored"), "work")), f.Output("realpath", path))
}

// The stock shim leaves warnings in the bundle's log.json. Ours keeps no such file, so it logs them.
func TestStockRuntimeWarningsAreLogged(t *testing.T) {
	f := parallelNode(t, harness.Options{RuntimeWrapper: runtimeLogs(`{"level":"warning","msg":"mind the '"$verb"'"}`)})
	task := f.Run(harness.Container{ID: "warned", Steps: "await go"}, nil)
	requireExecExit(f, task, f.Exec(task, "exec", "exit 3", nil), 3)
	pids, err := task.Pids(f.Ctx)
	f.Must(err)
	assert.Len(t, pids, 1, "the list of pids comes with a warning too")
	log := f.ContainerdLog()
	if !hasLedger() {
		log = filepath.Join(f.Bundle("warned"), "log.json")
	}
	for _, verb := range []string{"create", "start", "exec"} {
		f.Eventually("the warning of "+verb+" is in "+log, func() bool { return strings.Contains(string(readInNode(f, log)), "mind the "+verb) })
	}
	endNow(f, "go")
	requireToldExit(f, task, 0)
}
