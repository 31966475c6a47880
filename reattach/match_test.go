package reattach

import (
	"context"
	"testing"
	"testing/synctest"
	"time"

	"github.com/sandboxshim/sandboxshim/ledger"
)

func (n *fakeNode) waitByID(ctx context.Context) (Exit, error) { return n.client().Wait(ctx, "job") }

// asReleased leaves a record as an earlier version would have written it, with the clock ahead by some time.
func asReleased(r *ledger.Record, ahead time.Duration) {
	r.BootNumber, r.ContainerCreatedAt, r.CreatedAt = 0, time.Time{}, r.CreatedAt.Add(ahead)
}

func TestRecordThatNamesNoContainerCountsOnlyForARunThatWasSeen(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		n := newFake(ours)
		n.start(100)
		n.ledger.Records[0].ContainerCreatedAt = time.Time{}
		seen := begin(t.Context(), n.waitByID)
		synctest.Wait()
		at := n.exit(0)
		n.dropTask()
		(<-seen).requireExit(t, 0, at)
		(<-begin(t.Context(), n.waitByID)).requireNoResult(t, ErrLost)
	})
}

func TestRecordOfAnEarlierVersionIsMatchedByTime(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		n, _ := running(t, ours)
		at := n.exit(0)
		n.dropTask()
		asReleased(&n.ledger.Records[0], 0)
		(<-begin(t.Context(), n.waitByID)).requireExit(t, 0, at)
		n.create(ours)
		(<-begin(t.Context(), n.waitByID)).requireNoResult(t, ErrNotStarted)

		asReleased(&n.ledger.Records[0], time.Hour)
		(<-begin(t.Context(), n.waitByID)).requireNoResult(t, ErrLost)
	})
}

func TestRecordOfAnEarlierVersionDoesNotOvertakeALaterRun(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		n, _ := running(t, ours)
		n.exit(0)
		released := n.ledger.Records[0]
		asReleased(&released, time.Hour)
		n.create(ours)
		n.start(200)
		n.ledger.Records = append(n.ledger.Records[1:], released)
		time.Sleep(2 * time.Hour)

		seen := begin(t.Context(), n.waitByID)
		time.Sleep(time.Minute)
		n.change(func() {
			n.ledger.Records = n.ledger.Records[:1]
			n.end(3, ledger.SourceWait)
			n.ledger.Records, n.task = append(n.ledger.Records, released), nil
		})
		(<-seen).requireExit(t, 3, time.Now())
		(<-begin(t.Context(), n.waitByID)).requireNoResult(t, ErrLost)
	})
}

func TestEarlierRunWithTheSamePidDoesNotStandInForALateRecord(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		n, _ := running(t, ours)
		n.exit(0)
		n.start(100)
		n.ledger.Records = n.ledger.Records[:1]
		done := begin(t.Context(), n.waitByID)
		time.Sleep(time.Minute)
		n.change(func() {
			n.ledger.Records = append(n.ledger.Records, ledger.Record{})
			n.end(3, ledger.SourceWait)
			n.ledger.Records = n.ledger.Records[:1]
		})
		(<-done).requireExit(t, 3, time.Now())
	})
}
