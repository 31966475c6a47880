package discovery

import (
	"bytes"
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"

	"github.com/containerd/containerd/v2/defaults"
	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"

	"github.com/sandboxshim/sandboxshim/internal/sys/proc"
)

// dockerd's defaults.
const (
	DefaultDockerConfig = "/etc/docker/daemon.json"
	dockerDataRoot      = "/var/lib/docker"
	dockerExecRoot      = "/var/run/docker"
	dockerSocket        = "/var/run/docker.sock"
)

// A DockerConfig has the few keys that we need of dockerd's daemon.json.
type DockerConfig struct {
	Path           string `json:"-"`
	DataRoot       string `json:"data-root"`
	ExecRoot       string `json:"exec-root"`
	Containerd     string
	Hosts          []string
	UsernsRemap    string `json:"userns-remap"`
	DefaultRuntime string `json:"default-runtime"`
	Runtimes       map[string]struct {
		Type string `json:"runtimeType"`
	}
	Features map[string]bool
}

// ReadDockerConfig reads a daemon.json. As for dockerd, it may be missing or empty, or have a byte order mark.
func ReadDockerConfig(path string) (DockerConfig, error) {
	c := DockerConfig{Path: path}
	content, err := os.ReadFile(path)
	if errors.Is(err, fs.ErrNotExist) {
		return c, nil
	} else if err != nil {
		return c, err
	}
	if content, _, err = transform.Bytes(unicode.BOMOverride(transform.Nop), content); err == nil && len(bytes.TrimSpace(content)) > 0 {
		err = json.Unmarshal(content, &c)
	}
	if err != nil {
		return c, fmt.Errorf("%s: %w", path, err)
	}
	return c, nil
}

// OwnAddress is where a containerd that dockerd starts itself would listen.
func (c DockerConfig) OwnAddress() string {
	return filepath.Join(cmp.Or(c.ExecRoot, dockerExecRoot), "containerd/containerd.sock")
}

// Address returns the socket of the containerd that dockerd would take if it started now.
func (c DockerConfig) Address() string {
	if _, err := os.Lstat(defaults.DefaultAddress); c.Features["embedded-containerd"] || err != nil && c.Containerd == "" {
		return c.OwnAddress()
	}
	return strings.TrimPrefix(cmp.Or(c.Containerd, defaults.DefaultAddress), "unix://")
}

// OwnPlaces are those of a containerd that dockerd starts itself.
func (c DockerConfig) OwnPlaces() (Places, error) {
	const below = "containerd/daemon"
	data := cmp.Or(c.DataRoot, dockerDataRoot)
	at := Places{Address: c.OwnAddress(), TTRPCAddress: c.OwnAddress() + ".ttrpc", Root: filepath.Join(data, below)}
	if c.UsernsRemap == "" {
		return at, nil
	}
	// dockerd then keeps everything in a directory named UID.GID.
	switch roots, _ := fs.Glob(os.DirFS(data), "[0-9]*.[0-9]*/"+below); len(roots) {
	case 0:
	case 1:
		at.Root = filepath.Join(data, roots[0])
	default:
		return at, fmt.Errorf("%s has the data of several values of userns-remap", data)
	}
	return at, nil
}

// A Dockerd is a running dockerd. Its configuration includes its flags.
type Dockerd struct {
	DockerConfig
	// Problem says why its file cannot be read.
	Problem error
}

// Dockerds returns the trusted dockerd processes outside containers. It leaves out rootless ones, whose defaults are all different.
func Dockerds() (found []Dockerd) {
	pids, _ := proc.All()
	for _, pid := range pids {
		args := proc.Arguments(pid)
		if len(args) == 0 || !strings.HasPrefix(filepath.Base(args[0]), "dockerd") || !Trusted(proc.User(pid)) || !SameFile(proc.Path(pid, "root"), "/") {
			continue
		}
		if proc.Getenv(pid, "ROOTLESSKIT_STATE_DIR") != "" {
			continue
		}
		c, err := ReadDockerConfig(cmp.Or(FlagValue(args, "--config-file"), DefaultDockerConfig))
		c.ExecRoot, c.Containerd = cmp.Or(c.ExecRoot, FlagValue(args, "--exec-root")), cmp.Or(c.Containerd, FlagValue(args, "--containerd"))
		c.Hosts = append(c.Hosts, FlagValue(args, "-H", "--host"))
		found = append(found, Dockerd{c, err})
	}
	return found
}

// ContainerdAddress returns the socket of the containerd that it uses.
func (d Dockerd) ContainerdAddress() string {
	// The system's may have been started later.
	if _, err := os.Stat(d.OwnAddress()); err == nil && d.Containerd == "" {
		return d.OwnAddress()
	}
	return d.Address()
}

// Socket returns the path at which it serves its API.
func (d Dockerd) Socket() string {
	for _, host := range d.Hosts {
		if path, ok := strings.CutPrefix(host, "unix://"); ok && path != "" {
			return path
		}
	}
	return dockerSocket
}

// SameFile reports whether two paths lead to one file.
func SameFile(a, b string) bool {
	first, firstErr := os.Stat(a)
	second, secondErr := os.Stat(b)
	return firstErr == nil && secondErr == nil && os.SameFile(first, second)
}
