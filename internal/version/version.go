// Package version holds the identity that the build stamps into every binary.
package version

// RuntimeName is the name under which containerd knows the shim.
const RuntimeName = "io.containerd.sandbox.v2"

// File names of the installed programs.
const (
	ShimBinary   = "containerd-shim-sandbox-v2"
	KeeperBinary = "containerd-shim-sandbox-keeper"
)

// Set by the linker.
var (
	Version  = "0.0.0+unknown"
	Revision = ""
)
