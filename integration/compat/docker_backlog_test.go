//go:build compat

package compat

import (
	"bufio"
	"encoding/json"
	"fmt"
	"net"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sandboxshim/sandboxshim/integration/internal/harness"
)

// A syslogServer takes a workload's numbered lines, as fast as the test allows.
type syslogServer struct {
	path string
	// allowed is the number of lines that it may take, and next is the one that it expects.
	allowed, next, outOfOrder atomic.Int64
	// closed counts the connections that have ended. Each run of dockerd makes one.
	closed atomic.Int64
}

func newSyslogServer(f *harness.Fixture, name string) *syslogServer {
	f.T.Helper()
	s := &syslogServer{path: filepath.Join(f.Dir, name+".sock")}
	listener, err := net.Listen("unix", s.path)
	f.Must(err)
	f.T.Cleanup(func() { _ = listener.Close() })
	go func() {
		for conn, err := listener.Accept(); err == nil; conn, err = listener.Accept() {
			for lines := bufio.NewScanner(conn); lines.Scan(); {
				for s.next.Load() >= s.allowed.Load() && f.Ctx.Err() == nil {
					time.Sleep(10 * time.Millisecond)
				}
				text := lines.Text()
				if number, _ := strconv.ParseInt(text[strings.LastIndexByte(text, ' ')+1:], 10, 64); number != s.next.Swap(number+1) {
					s.outOfOrder.Add(1)
				}
			}
			_ = conn.Close()
			s.closed.Add(1)
		}
	}()
	return s
}

func (s *syslogServer) flags() string {
	return "-d --log-driver syslog --log-opt cache-disabled=true --log-opt syslog-address=unix://" + s.path
}

// The log driver takes nothing until dockerd serves, so a dockerd that waited for a backlog would never start.
func TestDockerdStartsAheadOfABacklogAndLosesNoLine(t *testing.T) {
	withEachDocker(t, func(t *testing.T, f *harness.Fixture, dockerd string) {
		// Both are more than the megabyte or two that dockerd keeps in memory.
		const spoolLimit, fits, overflows = 4 << 20, 160_000, 300_000
		d := harness.NewDocker(f, dockerd, nil)
		exited, blocked := newSyslogServer(f, "exited"), newSyslogServer(f, "blocked")
		exitedID := d.Docker(d.RunArgs("exited", exited.flags(), fmt.Sprintf("await go count 0 %d exit 42", fits))...)
		blockedID := d.Docker(d.RunArgs("blocked", blocked.flags(), fmt.Sprintf("await go count 0 %d mark written exit 43", overflows))...)
		d.StopDockerd(syscall.SIGTERM)
		f.Must(f.Trigger("go"))
		f.Eventually("the exit is recorded", func() bool { return f.Record(exitedID).Ended() })
		f.Eventually("the spool fills", func() bool { return spooledBytes(f) >= spoolLimit+fits*harness.LineSize-1<<17 })

		d.StartDockerd()
		assert.Zero(t, f.Marks("written"), "the spool has a limit that dockerd can drain in time")
		d.Docker("kill", "--signal", "HUP", "exited") // A request to reload must not cut the log short.
		assert.Equal(t, "running", d.Inspect("exited").Status)
		f.Must(f.SyncEvents(f.Ctx))
		assert.Empty(t, initExits(f.Events.Of(exitedID)), "dockerd would begin the 30 s of its Delete")

		exited.allowed.Store(fits)
		blocked.allowed.Store(overflows)
		assert.Equal(t, "42\n43", d.Docker("wait", "exited", "blocked"))
		for server, lines := range map[*syslogServer]int64{exited: fits, blocked: overflows} {
			f.Eventually("syslog has the last line", func() bool { return server.next.Load() == lines })
			assert.Zero(t, server.outOfOrder.Load())
		}
		assert.WithinDuration(t, f.Record(exitedID).ExitedAt, d.Inspect("exited").FinishedAt, 0)
		f.AwaitEvent("/tasks/delete", exitedID, "")
		f.AwaitEvent("/tasks/delete", blockedID, "")
	})
}

// dockerd takes a backlog of this size just before it asks for the task's state.
func TestDockerRestartsOnceAfterABacklogThatItReadsAtOnce(t *testing.T) {
	withEachDocker(t, func(t *testing.T, f *harness.Fixture, dockerd string) {
		d := harness.NewDocker(f, dockerd, nil)
		var ids []string
		for i := range 6 {
			name := fmt.Sprint("service-", i)
			ids = append(ids, d.Docker(d.RunArgs(name, "-d --restart always", "mark "+name+" await go count 0 2000 mark written pause")...))
		}
		pids := strings.Fields(d.Docker(append([]string{"inspect", "--format", "{{.State.Pid}}"}, ids...)...))
		d.StopDockerd(syscall.SIGTERM)
		f.Must(f.Trigger("go"))
		f.Eventually("all have written", func() bool { return f.Marks("written") == len(ids) })
		for i, id := range ids {
			pid, _ := strconv.Atoi(pids[i])
			f.Must(f.Signal(pid, syscall.SIGKILL))
			f.Eventually("the exit is recorded", func() bool { return f.Record(id).Ended() })
		}

		d.StartDockerd()
		for i, id := range ids {
			f.Eventually("the log has the output of both runs", func() bool { return d.Docker("logs", id)+"\n" == numbered(2000)+numbered(2000) })
			assert.Equal(t, "running", d.Inspect(id).Status)
			assert.Equal(t, 2, f.Marks(fmt.Sprint("service-", i)))
		}
	})
}

