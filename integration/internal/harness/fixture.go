package harness

import (
	"cmp"
	"context"
	"errors"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sandboxshim/sandboxshim/internal/build/version"
)

// A Fixture is a Node that belongs to a test. Its own methods fail the test
// instead of returning errors, so only the test's goroutine may call them.
type Fixture struct {
	*Node
	T testing.TB
	// Ctx has the default namespace, and ends when the test has hung for five times Patience.
	Ctx context.Context

	panicsExpected *bool
}

// New starts a node for a test. When the test ends, its containers are removed,
// and it fails if anything is left behind or the race detector has a report.
func New(t testing.TB, options Options) *Fixture {
	t.Helper()
	if Runtime() == version.RuntimeName {
		dir := cmp.Or(options.ShimDir, ShimDir())
		require.NoError(t, checkPrerequisites(filepath.Join(dir, version.ShimBinary), filepath.Join(dir, version.KeeperBinary)))
	}
	ctx := testContext(t)
	n, err := Start(ctx, options)
	require.NoError(t, err)
	f := &Fixture{Node: n, T: t, Ctx: n.Context(ctx), panicsExpected: new(bool)}
	t.Cleanup(func() {
		if !t.Failed() {
			assert.NoError(t, n.Drain(context.Background()))
		}
		if races := n.Races(); races != "" {
			t.Errorf("the race detector reports:\n%s", races)
		}
		// A keeper replaces a server that panics, so the test itself may not notice.
		if log := n.ServerLog(); strings.Contains(log, "\ngoroutine ") && (strings.Contains(log, "panic: ") || strings.Contains(log, "fatal error: ")) {
			t.Error("a server panicked")
		}
		if !*f.panicsExpected && strings.Contains(n.Logs(), RecoveredPanic) {
			t.Error("a server " + RecoveredPanic)
		}
		if t.Failed() {
			t.Log(n.Diagnostics())
		}
		assert.NoError(t, n.Close())
	})
	return f
}

// RecoveredPanic is in the line that a server logs when it has survived a panic.
const RecoveredPanic = "recovered from a panic"

// ExpectPanics lets the test pass although a server recovers from panics.
func (f *Fixture) ExpectPanics() { *f.panicsExpected = true }

// Drain removes every container, starting containerd if a test left it down, and waits until nothing is left behind.
func (n *Node) Drain(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, 2*Patience())
	defer cancel()
	if !n.ContainerdRunning() {
		if err := n.StartContainerd(ctx); err != nil {
			return err
		}
	}
	if err := n.RemoveContainers(ctx); err != nil {
		return err
	}
	return n.AwaitNoLeaks(ctx)
}

// For returns the same node for use in a subtest, which gets its own allowance of time.
func (f *Fixture) For(t testing.TB) *Fixture {
	return &Fixture{Node: f.Node, T: t, Ctx: f.Context(testContext(t)), panicsExpected: f.panicsExpected}
}

// testContext is not t.Context, which ends before the clean-ups that need it.
func testContext(t testing.TB) context.Context {
	ctx, cancel := context.WithTimeout(context.Background(), 5*Patience())
	t.Cleanup(cancel)
	return ctx
}

// Must fails the test on an error.
func (f *Fixture) Must(err error) {
	f.T.Helper()
	require.NoError(f.T, err)
}

// Eventually waits until the condition holds.
func (f *Fixture) Eventually(what string, condition func() bool) {
	f.T.Helper()
	f.Must(Until(f.Ctx, func() error {
		if !condition() {
			return errors.New(what)
		}
		return nil
	}))
}

// Down stops containerd with a signal.
func (f *Fixture) Down(signal syscall.Signal) {
	f.T.Helper()
	f.Must(f.StopContainerd(signal))
}

// Up starts containerd.
func (f *Fixture) Up() {
	f.T.Helper()
	f.Must(f.StartContainerd(f.Ctx))
}

// Restart stops containerd with a signal and starts it again.
func (f *Fixture) Restart(signal syscall.Signal) {
	f.T.Helper()
	f.Must(f.RestartContainerd(f.Ctx, signal))
}

// Output runs a program in the node, which must succeed, and returns its stdout.
func (f *Fixture) Output(program string, args ...string) string {
	f.T.Helper()
	out, err := f.Command(f.Ctx, program, args...).Output()
	f.Must(err)
	return string(out)
}

// AwaitMark waits until a workload has run the step "mark NAME".
func (f *Fixture) AwaitMark(name string) {
	f.T.Helper()
	f.Eventually("the workload marks "+name, func() bool { return f.Marks(name) > 0 })
}

// AwaitEvent waits for the first event of a process with that topic.
func (f *Fixture) AwaitEvent(topic, containerID, execID string) Event {
	f.T.Helper()
	event, err := f.Events.Await(f.Ctx, topic, containerID, execID)
	f.Must(err)
	return event
}

// Shim connects to a task's shim until the test ends.
func (f *Fixture) Shim(id string) *Shim {
	f.T.Helper()
	shim, err := f.DialShim(id)
	f.Must(err)
	f.T.Cleanup(func() { _ = shim.Close() })
	return shim
}
