//go:build kubernetes

package kubernetes

import (
	"fmt"
	"net/http"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sandboxshim/sandboxshim/integration/internal/harness"
	"github.com/sandboxshim/sandboxshim/integration/internal/kubenode"
	"github.com/sandboxshim/sandboxshim/internal/ledger/ledgerfile"
	"github.com/sandboxshim/sandboxshim/internal/ledger/ledgertest"
)

const (
	agentPods = "app.kubernetes.io/instance=sandbox-agent"
	shopPods  = "/api/v1/namespaces/shop/pods"
)

// The agent finds a ledger that neither containerd's root nor the settings leave in the default place.
func TestChartAgent(t *testing.T) {
	t.Parallel()
	f := newFleet(t, "containerd", "runc", olderRelease)
	ledger := filepath.Join(f.Dir, "moved-ledger")
	longName := strings.Repeat("x", 213) // With more, the kubelet cannot name the directory of the logs.

	f.step("install", func(_ *testing.T, f fleet) {
		f.upgrade(olderRelease, "settings.ledger_dir="+ledger)
		f.awaitRollout()
		f.awaitAgent()
		f.kubectl("create", "namespace", "shop")
		for namespace, resources := range map[string]string{"shop": "events", "default": "pods,pods/log"} {
			f.kubectl("-n", namespace, "create", "role", "reader", "--verb=get,list", "--resource="+resources)
			f.kubectl("-n", namespace, "create", "rolebinding", "reader", "--role=reader", "--user=developer")
		}
	})

	f.step("a user without access to the node learns why deleted pods died", func(t *testing.T, f fleet) {
		neverAlive := object{"tcpSocket": object{"host": "127.0.0.1", "port": 1}, "initialDelaySeconds": 3, "periodSeconds": 1, "failureThreshold": 1}
		f.createInShop(
			f.Pod("web", f.Container("app", "alloc 512").With("resources.limits.memory", "64Mi")),
			f.Pod("wrapper", f.Container("app", "").With("args", []string{"child", "alloc 512", "exit", "1"}).With("resources.limits.memory", "64Mi")),
			f.Pod("stubborn", f.Container("app", "note TERM ignored mark stubborn pause")).With("spec.terminationGracePeriodSeconds", 1),
			f.Pod("probed", f.Container("app", "trap TERM 0 pause").With("livenessProbe", neverAlive)).With("spec.restartPolicy", "Always"),
			f.Pod("garbled", f.Container("app", "").With("command", []string{"/\x1b[2J\u202e" + strings.Repeat("語", 3000)})),
			f.Pod(longName, f.Container("app", "exit 3")),
			f.Pod("completed", f.Container("app", "mark completed")),
			f.Pod("obedient", f.Container("app", "trap TERM 143 mark obedient pause")),
		)
		for _, name := range []string{"stubborn", "completed", "obedient"} {
			f.AwaitMark(name)
		}
		f.awaitEvents("pod/web ", "pod/wrapper ", "pod/probed ", "pod/garbled ", "pod/"+longName)
		assert.Regexp(t, `ContainerOOM .* sandbox-agent +Container app`, f.kubectl("-n", "shop", "describe", "pod", "web"))
		f.kubectl("-n", "shop", "delete", "pods", "--all")

		events := f.awaitEvents("pod/stubborn ")
		t.Log(strings.ReplaceAll(events, longName, "LONG"))
		assert.Regexp(t, `Warning +ContainerOOM +pod/web +Container app \(ran \S+, peak memory 6\d\S*MiB, exit code 137\): killed: out of memory\n`, events)
		assert.Regexp(t, `pod/wrapper .*(OOM kills in the container: 1|out of memory)\n`, events) // cgroup v2 kills them all.
		assert.Regexp(t, `ContainerStopIgnored +pod/stubborn .*: killed after SIGTERM was ignored\n`, events)
		assert.Regexp(t, `ContainerRestarted +pod/probed .*exit code 0\): stopped and restarted\n`, events)
		assert.Regexp(t, `ContainerStartFailed +pod/garbled .*: failed to start: .*語…\n`, events)
		assert.NotRegexp(t, "pod/completed|pod/obedient|pause|\x1b|\u202e", events)

		assert.Regexp(t, kubenode.NodeName+` .*shop/web/app .* 137 +killed: out of memory`, f.asDocumented("--stdin"))
		f.awaitEveryRun()
	})

	f.step("the agent has no rights but to its own Events", func(t *testing.T, f fleet) {
		pod := f.AwaitPhase(f.agentPod(), "Running")
		process := f.process(pod.Status.ContainerStatuses[0])
		assert.Regexp(t, `(?s)Uid:\s+65533\s.*CapBnd:\s+0+\n`, f.Output("cat", process+"/status"))
		assert.NotEqual(t, f.Output("readlink", "/proc/1/ns/pid"), f.Output("readlink", process+"/ns/pid"))
		token := f.Output("cat", process+"/root/var/run/secrets/kubernetes.io/serviceaccount/token")
		asAgent := func(args ...string) string {
			out, _ := f.Kubectl(append(args, "--token", token)...).CombinedOutput()
			return string(out)
		}
		anyAccount := f.kubectl("auth", "can-i", "--list", "--as", "system:serviceaccount:default:other")
		var rights []string
		for line := range strings.Lines(asAgent("auth", "can-i", "--list")) {
			if fields := strings.Fields(line); !strings.Contains(anyAccount, fields[0]) {
				rights = append(rights, strings.Join(fields, " "))
			}
		}
		assert.Equal(t, []string{"events [] [] [create patch]"}, rights)

		create := func(component, host string) string {
			file := filepath.Join(f.Dir, "event.json")
			f.Must(os.WriteFile(file, fmt.Appendf(nil, `{"metadata": {"name": "made-up"}, "involvedObject": {"namespace": "default"},
				"source": {"component": %q, "host": %q}}`, component, host), 0o644))
			return asAgent("create", "--raw", "/api/v1/namespaces/default/events", "--filename", file)
		}
		assert.Contains(t, create("kubelet", kubenode.NodeName), "only its own Events")
		assert.Contains(t, create("sandbox-agent", "another-node"), "only its own Events")
		assert.Contains(t, create("sandbox-agent", kubenode.NodeName), `"uid"`)
	})

	f.step("a crash loop is combined, and a new agent repeats no Event", func(t *testing.T, f fleet) {
		run := f.failureOf("looping")
		for i := range 12 {
			run.StartedAt, run.ExitedAt = run.StartedAt.Add(-time.Second), run.ExitedAt.Add(time.Millisecond)
			run.RunID = ledgertest.HexID(run.ExitedAt)[:32]
			ledgertest.Put(t, f.HostPath(ledger), run)
			if i == 9 {
				f.awaitEvents("(combined from similar events)") // The rest must patch it.
			}
		}
		versions := func() string {
			return f.kubectl("-n", "shop", "get", "events", "--field-selector", "source=sandbox-agent,involvedObject.name!=later",
				"--output", `jsonpath={range .items[*]}{.metadata.name} {.metadata.resourceVersion} count={.count}{"\n"}{end}`)
		}
		f.Eventually("the last three are one Event", func() bool { return strings.Contains(versions(), "count=3") })
		before := versions()
		f.kubectl("delete", "pods", "--selector", agentPods)
		f.createInShop(f.Pod("later", f.Container("app", "exit 4")))
		f.awaitEvents("pod/later ")
		assert.Equal(t, before, versions())
		f.awaitEveryRun()
	})

	f.step("an exit while the API server is away", func(_ *testing.T, f fleet) {
		f.startInShop("no-api")
		f.WithoutAPIServer(func() {
			f.Must(f.Trigger("end-no-api"))
			f.awaitInstallerSays(`"pod_name":"no-api"`)
			f.awaitInstallerSays("record an Event on pod shop/no-api")
		})
		f.awaitEvents("pod/no-api ")
	})

	f.step("an exit while containerd is down", func(_ *testing.T, f fleet) {
		f.startInShop("no-containerd")
		f.Down(syscall.SIGKILL)
		f.Must(f.Trigger("end-no-containerd"))
		f.awaitEvents("pod/no-containerd ")
		f.Up()
		f.awaitEveryRun()
	})

	f.step("a run that a reboot ends", func(t *testing.T, f fleet) {
		f.startInShop("rebooted")
		f.Reboot(func() {})
		events := f.awaitEvents("pod/rebooted ")
		assert.Regexp(t, `ContainerReboot +pod/rebooted +Container app: lost in a reboot`, events)
		assert.Equal(t, 1, strings.Count(events, "pod/web "))
		f.awaitEveryRun()
	})

	f.step("without Events, and with a ledger that overfills the log", func(t *testing.T, f fleet) {
		ledgertest.Fill(t, f.HostPath(ledger), 25_000)
		ledgertest.Put(t, f.HostPath(ledger), f.failureOf("web-latest"))
		f.reuse(olderRelease, "--reuse-values", "--set", "agent.events=false")
		f.awaitAgent()
		assert.NotContains(t, f.kubectl("get", "clusterroles,clusterrolebindings", "--output", "name"), "sandbox-agent")
		f.Eventually("the kubelet has rotated the log", func() bool {
			rotated, _ := filepath.Glob(f.HostPath("/var/log/pods/default_" + f.agentPod() + "_*/agent/0.log.*"))
			return len(rotated) > 0
		})
		f.Eventually("the latest failure is in the new log", func() bool { return strings.Contains(f.asDocumented("--stdin"), "shop/web-latest/app") })
		assert.NotContains(t, f.Output("cat", f.process(f.AwaitPhase(f.agentPod(), "Running").Status.ContainerStatuses[0])+"/mounts"), "secrets")
	})

	f.step("an agent under the shim does not block the removal", func(t *testing.T, f fleet) {
		f.kubectl("-n", "shop", "delete", "pods", "--all")
		f.reuse(olderRelease, "--reuse-values", "--set", "defaultRuntime=true")
		f.kubectl("delete", "pods", "--selector", agentPods)
		f.awaitAgent()
		require.Equal(t, underShim, f.parentOf(f.agentPod()))
		f.reuse(olderRelease, "--reuse-values", "--set", "state=removed")
		assert.NoFileExists(t, f.dropIn())
		f.uninstall()
	})
}

