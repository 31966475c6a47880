package integration

import (
	"context"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"

	taskapi "github.com/containerd/containerd/api/runtime/task/v3"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	cri "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/sandboxshim/sandboxshim/integration/internal/harness"
	"github.com/sandboxshim/sandboxshim/integration/internal/kubenode"
)

// criJob is a container that CRI has created, on a node whose OCI runtime can be held up.
type criJob struct {
	*kubenode.CRI
	id string
}

// holdableRuntime waits at a verb for as long as the file hold-VERB exists, and then fails if fail-VERB does.
const holdableRuntime = `
if [ -e "$shared/hold-$verb" ]; then echo >>"$shared/held-$verb"; fi
while [ -e "$shared/hold-$verb" ]; do sleep 0.05; done
if [ -e "$shared/fail-$verb" ]; then exit 1; fi`

func newCRIJob(t *testing.T, steps string, resources *cri.LinuxContainerResources) criJob {
	t.Helper()
	n := parallelCRI(t, harness.Options{})
	n.Must(n.WrapRuntime(holdableRuntime))
	podConfig, config := n.PodConfig("pod"), n.ContainerConfig("job", steps)
	config.Linux.Resources = resources
	pod, err := n.Runtime.RunPodSandbox(n.Ctx, &cri.RunPodSandboxRequest{Config: podConfig})
	n.Must(err)
	created, err := n.Runtime.CreateContainer(n.Ctx, &cri.CreateContainerRequest{PodSandboxId: pod.PodSandboxId, SandboxConfig: podConfig, Config: config})
	n.Must(err)
	return criJob{n, created.ContainerId}
}

func (j criJob) start(ctx context.Context) error {
	return errorOf(j.Runtime.StartContainer(ctx, &cri.StartContainerRequest{ContainerId: j.id}))
}

// startUntil returns when StartContainer is held up at a verb of the runtime.
func (j criJob) startUntil(ctx context.Context, verb string) {
	j.hold(verb)
	go func() { _ = j.start(ctx) }()
	j.AwaitMark("held-" + verb)
}

// killContainerdBeforeStart leaves a created task, with a Start that no server has begun.
func (j criJob) killContainerdBeforeStart() {
	j.startUntil(j.Ctx, "create")
	server, allow := serverPid(j.Fixture), banNextServer(j.Fixture)
	j.Must(j.Arm("request.Start", "crash"))
	j.release("create")
	j.Must(j.AwaitEnd(j.Ctx, server))
	j.Down(syscall.SIGKILL)
	allow()
	awaitServer(j.Fixture)
}

func (j criJob) hold(verb string)    { j.Must(j.Trigger("hold-" + verb)) }
func (j criJob) release(verb string) { j.Must(os.Remove(filepath.Join(j.SharedDir(), "hold-"+verb))) }

func (j criJob) requireState(want cri.ContainerState) {
	j.T.Helper()
	status := j.ContainerStatus(j.id)
	require.Equal(j.T, want.String(), status.State.String(), "code %d: %s %s", status.ExitCode, status.Reason, status.Message)
}

func (j criJob) awaitPoint(point string) {
	j.Eventually("the server reaches "+point, func() bool { return slices.Contains(j.Trace(), point) })
}

// A containerd that gets SIGTERM closes its socket and cancels StartContainer, whose clean-up then races its exit.
// The test takes those steps itself, so that the clean-up wins.
func TestContainerOutlivesASIGTERMInsideStartContainer(t *testing.T) {
	t.Parallel()
	for name, endsAtOnce := range map[string]bool{"it runs on": false, "it ends at once": true} {
		t.Run(name, func(t *testing.T) {
			j := newCRIJob(t, "mark ran echo first await go echo last exit 42", nil)
			if endsAtOnce {
				j.Must(j.Trigger("go"))
			}
			ctx, cancel := context.WithCancel(j.Ctx)
			j.startUntil(ctx, "start")
			j.Must(os.Remove(j.HostPath(j.Address())))
			cancel()
			j.awaitPoint("request.Kill")
			j.release("start")
			j.AwaitMark("ran")
			j.Down(syscall.SIGTERM)
			j.Recover()
			if j.Up(); !endsAtOnce {
				j.requireState(cri.ContainerState_CONTAINER_RUNNING)
				j.Must(j.Trigger("go"))
			}
			requireCRIExit(j.CRI, j.id, 42)
			j.Eventually("the log has the last line", func() bool {
				log, _ := os.ReadFile(j.ContainerStatus(j.id).LogPath)
				return strings.HasSuffix(string(log), " last\n")
			})
		})
	}
}

func TestCanceledStartContainerIsUndoneWhileContainerdStays(t *testing.T) {
	j := newCRIJob(t, "pause", nil)
	ctx, cancel := context.WithCancel(j.Ctx)
	j.startUntil(ctx, "start")
	cancel()
	j.awaitPoint("request.Kill")
	j.release("start")
	j.Eventually("CRI gives the start up", func() bool { return j.ContainerStatus(j.id).Reason == "StartError" })
	requireNoTrace(j.Fixture, j.id)
}

