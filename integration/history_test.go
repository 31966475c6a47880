package integration

import (
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"strconv"
	"strings"
	"syscall"
	"testing"

	containerd "github.com/containerd/containerd/v2/client"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	cri "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/sandboxshim/sandboxshim/integration/internal/harness"
	"github.com/sandboxshim/sandboxshim/ledger"
)

func TestExitsOfAPodByItsName(t *testing.T) {
	f, runtime, _ := criNode(t)
	onNode := &cri.NamespaceOption{Network: cri.NamespaceMode_NODE, Pid: cri.NamespaceMode_CONTAINER}
	config := &cri.PodSandboxConfig{
		Metadata:     &cri.PodSandboxMetadata{Name: "web-5d9-abc", Namespace: "shop", Uid: "1234"},
		LogDirectory: filepath.Join(f.Dir, "logs"),
		Linux:        &cri.LinuxPodSandboxConfig{SecurityContext: &cri.LinuxSandboxSecurityContext{NamespaceOptions: onNode}},
	}
	f.Must(os.MkdirAll(filepath.Join(config.LogDirectory, "app"), 0o700))
	pod, err := runtime.RunPodSandbox(f.Ctx, &cri.RunPodSandboxRequest{Config: config})
	f.Must(err)
	start := func(attempt uint32, command ...string) error {
		container, err := runtime.CreateContainer(f.Ctx, &cri.CreateContainerRequest{
			PodSandboxId: pod.PodSandboxId, SandboxConfig: config,
			Config: &cri.ContainerConfig{
				Metadata: &cri.ContainerMetadata{Name: "app", Attempt: attempt}, LogPath: fmt.Sprintf("app/%d.log", attempt),
				Image: &cri.ImageSpec{Image: harness.Image}, Command: command,
				Linux: &cri.LinuxContainerConfig{SecurityContext: &cri.LinuxContainerSecurityContext{NamespaceOptions: onNode}},
			},
		})
		f.Must(err)
		return errorOf(runtime.StartContainer(f.Ctx, &cri.StartContainerRequest{ContainerId: container.ContainerId}))
	}
	require.ErrorContains(t, start(0, "/no-such-program"), "/no-such-program")
	f.Must(start(1))
	assert.Contains(t, f.Output("sandboxctl", "status"), "shop/web-5d9-abc/app")
	assert.Contains(t, f.Output("sandboxctl", "status", "--json"), `"pod_name":"web-5d9-abc","pod_uid":"1234","container_name":"app","attempt":1,`)
	f.Must(errorOf(runtime.RemovePodSandbox(f.Ctx, &cri.RemovePodSandboxRequest{PodSandboxId: pod.PodSandboxId})))

	var runs []ledger.Identity
	for line := range strings.Lines(f.Output("sandboxctl", "exits", "--pod", "shop/web", "--json")) {
		runs = append(runs, ledger.Identity{})
		f.Must(json.Unmarshal([]byte(line), &runs[len(runs)-1]))
	}
	want := func(attempt uint32) ledger.Identity {
		return ledger.Identity{PodNamespace: "shop", PodName: "web-5d9-abc", PodUID: "1234", ContainerName: "app", Attempt: &attempt, Image: harness.Image}
	}
	assert.Equal(t, []ledger.Identity{want(0), want(1)}, runs)
	assert.Regexp(t, `failed to start: OCI runtime create failed: .*/no-such-program`, f.Output("sandboxctl", "exits", "--pod", "web"))
	assert.True(t, f.Record(pod.PodSandboxId).Pause)
}

