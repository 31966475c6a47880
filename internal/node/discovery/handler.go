package discovery

import (
	"debug/buildinfo"
	"path"
	"path/filepath"

	runcoptions "github.com/containerd/containerd/api/types/runc/options"
	"github.com/pelletier/go-toml/v2"

	"github.com/sandboxshim/sandboxshim/internal/build/version"
)

// HandlerName is the handler that the installer adds, and that the chart's RuntimeClass names.
const HandlerName = "sandbox"

// Handlers are CRI's runtimes, as a configuration file or CRI's status has them.
type Handlers struct {
	Default  string             `toml:"default_runtime_name" json:"defaultRuntimeName"`
	Runtimes map[string]Handler `toml:"runtimes" json:"runtimes"`
}

// DefaultIsOurs reports whether a pod that names no handler gets this shim.
func (h Handlers) DefaultIsOurs() bool { return h.Runtimes[h.Default].IsOurs() }

// A Handler is one of CRI's runtimes. Its JSON has only what CRI reports as it was configured.
type Handler struct {
	Type                 string         `toml:"runtime_type" json:"runtimeType"`
	Path                 string         `toml:"runtime_path" json:"runtimePath"`
	Options              map[string]any `toml:"options" json:"options,omitempty"`
	BaseSpec             string         `toml:"base_runtime_spec" json:"baseRuntimeSpec"`
	PodAnnotations       []string       `toml:"pod_annotations" json:"podAnnotations,omitempty"`
	ContainerAnnotations []string       `toml:"container_annotations" json:"containerAnnotations,omitempty"`
	Sandboxer            string         `toml:"sandboxer" json:"-"`
	// SandboxMode is the name that containerd 1.7 gave to Sandboxer. Later versions migrate it.
	SandboxMode string `toml:"sandbox_mode" json:"-"`
}

// IsOurs reports whether the handler names this shim, by its type or by its path.
func (h Handler) IsOurs() bool {
	return h.HasOwnType() || filepath.Base(h.Path) == version.ShimBinary || IsShim(h.Path)
}

// HasOwnType reports whether the type is this shim's. CRI gives some features only to runc's.
func (h Handler) HasOwnType() bool {
	return version.IsRuntimeName(h.Type) || filepath.Base(h.Type) == version.ShimBinary
}

// RuncOptions reads the options as CRI does for runc's type: in any letter case, and passing over unknown keys.
func (h Handler) RuncOptions() (*runcoptions.Options, error) {
	options := new(runcoptions.Options)
	body, err := toml.Marshal(h.Options)
	if err == nil {
		err = toml.Unmarshal(body, options)
	}
	return options, err
}

// BinaryName returns the OCI runtime that the options name, or "".
func (h Handler) BinaryName() string {
	options, _ := h.RuncOptions() // A fault in the options is for doctor to report.
	return options.BinaryName
}

// IsShim reports whether a program is this shim, whatever its name.
func IsShim(program string) bool {
	info, err := buildinfo.ReadFile(program)
	return err == nil && path.Base(info.Path) == version.ShimBinary
}

// IsRunc reports whether a BinaryName says no more than its absence would.
func IsRunc(binaryName string) bool { return binaryName == "" || filepath.Base(binaryName) == "runc" }
