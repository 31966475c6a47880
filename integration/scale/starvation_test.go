package main

import (
	"context"
	"os"
	"path/filepath"
	"strconv"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/sandboxshim/sandboxshim/integration/internal/harness"
)

// On a crowded node the keepers outnumber the server for the CPU. If they took
// it for hung, each new server would meet the same crowd and the same end.
func TestStarvedServerIsNotReplaced(t *testing.T) {
	// Twice what a keeper allows a server that is really hung.
	const famine = 7 * time.Second
	f := parallelNode(t)
	task := f.Run(harness.Container{ID: "c", Steps: "pause"}, nil)
	server, err := f.ServerPid(f.Ctx)
	f.Must(err)

	group, quota, scarce, ample := "/sys/fs/cgroup/cpu/starved", "cpu.cfs_quota_us", "1000", "-1"
	if f.CgroupV2() {
		group, quota, scarce, ample = "/sys/fs/cgroup/starved", "cpu.max", "1000 1000000", "max"
	}
	f.Must(os.Mkdir(f.HostPath(group), 0o755))
	// From inside the node, where its pids are valid.
	set := func(file, value string) {
		f.Output("sh", "-c", `echo "$1" > "$2"`, "sh", value, filepath.Join(group, file))
	}
	if !f.CgroupV2() {
		set("cpu.cfs_period_us", "1000000")
	}
	set("cgroup.procs", strconv.Itoa(server))

	// Even the least quota would do for a heartbeat, so rivals use it up.
	ctx, stopRivals := context.WithCancel(f.Ctx)
	defer stopRivals()
	for range 4 {
		rival := f.Command(ctx, "sh", "-c", `echo $$ > "$1" && while :; do :; done`, "sh", filepath.Join(group, "cgroup.procs"))
		f.Must(rival.Start())
		t.Cleanup(func() { _ = rival.Wait() })
	}
	set(quota, scarce)
	relieve := func() error { return os.WriteFile(f.HostPath(filepath.Join(group, quota)), []byte(ample), 0) }
	t.Cleanup(func() { _ = relieve() })

	answered := make(chan error, 1)
	go func() {
		var err error
		for ctx.Err() == nil && err == nil {
			_, err = task.Metrics(f.Ctx)
		}
		answered <- err
	}()
	time.Sleep(famine)
	stopRivals()
	f.Must(relieve())
	f.Must(<-answered)

	after, err := f.ServerPid(f.Ctx)
	f.Must(err)
	require.Equal(t, server, after, "the server's pid")
}
