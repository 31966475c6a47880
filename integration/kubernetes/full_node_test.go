//go:build kubernetes

package kubernetes

import (
	"flag"
	"fmt"
	"slices"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	cri "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/sandboxshim/sandboxshim/integration/internal/harness"
	"github.com/sandboxshim/sandboxshim/integration/internal/kubenode"
	"github.com/sandboxshim/sandboxshim/internal/build/version"
)

var fullNodePods = flag.Int("full.pods", 250, "the pods of a full node, each with two containers")

// realOutcome is what CRI should say of each container of a full node.
var realOutcome = fmt.Sprint(cri.ContainerState_CONTAINER_EXITED, " 42")

// endFullNodeInAnOutage fills a node, stops its containerd and ends every container. It returns their IDs.
func endFullNodeInAnOutage(n *kubenode.CRI, outage time.Duration) (ids []string) {
	// So many containers that polled for a file would take all the CPU.
	const steps = "trap USR1 42 echo output mark ready pause"
	for i := range *fullNodePods {
		ids = append(ids, n.RunPod(fmt.Sprint("pod", i), steps, steps)...)
	}
	n.Eventually("all are ready", func() bool { return n.Marks("ready") == len(ids) })
	n.Down(syscall.SIGTERM)
	for _, p := range n.Processes() {
		if slices.Contains(p.Args, "USR1") {
			n.Must(n.Signal(p.Pid, syscall.SIGUSR1))
		}
	}
	time.Sleep(outage) // The outage's length is the case, and no wait for a condition.
	return ids
}

func countOutcomes(n *kubenode.CRI, ids []string) map[string]int {
	outcomes := map[string]int{}
	for _, id := range ids {
		status := n.AwaitExit(id)
		outcomes[fmt.Sprint(status.State, " ", status.ExitCode)]++
	}
	return outcomes
}

// A CRI that starts deletes all stopped tasks at once, and calls those unknown that take over 10 s.
func TestFullNodeEndsDuringAnOutage(t *testing.T) {
	notShort(t)
	for _, outage := range []time.Duration{10 * time.Second, time.Second} {
		t.Run(outage.String(), func(t *testing.T) {
			n := kubenode.NewCRI(t, harness.Options{})
			ids := endFullNodeInAnOutage(n, outage)
			timeUp(n)
			assert.Equal(t, map[string]int{realOutcome: len(ids)}, countOutcomes(n, ids))
		})
	}
}

// BenchmarkFullNode times recover and containerd's start, until CRI has an outcome for every container. Give it -benchtime 1x.
func BenchmarkFullNode(b *testing.B) {
	for _, end := range []string{"restart", "reboot"} {
		for _, runtime := range []string{version.RuntimeName, harness.StockRuntime} {
			b.Run(end+"/"+runtime, func(b *testing.B) {
				b.Setenv("SANDBOX_TEST_RUNTIME", runtime)
				n := kubenode.NewCRI(b, harness.Options{})
				// Under the stock shim, containerd can need over a minute to start. Its own time limits are already set.
				b.Setenv("SANDBOX_TEST_SLOWDOWN", "10")
				ids := endFullNodeInAnOutage(n, 10*time.Second)
				if end == "reboot" {
					n.Must(n.Reboot())
				}
				began := time.Now()
				if runtime == version.RuntimeName {
					n.Recover()
				}
				b.ReportMetric(time.Since(began).Seconds(), "recover-s")
				n.Up()
				b.ReportMetric(time.Since(began).Seconds(), "ready-s")
				for _, p := range n.Processes() {
					if p.Name == "containerd" {
						b.ReportMetric(p.CPU.Seconds(), "containerd-cpu-s")
						b.ReportMetric(p.ChildrensCPU.Seconds(), "shim-commands-cpu-s")
					}
				}
				b.ReportMetric(float64(countOutcomes(n, ids)[realOutcome]), "real-exits")
				b.ReportMetric(time.Since(began).Seconds(), "outcomes-s")
				b.ReportMetric(0, "ns/op")
			})
		}
	}
}
