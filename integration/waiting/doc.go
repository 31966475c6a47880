// Package waiting tests package steady and "sandboxctl proxy" against real containerd.
package waiting
