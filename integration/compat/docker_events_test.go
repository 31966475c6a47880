//go:build compat

package compat

import (
	"archive/tar"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sandboxshim/sandboxshim/integration/internal/harness"
	"github.com/sandboxshim/sandboxshim/internal/server/timeouts"
)

// deaths returns how often dockerd has handled an exit of the container.
func deaths(d *harness.Docker, name string) int {
	d.T.Helper()
	// The query stays open for a moment, so that copies which dockerd has queued show too.
	until := fmt.Sprint(time.Now().Add(2 * time.Second).Unix())
	return len(strings.Fields(d.Docker("events", "--since", "1", "--until", until, "--filter", "event=die", "--filter", "container="+name, "--format", "{{.Action}}")))
}

// suspendDockerd returns the function that lets it go on.
func suspendDockerd(d *harness.Docker) (resume func()) {
	d.T.Helper()
	pid := dockerdPid(d)
	d.Must(d.Signal(pid, syscall.SIGSTOP))
	return func() { d.Must(d.Signal(pid, syscall.SIGCONT)) }
}

func awaitNothingUndelivered(f *harness.Fixture) {
	f.T.Helper()
	f.Eventually("no event is left to send", func() bool { return undeliveredEvents(f) == 0 })
}

func TestDockerKnowsOfOOMKillsFromWhileItWasDown(t *testing.T) {
	withEachDocker(t, func(t *testing.T, f *harness.Fixture, dockerd string) {
		const limited = "-d --memory 32m --memory-swap 32m"
		d := harness.NewDocker(f, dockerd, nil)
		hog := d.Docker(d.RunArgs("hog", limited, "await go alloc 256")...)
		d.Docker(append(d.RunArgs("survivor", limited, "await go background"), "alloc 256", "await", "later", "exit", "7")...)
		survivor, plain := d.Docker("inspect", "--format", "{{.Id}}", "survivor"), d.Docker(d.RunArgs("plain", limited, "await go exit 137")...)
		d.StopDockerd(syscall.SIGTERM)
		f.Must(f.Trigger("go"))
		f.AwaitEvent("/tasks/exit", hog, "")
		f.AwaitEvent("/tasks/exit", plain, "")
		f.AwaitEvent("/tasks/oom", survivor, "")
		d.StartDockerd()

		f.Must(f.Trigger("later"))
		assert.Equal(t, "137\n7\n137", d.Docker("wait", "hog", "survivor", "plain"))
		f.Eventually("Docker knows of both", func() bool { return d.Inspect("hog").OOMKilled && d.Inspect("survivor").OOMKilled })
		assert.False(t, d.Inspect("plain").OOMKilled)

		// A dockerd that has heard is not told again.
		d.Docker(d.RunArgs("heard", limited, "alloc 256")...)
		assert.Equal(t, "137", d.Docker("wait", "heard"))
		f.Must(f.SyncEvents(f.Ctx))
		topics := ""
		for _, e := range f.Events.Of(d.Docker("inspect", "--format", "{{.Id}}", "heard")) {
			topics += e.Topic
		}
		assert.Contains(t, topics, "/tasks/oom/tasks/exit/tasks/delete")
	})
}

