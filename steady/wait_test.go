package steady_test

import (
	"context"
	"path/filepath"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/containerd/containerd/api/services/tasks/v1"
	"google.golang.org/grpc"
	"google.golang.org/grpc/backoff"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/connectivity"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/status"

	"github.com/sandboxshim/sandboxshim/steady"
)

// These tests stage orders of events that a real containerd gives only by chance.
// The tests in integration/waiting use a real one.

func TestFirstReplyPassesUnchecked(t *testing.T) {
	d := newDaemon(t)
	d.failGets(status.Error(codes.NotFound, "deleted already"))
	d.current().stop(42)
	d.wait(context.Background()).requireExit(42)
}

func TestWaitOutlastsMoreFailuresThanItsLimit(t *testing.T) {
	d := newDaemon(t)
	w := d.pendingWait()
	d.failGets(status.Error(codes.Unavailable, "away"))
	d.stop()
	d.start()
	d.eventually("more attempts than the limit", func() bool { return d.gets.Load() > 13 })
	d.failGets(nil)
	d.current().stop(42)
	w.requireExit(42)
}

func TestRetriedWaitOutlastsASlowShim(t *testing.T) {
	d := newDaemon(t)
	w := d.pendingWait()
	d.stop()
	d.slowShim.Store(true)
	d.start()
	d.eventually("more attempts than the limit", func() bool { return d.gets.Load() > 13 || len(w.done) > 0 })
	d.slowShim.Store(false)
	d.current().stop(42)
	w.requireExit(42)
}

func TestInterceptorAloneOverridesTheBackoff(t *testing.T) {
	d := newDaemon(t)
	d.dial(grpc.WithTransportCredentials(insecure.NewCredentials()),
		grpc.WithConnectParams(grpc.ConnectParams{Backoff: backoff.Config{BaseDelay: time.Hour, Multiplier: 1, MaxDelay: time.Hour}, MinConnectTimeout: patience}),
		grpc.WithChainUnaryInterceptor(steady.Interceptor()))
	w := d.pendingWait()
	d.stop()
	d.eventually("a failed dial", func() bool { return d.conn.GetState() == connectivity.TransientFailure })
	d.current().stop(42)
	d.start()
	w.requireExit(42)
}

func TestLaterProcessIsNotTakenForIt(t *testing.T) {
	for name, change := range map[string]func(*process){
		"another pid":       func(p *process) { p.pid++ },
		"no pid yet":        func(p *process) { p.pid = 0 },
		"other FIFOs":       func(p *process) { p.stdout = "/other" },
		"another container": func(p *process) { p.containerCreatedAt = time.Now() },
	} {
		change := change
		t.Run(name, func(t *testing.T) {
			d := newDaemon(t)
			// A first restart makes sure that the Wait has seen the process.
			w := d.pendingWait()
			d.stop()
			d.start()
			d.eventually("the retry", func() bool { return d.waits.Load() == 2 })
			d.stop()
			d.replace(change).stop(7)
			d.start()
			w.requireError(codes.NotFound, "a later process has its ID")
		})
	}
}

func TestWaitBegunInAnOutageMeansTheProcessLastSeen(t *testing.T) {
	ctx := context.Background()
	for name, see := range map[string]func(tasks.TasksClient) error{
		"Create": func(c tasks.TasksClient) error {
			_, err := c.Create(ctx, &tasks.CreateTaskRequest{ContainerID: id})
			return err
		},
		"Start": func(c tasks.TasksClient) error {
			_, err := c.Start(ctx, &tasks.StartRequest{ContainerID: id})
			return err
		},
		"Get": func(c tasks.TasksClient) error {
			_, err := c.Get(ctx, &tasks.GetRequest{ContainerID: id})
			return err
		},
	} {
		see := see
		t.Run(name, func(t *testing.T) {
			d := newDaemon(t)
			must(t, see(d.client))
			d.stop()
			w := d.wait(ctx)
			d.replace(func(p *process) { p.pid++ }).stop(7)
			d.start()
			w.requireError(codes.NotFound, "a later process has its ID")

			must(t, see(d.client))
			d.stop()
			w = d.wait(ctx)
			d.start()
			w.requireExit(7)
		})
	}
}

// An exec has no pid until it starts, and programs call Wait before that.
func TestWaitBeforeStart(t *testing.T) {
	for _, replaced := range []bool{false, true} {
		d := newDaemon(t)
		d.replace(func(p *process) { p.pid = 0 })
		w := d.pendingWait()
		d.stop()
		d.start()
		d.eventually("the retry", func() bool { return d.waits.Load() == 2 && d.containerGetsSinceStart.Load() == 2 })
		d.replace(func(p *process) { p.pid = 200 })
		_, err := d.client.Start(context.Background(), &tasks.StartRequest{ContainerID: id})
		must(t, err)
		d.stop()
		if replaced {
			d.replace(func(p *process) { p.pid++ })
		}
		d.current().stop(42)
		d.start()
		if replaced {
			w.requireError(codes.NotFound, "a later process has its ID")
		} else {
			w.requireExit(42)
		}
	}
}

