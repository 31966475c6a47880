package outbox

import (
	"context"
	"slices"
	"sync/atomic"
	"testing"
	"time"

	"github.com/containerd/containerd/api/types"
	"github.com/stretchr/testify/assert"

	"github.com/sandboxshim/sandboxshim/internal/server/timeouts"
	"github.com/sandboxshim/sandboxshim/internal/sys/uptime"
	"github.com/sandboxshim/sandboxshim/task/internal/callers"
	"github.com/sandboxshim/sandboxshim/task/internal/state"
)

// dockerTask is a container of Docker's that started a moment ago, under a dockerd that has restored.
type dockerTask struct {
	*daemon
	outbox         *Outbox
	taskStarted    uptime.Instant
	restored, over atomic.Bool
	view           atomic.Pointer[callers.DockerdView]
	inherited      bool
	execID         string
	// answers has dockerd's answer to the next question. It is false for good, unless a test replaces the channel.
	answers  chan bool
	withdraw context.CancelCauseFunc
}

func dockerScenario(t *testing.T, play func(t *testing.T, c *dockerTask)) {
	t.Helper()
	d := &daemon{}
	scenario(t, d, func(t *testing.T, o *Outbox, _ func(id, topic string)) {
		d.set(func() { d.started = now().Add(-time.Second) })
		c := &dockerTask{daemon: d, outbox: o, taskStarted: now()}
		c.restored.Store(true)
		o.ports.Restored = func(string) bool { return c.restored.Load() }
		c.view.Store(new(callers.DockerdView))
		o.ports.ViewDockerd = func(*state.Task) callers.DockerdView { return *c.view.Load() }
		c.answers = make(chan bool)
		close(c.answers)
		o.ports.AskDockerd = func(ctx context.Context, _ *state.Task, _ string) bool {
			select {
			case running := <-c.answers:
				return running
			case <-ctx.Done():
				return false
			}
		}
		time.Sleep(time.Second)
		play(t, c)
	})
}

func (c *dockerTask) exit() {
	wanted, withdraw := context.WithCancelCause(context.Background())
	c.withdraw = withdraw
	exit := &types.Envelope{Topic: "exit"}
	c.outbox.Add(Event{TaskID: "a", Envelope: exit, Occurred: now(), Docker: &DockerExit{
		Task: new(state.Task), ExecID: c.execID, Inherited: c.inherited,
		Started: c.taskStarted, Repeat: []*types.Envelope{exit}, Wanted: wanted, Over: func() { c.over.Store(true) },
	}})
}

func (c *dockerTask) collect()         { c.withdraw(ErrCollected) }
func (c *dockerTask) stopContainerd()  { c.set(func() { c.down = true }) }
func (c *dockerTask) startContainerd() { c.set(func() { c.down, c.started = false, now() }) }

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
	copies := len(c.after(3*time.Second + timeouts.DaemonLoad))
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
			c.view.Store(&callers.DockerdView{SaysRunning: true})
			time.Sleep(timeouts.DockerReconnect + timeouts.DaemonLoad)
		},
		// Without live-restore, it waits for the exits of the containers that it stops.
		"while dockerd restores": func(c *dockerTask) {
			c.startContainerd()
			c.restored.Store(false)
			time.Sleep(time.Second)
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

func TestRepeatsWaitForDockerdsReadingAndEndWithItsRecord(t *testing.T) {
	for name, sinceOutage := range map[string]time.Duration{"soon after an outage": time.Second, "long after it": time.Hour} {
		t.Run(name, func(t *testing.T) {
			dockerScenario(t, func(t *testing.T, c *dockerTask) {
				c.startContainerd()
				time.Sleep(sinceOutage)
				c.view.Store(&callers.DockerdView{SaysRunning: true, Reading: true})
				c.exit()
				assert.Len(t, c.after(time.Hour), 1)
				c.view.Store(&callers.DockerdView{SaysRunning: true})
				assert.Len(t, c.after(timeouts.DockerDrain), 1)
				assert.Len(t, c.after(timeouts.DockerRepeat), 2)
				assert.Len(t, c.after(100*timeouts.DockerRepeat), 102)
				c.view.Store(&callers.DockerdView{SaysEnded: true})
				assert.Len(t, c.after(time.Hour), 102)
				assert.True(t, c.over.Load())
			})
		})
	}
}

func TestNoCopyGoesToADockerdThatWaitsForTheContainersLock(t *testing.T) {
	dockerScenario(t, func(t *testing.T, c *dockerTask) {
		c.answers = make(chan bool)
		c.view.Store(&callers.DockerdView{SaysRunning: true})
		c.exitDuringOutage()
		assert.Len(t, c.after(time.Hour), 1)
		close(c.answers)
		assert.Len(t, c.after(timeouts.Subscribers/2), 1)
		assert.Len(t, c.after(timeouts.Subscribers), 2, "it has the lock now, and has not called Delete")
		c.collect()
	})
}

func TestExitOfAnExecIsRepeatedWhileDockerdSaysThatItRuns(t *testing.T) {
	dockerScenario(t, func(t *testing.T, c *dockerTask) {
		c.execID, c.answers = "exec", make(chan bool, 4)
		c.exitDuringOutage()
		assert.Len(t, c.after(time.Hour), 1, "dockerd is suspended")
		for range cap(c.answers) { // Each copy takes two.
			c.answers <- true
		}
		close(c.answers)
		assert.Len(t, c.after(time.Hour), 3)
		assert.True(t, c.over.Load())
	})
}

func TestInheritedDockerExitIsSentUnlessDockerdHasIt(t *testing.T) {
	for name, tc := range map[string]struct {
		happens func(*dockerTask)
		copies  int
	}{
		"dockerd is silent":    {func(*dockerTask) {}, 1},
		"the pod disconnects":  {func(c *dockerTask) { c.withdraw(nil) }, 1},
		"dockerd calls Delete": {(*dockerTask).collect, 0},
		"dockerd saves it":     {func(c *dockerTask) { c.view.Store(&callers.DockerdView{SaysEnded: true}) }, 0},
	} {
		t.Run(name, func(t *testing.T) {
			dockerScenario(t, func(t *testing.T, c *dockerTask) {
				c.inherited = true
				c.exit()
				assert.Empty(t, c.after(time.Second))
				tc.happens(c)
				assert.Len(t, c.after(time.Hour), tc.copies)
			})
		})
	}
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
