package callers

import (
	"path/filepath"
	"strings"

	"github.com/sandboxshim/sandboxshim/task/internal/state"
)

// A starting CRI serves nobody while it reads the output of a stopped task. After 10 s
// it calls the container unknown, and the kubelet runs it again.
var cri = Needs{DrainsFirst: true, TakesOver: true, ForgetsOOM: true, DropsFIFOs: true}

// readByCRI reports whether init's streams are FIFOs in the state directory of containerd's CRI plugin.
func readByCRI(t *state.Task) bool {
	stdout := t.ClientStdout()
	return filepath.IsAbs(stdout) && strings.Contains(stdout, "/io.containerd.grpc.v1.cri/containers/")
}

// inCRIsNamespace leaves out nerdctl's containers, which alone have names there.
func inCRIsNamespace(t *state.Task) bool { return t.Namespace == "k8s.io" && t.Name == "" }
