package reattach

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"testing"
	"testing/synctest"
	"time"

	tasktypes "github.com/containerd/containerd/api/types/task"
	"github.com/containerd/errdefs"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sandboxshim/sandboxshim/ledger"
)

var errDriver = errors.New("driver: container exited")

func TestWaitRidesOutAnyOutage(t *testing.T) {
	for _, fault := range []error{errdefs.ErrUnavailable, errdefs.ErrUnknown, errdefs.ErrInternal, context.Canceled, context.DeadlineExceeded} {
		synctest.Test(t, func(t *testing.T) {
			n, run := running(t, ours)
			done := begin(t.Context(), run.Wait)
			synctest.Wait()
			n.fail(fault)
			time.Sleep(time.Minute)
			at := n.exit(42)
			time.Sleep(time.Hour)
			n.fail(nil)
			o := <-done
			o.requireExit(t, 42, at)
			assert.LessOrEqual(t, o.took, 61*time.Minute+time.Second)
		})
	}
}

func TestIdleWaitDoesNotPoll(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		n, run := running(t, ours)
		done := begin(t.Context(), run.Wait)
		time.Sleep(time.Hour)
		at := n.exit(0)
		o := <-done
		o.requireExit(t, 0, at)
		assert.Equal(t, time.Hour, o.took)
		assert.Equal(t, 1, n.waits)
	})
}

func TestResultOfARunningTaskIsNotTrusted(t *testing.T) {
	for _, lie := range []Exit{{Code: 255}, {Code: 0, At: time.Now()}} {
		synctest.Test(t, func(t *testing.T) {
			n, run := running(t, stock)
			n.onWait = func() *Exit { return &lie }
			done := begin(t.Context(), run.Wait)
			time.Sleep(time.Minute)
			require.Empty(t, done)
			at := n.exit(42)
			(<-done).requireExit(t, 42, at)
			assert.Less(t, n.waits, 200, "it must not spin")
		})
	}
}

func TestEndOfContextIsAnError(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		_, run := running(t, ours)
		ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
		defer cancel()
		o := <-begin(ctx, run.Wait)
		require.ErrorIs(t, o.err, context.DeadlineExceeded)
		require.NotErrorIs(t, o.err, ErrOverdue)
		assert.Zero(t, o.Exit)

		ctx, cancel = context.WithCancel(t.Context())
		run.ReportEnded(errDriver)
		time.AfterFunc(time.Second, cancel)
		o = <-begin(ctx, run.Wait)
		require.ErrorIs(t, o.err, context.Canceled)
		require.NotErrorIs(t, o.err, ErrOverdue)
		assert.Zero(t, o.Exit)
	})
}

func TestOtherErrorsFailAtOnce(t *testing.T) {
	for _, fault := range []error{errdefs.ErrPermissionDenied, errdefs.ErrUnauthenticated, errdefs.ErrInvalidArgument} {
		synctest.Test(t, func(t *testing.T) {
			n, run := running(t, ours)
			run.ReportEnded(errDriver)
			done := begin(t.Context(), run.Wait)
			synctest.Wait()
			n.fail(fault)
			o := <-done
			require.ErrorIs(t, o.err, fault)
			assert.Zero(t, o.took)
		})
	}
}

func TestResultWithinTheGrace(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		n, run := running(t, ours)
		run.ReportEnded(errDriver)
		done := begin(t.Context(), run.Wait)
		time.Sleep(5*time.Second - 1)
		at := n.exit(3)
		(<-done).requireExit(t, 3, at)
	})
}

func TestDeadlineIsFixedByTheFirstReport(t *testing.T) {
	for name, meanwhile := range map[string]func(*fakeNode){
		"still running":   func(*fakeNode) {},
		"containerd down": func(n *fakeNode) { n.fail(errdefs.ErrUnavailable) },
		"task gone":       (*fakeNode).dropTask,
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				n, run := running(t, ours)
				done := begin(t.Context(), run.Wait)
				time.Sleep(time.Minute)
				run.ReportEnded(errDriver)
				for i := range 4 {
					time.Sleep(time.Second)
					run.ReportEnded(fmt.Errorf("report %d", i))
					meanwhile(n)
				}
				late := begin(t.Context(), run.Wait)
				o := <-done
				assert.Equal(t, errDriver, o.requireNoResult(t, ErrOverdue).Diagnostic)
				require.ErrorIs(t, o.err, errDriver)
				require.NotErrorIs(t, o.err, context.DeadlineExceeded)
				assert.Equal(t, time.Minute+5*time.Second, o.took)
				assert.Equal(t, time.Second, (<-late).took, "a second Wait gets no new grace")
			})
		})
	}
}

func TestCallersEarlierDeadlineKeepsTheDiagnostic(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		_, run := running(t, ours)
		run.ReportEnded(errDriver)
		ctx, cancel := context.WithTimeout(t.Context(), 2*time.Second)
		defer cancel()
		o := <-begin(ctx, run.Wait)
		assert.Equal(t, errDriver, o.requireNoResult(t, ErrOverdue).Diagnostic)
		require.ErrorIs(t, o.err, context.DeadlineExceeded)
		assert.Equal(t, 2*time.Second, o.took)
	})
}

func TestWaitAfterTheGraceLooksOnce(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		n, run := running(t, stock)
		run.ReportEnded(errDriver)
		time.Sleep(time.Minute)
		o := <-begin(t.Context(), run.Wait)
		o.requireNoResult(t, ErrOverdue)
		assert.Zero(t, o.took)
		at := n.exit(3)
		(<-begin(t.Context(), run.Wait)).requireExit(t, 3, at)
	})
}