func TestDockerHearsOfExitsHoweverLongItIsSuspended(t *testing.T) {
	withEachDocker(t, func(t *testing.T, f *harness.Fixture, dockerd string) {
		d := harness.NewDocker(f, dockerd, nil)
		d.Docker(d.RunArgs("during", "-d", "await go exit 42")...)
		late := d.Docker(d.RunArgs("late", "-d", "await later exit 43")...)
		d.Docker(d.RunArgs("host", "-d", "pause")...)
		d.Docker("exec", "--detach", "host", "/workload", "mark", "exec", "await", "go", "exit", "44")
		f.AwaitMark("exec")
		endDuringOutage(f, syscall.SIGKILL, d.Inspect("during").Pid)
		resume := suspendDockerd(d)
		f.Up()
		time.Sleep(timeouts.DockerReconnect + timeouts.DaemonLoad) // The length of the suspension is the point.
		f.Ctx = f.For(t).Ctx
		f.Must(f.Trigger("later"))
		f.AwaitEvent("/tasks/exit", late, "")
		time.Sleep(timeouts.DockerRepeat)
		resume()

		f.Eventually("Docker hears of both", func() bool { return d.Docker("ps", "--format", "{{.Names}}") == "host" })
		f.Eventually("Docker hears of the exec", func() bool { return d.Docker("inspect", "--format", "{{len .ExecIDs}}", "host") == "0" })
		assert.Equal(t, "42\n43", d.Docker("wait", "during", "late"))
		assert.Equal(t, []int{1, 1}, []int{deaths(d, "during"), deaths(d, "late")})
	})
}

// In each case dockerd has got the event, and has not called Delete by the time that a copy would be due.
func TestDockerGetsNoCopyOfAnExitThatItHasHeard(t *testing.T) {
	t.Parallel()
	for name, meanwhile := range map[string]func(d *harness.Docker, resume func()){
		"it is slow": func(_ *harness.Docker, resume func()) {
			time.Sleep(timeouts.DockerRepeat * 3 / 2)
			resume()
		},
		"the server crashes": func(d *harness.Docker, resume func()) {
			d.Must(d.KillServer(d.Ctx))
			d.Eventually("the next server has the event", func() bool { return undeliveredEvents(d.Fixture) == 1 })
			time.Sleep(2 * timeouts.Subscribers)
			resume()
		},
		"containerd stops": func(d *harness.Docker, resume func()) {
			d.Down(syscall.SIGKILL)
			resume()
			d.Eventually("dockerd gives up the task", func() bool { return d.Inspect("job").Status == "exited" })
			d.Up()
			awaitNothingUndelivered(d.Fixture)
			d.StopDockerd(syscall.SIGTERM) // Under any shim, only its next start deletes that task.
		},
	} {
		t.Run(name, func(t *testing.T) {
			withEachDocker(t, func(t *testing.T, f *harness.Fixture, dockerd string) {
				d := harness.NewDocker(f, dockerd, nil)
				job := d.Docker(d.RunArgs("job", "-d", "await go exit 42")...)
				d.Docker(d.RunArgs("bystander", "-d", "pause")...)
				awaitNothingUndelivered(f)
				d.StopDockerd(syscall.SIGTERM)
				f.Restart(syscall.SIGKILL)
				d.StartDockerd()
				resume := suspendDockerd(d)
				f.Must(f.Trigger("go"))
				f.AwaitEvent("/tasks/exit", job, "")
				f.Must(f.SyncEvents(f.Ctx))

				meanwhile(d, resume)
				awaitNothingUndelivered(f)
				f.Must(f.SyncEvents(f.Ctx))
				assert.Len(t, initExits(f.Events.Of(job)), 1)
				if name == "containerd stops" {
					d.StartDockerd()
				} else {
					assert.Equal(t, 1, deaths(d, "job"))
				}
				assert.Equal(t, "42", d.Docker("wait", "job"))
			})
		})
	}
}

