package integration

import (
	"syscall"
	"testing"

	containerd "github.com/containerd/containerd/v2/client"
	"github.com/containerd/containerd/v2/pkg/oci"
	"github.com/stretchr/testify/assert"
	cri "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/sandboxshim/sandboxshim/integration/internal/harness"
	"github.com/sandboxshim/sandboxshim/integration/internal/kubenode"
)

func TestOnlyTheContainersStopSignalAsksItToStop(t *testing.T) {
	f := parallelNode(t, harness.Options{})
	signalled := func(id, stopSignal, name string, signal syscall.Signal) containerd.Task {
		steps := "note " + name + " heard-" + id + " mark " + id + " await go exit 1"
		task := f.Run(harness.Container{ID: id, Steps: steps, Labels: map[string]string{containerd.StopSignalLabel: stopSignal}}, nil)
		f.AwaitMark(id)
		f.Must(task.Kill(f.Ctx, signal))
		f.AwaitMark("heard-" + id)
		return task
	}
	deaf, dumped := signalled("deaf", "SIGUSR1", "USR1", syscall.SIGUSR1), signalled("dumped", "SIGTERM", "QUIT", syscall.SIGQUIT)
	f.Must(deaf.Kill(f.Ctx, syscall.SIGKILL))
	f.Wait(deaf)
	f.Must(f.Trigger("go"))
	f.Wait(dumped)
	assert.Equal(t, "deaf: killed after SIGUSR1 was ignored\ndumped: exited with an error\n",
		f.Output("sandboxctl", "exits", "--failed", "--format", "{{.ID}}: {{.Why}}"))
}

func TestCausesInAPod(t *testing.T) {
	t.Parallel()
	n := kubenode.NewCRI(t, harness.Options{})
	config := n.PodConfig("report-x7k2p")
	config.Labels = map[string]string{"job-name": "report"}
	pod, err := n.Runtime.RunPodSandbox(n.Ctx, &cri.RunPodSandboxRequest{Config: config})
	n.Must(err)
	runAndStop := func(name, mark string, attempt uint32, steps string, signal cri.Signal, grace int64) string {
		container := n.ContainerConfig(name, steps+" mark "+mark+" pause")
		container.Metadata.Attempt, container.StopSignal = attempt, signal
		created, err := n.Runtime.CreateContainer(n.Ctx, &cri.CreateContainerRequest{PodSandboxId: pod.PodSandboxId, SandboxConfig: config, Config: container})
		n.Must(err)
		n.Must(errorOf(n.Runtime.StartContainer(n.Ctx, &cri.StartContainerRequest{ContainerId: created.ContainerId})))
		n.AwaitMark(mark)
		n.Must(errorOf(n.Runtime.StopContainer(n.Ctx, &cri.StopContainerRequest{ContainerId: created.ContainerId, Timeout: grace})))
		return created.ContainerId
	}
	runAndStop("app", "probed", 0, "trap TERM 0", cri.Signal_SIGNAL_RUNTIME_DEFAULT, 600)
	last := runAndStop("app", "deleted", 1, "trap TERM 143", cri.Signal_SIGNAL_RUNTIME_DEFAULT, 600)
	assert.Equal(t, "143\n143\n", n.Output("env", "CONTAINERD_NAMESPACE=", "sandboxctl", "wait", "containerd://"+last, last[:12]))
	out, _ := n.Command(n.Ctx, "env", "CONTAINERD_NAMESPACE=", "sandboxctl", "wait", "--rm", last).CombinedOutput()
	assert.Contains(t, string(out), "leave out --rm")
	// A script's "wait db" must not get the exit of a pod whose ID happens to start so.
	out, _ = n.Command(n.Ctx, "env", "CONTAINERD_NAMESPACE=", "sandboxctl", "wait", last[:4]).CombinedOutput()
	assert.Contains(t, string(out), "no such container")
	runAndStop("sidecar", "deaf", 0, "note USR1 heard note TERM heard", cri.Signal_SIGNAL_SIGUSR1, 1)
	n.RemovePods()

	assert.Equal(t, "report 0 restarted true\nreport 143 stopped false\nreport 137 stop_ignored true\n",
		n.Output("env", "CONTAINERD_NAMESPACE=", "sandboxctl", "exits", "--format", "{{.Owner}} {{.ExitCode}} {{.Reason}} {{.Failed}}"))
	assert.EqualValues(t, 1, sample(n.Fixture, `failures_total{reason="restarted"}`))
	assert.Zero(t, sample(n.Fixture, `exits_total{reason="killed"}`))
}

func TestUpgradeAndStatusThroughTheProxy(t *testing.T) {
	f := parallelNode(t, harness.Options{})
	f.Run(harness.Container{ID: "service", Steps: "pause"}, nil)
	f.StartProxy()
	assert.NotContains(t, f.Output("sandboxctl", "--address", f.ProxyAddress(), "status", "--json"), `"server":null`)
	assert.Contains(t, f.Output("sandboxctl", "--address", f.ProxyAddress(), "upgrade"), "handed 1 keeper over")
}

// The ledger has the name that a container had at Create, which exits takes. It is no ground for a removal.
func TestWaitRemovesNoContainerByItsFormerName(t *testing.T) {
	f := parallelNode(t, harness.Options{})
	f.Wait(f.Run(harness.Container{
		ID: "job", Steps: "exit 42", Labels: map[string]string{"nerdctl/name": "kept"},
		Spec: []oci.SpecOpts{oci.WithAnnotations(map[string]string{"nerdctl/name": "web"})},
	}, nil))
	assert.Equal(t, "42\n42\n", f.Output("sandboxctl", "wait", "web", "kept"))
	out, _ := f.Command(f.Ctx, "sandboxctl", "wait", "--rm", "web").CombinedOutput()
	assert.Contains(t, string(out), "no such container")
}
