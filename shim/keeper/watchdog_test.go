package keeper

import (
	"os/exec"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/sandboxshim/sandboxshim/internal/sys/proc"
	"github.com/sandboxshim/sandboxshim/shim/keeper/internal/limits"
)

func TestOnlyAServerThatUsesCPUMayBeCatchingUp(t *testing.T) {
	server := exec.CommandContext(t.Context(), "sh", "-c", "while :; do :; done")
	require.NoError(t, server.Start())
	t.Cleanup(func() { _ = server.Wait() })
	pid, w := server.Process.Pid, new(watchdog)
	awaitWork := func() {
		require.Eventually(t, func() bool {
			used, _ := proc.CPUTime(pid)
			return used > time.Duration(w.serverCPU.Load())+cpuAtWork
		}, time.Minute, time.Millisecond)
	}

	assert.True(t, w.mayBeCatchingUp(pid, limits.StoppedBeats))
	awaitWork()
	assert.True(t, w.mayBeCatchingUp(pid, limits.AsleepBeats))
	awaitWork()
	assert.False(t, w.mayBeCatchingUp(pid, limits.BusyBeats), "a server may also spin")
	answered := new(watchdog)
	answered.handlePong()
	assert.False(t, answered.mayBeCatchingUp(pid, limits.AsleepBeats), "it has restored the pod already")

	require.NoError(t, server.Process.Signal(unix.SIGSTOP))
	require.Eventually(t, func() bool { return proc.Threads(pid).Stopped() }, time.Minute, time.Millisecond)
	assert.False(t, w.mayBeCatchingUp(pid, limits.StoppedBeats))
	assert.False(t, new(watchdog).mayBeCatchingUp(0, limits.AsleepBeats), "no server is announced")

	asleep := exec.CommandContext(t.Context(), "sleep", "3600")
	require.NoError(t, asleep.Start())
	t.Cleanup(func() { _ = asleep.Wait() })
	assert.False(t, new(watchdog).mayBeCatchingUp(asleep.Process.Pid, limits.AsleepBeats))
}
