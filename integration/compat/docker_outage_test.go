//go:build compat

package compat

import (
	"context"
	"encoding/json"
	"flag"
	"fmt"
	"os"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sandboxshim/sandboxshim/integration/internal/harness"
)

var (
	dockerOutage = flag.Duration("docker.outage", 11*time.Second, "how long containerd stays down under a running dockerd")
	dockerRounds = flag.Int("docker.rounds", 2, "how often containers exit while both daemons are down")
	dockerBusy   = flag.Int("docker.busy", 0, "how many busy loops run while the daemons start")
)

func dockerdPid(d *harness.Docker) int {
	d.T.Helper()
	content, err := os.ReadFile(d.HostPath("/run/docker.pid"))
	d.Must(err)
	pid, err := strconv.Atoi(strings.TrimSpace(string(content)))
	d.Must(err)
	return pid
}

func undeliveredEvents(f *harness.Fixture) int {
	f.T.Helper()
	var status struct {
		Events int `json:"undelivered_events"`
	}
	f.Must(json.Unmarshal([]byte(f.Output("sandboxctl", "--root", f.Root(), "status", "--json")), &status))
	return status.Events
}

func awaitStarts(f *harness.Fixture, name string, starts int) {
	f.T.Helper()
	f.Eventually(fmt.Sprintf("%s starts %d times", name, starts), func() bool { return f.Marks(name) >= starts })
}

func initExits(told []harness.Event) []harness.Event {
	return slices.DeleteFunc(slices.Clone(told), func(e harness.Event) bool { return e.Topic != "/tasks/exit" || e.ExecID != "" })
}

// The exit event is repeated until dockerd deletes the process, so Docker gets the real code, time and OOMKilled.
func TestDockerHearsOfExitsHoweverLateItSubscribes(t *testing.T) {
	withEachDocker(t, func(t *testing.T, f *harness.Fixture, dockerd string) {
		d := harness.NewDocker(f, dockerd, nil)
		during := d.Docker(d.RunArgs("during", "-d --restart always", "mark during pause")...)
		after := d.Docker(d.RunArgs("after", "-d --restart always", "mark after pause")...)
		job := d.Docker(d.RunArgs("job", "-d", "await go exit 42")...)
		hog := d.Docker(d.RunArgs("hog", "-d --memory 32m --memory-swap 32m", "await go alloc 256")...)
		host := d.Docker(d.RunArgs("host", "-d", "pause")...)
		exec := d.DockerCommand("exec", "host", "/workload", "mark", "exec", "await", "go", "exit", "43")
		f.Must(exec.Start())
		execEnded := make(chan error, 1)
		go func() { execEnded <- exec.Wait() }()
		for _, mark := range []string{"during", "after", "exec"} {
			f.AwaitMark(mark)
		}
		f.Eventually("the exec's start is announced", func() bool {
			return slices.ContainsFunc(f.Events.Of(host), func(e harness.Event) bool { return e.Topic == "/tasks/exec-started" })
		})
		duringPid, afterPid := d.Inspect("during").Pid, d.Inspect("after").Pid

		outage := endDuringOutage(f, syscall.SIGKILL, d.Inspect("job").Pid, d.Inspect("hog").Pid)
		f.Must(f.Signal(duringPid, syscall.SIGKILL))
		time.Sleep(*dockerOutage)
		// dockerd's back-off is random. Stopped, it is sure to miss the first announcements.
		f.Must(f.Signal(dockerdPid(d), syscall.SIGSTOP))
		f.Up()
		returned := time.Now()
		f.Must(f.Signal(afterPid, syscall.SIGKILL))
		ended := []string{during, after, job, hog}
		for _, id := range ended {
			f.AwaitEvent("/tasks/exit", id, "")
		}
		assert.GreaterOrEqual(t, undeliveredEvents(f), 4, "status counts the exits that Docker has not collected")
		// Only the next server can tell dockerd now. It waits until that answers, since it may have heard.
		f.Must(f.KillServer(f.Ctx))
		f.Eventually("the next server has the exits", func() bool { return undeliveredEvents(f) >= len(ended) })
		f.Must(f.Signal(dockerdPid(d), syscall.SIGCONT))

		// Docker 29 may back off for longer than a test's patience.
		assert.Equal(t, "42\n137", d.Docker("wait", "job", "hog"))
		t.Logf("Docker knew %v after containerd's return", time.Since(returned).Round(time.Second))
		outage.assertHolds(t, d.Inspect("job").FinishedAt)
		assert.True(t, d.Inspect("hog").OOMKilled)
		assert.ErrorContains(t, <-execEnded, "exit status 43")
		awaitStarts(f, "during", 2)
		awaitStarts(f, "after", 2)
		f.Eventually("no exit is left to repeat", func() bool { return undeliveredEvents(f) == 0 })

		f.Must(f.SyncEvents(f.Ctx))
		for _, id := range ended {
			told := f.Events.Of(id)
			deleted := slices.IndexFunc(told, func(e harness.Event) bool { return e.Topic == "/tasks/delete" })
			require.Positive(t, deleted)
			assert.Empty(t, initExits(told[deleted:]), "an exit followed the deletion")
			assert.Len(t, harness.Distinct(initExits(told)), 1, "the copies differ")
		}
		assert.Equal(t, []int{2, 2}, []int{f.Marks("during"), f.Marks("after")})
	})
}