func TestReplacementJustBeforeTheRetryArrives(t *testing.T) {
	for name, afterConfirmation := range map[string]bool{"at once": false, "after the second check": true} {
		afterConfirmation := afterConfirmation
		t.Run(name, func(t *testing.T) {
			d := newDaemon(t)
			w := d.pendingWait()
			d.stop()
			d.beforeWait = func() {
				for afterConfirmation && d.containerGetsSinceStart.Load() < 2 {
					time.Sleep(time.Millisecond)
				}
				d.replace(func(p *process) { p.pid++ }).stop(7)
			}
			d.start()
			w.requireError(codes.NotFound, "a later process has its ID")
		})
	}
}

func TestRetriedWaitSurvivesPromptDeletion(t *testing.T) {
	d := newDaemon(t)
	w := d.pendingWait()
	d.stop()
	d.start()
	d.eventually("the retry", func() bool { return d.waits.Load() == 2 })
	d.eventually("its confirmation", func() bool { return d.containerGetsSinceStart.Load() == 2 })
	d.failGets(status.Error(codes.NotFound, "deleted"))
	d.current().stop(42)
	w.requireExit(42)
}

func TestExitThatWasSeenSurvivesDeletion(t *testing.T) {
	d := newDaemon(t)
	w := d.pendingWait()
	d.stop()
	d.current().stop(42)
	d.beforeWait = func() { d.replace(func(p *process) { p.pid++ }).stop(7) }
	d.start()
	w.requireExit(42)
}

func TestLastingErrorIsReported(t *testing.T) {
	for _, code := range []codes.Code{codes.Unknown, codes.PermissionDenied, codes.NotFound} {
		d := newDaemon(t)
		w := d.pendingWait()
		d.stop()
		d.failGets(status.Error(code, "broken"))
		d.start()
		w.requireError(code, "broken")
	}
}

func TestContextEndsAWaitByDefault(t *testing.T) {
	for _, outage := range []bool{false, true} {
		d := newDaemon(t)
		ctx, cancel := context.WithCancel(context.Background())
		w := d.wait(ctx)
		d.eventually("the Wait", func() bool { return d.waits.Load() == 1 })
		if outage {
			d.stop()
		}
		cancel()
		w.requireError(codes.Canceled, "context canceled")
	}
}

func TestContextThatEndsAsTheConnectionBreaks(t *testing.T) {
	d := newDaemon(t)
	ctx, cancel := context.WithCancel(context.Background())
	defer cancel()
	d.dial(append(steady.DialOptions(), grpc.WithChainUnaryInterceptor(
		func(context.Context, string, any, any, *grpc.ClientConn, grpc.UnaryInvoker, ...grpc.CallOption) error {
			cancel()
			return status.Error(codes.Unavailable, "away")
		}))...)
	d.wait(ctx).requireError(codes.Canceled, "context canceled")
}

func TestIgnoreCancel(t *testing.T) {
	expired, cancel := context.WithDeadline(context.Background(), time.Time{})
	defer cancel()
	d := newDaemon(t, steady.IgnoreCancel())
	if _, err := d.client.Get(expired, &tasks.GetRequest{ContainerID: id}); status.Code(err) != codes.DeadlineExceeded {
		t.Errorf("Get ignores its context too: %v", err)
	}
	w := d.wait(expired)
	d.current().stop(42)
	w.requireExit(42)
}

func TestClosingTheClientEndsAWait(t *testing.T) {
	for _, outage := range []bool{false, true} {
		d := newDaemon(t, steady.IgnoreCancel())
		w := d.pendingWait()
		if outage {
			d.stop()
		}
		must(t, d.conn.Close())
		if result := w.result(); result.err == nil {
			t.Errorf("got the exit %v", result.reply)
		}
	}
}

func TestOtherCallsAreNotRepeated(t *testing.T) {
	d := newDaemon(t)
	var calls atomic.Int32
	d.dial(append(steady.DialOptions(), grpc.WithChainUnaryInterceptor(
		func(context.Context, string, any, any, *grpc.ClientConn, grpc.UnaryInvoker, ...grpc.CallOption) error {
			calls.Add(1)
			return status.Error(codes.Unavailable, "away")
		}))...)
	_, err := d.client.Start(context.Background(), &tasks.StartRequest{ContainerID: id})
	if status.Code(err) != codes.Unavailable || calls.Load() != 1 {
		t.Errorf("%d calls, and the error %v", calls.Load(), err)
	}
}

func TestBlockingDialWaitsForTheSocketAndFails(t *testing.T) {
	ctx, cancel := context.WithTimeout(context.Background(), 100*time.Millisecond)
	defer cancel()
	_, err := grpc.DialContext(ctx, "unix://"+filepath.Join(t.TempDir(), "none"), steady.DialOptions()...)
	if err == nil || !strings.Contains(err.Error(), "deadline exceeded") {
		t.Errorf("got %v", err)
	}
}
