package replay

import (
	"fmt"
	"time"

	"github.com/sandboxshim/sandboxshim/internal/build/failpoint"
	"github.com/sandboxshim/sandboxshim/internal/server/timeouts"
	"github.com/sandboxshim/sandboxshim/task/internal/disk"
	"github.com/sandboxshim/sandboxshim/task/internal/state"
)

// OnDisk has the disk worker do an operation for a task as it is now.
// If the job's time or patience runs out first, the operation goes on.
func OnDisk[R any](j *Job, t *state.Task, op disk.Op[R], patience disk.Patience) (R, error) {
	name := disk.NameOf(op)
	failpoint.ReachFor(t.ID, name+".before")
	defer failpoint.ReachFor(t.ID, name+".after")
	begun := BeginOnDisk(j, t, op)
	failpoint.ReachFor(t.ID, name+".during")
	return begun.Result(j, patience)
}

// DiskOp is an operation that the disk worker has been given.
type DiskOp[R any] struct {
	name    string
	reply   Future[disk.Reply]
	stalled bool
	// ledgerWait, if set, ends a wait UntilStalled sooner.
	ledgerWait time.Duration
}

// BeginOnDisk is OnDisk without the wait.
func BeginOnDisk[R any](j *Job, t *state.Task, op disk.Op[R]) *DiskOp[R] {
	request, d := disk.Request{Op: op, Task: *t}, &DiskOp[R]{name: disk.NameOf(op)}
	if request.WritesLedger() {
		d.ledgerWait = t.LedgerWait
	}
	j.session.ports.Disk.Do(request, func(r disk.Reply) {
		j.session.Post(func() {
			if r.Stalled {
				d.stalled = true
				d.reply.Changed.Signal()
			} else {
				d.reply.Resolve(r)
			}
		})
	})
	return d
}

// Result waits for the operation.
func (d *DiskOp[R]) Result(j *Job, patience disk.Patience) (result R, _ error) {
	limit := Forever
	if patience == disk.UntilStalled {
		limit = d.ledgerWait
	}
	givesUp := func() bool { return d.stalled && patience == disk.UntilStalled }
	switch j.Await(limit, &d.reply.Changed, func() bool { return d.reply.Done || givesUp() }); {
	case d.reply.Done:
		return disk.Outcome[R](d.reply.Value)
	case givesUp():
		return result, fmt.Errorf("%w for %v", disk.ErrStalled, timeouts.DiskStall)
	case j.Err() == nil:
		return result, fmt.Errorf("%w for %v", disk.ErrStalled, limit)
	}
	return result, fmt.Errorf("%s has not finished: %w", d.name, j.Err())
}