// beside runs work next to busy loops.
func beside(f *harness.Fixture, loops int, work func()) {
	ctx, stop := context.WithCancel(f.Ctx)
	for range loops {
		loop := f.Command(ctx, harness.Workload(), "burn", "1h")
		f.Must(loop.Start())
		defer func() { _ = loop.Wait() }()
	}
	defer stop()
	work()
}

// A starting dockerd finds the exit by itself, and would restart the container twice if it got the event too.
func TestDockerRestartsEachContainerOnceAfterBothDaemonsWereDown(t *testing.T) {
	withEachDocker(t, func(t *testing.T, f *harness.Fixture, dockerd string) {
		d := harness.NewDocker(f, dockerd, nil)
		var names []string
		for i := range 16 {
			names = append(names, fmt.Sprint("service-", i))
			d.Docker(d.RunArgs(names[i], "-d --restart always", "mark "+names[i]+" pause")...)
		}
		// requireStarts returns the services' pids once each has started that often.
		requireStarts := func(starts int) (pids []int) {
			for _, name := range names {
				awaitStarts(f, name, starts)
			}
			for pid := range strings.FieldsSeq(d.Docker(append([]string{"container", "inspect", "--format", "{{.State.Pid}}"}, names...)...)) {
				n, _ := strconv.Atoi(pid)
				pids = append(pids, n)
			}
			for i, name := range names {
				require.Equal(t, starts, f.Marks(name), "starts of %s", name)
				require.True(t, f.Alive(pids[i]), "%s is not running", name)
			}
			return pids
		}

		// These bring dockerd's restore before, onto and after the backlog's release and its first repeat.
		delays := []int{0, 1500, 0, 500, 0, 1000, 0, 2000, 0, 11500}
		pids := requireStarts(1)
		for round := range *dockerRounds {
			f.Ctx = f.For(t).Ctx
			d.StopDockerd([]syscall.Signal{syscall.SIGKILL, syscall.SIGTERM, syscall.SIGTERM}[round%3])
			f.Down(syscall.SIGKILL)
			for _, pid := range pids {
				f.Must(f.Signal(pid, syscall.SIGKILL))
			}
			for _, pid := range pids {
				f.Must(f.AwaitEnd(f.Ctx, pid))
			}
			beside(f, *dockerBusy, func() {
				f.Up()
				time.Sleep(time.Duration(delays[round%len(delays)]) * time.Millisecond)
				d.StartDockerd()
			})
			time.Sleep(time.Second) // a second start follows the first at once, if there is one
			pids = requireStarts(round + 2)
		}

		// Only a busy machine shows the harm, but any shows its cause.
		f.Must(f.SyncEvents(f.Ctx))
		assert.Empty(t, initExits(f.Events.All()), "exits were announced to a dockerd that was starting")
	})
}

