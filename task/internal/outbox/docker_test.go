package outbox

import (
	"context"
	"net"
	"os"
	"path/filepath"
	"slices"
	"sync/atomic"
	"testing"
	"time"

	"github.com/containerd/containerd/api/types"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sandboxshim/sandboxshim/internal/timeouts"
)

// dockerTask is a container of Docker's that started a moment ago, under a dockerd that has restored.
type dockerTask struct {
	*daemon
	outbox         *Outbox
	started        time.Time
	restored, over atomic.Bool
	collect        context.CancelFunc
}

func dockerScenario(t *testing.T, play func(t *testing.T, c *dockerTask)) {
	t.Helper()
	d := &daemon{}
	scenario(t, d, func(t *testing.T, o *Outbox, _ func(id, topic string)) {
		d.set(func() { d.since = time.Now().Add(-time.Second) })
		c := &dockerTask{daemon: d, outbox: o, started: time.Now()}
		c.restored.Store(true)
		o.restored = func(string) bool { return c.restored.Load() }
		time.Sleep(time.Second)
		play(t, c)
	})
}

func (c *dockerTask) exit() {
	wanted, collect := context.WithCancel(context.Background())
	c.collect = collect
	exit := &types.Envelope{Topic: "exit"}
	c.outbox.Add(Event{TaskID: "a", Envelope: exit, Occurred: time.Now(), Docker: &DockerExit{
		Started: c.started, Repeat: []*types.Envelope{exit}, Wanted: wanted, Over: func() { c.over.Store(true) },
	}})
}

func (c *dockerTask) stopContainerd()  { c.set(func() { c.down = true }) }
func (c *dockerTask) startContainerd() { c.set(func() { c.down, c.since = false, time.Now() }) }

func (c *dockerTask) exitDuringOutage() {
	c.stopContainerd()
	c.exit()
	time.Sleep(time.Hour)
	c.startContainerd()
}

// assertRepeatsCoverBackOff checks that a dockerd which reconnects at any time within its back-off hears within 15 s.
func (c *dockerTask) assertRepeatsCoverBackOff(t *testing.T) {
	t.Helper()
	var heard []int
	for range 72 + 15 + 1 {
		heard = append(heard, len(c.after(time.Second)))
	}
	for second := range 72 + 1 {
		assert.Greater(t, heard[second+15], heard[second], "nothing for a dockerd that reconnects after %d s", second+1)
	}
	copies := len(c.after(3 * time.Second))
	assert.Len(t, c.after(time.Hour), copies, "the repeats have a bound")
	assert.True(t, c.over.Load())
	assert.Zero(t, c.outbox.Len())
}

func TestDockerExitIsRepeatedThroughoutItsBackOff(t *testing.T) {
	for name, arrange := range map[string]func(*dockerTask){
		"during the outage": (*dockerTask).exitDuringOutage,
		"after the outage": func(c *dockerTask) {
			c.startContainerd()
			time.Sleep(time.Second)
			c.exit()
		},
		"just before the outage": func(c *dockerTask) {
			c.exit()
			c.after(time.Millisecond)
			c.stopContainerd()
			time.Sleep(time.Hour + 3*time.Second)
			c.startContainerd()
		},
		"during the first of two outages": func(c *dockerTask) {
			c.exitDuringOutage()
			time.Sleep(time.Minute)
			c.startContainerd()
		},
	} {
		t.Run(name, func(t *testing.T) {
			dockerScenario(t, func(t *testing.T, c *dockerTask) {
				arrange(c)
				c.assertRepeatsCoverBackOff(t)
			})
		})
	}
}