func TestChartCanDoWithoutTheAgent(t *testing.T) {
	for values, wanted := range map[string]bool{"": true, "agent: null": true, "agent: {enabled: false}": false, "state: removed": false} {
		out, err := render(t, values)
		require.NoError(t, err, out)
		assert.Equal(t, wanted, strings.Contains(out, "sandbox-agent"), values)
		assert.Equal(t, wanted, strings.Contains(out, "--feed-agent"), values)
	}
}

func (f fleet) awaitAgent() {
	f.T.Helper()
	f.kubectl("rollout", "status", "daemonset/sandbox-agent", "--timeout", (3 * harness.Patience()).String())
}

func (f fleet) agentPod() string {
	f.T.Helper()
	return f.kubectl("get", "pods", "--selector", agentPods, "--output", "jsonpath={.items[0].metadata.name}")
}

func (f fleet) createInShop(pods ...object) {
	f.T.Helper()
	for _, pod := range pods {
		f.Must(f.Call(http.MethodPost, shopPods, pod.With("spec.runtimeClassName", "sandbox"), nil))
	}
}

// startInShop runs a pod that fails at the trigger end-NAME.
func (f fleet) startInShop(name string) {
	f.T.Helper()
	f.createInShop(f.Pod(name, f.Container("app", "await end-"+name+" exit 5")))
	f.kubectl("-n", "shop", "wait", "pod/"+name, "--for=condition=Ready", "--timeout", harness.Patience().String())
}

