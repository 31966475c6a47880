package integration

import (
	"context"
	"syscall"
	"testing"

	containerd "github.com/containerd/containerd/v2/client"
	"github.com/containerd/containerd/v2/core/containers"
	"github.com/containerd/containerd/v2/pkg/cio"
	"github.com/containerd/containerd/v2/pkg/oci"
	"github.com/opencontainers/runtime-spec/specs-go"
	"github.com/stretchr/testify/assert"

	"github.com/sandboxshim/sandboxshim/integration/internal/harness"
	"github.com/sandboxshim/sandboxshim/ledger"
)

// requireKilledWithItsShim checks that the event, and the ledger if there is one, give a task 137 and one time.
func requireKilledWithItsShim(f *harness.Fixture, task containerd.Task) {
	f.T.Helper()
	event := f.AwaitEvent(topicExit, task.ID(), "")
	assert.EqualValues(f.T, 137, event.Payload.(interface{ GetExitStatus() uint32 }).GetExitStatus(), "the event")
	requireNoTrace(f, task.ID())
	if hasLedger() {
		f.Eventually("the run is recorded", func() bool { return f.Record(task.ID()).Ended() })
		record := f.Record(task.ID())
		assert.Equal(f.T, ledger.SourceShimLost, record.Source)
		requireOnlyExit(f, task, recordedExit(f, record))
	}
}

// The end of its input, a broken pipe or a hang-up can make a program exit with any status. It is reported as 137.
func TestEndThatAKeepersDeathProvokesIsNeverPassedOn(t *testing.T) {
	t.Parallel()
	for name, c := range map[string]struct {
		steps    string
		terminal bool
	}{
		"end of input": {steps: "mark ready cat exit 0"},
		"broken pipe":  {steps: "mark ready " + harness.Stream("never")},
		"hang-up":      {steps: "trap HUP 0 mark ready pause", terminal: true},
	} {
		t.Run(name, func(t *testing.T) {
			f := parallelNode(t, harness.Options{PrivateShim: true})
			container := harness.Container{ID: "cut", Steps: c.steps, Spec: sharedPids}
			keyboard, _ := openKeyboard(t)
			stdio := f.Streams(keyboard, new(harness.Buffer), new(harness.Buffer))
			if c.terminal {
				container.Spec, stdio = []oci.SpecOpts{oci.WithTTY}, f.Streams(keyboard, new(harness.Buffer), nil, cio.WithTerminal)
			}
			task := f.Run(container, stdio)
			f.AwaitMark("ready")

			// Whoever cleans up is kept back until the process has ended by itself.
			shim := shimPidOf(f, "cut")
			waiting := []int{containerdPid(f)}
			if hasLedger() {
				waiting = append(waiting, serverPid(f))
			}
			for _, pid := range waiting {
				suspend(f, pid)
			}
			f.Must(f.Signal(shim, syscall.SIGKILL))
			f.Must(f.AwaitEnd(f.Ctx, int(task.Pid())))
			for _, pid := range waiting {
				f.Must(f.Signal(pid, syscall.SIGCONT))
			}
			requireKilledWithItsShim(f, task)
		})
	}
}

func containerdPid(f *harness.Fixture) int {
	f.T.Helper()
	server, err := f.Client.IntrospectionService().Server(f.Ctx)
	f.Must(err)
	return int(server.GetPid())
}

// The event and the ledger both say 137, and the hook runs once.
func TestKilledKeeperOfAContainerWithASlowPoststopHook(t *testing.T) {
	f := parallelNode(t, harness.Options{})
	hook := specs.Hook{Path: "/bin/sh", Args: []string{"sh", "-c", `echo >>"$0/hooked"; sleep 2`, f.SharedDir()}}
	withHook := func(_ context.Context, _ oci.Client, _ *containers.Container, s *oci.Spec) error {
		s.Hooks = &specs.Hooks{Poststop: []specs.Hook{hook}}
		return nil
	}
	f.Must(f.WrapRuntime(`[ "$verb" = delete ] && echo >>"$shared/deleted"`))
	task := f.Run(harness.Container{ID: "hooked", Steps: "pause", Spec: []oci.SpecOpts{withHook}}, nil)
	f.Must(f.Signal(shimPidOf(f, "hooked"), syscall.SIGKILL))

	requireKilledWithItsShim(f, task)
	f.Must(f.AwaitNoLeaks(f.Ctx))
	assert.Equal(t, 1, f.Marks("hooked"))
	assert.Equal(t, 1, f.Marks("deleted"), "a second run of the runtime could meet the next container of this ID")
}