func TestLedgerAnswersAReportDuringAnOutage(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		n, run := running(t, ours)
		n.fail(errdefs.ErrUnavailable)
		at := n.exit(3)
		run.ReportEnded(errDriver)
		(<-begin(t.Context(), run.Wait)).requireExit(t, 3, at)
	})
}

func TestStoppedWithoutATimeIsProvisional(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		n, _ := running(t, stock)
		n.task.Status, n.task.ExitStatus = tasktypes.Status_STOPPED, 255
		run, err := newClient(n, "default", Options{Grace: time.Second}).Find(t.Context(), "job")
		require.NoError(t, err)
		o := <-begin(t.Context(), run.Wait)
		require.ErrorContains(t, o.requireNoResult(t, ErrOverdue).Diagnostic, "no exit time")
		assert.Equal(t, time.Second, o.took)
	})
}

func TestLedgerMayLagBehindTheTask(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		n, run := running(t, ours)
		n.dropTask()
		done := begin(t.Context(), run.Wait)
		time.Sleep(3 * time.Second)
		n.change(func() { n.end(137, ledger.SourceShimLost) })
		o := <-done
		assert.Equal(t, ledger.SourceShimLost, o.requireNoResult(t, ErrLost).Record.Source)
		require.ErrorContains(t, o.err, "with status 137")
	})
}

func TestTaskThatIsStillBeingCreatedIsNotOverdue(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		n := newFake(ours)
		n.start(0)
		n.dropTask()
		done := begin(t.Context(), func(ctx context.Context) (Exit, error) { return n.client().Wait(ctx, "job") })
		time.Sleep(time.Second)
		n.change(func() { n.task = &tasktypes.Process{Pid: 100, Status: tasktypes.Status_CREATED} })
		time.Sleep(time.Minute)
		at := n.exit(3)
		(<-done).requireExit(t, 3, at)
	})
}

func TestSuccessorIsNotTakenForTheRun(t *testing.T) {
	for name, replace := range map[string]func(*fakeNode){
		"new task with the same pid":      func(n *fakeNode) { n.start(100) },
		"new container with the same pid": func(n *fakeNode) { n.create(stock); n.start(100) },
		"new task that has exited":        func(n *fakeNode) { n.start(200); n.exit(9) },
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				n, run := running(t, ours)
				at := n.exit(3)
				replace(n)
				(<-begin(t.Context(), run.Wait)).requireExit(t, 3, at)
			})
		})
	}
}

func TestWaitCallThatReachesTheSuccessor(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		n, run := running(t, ours)
		at := time.Now()
		n.onWait = func() *Exit {
			n.end(3, ledger.SourceWait)
			n.begin(200)
			return nil
		}
		(<-begin(t.Context(), run.Wait)).requireExit(t, 3, at)
	})
}

func TestOtherRuntimesResultSurvivesAnInstantDelete(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		n, run := running(t, stock)
		at := time.Now()
		n.onWait = func() *Exit {
			n.task = nil
			return &Exit{Code: 3, At: at}
		}
		for range 2 {
			(<-begin(t.Context(), run.Wait)).requireExit(t, 3, at)
		}
	})
}

func TestEarlierRunDoesNotStandInForADamagedOne(t *testing.T) {
	path := filepath.Join(t.TempDir(), "record")
	require.NoError(t, os.WriteFile(path, nil, 0o600))
	synctest.Test(t, func(t *testing.T) {
		n, run := running(t, ours)
		at := n.exit(3)
		n.dropTask()
		n.ledger.Problems = []ledger.Problem{{RunID: "z", Path: path, Err: ledger.ErrDamaged}}
		wait := func(ctx context.Context) (Exit, error) { return n.client().Wait(ctx, "job") }

		require.NoError(t, os.Chtimes(path, at, at.Add(-time.Hour)), "the file's time proves nothing")
		o := <-begin(t.Context(), wait)
		o.requireNoResult(t, ledger.ErrDamaged)
		require.ErrorIs(t, o.err, ErrLost)
		(<-begin(t.Context(), run.Wait)).requireExit(t, 3, at)
	})
}

func TestUnreadableLedgerMattersOnlyWithoutATask(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		n, _ := running(t, ours)
		n.ledgerFault = fs.ErrPermission
		at := n.exit(3)
		wait := func(ctx context.Context) (Exit, error) { return n.client().Wait(ctx, "job") }
		(<-begin(t.Context(), wait)).requireExit(t, 3, at)
		n.dropTask()
		o := <-begin(t.Context(), wait)
		require.ErrorIs(t, o.err, fs.ErrPermission)
		require.NotErrorIs(t, o.err, ErrLost)
		assert.Zero(t, o.took)
	})
}

func TestRecoverPresumesASilentTaskAlive(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		n, _ := running(t, ours)
		n.task.Status = silent
		inventory, err := n.client().Recover(t.Context(), nil)
		require.NoError(t, err)
		require.Len(t, inventory.Running, 1)
		require.ErrorContains(t, inventory.Running[0].Err, "does not answer")
		done := begin(t.Context(), inventory.Running[0].Run.Wait)
		time.Sleep(time.Minute)
		at := n.exit(3)
		(<-done).requireExit(t, 3, at)
	})
}

func TestExecDeletedBeforeItStartedHasNoExit(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		n := newFake(ours)
		n.task = &tasktypes.Process{Status: tasktypes.Status_CREATED}
		n.onWait = func() *Exit {
			n.task = nil
			return &Exit{Code: 255, At: time.Now()}
		}
		wait := func(ctx context.Context) (Exit, error) { return n.client().WaitExec(ctx, "job", "exec") }
		(<-begin(t.Context(), wait)).requireNoResult(t, ErrLost)
	})
}
