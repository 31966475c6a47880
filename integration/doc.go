// Package integration tests the shim under real containerd and runc. Each test
// has a private node of its own, and fails if it leaves anything behind there.
// See docs/testing.md.
package integration
