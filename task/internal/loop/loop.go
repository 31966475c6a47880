// Package loop lets the jobs of one pod take turns, so that they share its state
// without locks.
//
// A job is ordinary sequential code. It runs alone until it calls Await, and
// nothing else of the loop runs meanwhile, so it must not block in any other way.
// The order of turns depends only on the order of calls to Do, which is what lets
// a simulation repeat a run from its seed.
package loop

import (
	"iter"
	"runtime"
	"runtime/debug"
	"slices"
	"sync"
	"time"

	"github.com/sandboxshim/sandboxshim/internal/sys/uptime"
)

// Clock is time and background work. AfterFunc and Go call f later, from outside the loop.
type Clock interface {
	Now() time.Time
	Uptime() uptime.Instant
	AfterFunc(d time.Duration, f func()) (stop func() bool)
	Go(f func())
}

// SystemClock is the real Clock.
type SystemClock struct{}

func (SystemClock) Now() time.Time         { return time.Now() }
func (SystemClock) Uptime() uptime.Instant { return uptime.Now() }
func (SystemClock) Go(f func())            { go f() }
func (SystemClock) AfterFunc(d time.Duration, f func()) func() bool {
	return time.AfterFunc(d, f).Stop
}

// Loop owns the state that its jobs share.
type Loop struct {
	clock Clock
	// onPanic is called after a panic, with the name of the job if it was in one. The loop then stops.
	onPanic func(job string, value any, stack []byte)

	mu      sync.Mutex
	jobs    map[*job]struct{}
	ready   []*job
	current *job
	stopped bool
}

type job struct {
	turn  func()
	stop  func()
	yield func(struct{}) bool
	ready bool
}

// unwind is the panic that ends a waiting job when its loop stops.
type unwind struct{}

// New returns a loop with no jobs.
func New(clock Clock, onPanic func(job string, value any, stack []byte)) *Loop {
	return &Loop{clock: clock, onPanic: onPanic, jobs: map[*job]struct{}{}}
}

// Do calls f in a turn of its own, and then runs jobs until all of them wait.
// It does nothing once the loop has stopped. Call it from outside the loop.
func (l *Loop) Do(f func()) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if !l.stopped {
		l.guard("", f)
	}
	for !l.stopped && len(l.ready) > 0 {
		l.current, l.ready[0], l.ready = l.ready[0], nil, l.ready[1:]
		l.current.ready = false
		l.current.turn()
	}
	if l.stopped {
		for j := range l.jobs {
			j.stop()
		}
		l.jobs, l.ready = nil, nil
	}
}

// Post is Do for a caller that must not wait, or that may be in the loop.
func (l *Loop) Post(f func()) { l.clock.Go(func() { l.Do(f) }) }

// After calls f in the loop after d.
func (l *Loop) After(d time.Duration, f func()) (stop func() bool) {
	return l.clock.AfterFunc(d, func() { l.Do(f) })
}

// Stop ends every job where it waits, as a crash would, and then calls last.
// Call it from outside the loop.
func (l *Loop) Stop(last func()) {
	l.Do(func() { l.stopped = true })
	l.mu.Lock()
	defer l.mu.Unlock()
	last()
}

func (l *Loop) guard(name string, f func()) {
	defer func() {
		if value := recover(); value != nil && value != (unwind{}) {
			l.stopped = true
			l.onPanic(name, value, debug.Stack())
		}
	}()
	f()
}

// Go starts a job. Each of its turns is run through around. Call it in the loop.
func (l *Loop) Go(name string, around func(turn func()), work func()) {
	j := new(job)
	next, stop := iter.Pull(func(yield func(struct{}) bool) {
		growStack()
		j.yield = yield
		l.guard(name, work)
		delete(l.jobs, j)
	})
	j.turn, j.stop = func() { around(func() { next() }) }, stop
	l.jobs[j] = struct{}{}
	l.wake(j)
}

// growStack gives a new goroutine the stack that a job needs, while there is little to copy.
// Doubling it step by step, deep in a job's calls, takes a tenth of the server's CPU.
//
//go:noinline
func growStack() {
	var frame [10 << 10]byte
	runtime.KeepAlive(&frame)
}

func (l *Loop) wake(j *job) {
	if !j.ready {
		j.ready = true
		l.ready = append(l.ready, j)
	}
}

// Await lets other jobs run until done reports true or the time until has come,
// and returns what done last reported. A zero until sets no limit. done is called
// again whenever one of conds is signalled. Call it in a job.
func (l *Loop) Await(until time.Time, done func() bool, conds ...*Cond) bool {
	j, expired := l.current, false
	if done() {
		return true
	}
	if !until.IsZero() {
		left := until.Sub(l.clock.Now())
		if left <= 0 {
			return false
		}
		defer l.After(left, func() { expired = true; l.wake(j) })()
	}
	for _, c := range conds {
		c.waiters = append(c.waiters, waiter{l, j})
		defer func() { c.waiters = slices.DeleteFunc(c.waiters, func(w waiter) bool { return w.job == j }) }()
	}
	for {
		if !j.yield(struct{}{}) {
			panic(unwind{})
		}
		if ok := done(); ok || expired {
			return ok
		}
	}
}

// Cond is something whose changes jobs wait for. The zero value is ready.
type Cond struct{ waiters []waiter }

type waiter struct {
	loop *Loop
	job  *job
}

// Signal makes the waiting jobs look again. Call it in the loop.
func (c *Cond) Signal() {
	for _, w := range c.waiters {
		w.loop.wake(w.job)
	}
}