// Without live-restore a starting dockerd stops the containers that still run, so it needs their exit events at once.
func TestDockerWithoutLiveRestoreHearsOfTheExitsThatItCauses(t *testing.T) {
	withEachDocker(t, func(t *testing.T, f *harness.Fixture, dockerd string) {
		d := harness.NewDocker(f, dockerd, map[string]any{"live-restore": false})
		d.Docker(d.RunArgs("job", "-d", "await go exit 42")...)
		d.Docker(d.RunArgs("service", "-d", "trap TERM 7 mark ready pause")...)
		f.AwaitMark("ready")
		pid := d.Inspect("job").Pid
		d.StopDockerd(syscall.SIGKILL)
		outage := endDuringOutage(f, syscall.SIGKILL, pid)
		f.Up()

		// As it starts, dockerd stops what still runs, and waits for the event.
		d.StartDockerd()
		assert.Equal(t, "42\n7", d.Docker("wait", "job", "service"))
		outage.assertHolds(t, d.Inspect("job").FinishedAt)
	})
}

func TestDockerRestartsOnceAfterKeepersWereKilled(t *testing.T) {
	withEachDocker(t, func(t *testing.T, f *harness.Fixture, dockerd string) {
		d := harness.NewDocker(f, dockerd, nil)
		names := []string{"exited", "running"}
		var keepers []int
		for _, name := range names {
			keeper, err := f.KeeperPid(d.Docker(d.RunArgs(name, "-d --restart always", "mark "+name+" pause")...))
			f.Must(err)
			keepers = append(keepers, keeper)
			awaitStarts(f, name, 1)
		}
		exited := d.Inspect("exited").Pid
		f.Eventually("the starts are announced", func() bool { return undeliveredEvents(f) == 0 })
		d.StopDockerd(syscall.SIGKILL)
		f.Down(syscall.SIGKILL)
		f.Must(f.Signal(exited, syscall.SIGKILL))
		f.Eventually("the exit is queued", func() bool { return undeliveredEvents(f) == 1 })
		for _, keeper := range keepers {
			f.Must(f.Signal(keeper, syscall.SIGKILL))
			f.Must(f.AwaitEnd(f.Ctx, keeper))
		}
		f.Eventually("the server has cleaned up", func() bool { return undeliveredEvents(f) >= 2 })
		require.Equal(t, 2, f.Recover())
		f.Up()
		f.Eventually("only the recovered exits are left", func() bool { return undeliveredEvents(f) <= 2 })

		d.StartDockerd()
		for _, name := range names {
			awaitStarts(f, name, 2)
		}
		f.Must(f.SyncEvents(f.Ctx))
		assert.Empty(t, initExits(f.Events.All()), "exits were announced although no dockerd had restored")
	})
}

// The next server finds the exit in the ledger and queues its event. So does recover.
func TestDockerIsToldOnceAfterKeeperAndServerWereKilled(t *testing.T) {
	withEachDocker(t, func(t *testing.T, f *harness.Fixture, dockerd string) {
		d := harness.NewDocker(f, dockerd, nil)
		service := d.Docker(d.RunArgs("service", "-d --restart always", "mark service pause")...)
		d.Docker(d.RunArgs("bystander", "-d", "pause")...) // whose keeper starts the next server
		awaitStarts(f, "service", 1)
		pid := d.Inspect("service").Pid
		keeper, err := f.KeeperPid(service)
		f.Must(err)
		f.Eventually("the starts are announced", func() bool { return undeliveredEvents(f) == 0 })
		f.Down(syscall.SIGKILL)
		f.Must(f.Signal(pid, syscall.SIGKILL))
		f.Eventually("the exit is queued", func() bool { return undeliveredEvents(f) == 1 })
		server, err := f.ServerPid(f.Ctx)
		f.Must(err)
		f.Must(f.Signal(server, syscall.SIGSTOP)) // or it would clean up after the keeper
		for _, victim := range []int{keeper, server} {
			f.Must(f.Signal(victim, syscall.SIGKILL))
			f.Must(f.AwaitEnd(f.Ctx, victim))
		}
		f.Eventually("the next server has queued the exit", func() bool { return undeliveredEvents(f) == 1 })
		require.Equal(t, 1, f.Recover())
		f.Up()

		awaitStarts(f, "service", 2)
		f.Eventually("no exit is left to repeat", func() bool { return undeliveredEvents(f) == 0 })
		f.Must(f.SyncEvents(f.Ctx))
		exits := initExits(f.Events.Of(service))
		require.NotEmpty(t, exits)
		for _, exit := range exits {
			assert.Equal(t, exits[0].Published, exit.Published, "a second event, and not a repeat for a late dockerd")
		}
		assert.Equal(t, 2, f.Marks("service"))
	})
}