func TestDockerExitIsSentOnceWithoutARecentOutage(t *testing.T) {
	for name, arrange := range map[string]func(*dockerTask){
		"started since containerd did": func(*dockerTask) {},
		"long after an outage": func(c *dockerTask) {
			c.startContainerd()
			time.Sleep(timeouts.DockerReconnect)
		},
		// Without live-restore, it waits for the exits of the containers that it stops.
		"while dockerd restores": func(c *dockerTask) {
			c.startContainerd()
			c.restored.Store(false)
			time.Sleep(time.Millisecond)
		},
	} {
		t.Run(name, func(t *testing.T) {
			dockerScenario(t, func(t *testing.T, c *dockerTask) {
				arrange(c)
				c.exit()
				assert.Equal(t, []string{"exit"}, c.after(0))
				assert.Equal(t, []string{"exit"}, c.after(time.Hour))
				assert.True(t, c.over.Load())
			})
		})
	}
}

func TestDockerExitIsNotRepeatedOnceCollected(t *testing.T) {
	dockerScenario(t, func(t *testing.T, c *dockerTask) {
		c.exitDuringOutage()
		assert.Len(t, c.after(timeouts.DockerRepeat+2*timeouts.Subscribers), 2)
		assert.Equal(t, 1, c.outbox.Len())
		c.collect()
		c.after(0)
		assert.True(t, c.over.Load())
		assert.Len(t, c.after(time.Hour), 2)
	})
}

func TestDeleteDoesNotFlushAHeldDockerExit(t *testing.T) {
	dockerScenario(t, func(t *testing.T, c *dockerTask) {
		c.exitDuringOutage()
		assert.Empty(t, c.after(time.Second))
		c.collect()
		c.outbox.Add(Event{TaskID: "a", Envelope: &types.Envelope{Topic: "delete"}})
		c.outbox.Expedite("", "a")
		assert.Equal(t, []string{"delete"}, c.after(0))
		assert.Equal(t, []string{"delete"}, c.after(time.Hour))
	})
}

func TestDockerExitOfAnOutageIsKeptFromADockerdThatStarts(t *testing.T) {
	dockerScenario(t, func(t *testing.T, c *dockerTask) {
		c.restored.Store(false)
		c.exitDuringOutage()
		assert.Empty(t, c.after(time.Minute))
		c.restored.Store(true)
		assert.True(t, slices.Contains(c.after(timeouts.DockerRepeat), "exit"), "the restore has left the task")
	})
}

func TestIsDockers(t *testing.T) {
	for stdout, want := range map[string]bool{
		"/var/run/docker/containerd/id/id-stdout":                     true,
		"/run/user/1000/docker/containerd/id/init-stdout":             true,
		"/var/run/docker/containerd/other/id-stdout":                  false,
		"/run/containerd/fifo/123/id-stdout":                          false,
		"/run/containerd/io.containerd.grpc.v1.cri/id/io/1/id-stdout": false,
		"file:///var/log/containerd/id/log":                           false,
		"":                                                            false,
	} {
		assert.Equal(t, want, IsDockers("id", stdout), stdout)
	}
}

func TestDockerdHasRestored(t *testing.T) {
	t.Chdir(t.TempDir()) // a socket's path must be short
	const stdout = "containerd/id/id-stdout"
	assert.False(t, dockerdHasRestored(stdout), "after a reboot")

	require.NoError(t, os.MkdirAll(filepath.Dir(stdout), 0o700))
	require.NoError(t, os.WriteFile(stdout, nil, 0o600))
	assert.True(t, dockerdHasRestored(stdout), "another client with such a path")

	require.NoError(t, os.Mkdir("libnetwork", 0o700))
	assert.False(t, dockerdHasRestored(stdout), "stopped")

	killed, err := net.ListenUnix("unix", &net.UnixAddr{Name: "libnetwork/a.sock"})
	require.NoError(t, err)
	killed.SetUnlinkOnClose(false)
	require.NoError(t, killed.Close())
	assert.False(t, dockerdHasRestored(stdout), "killed")

	running, err := net.Listen("unix", "libnetwork/b.sock")
	require.NoError(t, err)
	defer running.Close()
	assert.True(t, dockerdHasRestored(stdout), "running")
}
