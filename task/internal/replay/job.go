package replay

import (
	"context"
	"time"

	"github.com/sandboxshim/sandboxshim/internal/protocol/wire"
	"github.com/sandboxshim/sandboxshim/task/internal/loop"
)

// Forever is the limit of a wait that ends only at the job's deadline or cancellation.
const Forever time.Duration = 0

// Job is a request, the settling of an exit, or other work of a pod that may wait.
type Job struct {
	session  *Session
	deadline time.Time // zero for none
	canceled bool
	changed  loop.Cond
}

// Detached returns the job without its deadline and cancellation, for cleaning up.
func (j *Job) Detached() *Job { return &Job{session: j.session} }

// DetachedFor is Detached with a time limit of its own.
func (j *Job) DetachedFor(limit time.Duration) *Job {
	return &Job{session: j.session, deadline: j.Now().Add(limit)}
}

// Now returns the time.
func (j *Job) Now() time.Time { return j.session.ports.Clock.Now() }

// Deadline returns when the job's time is up, if it has such a time.
func (j *Job) Deadline() (_ time.Time, ok bool) { return j.deadline, !j.deadline.IsZero() }

// EndSooner brings the job's deadline forward. It must have one.
func (j *Job) EndSooner(by time.Duration) { j.deadline = j.deadline.Add(-by) }

func (j *Job) cancel() {
	j.canceled = true
	j.changed.Signal()
}

// Err returns why the job's time is up, or nil.
func (j *Job) Err() error {
	if deadline, ok := j.Deadline(); ok && !j.Now().Before(deadline) {
		return context.DeadlineExceeded
	} else if j.canceled {
		return context.Canceled
	}
	return nil
}

// Await lets other jobs run until done reports true, the limit passes or the job's time is up.
// It returns what done then reports. cond is signalled when that may have changed.
func (j *Job) Await(limit time.Duration, cond *loop.Cond, done func() bool) bool {
	if j.session.replying != nil {
		panic("a request waits between its last commit and its reply")
	}
	until := j.deadline
	if end := j.Now().Add(limit); limit != Forever && (until.IsZero() || end.Before(until)) {
		until = end
	}
	j.session.loop.Await(until, func() bool { return j.canceled || done() }, cond, &j.changed)
	return done()
}

// Sleep waits for a time, or until the job's own is up.
func (j *Job) Sleep(d time.Duration) { j.Await(d, new(loop.Cond), func() bool { return false }) }

// AwaitKeeper waits until the keeper, which may be held up, has taken all orders so far. It takes them in turn.
func (j *Job) AwaitKeeper() { j.session.Order(&wire.Flush{}).Await(j, Forever) }

// Outside calls work, which may block, while the pod's other jobs go on. A panic is passed on to the job, which is blamed for it.
func (j *Job) Outside(work func()) {
	var ended Future[any]
	j.session.ports.Clock.Go(func() {
		defer func() {
			panicked := recover()
			j.session.Do(func() { ended.Resolve(panicked) })
		}()
		work()
	})
	if ended.Await(j.Detached(), Forever); ended.Value != nil {
		panic(ended.Value)
	}
}

// Future is a result that comes from outside the loop.
type Future[T any] struct {
	Value   T
	Done    bool
	Changed loop.Cond
}

// Resolve sets the result.
func (f *Future[T]) Resolve(value T) {
	f.Value, f.Done = value, true
	f.Changed.Signal()
}

// Await reports whether the result has come within the limit and the job's time.
func (f *Future[T]) Await(j *Job, limit time.Duration) bool {
	return j.Await(limit, &f.Changed, func() bool { return f.Done })
}