func TestExitsSaysWhoSentTheSignal(t *testing.T) {
	f := parallelNode(t, harness.Options{})
	run := func(id, steps string) containerd.Task {
		task := f.Run(harness.Container{ID: id, Steps: steps + " mark " + id + " pause"}, nil)
		f.AwaitMark(id)
		return task
	}
	polite, deaf, victim := run("polite", "trap TERM 0"), run("deaf", "note TERM heard"), run("victim", "")
	f.Must(polite.Kill(f.Ctx, syscall.SIGTERM))
	f.Must(deaf.Kill(f.Ctx, syscall.SIGTERM))
	f.AwaitMark("heard")
	f.Must(f.KillServer(f.Ctx))
	f.Must(deaf.Kill(f.Ctx, syscall.SIGKILL))
	f.Must(f.Signal(int(victim.Pid()), syscall.SIGKILL))
	for task, why := range map[containerd.Task]string{
		polite: "stopped", deaf: "killed after SIGTERM was ignored", victim: "killed from outside (SIGKILL)",
	} {
		f.Wait(task)
		assert.Contains(t, f.Output("sandboxctl", "exits", task.ID()), "  "+why+"\n")
	}
}

func TestFailedStartIsOneRowWithTheRuntimesError(t *testing.T) {
	f := parallelNode(t, harness.Options{})
	f.Must(f.WrapRuntime(`[ "$verb" = start ] && { echo "out of luck" >&2; exit 1; }`))
	task := f.Create(harness.Container{ID: "job", Steps: "pause"}, nil)
	require.ErrorContains(t, task.Start(f.Ctx), "out of luck")
	f.Must(errorOf(task.Delete(f.Ctx, containerd.WithProcessKill)))
	assert.Contains(t, f.Record("job").StartError, "out of luck")
	assert.Regexp(t, "^ID .*\njob .* failed to start: .*out of luck.*\n$", f.Output("sandboxctl", "exits", "--all"))
	assert.EqualValues(t, 1, sample(f, `exits_total{reason="start_failed"}`))
}

// sample returns a metric's value, or -1 if it is absent.
func sample(f *harness.Fixture, name string) float64 {
	f.T.Helper()
	text := f.Output("sandboxctl", "--root", f.Root(), "metrics")
	match := regexp.MustCompile(`(?m)^sandbox_shim_` + regexp.QuoteMeta(name) + ` (\S+)$`).FindStringSubmatch(text)
	if match == nil {
		return -1
	}
	value, err := strconv.ParseFloat(match[1], 64)
	f.Must(err)
	return value
}

func TestMetricsThroughFaults(t *testing.T) {
	f := parallelNode(t, harness.Options{Settings: "ledger_max_runs = 1"})
	for _, id := range []string{"one", "two", "three"} {
		requireExit(f, f.Run(harness.Container{ID: id, Steps: "exit 1"}, nil), 1)
	}
	f.Run(harness.Container{ID: "lost", Steps: "pause"}, nil)
	late := f.Run(harness.Container{ID: "late", Steps: "await go exit 0"}, nil)
	assert.EqualValues(t, 2, sample(f, `tasks{status="running"}`))
	assert.EqualValues(t, 2, sample(f, fmt.Sprintf(`keepers{version=%q}`, awaitServer(f).Server.Version)))
	assert.Zero(t, sample(f, "exits_during_outage_total"))
	f.Must(f.Signal(keeperPid(f, "lost"), syscall.SIGKILL))
	f.AwaitEvent(topicExit, "lost", "")
	f.Eventually("retention has run", func() bool { return sample(f, "ledger_runs") == 2 })

	restarts := sample(f, "server_restarts_total")
	f.Down(syscall.SIGKILL)
	endNow(f, "go", late)
	f.Eventually("the exit waits for containerd", func() bool { return sample(f, "undelivered_events") > 0 })
	f.Must(f.KillServer(f.Ctx))
	f.Eventually("a new server has the event", func() bool {
		return sample(f, "server_restarts_total") == restarts+1 && sample(f, "oldest_undelivered_event_age_seconds") > 0
	})
	for name, want := range map[string]float64{
		`exits_total{reason="error"}`: 3, `exits_total{reason="completed"}`: 1, `exits_total{reason="shim_lost"}`: 1,
		"lost_keepers_total": 1, "exits_during_outage_total": 1, `ledger_faults{kind="unwritten"}`: 0,
	} {
		assert.Equal(t, want, sample(f, name), name)
	}
	f.Up()
	f.Eventually("the event is delivered", func() bool { return sample(f, "oldest_undelivered_event_age_seconds") == 0 })
}
