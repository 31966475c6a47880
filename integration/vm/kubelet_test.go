//go:build vm && kubernetes

package vm

import (
	"encoding/json"
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sandboxshim/sandboxshim/integration/internal/harness"
	"github.com/sandboxshim/sandboxshim/integration/internal/kubenode"
	"github.com/sandboxshim/sandboxshim/integration/vm/internal/qemu"
)

const startKubelet = `
mkdir -p /etc/containerd /etc/kubernetes/manifests
cat >/etc/containerd/config.toml <<END
version = 3
[plugins."io.containerd.cri.v1.images"]
pinned_images.sandbox = "$IMAGE"
[plugins."io.containerd.cri.v1.runtime".containerd]
default_runtime_name = "sandbox"
runtimes.sandbox.runtime_type = "$RUNTIME"
runtimes.runc = {runtime_type = "io.containerd.runc.v2", options.SystemdCgroup = true}
END
cat >/etc/kubernetes/kubelet.yaml <<END
apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
address: 127.0.0.1
readOnlyPort: 10255
enableServer: false
authentication: {webhook: {enabled: false}}
authorization: {mode: AlwaysAllow}
cgroupDriver: systemd
staticPodPath: /etc/kubernetes/manifests
makeIPTablesUtilChains: false
resolvConf: ""
imageGCHighThresholdPercent: 100
evictionHard: {memory.available: 100Mi}
END
systemctl restart containerd
probe image | ctr -n k8s.io images import - >/dev/null
systemd-run --quiet --unit kubelet kubelet --config /etc/kubernetes/kubelet.yaml --hostname-override 127.0.0.1`

// The kubelet runs static pods, since a control plane is too slow under emulation.
func TestKubeletWithTheSystemdDriver(t *testing.T) {
	const lines = 20_000
	m := parallelMachine(t)
	m.sh("%s", startKubelet)
	type object = kubenode.Object
	container := func(name, steps string) object {
		return object{
			"name": name, "image": harness.Image, "imagePullPolicy": "Never", "args": strings.Fields("mark " + name + " " + steps),
			"volumeMounts": []object{{"name": "shared", "mountPath": "/shared"}}, "terminationMessagePolicy": "FallbackToLogsOnError",
		}
	}
	for name, spec := range map[string]object{
		"ends": {"containers": []object{
			container("succeeds", "await-usr1 ready exit 0"),
			container("fails", "await-usr1 ready echo reason exit 42"),
			container("hog", "await-usr1 ready alloc 256").With("resources.limits.memory", "64Mi"),
		}},
		"staged": {"containers": []object{container("main", "exit 0")}, "initContainers": []object{
			container("sidecar", "trap TERM 0 pause").With("restartPolicy", "Always"),
			container("init", fmt.Sprint("await-usr1 ready count 0 ", lines)),
		}},
		"graceful": {"containers": []object{container("graceful", "note TERM term await-usr1 ready exit 7")}, "terminationGracePeriodSeconds": 3600},
	} {
		spec.With("hostNetwork", true).With("restartPolicy", "Never").With("dnsPolicy", "Default").
			With("volumes", []object{{"name": "shared", "hostPath": object{"path": "/srv/" + m.namespace}}})
		manifest, err := json.Marshal(object{"apiVersion": "v1", "kind": "Pod", "metadata": object{"name": name}, "spec": spec})
		require.NoError(t, err)
		m.sh(`printf %%s %s >/tmp/pod; mv /tmp/pod /etc/kubernetes/manifests/%s.json`, qemu.Quote(string(manifest)), name)
	}
	m.sh(`until [ "$(grep -sc x $SHARED/ready)" = 5 ]; do systemctl is-active --quiet kubelet || { journalctl -n 20 -u kubelet; exit 1; }; sleep 2; done
		rm /etc/kubernetes/manifests/graceful.json
		await test -e $SHARED/term`)
	pids := strings.Fields(m.sh(`pgrep -f '^/workload .*await-usr1'`))
	require.Regexp(t, `^0::/kubepods\.slice/.*/cri-containerd-\w+\.scope$`, m.sh(`cat /proc/%s/cgroup`, pids[0]))

	m.sh(`systemctl stop containerd; kill -USR1 %[1]s; for pid in %[1]s; do await gone /proc/$pid; done`, strings.Join(pids, " "))
	back, err := time.Parse(time.RFC3339, m.sh(`date -u +%%FT%%TZ; systemctl start containerd`))
	require.NoError(t, err)

	ends := m.awaitTerminations("succeeds", "fails", "hog", "init", "main")
	for name, want := range map[string]kubenode.Termination{
		"succeeds": {Reason: "Completed"}, "init": {Reason: "Completed"},
		"fails": {ExitCode: 42, Reason: "Error", Message: "reason\n"}, "hog": {ExitCode: 137, Reason: "OOMKilled"},
	} {
		want.FinishedAt = ends[name].FinishedAt
		assert.Equal(t, want, ends[name], name)
		assert.False(t, want.FinishedAt.After(back), "%s has the time of containerd's return", name)
	}
	assert.Equal(t, "Completed", ends["main"].Reason)
	assert.True(t, strings.TrimSpace(string(harness.Numbered(0, lines))) == m.sh(`cut -d ' ' -f 4 /var/log/pods/*/init/0.log`), "the init container's log is not whole")
	for _, name := range []string{"succeeds", "fails", "hog", "sidecar", "init", "main", "graceful"} {
		assert.Equal(t, "x", m.sh(`cat $SHARED/%s`, name), "the runs of %s", name)
	}
	// The kubelet no longer lists the pod that was deleted.
	m.sh(`sandboxctl exits --namespace k8s.io --json | grep -E '"exit_code": ?7\b'`)
}

// awaitTerminations waits until the kubelet reports that the containers have ended.
func (m *machine) awaitTerminations(names ...string) map[string]kubenode.Termination {
	m.t.Helper()
	for deadline := time.Now().Add(patience); ; {
		reply := m.sh(`sleep 3; bash -c 'exec 3<>/dev/tcp/127.0.0.1/10255; printf "GET /pods HTTP/1.0\r\n\r\n" >&3; cat <&3'`)
		_, body, _ := strings.Cut(reply, "\r\n\r\n")
		var pods struct{ Items []kubenode.Pod }
		require.NoError(m.t, json.Unmarshal([]byte(body), &pods))
		ends := map[string]kubenode.Termination{}
		for _, pod := range pods.Items {
			for _, status := range append(pod.Status.InitContainerStatuses, pod.Status.ContainerStatuses...) {
				if end := status.State.Terminated; end != nil {
					ends[status.Name] = *end
				}
			}
		}
		if !slices.ContainsFunc(names, func(name string) bool { return ends[name].Reason == "" }) {
			return ends
		}
		require.True(m.t, time.Now().Before(deadline), "only these have ended: %+v", ends)
	}
}