// A CRI that starts kills and deletes a task that was only created. If containerd stops in between, the next must not take the 137 for the job's.
func TestTaskThatCRIKilledBeforeItsStartIsStillCreated(t *testing.T) {
	t.Parallel()
	for name, deleted := range map[string]bool{"killed": false, "killed and deleted": true} {
		t.Run(name, func(t *testing.T) {
			j := newCRIJob(t, "mark ran exit 42", nil)
			j.killContainerdBeforeStart()
			shim := j.Shim(j.id)
			j.Must(errorOf(shim.Kill(j.Ctx, &taskapi.KillRequest{ID: j.id, Signal: uint32(syscall.SIGKILL), All: true})))
			j.Must(errorOf(shim.Wait(j.Ctx, &taskapi.WaitRequest{ID: j.id})))
			if j.Must(shim.Close()); deleted {
				deleteUnheard(j.Fixture, j.id)
			}
			j.Recover()
			j.Up()
			j.requireState(cri.ContainerState_CONTAINER_CREATED)
			j.Must(j.start(j.Ctx))
			assert.EqualValues(t, 42, j.AwaitExit(j.id).ExitCode)
			assert.Equal(t, 1, j.Marks("ran"))
		})
	}
}

func TestCRITakesOverAStartInFlight(t *testing.T) {
	t.Parallel()
	for name, code := range map[string]uint32{"it succeeds": 42, "it fails": 137} {
		t.Run(name, func(t *testing.T) {
			j := newCRIJob(t, "exit 42", nil)
			j.startUntil(j.Ctx, "start")
			j.Down(syscall.SIGKILL)
			j.Up()
			if j.requireState(cri.ContainerState_CONTAINER_RUNNING); code == 137 {
				j.Must(j.Trigger("fail-start"))
			}
			j.release("start")
			requireCRIExit(j.CRI, j.id, code)
		})
	}
}

func TestStartThatNoServerHasBegunIsDroppedWithCRI(t *testing.T) {
	j := newCRIJob(t, "mark ran exit 42", nil)
	j.killContainerdBeforeStart()
	j.Up()
	j.requireState(cri.ContainerState_CONTAINER_CREATED)
	assert.Zero(t, j.Marks("ran"))
}

// CRI saves an OOM kill some time after containerd has taken the event. The test takes that back, as if containerd had died first.
func TestCRIHearsAgainOfAnOOMKillThatItHadNotSaved(t *testing.T) {
	t.Parallel()
	for name, deleted := range map[string]bool{"stopped": false, "deleted": true} {
		t.Run(name, func(t *testing.T) {
			const limit = 32 << 20
			j := newCRIJob(t, "await go alloc 256 pause", &cri.LinuxContainerResources{MemoryLimitInBytes: limit, MemorySwapLimitInBytes: limit})
			j.Must(j.start(j.Ctx))
			statusFile := filepath.Join(j.Root(), "io.containerd.grpc.v1.cri/containers", j.id, "status")
			running, err := os.ReadFile(statusFile)
			j.Must(err)
			j.hold("delete")
			j.Must(j.Trigger("go"))
			j.AwaitMark("held-delete")
			j.AwaitEvent(topicExit, j.id, "") // It follows the OOM event.
			j.Down(syscall.SIGKILL)
			j.Must(os.WriteFile(statusFile, running, 0o600))
			if j.release("delete"); deleted {
				deleteUnheard(j.Fixture, j.id)
			}
			j.Up()
			requireCRIExit(j.CRI, j.id, 137)
			j.Eventually("CRI says OOMKilled", func() bool { return j.ContainerStatus(j.id).Reason == "OOMKilled" })
		})
	}
}

// A CRI that starts allows 10 s for deleting all stopped tasks. So it must find nothing slow left to do.
func TestContainerThatEndsDuringAnOutageIsRemovedAheadOfCRI(t *testing.T) {
	t.Parallel()
	for name, slow := range map[string]bool{"in time": false, "too slowly": true} {
		t.Run(name, func(t *testing.T) {
			j := newCRIJob(t, "await go exit 42", nil)
			j.Must(j.start(j.Ctx))
			j.hold("delete")
			j.Down(syscall.SIGKILL)
			j.Must(j.Trigger("go"))
			j.AwaitMark("held-delete")
			if slow {
				j.Up()
				j.requireState(cri.ContainerState_CONTAINER_RUNNING)
				j.release("delete")
			} else {
				j.release("delete")
				shim := j.Shim(j.id)
				j.Must(errorOf(shim.Wait(j.Ctx, &taskapi.WaitRequest{ID: j.id})))
				j.Must(shim.Close())
				assert.NoFileExists(t, j.HostPath(filepath.Join(j.Bundle(j.id), "rootfs/workload")))
				j.hold("delete") // A second run would keep CRI waiting.
				j.Up()
				j.requireState(cri.ContainerState_CONTAINER_EXITED)
				j.release("delete")
			}
			requireCRIExit(j.CRI, j.id, 42)
			assert.Equal(t, 1, j.Marks("held-delete"))
		})
	}
}
