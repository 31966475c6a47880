package bundle

import (
	"cmp"
	"path/filepath"
	"strconv"
	"strings"

	"github.com/containerd/containerd/v2/pkg/identifiers"

	"github.com/sandboxshim/sandboxshim/internal/ledger/ledgerfile"
)

// criPrefix starts the annotations of containerd's CRI plugin, whose package is internal to it.
const criPrefix = "io.kubernetes.cri."

// restartCount is the kubelet's annotation, which reaches the spec only if the
// handler lists it in container_annotations.
const restartCount = "io.kubernetes.container.restartCount"

// Identify returns the name that nerdctl or Docker gave the container with this
// spec, whose container it is, and the stop signal that Docker has for it. What cannot be learned stays empty.
func (d Dir) Identify(id string, spec Spec) (name string, _ ledgerfile.Identity, dockersStopSignal string) {
	cri := func(key string) string { return spec.Annotations[criPrefix+key] }
	who := ledgerfile.Identity{
		PodNamespace: cri("sandbox-namespace"), PodName: cri("sandbox-name"), PodUID: cri("sandbox-uid"),
		ContainerName: cmp.Or(cri("container-name"), spec.Name()),
		Image:         cmp.Or(cri("image-name"), cri("podsandbox.image-name")),
		Pause:         cri("container-type") == "sandbox",
	}
	name = spec.Name()
	switch {
	case cri("container-name") != "":
		if who.Attempt = parseAttempt(spec.Annotations[restartCount]); who.Attempt == nil {
			who.Attempt = d.PauseOf(spec).attemptFromLogs(who.ContainerName)
		}
	case name == "" && who.PodName == "":
		if docker, ok := spec.dockerConfig(id); ok {
			name = strings.TrimPrefix(docker.Name, "/")
			who.ContainerName, who.Image, dockersStopSignal = name, docker.Config.Image, docker.Config.StopSignal
		}
	}
	return name, who.Clipped(), dockersStopSignal
}

// PauseOf returns the bundle of the pause container in the pod of the container with this spec, or "".
func (d Dir) PauseOf(spec Spec) Dir {
	id := spec.Annotations[criPrefix+"sandbox-id"]
	if identifiers.Validate(id) != nil {
		return ""
	}
	return Dir(filepath.Join(filepath.Dir(string(d)), id))
}

func parseAttempt(text string) *uint32 {
	n, err := strconv.ParseUint(text, 10, 32)
	if err != nil {
		return nil
	}
	return new(uint32(n))
}

// attemptFromLogs goes by the kubelet's log files, <pod's log directory>/<container>/<attempt>.log, where
// d is the pause container's bundle. containerd opens this attempt's before it creates the task.
func (d Dir) attemptFromLogs(container string) (latest *uint32) {
	if d == "" || !filepath.IsLocal(container) {
		return nil
	}
	pod, _ := d.Spec()
	logs := pod.Annotations[criPrefix+"sandbox-log-directory"]
	if !filepath.IsAbs(logs) {
		return nil
	}
	names, _ := ledgerfile.Entries(filepath.Join(logs, container))
	for _, name := range names {
		number, isLog := strings.CutSuffix(name, ".log")
		if n := parseAttempt(number); isLog && n != nil && (latest == nil || *n > *latest) {
			latest = n
		}
	}
	return latest
}
