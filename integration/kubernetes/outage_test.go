//go:build kubernetes

package kubernetes

import (
	"compress/gzip"
	"errors"
	"fmt"
	"io"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sandboxshim/sandboxshim/integration/internal/harness"
	"github.com/sandboxshim/sandboxshim/integration/internal/kubenode"
)

type object = kubenode.Object

// One outage serves all the cases, since a cluster takes long to start and the kubelet long to notice containerd's return.
func TestPodsAcrossAnOutage(t *testing.T) {
	t.Parallel()
	const rotatedLines = 40_000
	c := kubenode.New(t, kubenode.Options{
		Kubelet: "containerLogMaxSize: 1Mi\ncontainerLogMaxFiles: 20\ncontainerLogMonitorInterval: 3s\n",
	})
	// Each container marks its name when it starts, and ends in the outage.
	ending := func(name, steps string) object { return c.Container(name, "mark "+name+" await go "+steps) }
	c.Create(
		c.Job(c.Pod("succeeds", ending("succeeds", "exit 0"))),
		c.Job(c.Pod("fails", ending("fails", "echo reason exit 42").With("terminationMessagePolicy", "FallbackToLogsOnError"))).
			With("spec.podFailurePolicy.rules", []object{{"action": "FailJob", "onExitCodes": object{"operator": "In", "values": []int{42}}}}),
		c.Pod("staged", c.Container("main", "mark main")).With("spec.initContainers", []object{
			c.Container("sidecar", "trap TERM 0 mark sidecar pause").With("restartPolicy", "Always"),
			ending("init", "count 0 100000 exit 0"),
		}),
		c.Pod("hog", ending("hog", "alloc 512").With("resources.limits.memory", "64Mi")),
		c.Pod("graceful", c.Container("graceful", "note TERM term mark graceful await go exit 7")).
			With("spec.terminationGracePeriodSeconds", 600).With("metadata.finalizers", []string{"example.com/keep"}),
		c.Pod("rotated", c.Container("rotated", fmt.Sprintf("count 0 %[1]d mark rotated await go count %[1]d %[1]d await later count %[2]d %[1]d pause", rotatedLines, 2*rotatedLines))),
	)
	names := []string{"succeeds", "fails", "sidecar", "init", "hog", "graceful", "rotated"}
	for _, name := range names {
		c.AwaitMark(name)
	}
	rotated := c.AwaitPhase("rotated", "Running")
	c.Eventually("the log is rotated", func() bool { return len(logFiles(c, rotated)) > 1 })
	// What containerd has read and not yet written would die with it.
	awaitLog(c, rotated, harness.Numbered(0, rotatedLines))
	c.AwaitPhase("graceful", "Running")
	c.Must(c.Call(http.MethodDelete, kubenode.Pods+"/graceful", nil, nil))
	c.AwaitMark("term")

	c.Down(syscall.SIGKILL)
	filesBefore := len(logFiles(c, rotated))
	from := time.Now().Truncate(time.Second)
	c.Must(c.Trigger("go"))
	awaitNoWorkload(c.CRI, "succeeds", "fails", "init", "hog", "graceful")
	to := time.Now()
	c.Up()

	requireEnd := func(t *testing.T, status kubenode.ContainerStatus, code int, reason string) {
		t.Helper()
		end := status.State.Terminated
		require.NotNil(t, end)
		assert.Equal(t, code, end.ExitCode)
		assert.Equal(t, reason, end.Reason)
		assert.WithinRange(t, end.FinishedAt, from, to)
	}
	run := func(name string, test func(*testing.T, *kubenode.Cluster)) {
		t.Run(name, func(t *testing.T) { test(t, c.For(t)) })
	}
	run("a Job succeeds", func(t *testing.T, c *kubenode.Cluster) {
		assert.Equal(t, "Complete", c.AwaitJob("succeeds").Type)
		pods := c.PodsOf("succeeds")
		require.Len(t, pods, 1)
		requireEnd(t, pods[0].Status.ContainerStatuses[0], 0, "Completed")
	})
	run("a Job's failure policy sees the code", func(t *testing.T, c *kubenode.Cluster) {
		assert.Equal(t, kubenode.Condition{Type: "Failed", Status: "True", Reason: "PodFailurePolicy"}, c.AwaitJob("fails"))
		pods := c.PodsOf("fails")
		require.Len(t, pods, 1)
		requireEnd(t, pods[0].Status.ContainerStatuses[0], 42, "Error")
		assert.Equal(t, "reason\n", pods[0].Status.ContainerStatuses[0].State.Terminated.Message)
	})
	run("an init container ends beside a sidecar", func(t *testing.T, c *kubenode.Cluster) {
		requireEnd(t, c.AwaitPhase("staged", "Succeeded").Status.InitContainerStatuses[1], 0, "Completed")
		assert.Equal(t, 1, c.Marks("main"))
	})
	run("an OOM kill", func(t *testing.T, c *kubenode.Cluster) {
		requireEnd(t, c.AwaitPhase("hog", "Failed").Status.ContainerStatuses[0], 137, "OOMKilled")
	})
	run("a graceful deletion", func(t *testing.T, c *kubenode.Cluster) {
		requireEnd(t, c.AwaitPhase("graceful", "Failed").Status.ContainerStatuses[0], 7, "Error")
	})
	run("log rotation", func(_ *testing.T, c *kubenode.Cluster) {
		c.Eventually("the log is rotated again", func() bool { return len(logFiles(c, rotated)) > filesBefore })
		c.Must(c.Trigger("later"))
		awaitLog(c, rotated, harness.Numbered(0, 3*rotatedLines))
	})
	for _, name := range names {
		assert.Equal(t, 1, c.Marks(name), "the runs of %s", name)
	}
}

