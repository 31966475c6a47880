// Package kubernetes tests the shim under a real kubelet and control plane. Its tests have the
// build tag "kubernetes", and "make test-kubernetes" and "make test-chart" run them.
package kubernetes
