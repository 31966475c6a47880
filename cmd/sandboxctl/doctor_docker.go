package main

import (
	"cmp"
	"context"
	"fmt"
	"path/filepath"

	"github.com/containerd/containerd/v2/plugins"

	"github.com/sandboxshim/sandboxshim/internal/build/version"
	"github.com/sandboxshim/sandboxshim/internal/node/discovery"
)

// checkDocker says which shim a new container of Docker's gets. It is silent if no dockerd runs.
// standsIn says that containerd starts our shim for the stock one.
func (c *checkup) checkDocker(ctx context.Context, d daemonView, socket string, standsIn bool) {
	const subject = "docker"
	for _, dockerd := range discovery.Dockerds() {
		if dockerd.Problem != nil {
			c.warning(subject, dockerd.Problem, "correct the file before dockerd next starts")
		} else if other := dockerd.ContainerdAddress(); !discovery.SameFile(other, socket) {
			c.ok(subject, "not checked, since dockerd uses another containerd; to check that one, give --address %s", other)
		} else if d.version != "" {
			c.checkDockersRuntime(ctx, dockerd, standsIn)
		}
	}
}

func (c *checkup) checkDockersRuntime(ctx context.Context, dockerd discovery.Dockerd, standsIn bool) {
	const subject, reload = "docker", "run 'systemctl reload docker'"
	name, runsOCIRuntime, err := askDockersDefault(ctx, dockerd.Socket())
	if err != nil {
		c.warning(subject, fmt.Errorf("cannot ask dockerd for its default runtime: %w", err), "see whether 'docker info' works")
		return
	}
	// dockerd does not tell the type of a runtime in its file. A name that is not there is itself a type.
	shim := cmp.Or(dockerd.Runtimes[name].Type, name)
	if runsOCIRuntime {
		shim = plugins.RuntimeRuncV2
	}
	ours := version.IsRuntimeName(shim) || filepath.IsAbs(shim) && discovery.IsShim(shim) || shim == plugins.RuntimeRuncV2 && standsIn
	gets := "this shim"
	if !ours && shim == plugins.RuntimeRuncV2 {
		gets = "the stock shim"
	} else if !ours {
		gets = "the shim " + shim
	}
	verdict := fmt.Sprintf("a new container gets %s, by the default runtime %s", gets, name)
	switch configured := dockerd.DefaultRuntime; {
	case configured != "" && configured != name:
		c.warning(subject, fmt.Sprintf("%s; dockerd has not read that %s names %s", verdict, dockerd.Path, configured), reload)
	case !ours:
		c.warning(subject, verdict, fmt.Sprintf(`set "default-runtime": %q in %s, and %s`, version.RuntimeName, dockerd.Path, reload))
	default:
		c.ok(subject, "%s", verdict)
	}
}

// askDockersDefault returns the name of dockerd's default runtime, and whether that is an OCI runtime for the stock shim.
func askDockersDefault(ctx context.Context, socket string) (name string, isOCIRuntime bool, _ error) {
	var info struct {
		DefaultRuntime string
		Runtimes       map[string]struct{ Path string }
	}
	err := askDockerd(ctx, socket, "/info", &info)
	return info.DefaultRuntime, info.Runtimes[info.DefaultRuntime].Path != "", err
}