func TestDockerKillsAContainerWhoseBacklogWouldOutlastItsDelete(t *testing.T) {
	t.Parallel()
	const lines, linesPerSecond = 260_000, 4000
	f := harness.New(t, harness.Options{Namespace: "moby", Lenient: true})
	d := harness.NewDocker(f, harness.Docker29, nil)
	syslog := newSyslogServer(f, "syslog")
	id := d.Docker(d.RunArgs("talker", syslog.flags(), fmt.Sprintf("await go count 0 %d mark written pause", lines))...)
	d.StopDockerd(syscall.SIGTERM)
	f.Must(f.Trigger("go"))
	f.AwaitMark("written")
	d.StartDockerd()

	killed := d.DockerCommand("kill", "talker")
	f.Must(killed.Start())
	began := time.Now()
	f.Eventually("the spool is given up", func() bool {
		syslog.allowed.Store(int64(time.Since(began).Seconds() * linesPerSecond))
		return strings.Contains(f.Logs(), "whose reader was too slow")
	})
	syslog.allowed.Store(lines)
	_ = killed.Wait() // Docker waits for less time than that, also for a container that the stock shim has blocked.
	assert.Equal(t, "137", d.Docker("wait", "talker"))
	f.AwaitEvent("/tasks/delete", id, "")
	assert.Zero(t, syslog.outOfOrder.Load())
}

// If dockerd's Kill finds no process and the exit is not handled within the stop timeout, dockerd handles it again, as 0.
func TestDockerKillOfAContainerThatEndedBehindABacklogKeepsItsCode(t *testing.T) {
	t.Parallel()
	const lines = 160_000
	f := harness.New(t, harness.Options{Namespace: "moby", Lenient: true})
	d := harness.NewDocker(f, harness.Docker29, nil)
	syslog := newSyslogServer(f, "syslog")
	id := d.Docker(d.RunArgs("ended", syslog.flags()+" --stop-timeout 1", fmt.Sprintf("await go count 0 %d exit 42", lines))...)
	d.StopDockerd(syscall.SIGTERM)
	f.Must(f.Trigger("go"))
	f.Eventually("the exit is recorded", func() bool { return f.Record(id).Ended() })
	d.StartDockerd()

	killed := d.DockerCommand("kill", "ended")
	f.Must(killed.Start())
	f.Eventually("the stop timeout has passed", func() bool {
		logged, _ := os.ReadFile(d.DockerdLog())
		return strings.Contains(string(logged), "failed to exit within 10s of kill")
	})
	syslog.allowed.Store(lines)
	_ = killed.Wait() // Docker may have given up waiting for the end.
	f.AwaitEvent("/tasks/delete", id, "")
	assert.Equal(t, "42", d.Docker("wait", "ended"))
	assert.WithinDuration(t, f.Record(id).ExitedAt, d.Inspect("ended").FinishedAt, 0)
}

func TestDockerRestartsAContainerWhileTheLedgerIsFull(t *testing.T) {
	withEachDocker(t, func(t *testing.T, f *harness.Fixture, dockerd string) {
		f.Must(f.Mount("tmpfs", f.LedgerDir(), "tmpfs", 0, "size=64k"))
		d := harness.NewDocker(f, dockerd, nil)
		id := d.Docker(d.RunArgs("service", "-d --restart always", "mark service pause")...)
		awaitStarts(f, "service", 1)
		ballast := f.HostPath(f.LedgerDir() + "/ballast")
		require.ErrorIs(t, os.WriteFile(ballast, make([]byte, 64<<10), 0o600), syscall.ENOSPC)

		f.Must(f.Signal(d.Inspect("service").Pid, syscall.SIGKILL))
		awaitStarts(f, "service", 2)
		f.Must(os.Remove(ballast))
		f.Eventually("the second run is recorded", func() bool {
			runs, _ := f.Records(id)
			return len(runs) == 2 && runs[0].Ended() && !runs[1].Ended()
		})
	})
}

func spooledBytes(f *harness.Fixture) int64 {
	f.T.Helper()
	var status struct {
		Bytes int64 `json:"spooled_bytes"`
	}
	f.Must(json.Unmarshal([]byte(f.Output("sandboxctl", "--root", f.Root(), "status", "--json")), &status))
	return status.Bytes
}
