// Package version holds the identity that the build stamps into every binary.
package version

// RuntimeName is the name under which containerd knows the shim.
const RuntimeName = "io.containerd.sandbox.v2"

// RuncRuntimeName is a second name. containerd finds a shim by the last two parts of
// a name, while nerdctl takes every name with this prefix for runc's.
const RuncRuntimeName = "io.containerd.runc.sandbox.v2"

// IsRuntimeName reports whether name is one of the shim's two names.
func IsRuntimeName(name string) bool { return name == RuntimeName || name == RuncRuntimeName }

// File names of the installed programs.
const (
	ShimBinary   = "containerd-shim-sandbox-v2"
	KeeperBinary = "containerd-shim-sandbox-keeper"
)

// Version and Revision are set by the linker, or else from what Go knows of the build.
var Version, Revision string
