// Package install tests the ways in which users get the shim: the packages, the
// tarball, a clone and "make install", and importing its Go packages.
//
// The tests carry the build tag "install", and "make test-install" runs them.
// They install on a harness node with overlays on the system's directories, so
// the machine itself does not change.
package install
