//go:build compat

package compat

import (
	"cmp"
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/pelletier/go-toml/v2"
	"github.com/stretchr/testify/require"

	"github.com/sandboxshim/sandboxshim/integration/internal/harness"
)

type object = map[string]any

// A criNode is a node that is driven through crictl.
type criNode struct {
	*harness.Fixture
	// address is crictl's endpoint, if that is not containerd's own.
	address string
}

// newCRINode starts a daemon whose default runtime handler is the runtime under test.
func newCRINode(t *testing.T, daemon string) criNode {
	t.Helper()
	return startCRINode(t, daemon, fmt.Sprintf(`version = 2
[plugins."io.containerd.grpc.v1.cri".containerd]
default_runtime_name = "undertest"
[plugins."io.containerd.grpc.v1.cri".containerd.runtimes.undertest]
%s
`, harness.Options{}.Handler()))
}

func startCRINode(t *testing.T, daemon, config string) criNode {
	t.Helper()
	tool(t, "crictl")
	n := criNode{Fixture: harness.New(t, harness.Options{Containerd: tool(t, daemon), NoContainerd: true, Namespace: "k8s.io"})}
	n.configure(config)
	n.up()
	n.Must(n.ImportImage(n.Ctx, n.Namespace))
	n.until("inspecti", harness.Image)
	t.Cleanup(func() {
		if !t.Failed() {
			n.crictl("rmp", "--all", "--force")
		}
	})
	return n
}

// configure writes containerd's configuration, with what keeps the daemon inside the node added to it.
func (n criNode) configure(config string) {
	n.T.Helper()
	var document object
	n.Must(toml.Unmarshal([]byte(config), &document))
	set := func(value any, path ...string) {
		table := document
		for _, key := range path[:len(path)-1] {
			if table[key] == nil {
				table[key] = object{}
			}
			table = table[key].(object)
		}
		table[path[len(path)-1]] = value
	}
	set(n.Root(), "root")
	set(harness.StateDir, "state")
	set([]string{}, "imports")
	set([]string{"io.containerd.internal.v1.opt", "io.containerd.nri.v1.nri"}, "disabled_plugins")
	set(n.Address(), "grpc", "address")
	cri := "io.containerd.grpc.v1.cri"
	if document["version"] == int64(2) {
		set(harness.Image, "plugins", cri, "sandbox_image")
	} else {
		set(harness.Image, "plugins", "io.containerd.cri.v1.images", "pinned_images", "sandbox")
		cri = "io.containerd.cri.v1.runtime"
	}
	set(true, "plugins", cri, "restrict_oom_score_adj") // so that CAP_SYS_RESOURCE is not needed
	set(true, "plugins", cri, "disable_apparmor")
	set("/run/net.d", "plugins", cri, "cni", "conf_dir")
	content, err := toml.Marshal(document)
	n.Must(err)
	n.Must(os.WriteFile(n.ConfigPath(), content, 0o644))
}

func (n criNode) command(args ...string) *harness.Cmd {
	endpoint := "unix://" + cmp.Or(n.address, n.Address())
	return n.Command(n.Ctx, "crictl", append([]string{"-r", endpoint, "-i", endpoint, "-t", harness.Patience().String()}, args...)...)
}

func (n criNode) crictl(args ...string) string {
	n.T.Helper()
	out, err := n.command(args...).Output()
	n.Must(err)
	return strings.TrimSpace(string(out))
}

// until repeats a command until it succeeds.
func (n criNode) until(args ...string) {
	n.T.Helper()
	n.Must(harness.Until(n.Ctx, func() error {
		_, err := n.command(args...).Output()
		return err
	}))
}

// up starts containerd, and waits until CRI has recovered.
func (n criNode) up() {
	n.T.Helper()
	n.Up()
	n.until("pods")
}

type pod struct{ id, config string }

// runPod starts a pod on the node's network, which needs no CNI.
func (n criNode) runPod(name, handler string) pod {
	n.T.Helper()
	const nodeNamespace = 2
	config := writeJSON(n.Fixture, "pod-"+name, object{
		"metadata":      object{"name": name, "namespace": "default", "uid": name},
		"log_directory": filepath.Join(n.Dir, "logs"),
		"linux":         object{"security_context": object{"namespace_options": object{"network": nodeNamespace}}},
	})
	return pod{n.crictl("runp", "--runtime", handler, config), config}
}

// start starts a workload in a pid namespace of its own, with 64 MiB of memory, and returns its ID.
func (n criNode) start(p pod, name, steps string) string {
	n.T.Helper()
	const ownNamespace, memory = 1, 64 << 20
	id := n.crictl("create", "--no-pull", p.id, writeJSON(n.Fixture, "container-"+name, object{
		"metadata": object{"name": name},
		"image":    object{"image": harness.Image},
		"args":     strings.Fields(steps),
		"log_path": name + ".log",
		"mounts":   []object{{"host_path": n.SharedDir(), "container_path": "/shared"}},
		"linux": object{
			"resources":        object{"memory_limit_in_bytes": memory, "memory_swap_limit_in_bytes": memory},
			"security_context": object{"namespace_options": object{"pid": ownNamespace}},
		},
	}), p.config)
	n.crictl("start", id)
	return id
}

type criContainer struct {
	Status struct {
		State, Reason, LogPath string
		ExitCode               int
		FinishedAt             time.Time
	}
	Info struct {
		Pid         int
		RuntimeType string
	}
}

func (n criNode) inspect(id string) (c criContainer) {
	n.T.Helper()
	n.Must(json.Unmarshal([]byte(n.crictl("inspect", id)), &c))
	return c
}

func (n criNode) awaitExit(id string) (c criContainer) {
	n.T.Helper()
	n.Must(harness.Until(n.Ctx, func() error {
		if c = n.inspect(id); c.Status.State != "CONTAINER_EXITED" {
			return fmt.Errorf("the container is %s", c.Status.State)
		}
		return nil
	}))
	return c
}

func (n criNode) podState(p pod) string {
	n.T.Helper()
	return n.crictl("inspectp", "-o", "go-template", "--template", "{{.status.state}}", p.id)
}

// logged returns what a container's log file holds of one stream.
func (n criNode) logged(c criContainer, stream string) string {
	n.T.Helper()
	content, err := os.ReadFile(c.Status.LogPath)
	n.Must(err)
	var text strings.Builder
	for line := range strings.Lines(string(content)) {
		if !strings.HasSuffix(line, "\n") {
			break // CRI is still writing it
		}
		fields := strings.SplitN(line, " ", 4) // time, stream, F or P, text
		if len(fields) != 4 {
			require.Failf(n.T, "malformed log line", "%q", line)
		}
		if fields[1] != stream {
			continue
		}
		if fields[2] == "P" {
			fields[3] = strings.TrimSuffix(fields[3], "\n")
		}
		text.WriteString(fields[3])
	}
	return text.String()
}
