package bundle

import (
	"cmp"
	"encoding/json"
	"os"
	"path/filepath"
	"strconv"
	"strings"

	"github.com/containerd/containerd/v2/pkg/identifiers"

	"github.com/sandboxshim/sandboxshim/internal/ledgerfile"
)

// criPrefix starts the annotations of containerd's CRI plugin, whose package is internal to it.
const criPrefix = "io.kubernetes.cri."

// restartCount is the kubelet's annotation, which reaches the spec only if the
// handler lists it in container_annotations.
const restartCount = "io.kubernetes.container.restartCount"

// Identify returns the name that nerdctl or Docker gave the container with this
// spec, and whose container it is. What cannot be learned stays empty.
func (d Dir) Identify(id string, spec Spec) (name string, _ ledgerfile.Identity) {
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
			who.Attempt = d.attemptFromLogs(cri("sandbox-id"), who.ContainerName)
		}
	case name == "" && who.PodName == "":
		if docker, ok := spec.dockerConfig(id); ok {
			name = strings.TrimPrefix(docker.Name, "/")
			who.ContainerName, who.Image = name, docker.Config.Image
		}
	}
	return name, who.Clipped()
}

func parseAttempt(text string) *uint32 {
	n, err := strconv.ParseUint(text, 10, 32)
	if err != nil {
		return nil
	}
	return new(uint32(n))
}

// attemptFromLogs goes by the kubelet's log files, <pod's log directory>/<container>/<attempt>.log.
// containerd opens this attempt's before it creates the task.
func (d Dir) attemptFromLogs(sandboxID, container string) (latest *uint32) {
	if identifiers.Validate(sandboxID) != nil || !filepath.IsLocal(container) {
		return nil
	}
	pod, _ := Dir(filepath.Join(filepath.Dir(string(d)), sandboxID)).Spec()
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

// dockerConfig is a part of the file in which dockerd keeps a container.
type dockerConfig struct {
	ID, Name string
	Config   struct{ Image string }
}

// dockerConfig finds dockerd's directory of containers by the files that it mounts
// from there. They are another container's if the two share a network.
func (s Spec) dockerConfig(id string) (config dockerConfig, ok bool) {
	for _, m := range s.Mounts {
		containers := filepath.Dir(filepath.Dir(m.Source))
		if m.Destination == "/etc/hostname" && filepath.Base(containers) == "containers" {
			content, err := os.ReadFile(filepath.Join(containers, id, "config.v2.json"))
			ok = err == nil && json.Unmarshal(content, &config) == nil && config.ID == id
		}
	}
	return config, ok
}