// awaitNoWorkload waits until the containers that mark these names have been reaped.
func awaitNoWorkload(n *kubenode.CRI, names ...string) {
	n.T.Helper()
	pids := map[int]bool{}
	n.Must(harness.Until(n.Ctx, func() error {
		for _, p := range n.Processes() {
			for _, name := range names {
				if strings.Contains(strings.Join(p.Args, " "), " mark "+name+" ") {
					pids[p.Pid] = true
				}
			}
			// A process that is ending has no arguments any more.
			if pids[p.Pid] || len(p.Args) == 0 {
				return fmt.Errorf("still there: %v", p)
			}
		}
		return nil
	}))
}

// logFiles lists the log files of a pod with one container, from the oldest.
func logFiles(c *kubenode.Cluster, pod kubenode.Pod) []string {
	dir := c.HostPath(fmt.Sprintf("/var/log/pods/default_%s_%s/%s", pod.Metadata.Name, pod.Metadata.UID, pod.Status.ContainerStatuses[0].Name))
	rotated, _ := filepath.Glob(dir + "/0.log.*")
	return append(rotated, dir+"/0.log")
}

// awaitLog waits until a pod's log files hold exactly this output. The kubelet may be rotating them meanwhile.
func awaitLog(c *kubenode.Cluster, pod kubenode.Pod, want []byte) {
	c.T.Helper()
	c.Must(harness.Until(c.Ctx, func() error { return checkLog(want, logFiles(c, pod)...) }))
}

func checkLog(want []byte, paths ...string) error {
	var got []byte
	for _, path := range paths {
		content, err := readLog(path)
		if err != nil {
			return err
		}
		for line := range strings.Lines(string(content)) {
			_, text, _ := strings.Cut(line, " stdout F ")
			got = append(got, text...)
		}
	}
	if string(got) != string(want) {
		return fmt.Errorf("the log differs from the output: it has %d bytes of %d", len(got), len(want))
	}
	return nil
}

func readLog(path string) ([]byte, error) {
	if !strings.HasSuffix(path, ".gz") {
		return os.ReadFile(path)
	}
	f, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	defer f.Close()
	r, err := gzip.NewReader(f)
	if err != nil {
		return nil, err
	}
	content, err := io.ReadAll(r)
	return content, errors.Join(err, r.Close())
}
