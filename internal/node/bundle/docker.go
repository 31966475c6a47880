package bundle

import (
	"encoding/json"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"
)

// dockerConfig is a part of the file in which dockerd keeps a container.
type dockerConfig struct {
	ID, Name string
	Config   struct{ Image, StopSignal string }
	State    DockerState
	// MountPoints has the user's mounts by destination.
	MountPoints map[string]struct {
		RW   bool
		Spec struct {
			BindOptions struct{ ReadOnlyNonRecursive bool }
		}
	}

	// containers is the directory in which dockerd has one for each container.
	containers string
}

// DockerState is what dockerd has saved of a container's latest run.
type DockerState struct {
	// Pid is 0 once dockerd has handled the run's exit.
	Pid        uint32
	OOMKilled  bool
	FinishedAt time.Time
}

// DockerState reports false if dockerd's file is not to be found.
func (s Spec) DockerState(id string) (DockerState, bool) {
	config, found := s.dockerConfig(id)
	return config.State, found
}

// dockerConfig reads what dockerd knows of the container, if it is dockerd's.
func (s Spec) dockerConfig(id string) (dockerConfig, bool) {
	for _, containers := range s.dockerDirs() {
		config := dockerConfig{containers: containers}
		content, err := os.ReadFile(filepath.Join(containers, id, "config.v2.json"))
		if err == nil && json.Unmarshal(content, &config) == nil && config.ID == id {
			return config, true
		}
	}
	return dockerConfig{}, false
}

// dockerDirs lists the places where dockerd may have its directory of containers.
func (s Spec) dockerDirs() (dirs []string) {
	// dockerd mounts these files from there, unless the user has replaced them.
	// They are another container's if the two share a network.
	for _, m := range s.Mounts {
		dir := filepath.Dir(filepath.Dir(m.Source))
		if slices.Contains([]string{"/etc/hostname", "/etc/hosts", "/etc/resolv.conf"}, m.Destination) && filepath.Base(dir) == "containers" {
			dirs = append(dirs, dir)
		}
	}
	// Its storage drivers put the root file system three levels below its data root.
	if filepath.IsAbs(s.Root.Path) {
		dirs = append(dirs, filepath.Join(s.Root.Path, "../../../containers"))
	}
	return slices.Compact(dirs)
}

// wantsRecursive reports whether dockerd would have given runc this mount as rro.
func (c dockerConfig) wantsRecursive(m mount) bool {
	if asked, ok := c.MountPoints[m.Destination]; ok {
		// dockerd also sets ReadOnlyNonRecursive for the clients of APIs before 1.44.
		return !asked.RW && !asked.Spec.BindOptions.ReadOnlyNonRecursive
	}
	// dockerd treats its own files, such as /etc/hosts, in the same way. It leaves the mounts of CDI devices alone.
	return strings.HasPrefix(m.Source, c.containers+"/")
}
