package reattach

import (
	"context"
	"errors"
	"fmt"
	"time"

	tasktypes "github.com/containerd/containerd/api/types/task"
	containerd "github.com/containerd/containerd/v2/client"
	"github.com/containerd/containerd/v2/pkg/namespaces"
	"github.com/containerd/errdefs"

	"github.com/sandboxshim/sandboxshim/ledger"
)

const (
	// recheckAfter is when a Wait call is checked to have reached the right task.
	// It goes by ID, and the ID may have changed hands on the way.
	recheckAfter = time.Second
	// lastLook is how long a result that is already there may take to fetch, once the grace is over.
	lastLook = time.Second
)

// A report is word that a run has ended, without its result.
type report struct {
	diagnostic error
	deadline   time.Time
}

func (r report) made() bool { return !r.deadline.IsZero() }

func (r report) overdue() bool { return r.made() && !time.Now().Before(r.deadline) }

// ReportEnded passes on word from elsewhere, such as a driver or an event, that
// the container has ended. That is provisional: Wait goes on waiting for the
// result, but only for Options.Grace from the first report. It then fails with
// ErrOverdue and that report's diagnostic. Later reports change nothing.
func (r *Run) ReportEnded(diagnostic error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if !r.report.made() {
		r.report = report{diagnostic: diagnostic, deadline: time.Now().Add(r.client.grace)}
		time.AfterFunc(r.client.grace, func() { close(r.graceOver) })
	}
}

func (r *Run) callersReport() report {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.report
}

// Wait returns the run's exit once it has one, however often containerd restarts.
// If the run has no authoritative result, the error is a *NoResultError. If ctx
// ends, the error matches ctx.Err(), and says nothing about the process.
func (r *Run) Wait(ctx context.Context) (Exit, error) {
	w := waiting{Run: r}
	return w.run(ctx)
}

// errAlive ends a wait that was only to find out whether the run is over.
var errAlive = errors.New("the process is alive")

// waiting is the state of one call of Wait.
type waiting struct {
	*Run
	untilAlive bool

	last sighting
	// reply is the answer to the latest Wait call, until a sighting refutes it.
	reply *Exit
	// hint is a report of our own: containerd shows no live process, and no result
	// either. Unlike the caller's, it is dropped if the process turns out to be alive.
	hint report
}

func (w *waiting) run(ctx context.Context) (Exit, error) {
	w.mu.Lock()
	known := w.result
	w.mu.Unlock()
	if known != nil && ctx.Err() == nil {
		return *known, nil
	}
	bounded, cancel := w.boundByReport(namespaces.WithNamespace(ctx, w.namespace))
	defer cancel()
	exit, err := w.loop(bounded)
	if _, final := errors.AsType[*NoResultError](err); err != nil && !final && !errors.Is(err, errAlive) {
		exit, err = w.giveUp(ctx, err)
	}
	if err == nil {
		w.mu.Lock()
		defer w.mu.Unlock()
		w.result = &exit
	}
	return exit, err
}

// boundByReport returns a context that ends at the deadline of the first report.
func (w *waiting) boundByReport(ctx context.Context) (context.Context, context.CancelFunc) {
	if w.callersReport().overdue() {
		// The grace is spent, but the result may have come since.
		return context.WithTimeout(ctx, min(lastLook, w.client.grace))
	}
	ctx, cancel := context.WithCancel(ctx)
	go func() {
		select {
		case <-w.graceOver:
			cancel()
		case <-ctx.Done():
		}
	}()
	return ctx, cancel
}

func (w *waiting) loop(ctx context.Context) (Exit, error) {
	pauses, answered := newPauses(), false
	for {
		if err := w.sight(ctx); err != nil {
			return Exit{}, err
		}
		if exit, done, err := w.conclude(); done {
			return exit, err
		}
		switch {
		case w.firstReport().overdue():
			return Exit{}, ErrOverdue
		case w.hint.made():
			w.withinHint(ctx, func(ctx context.Context) { sleep(ctx, pauses.Next()) })
			continue
		case w.untilAlive:
			return Exit{}, errAlive
		}
		began := time.Now()
		if err := w.callWait(ctx); err != nil {
			return Exit{}, err
		}
		// The first answer, and any that took a while, is checked at once. Only a
		// shim that keeps answering for a live process is slowed down.
		if !answered || time.Since(began) > recheckAfter {
			pauses.Reset()
		} else {
			sleep(ctx, pauses.Next())
		}
		answered = true
	}
}

func (w *waiting) sight(ctx context.Context) (err error) {
	w.withinHint(ctx, func(ctx context.Context) {
		err = persist(ctx, w.client.node, func() error {
			s, err := w.look(ctx)
			if err == nil {
				w.last = s
			}
			return err
		})
	})
	return err
}

func (w *waiting) withinHint(ctx context.Context, do func(context.Context)) {
	if w.hint.made() {
		var cancel context.CancelFunc
		ctx, cancel = context.WithDeadline(ctx, w.hint.deadline)
		defer cancel()
	}
	do(ctx)
}