// failureOf makes up a run, where the kubelet's back-off would make real ones take too long.
func (f fleet) failureOf(pod string) ledgerfile.Record {
	run := ledgertest.Exited(f.T, pod, 1, time.Now())
	run.Namespace, run.Identity = "k8s.io", ledgerfile.Identity{PodNamespace: "shop", PodName: pod, ContainerName: "app"}
	return run
}

// asDocumented runs the manual's one example that has some text, as a user who may read only Events and the chart's logs.
func (f fleet) asDocumented(text string) string {
	f.T.Helper()
	page, err := os.ReadFile("../../docs/kubernetes.md")
	f.Must(err)
	examples := slices.DeleteFunc(regexp.MustCompile("(?s)```sh\n(.*?)```").FindAllStringSubmatch(string(page), -1),
		func(example []string) bool { return !strings.Contains(example[1], text) })
	require.Len(f.T, examples, 1)
	// The tests install the chart in the default namespace.
	script := `user=("$@"); kubectl() { "${user[@]}" "$@"; }; PATH=$0; ` + strings.ReplaceAll(examples[0][1], "kube-system", "default")
	return f.Output("bash", append([]string{"-c", script, harness.ShimDir()}, f.KubectlLine("--as", "developer")...)...)
}

// awaitEvents waits until the documented command prints each text, and returns its output.
func (f fleet) awaitEvents(texts ...string) (events string) {
	f.T.Helper()
	for _, text := range texts {
		f.Must(harness.Until(f.Ctx, func() error {
			if events = f.asDocumented("get events"); !strings.Contains(events, text) {
				return fmt.Errorf("no %q in\n%s", text, events)
			}
			return nil
		}))
	}
	return events
}

// awaitEveryRun waits until the agent's log has each run of the ledger, as sandboxctl describes it on the node.
func (f fleet) awaitEveryRun() {
	f.T.Helper()
	f.Must(harness.Until(f.Ctx, func() error {
		logged, err := f.Kubectl("logs", "--selector", agentPods, "--tail=-1").Output()
		if err != nil {
			return err
		}
		for line := range strings.Lines(f.Output(filepath.Join(harness.ShimDir(), "sandboxctl"), "--root", f.Root(), "exits", "-A", "--json")) {
			if !strings.Contains(string(logged), `{"node":"`+kubenode.NodeName+`",`+line[1:]) {
				return fmt.Errorf("no %s in\n%s", line, logged)
			}
		}
		return nil
	}))
}
