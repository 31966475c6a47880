package main

import (
	"context"
	"fmt"
	"path/filepath"
	"strings"
	"syscall"
	"time"

	"github.com/containerd/containerd/v2/plugins"
	"github.com/containerd/errdefs"

	"github.com/sandboxshim/sandboxshim/internal/build/version"
	"github.com/sandboxshim/sandboxshim/internal/node/discovery"
	"github.com/sandboxshim/sandboxshim/internal/sys/uptime"
)

// checkStockName reports whether containerd starts our shim in place of the stock one. It is silent if nobody has tried to arrange that.
//
// containerd remembers where it has found a shim until it restarts, so its PATH tells only what it will do then.
func (c *checkup) checkStockName(ctx context.Context, d daemonView, socket string) (standsIn bool) {
	const subject, restart = "shim", "restart containerd, which remembers where it has found a shim"
	if d.version == "" {
		return false // containerd does not answer, which has been said.
	}
	dirs := append(filepath.SplitList(d.Env.Get("PATH")), filepath.Dir(d.Executable))
	for _, dir := range dirs {
		if link := filepath.Join(dir, stockShim); !changedAt(link).IsZero() && !isProgram(link) {
			c.warning(subject, link+" leads to no program, so containerd passes over it", "link it to the full path of "+version.ShimBinary+", or remove it")
		}
	}
	found := findProgram(stockShim, dirs...)
	linked := discovery.IsShim(found)

	standsIn, err := askIfStockIsOurs(ctx, socket)
	switch {
	case errdefs.IsNotImplemented(err): // containerd 1.7
		started := time.Now().Add(d.Started.Sub(uptime.Now()))
		if standsIn = linked && changedAt(found).Before(started); linked && !standsIn {
			c.warning(subject, found+" is newer than containerd, so a new task of "+plugins.RuntimeRuncV2+" may still get the stock shim", restart)
		}
	case err != nil && found != "" && strings.Contains(err.Error(), syscall.ENOENT.Error()):
		c.fault(subject, fmt.Errorf("no new task of %s starts: %w", plugins.RuntimeRuncV2, err), restart)
	case err == nil && linked && !standsIn:
		c.warning(subject, "a new task of "+plugins.RuntimeRuncV2+" gets the stock shim, in spite of "+found, restart)
	}
	if standsIn {
		c.ok(subject, "a new task of %s gets this shim", plugins.RuntimeRuncV2)
	}
	return standsIn
}

func askIfStockIsOurs(ctx context.Context, socket string) (bool, error) {
	ctx, cancel := context.WithTimeout(ctx, discovery.AnswerTimeout)
	defer cancel()
	running, err := discovery.Connect(ctx, socket)
	if err != nil {
		return false, err
	}
	defer running.Close()
	info, err := running.RuntimeInfo(ctx, plugins.RuntimeRuncV2, nil)
	return err == nil && info.Annotations[version.RuntimeName] != "", err
}

// changedAt returns when a file or link was put in its place, or the zero time if there is none.
func changedAt(path string) time.Time {
	var stat syscall.Stat_t
	if syscall.Lstat(path, &stat) != nil {
		return time.Time{}
	}
	return time.Unix(stat.Ctim.Unix())
}
