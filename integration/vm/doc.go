// Package vm tests the shim in an emulated guest, which has what a development
// machine may lack: cgroup v2, systemd, an older kernel, and a power cord.
//
// The tests carry the build tag "vm". "make test-vm" builds the guest from the
// scripts in image/ and runs them. They stay on the host and drive the guest as
// an operator would, through a shell. With -short, only a selection runs.
package vm
