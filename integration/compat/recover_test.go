//go:build compat

package compat

import (
	"os"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sandboxshim/sandboxshim/integration/internal/harness"
)

// cutPowerAfterOutage ends the workloads while containerd is down, and cuts the
// power once the ledger has their exits. It runs recover, and leaves containerd down.
func cutPowerAfterOutage(f *harness.Fixture, pids ...int) period {
	f.T.Helper()
	outage := endDuringOutage(f, syscall.SIGKILL, pids...)
	f.Eventually("the ledger has the exits", func() bool {
		return strings.Count(f.Output("sandboxctl", "--root", f.Root(), "exits", "--all-namespaces", "--json"), "\n") == len(pids)
	})
	f.Must(f.Reboot())
	f.Recover()
	return outage
}

func TestCRIAfterAReboot(t *testing.T) {
	t.Parallel()
	for _, daemon := range []string{current, v20, v17} {
		t.Run(daemon, func(t *testing.T) {
			t.Parallel()
			n := newCRINode(t, daemon)
			p := n.runPod("pod", "")
			success, failure := n.start(p, "success", "await go exit 0"), n.start(p, "failure", "await go exit 42")
			hog, running := n.start(p, "hog", "await go alloc 512"), n.start(p, "running", "pause")
			outage := cutPowerAfterOutage(n.Fixture, n.inspect(success).Info.Pid, n.inspect(failure).Info.Pid, n.inspect(hog).Info.Pid)
			if daemon == current {
				// The length of the wait is the point: an unused keeper or server would have left by now.
				time.Sleep(time.Minute)
			}
			n.up()

			n.Eventually("the reason is OOMKilled", func() bool { return n.inspect(hog).Status.Reason == "OOMKilled" })
			for id, want := range map[string]struct {
				code   int
				reason string
			}{success: {0, "Completed"}, failure: {42, "Error"}, hog: {137, "OOMKilled"}, running: {255, "Unknown"}} {
				c := n.inspect(id)
				assert.Equal(t, "CONTAINER_EXITED", c.Status.State)
				assert.Equal(t, want.code, c.Status.ExitCode)
				assert.Equal(t, want.reason, c.Status.Reason)
				if id != running {
					outage.assertHolds(t, c.Status.FinishedAt)
				}
			}
			assert.Equal(t, "SANDBOX_NOTREADY", n.podState(p))
		})
	}
}

func TestNerdctlAfterAReboot(t *testing.T) {
	t.Parallel()
	n := newNerdctlNode(t)
	config, err := os.ReadFile(n.HostPath("/run/nerdctl.toml"))
	n.Must(err)
	n.nerdctl(n.runArgs("job", "-d", "mark job await go exit 42")...)
	n.nerdctl(n.runArgs("succeeds", "-d --restart=on-failure", "mark succeeds await go exit 0")...)
	n.nerdctl(n.runArgs("running", "-d", "pause")...)
	n.nerdctl(n.runArgs("service", "-d --restart=always", "mark service pause")...)
	n.AwaitMark("service")
	outage := cutPowerAfterOutage(n.Fixture, n.state("job").Pid, n.state("succeeds").Pid)
	n.Must(os.WriteFile(n.HostPath("/run/nerdctl.toml"), config, 0o644))
	n.Up()

	n.Eventually("the service runs again", func() bool { return n.Marks("service") == 2 })
	listing := n.nerdctl("ps", "-a", "--format", "{{.Names}} {{.Status}}")
	for _, want := range []string{"job Exited (42)", "succeeds Exited (0)", "running Exited (255)"} {
		assert.Contains(t, listing, want)
	}
	finishedAt := func(name string) time.Time {
		at, err := time.Parse(time.RFC3339Nano, n.state(name).FinishedAt)
		n.Must(err)
		return at
	}
	outage.assertHolds(t, finishedAt("job"))
	assert.WithinDuration(t, time.Now(), finishedAt("running"), time.Hour)
	assert.Equal(t, 1, n.Marks("succeeds"))

	n.nerdctl("start", "job")
	assert.Equal(t, "42", n.nerdctl("wait", "job"))
	assert.Equal(t, 2, n.Marks("job"))
	n.nerdctl("rm", "job", "running")
	n.nerdctl("rm", "-f", "succeeds", "service")
}