// docker cp holds the container's lock until its archive ends, and dockerd needs that lock to act on the exit.
func TestDockerHandlesAnExitOnceAlthoughACopyHoldsItsLock(t *testing.T) {
	withEachDocker(t, func(t *testing.T, f *harness.Fixture, dockerd string) {
		d := harness.NewDocker(f, dockerd, nil)
		job := d.Docker(d.RunArgs("job", "-d", "await go exit 42")...)
		d.StopDockerd(syscall.SIGTERM)
		f.Restart(syscall.SIGKILL)
		d.StartDockerd()

		cp := d.DockerCommand("cp", "-", "job:/shared")
		source, sink, err := os.Pipe()
		f.Must(err)
		defer sink.Close()
		cp.Stdin = source
		f.Must(errors.Join(cp.Start(), source.Close()))
		// The file is larger than the buffers on its way.
		archive, content := tar.NewWriter(sink), make([]byte, 1<<20)
		f.Must(archive.WriteHeader(&tar.Header{Name: "copied", Mode: 0o600, Size: int64(len(content))}))
		_, err = archive.Write(content)
		f.Must(err)
		f.Eventually("the copy has begun", func() bool {
			_, err := os.Stat(filepath.Join(f.SharedDir(), "copied"))
			return err == nil
		})
		f.Must(f.Trigger("go"))
		f.AwaitEvent("/tasks/exit", job, "")
		time.Sleep(timeouts.DockerRepeat * 3 / 2) // The length of the copy is the point.
		f.Must(errors.Join(archive.Close(), sink.Close(), cp.Wait()))

		assert.Equal(t, "42", d.Docker("wait", "job"))
		assert.Equal(t, 1, deaths(d, "job"))
	})
}

func TestDockerHearsOfAContainerThatDiedWithItsKeeperDuringAnOutage(t *testing.T) {
	withEachDocker(t, func(t *testing.T, f *harness.Fixture, dockerd string) {
		d := harness.NewDocker(f, dockerd, nil)
		id := d.Docker(d.RunArgs("service", "-d", "pause")...)
		keeper, err := f.KeeperPid(id)
		f.Must(err)
		awaitNothingUndelivered(f)
		f.Down(syscall.SIGKILL)
		f.Must(f.Signal(keeper, syscall.SIGKILL))
		f.Eventually("the server has cleaned up", func() bool { return f.Record(id).Ended() })
		resume := suspendDockerd(d) // as if it were backing off
		f.Recover()
		f.Up()
		time.Sleep(2 * timeouts.Subscribers) // An event that was sent only once would be lost by now.
		resume()

		f.Eventually("Docker hears of the exit", func() bool { return d.Inspect("service").Status == "exited" })
		assert.Equal(t, 137, d.Inspect("service").ExitCode)
		assert.Equal(t, 1, deaths(d, "service"))
	})
}

// The stock shim's container is blocked in writing, and its log gets all that the pipes hold.
func TestDockerLogsNoLessThanUnderTheStockShimAfterSIGKILL(t *testing.T) {
	withEachDocker(t, func(t *testing.T, f *harness.Fixture, dockerd string) {
		const lines = 260_000
		d := harness.NewDocker(f, dockerd, nil)
		ours, stock := newSyslogServer(f, "ours"), newSyslogServer(f, "stock")
		d.Docker(d.RunArgs("ours", ours.flags(), fmt.Sprintf("await go count 0 %d mark written pause", lines))...)
		d.Docker(d.RunArgs("stock", stock.flags()+" --runtime runc", fmt.Sprintf("await go count 0 %d pause", lines))...)
		d.StopDockerd(syscall.SIGTERM)
		f.Must(f.Trigger("go"))
		f.AwaitMark("written")
		d.StartDockerd()

		killed := d.DockerCommand("kill", "ours", "stock")
		f.Must(killed.Start())
		// The log driver stalls for so long that a second such pause would outlast dockerd's Delete.
		time.Sleep(timeouts.DockerDrain * 2 / 3)
		ours.allowed.Store(lines)
		stock.allowed.Store(lines)
		_ = killed.Wait() // Docker may have given up waiting for the end.
		require.Equal(t, "137\n137", d.Docker("wait", "ours", "stock"))
		f.Eventually("syslog has all", func() bool { return ours.closed.Load() == 2 && stock.closed.Load() == 2 })
		t.Logf("lines under the stock shim: %d, under ours: %d", stock.next.Load(), ours.next.Load())
		assert.GreaterOrEqual(t, ours.next.Load(), stock.next.Load())
		assert.Zero(t, ours.outOfOrder.Load())
	})
}
