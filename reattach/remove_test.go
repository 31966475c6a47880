package reattach

import (
	"testing"
	"testing/synctest"
	"time"

	tasktypes "github.com/containerd/containerd/api/types/task"
	containerd "github.com/containerd/containerd/v2/client"
	"github.com/containerd/containerd/v2/pkg/cio"
	"github.com/containerd/errdefs"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/protobuf/types/known/timestamppb"
)

// slowOutput is the stdio of a task. It ends when told to.
type slowOutput struct {
	cio.IO
	ended chan struct{}
}

func (o slowOutput) Config() cio.Config { return cio.Config{} }
func (o slowOutput) Wait()              { <-o.ended }
func (o slowOutput) Cancel()            {}
func (o slowOutput) Close() error       { return nil }

type taskWith struct {
	containerd.Task
	stdio cio.IO
}

func (t taskWith) IO() cio.IO { return t.stdio }

func requireExists(t *testing.T, n *fakeNode, want bool) {
	t.Helper()
	task, container := n.exists()
	require.Equal(t, []bool{want, want}, []bool{task, container})
}

func TestRemovalAwaitsTheResultThenTheOutput(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		n, run := running(t, ours)
		output := slowOutput{ended: make(chan struct{})}
		run.task = taskWith{stdio: output}
		done := begin(t.Context(), run.WaitAndRemove)
		time.Sleep(time.Minute)
		at := n.exit(3)
		time.Sleep(9 * time.Second)
		requireExists(t, n, true)
		n.fail(errdefs.ErrUnavailable)
		close(output.ended)
		time.Sleep(time.Minute)
		n.fail(nil)
		(<-done).requireExit(t, 3, at)
		requireExists(t, n, false)
	})
}

func TestDrainIsBounded(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		n, run := running(t, ours)
		output := slowOutput{ended: make(chan struct{})}
		defer close(output.ended)
		run.task = taskWith{stdio: output}
		n.exit(3)
		o := <-begin(t.Context(), run.WaitAndRemove)
		require.ErrorIs(t, o.err, ErrNotDrained)
		assert.EqualValues(t, 3, o.Code)
		assert.Equal(t, 10*time.Second, o.took)
		requireExists(t, n, false)
	})
}

func TestNothingIsRemovedWithoutAResult(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		n, run := running(t, ours)
		run.ReportEnded(errDriver)
		(<-begin(t.Context(), run.WaitAndRemove)).requireNoResult(t, ErrOverdue)
		requireExists(t, n, true)
	})
}

func TestSuccessorIsNotRemoved(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		n, run := running(t, ours)
		at := n.exit(3)
		n.start(200)
		o := <-begin(t.Context(), run.WaitAndRemove)
		require.ErrorIs(t, o.err, errdefs.ErrFailedPrecondition)
		assert.EqualValues(t, 3, o.Code)
		requireExists(t, n, true)

		n.create(ours)
		n.start(300)
		(<-begin(t.Context(), run.WaitAndRemove)).requireExit(t, 3, at)
		requireExists(t, n, true)
	})
}

func TestAnExecsRunRemovesNothing(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		n := newFake(ours)
		n.task = &tasktypes.Process{Pid: 7, Status: tasktypes.Status_STOPPED, ExitedAt: timestamppb.Now()}
		run, err := n.client().FindExec(t.Context(), "job", "exec")
		require.NoError(t, err)
		_, err = run.WaitAndRemove(t.Context())
		assert.ErrorIs(t, err, errdefs.ErrInvalidArgument)
		requireExists(t, n, true)
	})
}