func TestDockerAfterAReboot(t *testing.T) {
	t.Parallel()
	for _, daemon := range []string{harness.Docker29, harness.Docker26} {
		t.Run(daemon, func(t *testing.T) {
			t.Parallel()
			d := harness.NewDocker(harness.New(t, harness.Options{}), daemon, nil)
			d.Docker(d.RunArgs("succeeds", "-d --restart=on-failure", "mark succeeds await go exit 0")...)
			d.Docker(d.RunArgs("fails", "-d", "await go exit 42")...)
			d.Docker(d.RunArgs("hog", "-d --memory 32m --memory-swap 32m", "await go alloc 128")...)
			d.Docker(d.RunArgs("running", "-d", "pause")...)
			d.Docker(d.RunArgs("service", "-d --restart=always", "mark service pause")...)
			d.AwaitMark("service")
			pids := []int{d.Inspect("succeeds").Pid, d.Inspect("fails").Pid, d.Inspect("hog").Pid}
			d.StopDockerd(syscall.SIGKILL)
			outage := cutPowerAfterOutage(d.Fixture, pids...)
			d.Up()
			d.StartDockerd()

			d.Eventually("the service runs again", func() bool { return d.Marks("service") >= 2 })
			for name, code := range map[string]int{"succeeds": 0, "fails": 42, "hog": 137, "running": 255} {
				state := d.Inspect(name)
				require.Equal(t, "exited", state.Status, name)
				assert.Equal(t, code, state.ExitCode, name)
				if name != "running" {
					outage.assertHolds(t, state.FinishedAt)
				}
			}
			d.Eventually("Docker knows of the OOM kill", func() bool { return d.Inspect("hog").OOMKilled })
			assert.Equal(t, 1, d.Marks("succeeds"))
			assert.Equal(t, 2, d.Marks("service"))
		})
	}
}

// dockerd is there all along, and so hears of the exit only from an event.
func TestDockerAfterItsKeeperIsKilled(t *testing.T) {
	t.Parallel()
	d := harness.NewDocker(harness.New(t, harness.Options{}), harness.Docker29, nil)
	keeper, err := d.KeeperPid(d.Docker(d.RunArgs("job", "-d", "await go exit 42")...))
	d.Must(err)
	server, err := d.ServerPid(d.Ctx)
	d.Must(err)
	outage := endDuringOutage(d.Fixture, syscall.SIGKILL, d.Inspect("job").Pid)
	for _, pid := range []int{keeper, server} {
		d.Must(d.Signal(pid, syscall.SIGKILL))
		d.Must(d.AwaitEnd(d.Ctx, pid))
	}
	require.Equal(t, 1, d.Recover())
	// The length of the outage is the point: dockerd now backs off for longer than events are held.
	time.Sleep(11 * time.Second)
	d.Up()

	d.Eventually("Docker hears of the exit", func() bool { return d.Inspect("job").Status == "exited" })
	assert.Equal(t, 42, d.Inspect("job").ExitCode)
	outage.assertHolds(t, d.Inspect("job").FinishedAt)
}

func TestDockersRestartPolicyGoesByTheExitsOfAShutdown(t *testing.T) {
	withEachDocker(t, func(t *testing.T, f *harness.Fixture, dockerd string) {
		d := harness.NewDocker(f, dockerd, nil)
		d.Docker(d.RunArgs("clean", "-d --restart=on-failure", "mark clean await go exit 0")...)
		d.Docker(d.RunArgs("cut", "-d --restart=on-failure", "trap TERM 0 mark cut pause")...)
		d.Docker(d.RunArgs("failed", "-d --restart=on-failure", "trap TERM 7 mark failed pause")...)
		f.AwaitMark("cut")
		f.AwaitMark("failed")
		d.StopDockerd(syscall.SIGTERM)
		f.Must(f.Trigger("go"))
		f.Eventually("the ledger has the success", func() bool { return f.Output("sandboxctl", "-n", "moby", "exits", "--quiet", "clean") != "" })
		f.ShutDown()
		require.Equal(t, 2, f.Recover())
		f.Up()
		d.StartDockerd()

		awaitStarts(f, "failed", 2)
		awaitStarts(f, "cut", 2)
		clean := d.Inspect("clean")
		assert.Equal(t, "exited", clean.Status)
		assert.Zero(t, clean.ExitCode)
		assert.Equal(t, 1, f.Marks("clean"))
	})
}
