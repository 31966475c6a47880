package sim

import (
	"context"
	"iter"
	"slices"
	"time"
)

// threads runs code that is written for goroutines, one at a time and in an order that the seed decides.
type threads struct {
	*world
	running *thread
	waiting []*thread
}

type thread struct {
	resume func() (struct{}, bool)
	yield  func(struct{}) bool
	ready  func() bool
}

// Go starts a thread. It and the world's clock make a loop.Clock.
func (ts *threads) Go(f func()) {
	t := new(thread)
	t.resume, _ = iter.Pull(func(yield func(struct{}) bool) {
		t.yield = yield
		f()
	})
	ts.schedule(t)
}

func (ts *threads) schedule(t *thread) {
	ts.after(ts.between(time.Microsecond, 500*time.Microsecond), func() {
		ts.running = t
		t.resume()
	})
}

// block suspends the running thread until ready has reported true, which it is then not asked again.
func (ts *threads) block(ready func() bool) {
	if t := ts.running; !ready() {
		t.ready, ts.waiting = ready, append(ts.waiting, t)
		t.yield(struct{}{})
	}
}

// poll follows each tick, since a channel cannot tell that it has become ready.
func (ts *threads) poll() {
	ts.waiting = slices.DeleteFunc(ts.waiting, func(t *thread) bool {
		ready := t.ready()
		if ready {
			ts.schedule(t)
		}
		return ready
	})
}

func (ts *threads) receive(ctx context.Context, from <-chan struct{}) (received bool) {
	ts.block(func() bool {
		select {
		case <-from:
			received = true
		default:
		}
		return received || ctx.Err() != nil
	})
	return received
}