// conclude draws from the last sighting what can be drawn.
func (w *waiting) conclude() (_ Exit, done bool, _ error) {
	s := w.last
	reply := w.reply
	if w.failedToStart() {
		return Exit{}, true, w.noResult(s, fmt.Errorf("%w: its start failed", ErrNotStarted))
	}
	if s.process != nil && s.process.Status != tasktypes.Status_STOPPED {
		w.reply, w.hint = nil, report{}
		return Exit{}, false, nil
	}
	switch {
	case s.record != nil && s.record.Authoritative():
		return exitOf(s.record), true, nil
	case s.record != nil && s.record.Ended():
		return Exit{}, true, w.noResult(s, lostAs(s.record))
	case s.process != nil && isSet(s.process.ExitedAt.AsTime()):
		return Exit{Code: s.process.ExitStatus, At: s.process.ExitedAt.AsTime()}, true, nil
	case s.process != nil:
		w.suspect("containerd reports the process as stopped, with no exit time")
	case reply != nil && w.isReal(*reply):
		// Somebody deleted the process as soon as it had exited.
		return *reply, true, nil
	case s.record != nil:
		w.suspect("containerd has no task, and the ledger has no exit yet")
	default:
		return Exit{}, true, w.vanished(s)
	}
	return Exit{}, false, nil
}

// failedToStart spots an exec that never had a pid. A shim lets its waiters go
// with some status, and may or may not call it stopped.
func (w *waiting) failedToStart() bool {
	p := w.last.process
	if w.execID == "" || p == nil || p.Pid != 0 {
		return false
	}
	return p.Status == tasktypes.Status_STOPPED || (p.Status == tasktypes.Status_CREATED && w.reply != nil)
}

// isReal judges an answer to Wait that nothing is left to confirm. A process that
// was never seen to start may have been deleted instead, and then 255 is no exit.
func (w *waiting) isReal(reply Exit) bool {
	w.mu.Lock()
	defer w.mu.Unlock()
	return isSet(reply.At) && (w.identity.pid != 0 || reply.Code != containerd.UnknownExitStatus)
}

func (w *waiting) suspect(diagnostic string) {
	if !w.hint.made() {
		w.hint = report{diagnostic: errors.New(diagnostic), deadline: time.Now().Add(w.client.grace)}
	}
}

// callWait blocks in containerd's Wait, and returns when it is time to look again.
func (w *waiting) callWait(ctx context.Context) error {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	var reply Exit
	done := make(chan error, 1)
	go func() {
		var err error
		reply, err = w.client.node.wait(ctx, w.id, w.execID)
		done <- err
	}()
	var err error
	select {
	case err = <-done:
	case <-time.After(recheckAfter):
		if s, err := w.look(ctx); err == nil && s.process == nil && len(done) == 0 {
			return nil
		}
		err = <-done
	}
	if err == nil {
		w.reply = &reply
	} else if ctx.Err() == nil && !errdefs.IsNotFound(err) {
		return w.client.node.permanent(err)
	}
	return nil
}

// firstReport returns the earlier of the caller's report and our own.
func (w *waiting) firstReport() report {
	if callers := w.callersReport(); callers.made() && (!w.hint.made() || !w.hint.deadline.Before(callers.deadline)) {
		return callers
	}
	return w.hint
}

// giveUp turns the error that ended the loop into the caller's answer.
func (w *waiting) giveUp(ctx context.Context, err error) (Exit, error) {
	interrupted := errors.Is(err, context.Canceled) || errors.Is(err, context.DeadlineExceeded) || errors.Is(err, ErrOverdue)
	first := w.firstReport()
	if !interrupted || errors.Is(ctx.Err(), context.Canceled) || !first.made() {
		return Exit{}, fmt.Errorf("wait for container %s: %w", w.id, err)
	}
	// With containerd down, the ledger may know what it does not.
	if w.execID == "" {
		if runs, err := w.listRuns(); err == nil {
			w.last = sighting{}
			w.mu.Lock()
			w.identify(&w.last, runs)
			w.mu.Unlock()
		}
	}
	if record := w.last.record; record != nil && record.Authoritative() {
		return exitOf(record), nil
	}
	failure := w.noResult(w.last, ErrOverdue)
	if ctx.Err() != nil {
		failure.Reason = fmt.Errorf("%w: %w", ErrOverdue, ctx.Err())
	}
	if failure.Diagnostic == nil {
		failure.Diagnostic = first.diagnostic
	}
	return Exit{}, failure
}

func exitOf(record *ledger.Record) Exit {
	return Exit{Code: *record.ExitCode, At: record.ExitedAt, Record: record}
}

// isSet rules out both zero times: Go's and protobuf's.
func isSet(t time.Time) bool { return t.After(time.Unix(0, 0)) }
