// Package compat tests the shim with nerdctl, crictl, Docker and older containerds.
// Its tests have the build tag compat: run them with "make test-compat".
package compat
