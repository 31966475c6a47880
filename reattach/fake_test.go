package reattach

import (
	"context"
	"slices"
	"sync"
	"testing"
	"time"

	tasktypes "github.com/containerd/containerd/api/types/task"
	containerd "github.com/containerd/containerd/v2/client"
	"github.com/containerd/containerd/v2/core/containers"
	"github.com/containerd/errdefs"
	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/sandboxshim/sandboxshim/internal/build/version"
	"github.com/sandboxshim/sandboxshim/internal/ledger/ledgerscan"
	"github.com/sandboxshim/sandboxshim/internal/node/daemon"
	"github.com/sandboxshim/sandboxshim/ledger"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

// fakeNode has one container, "job". It stages the timings and faults that a real containerd cannot be made to show at will.
type fakeNode struct {
	mu      sync.Mutex
	changed chan struct{}

	box    *containers.Container
	task   *tasktypes.Process
	ledger ledger.Listing
	// fault fails every call to containerd, and ledgerFault every read of the ledger.
	fault, ledgerFault error
	// onWait runs, locked, when a Wait call arrives. A result is that call's answer.
	onWait func() *Exit
	waits  int
}

func newFake(runtime string) *fakeNode {
	n := &fakeNode{changed: make(chan struct{})}
	n.create(runtime)
	return n
}

// running returns a node with a running task, and its run.
func running(t *testing.T, runtime string) (*fakeNode, *Run) {
	n := newFake(runtime)
	n.start(100)
	run, err := n.client().Find(t.Context(), "job")
	require.NoError(t, err)
	return n, run
}

const (
	ours  = version.RuntimeName
	stock = "io.containerd.runc.v2"
)

func (n *fakeNode) client() *Client { return newClient(n, "default", Options{}) }

func (n *fakeNode) change(do func()) {
	n.mu.Lock()
	defer n.mu.Unlock()
	do()
	close(n.changed)
	n.changed = make(chan struct{})
}

func (n *fakeNode) create(runtime string) {
	time.Sleep(time.Millisecond)
	n.change(func() {
		n.box = &containers.Container{ID: "job", CreatedAt: time.Now(), Runtime: containers.RuntimeInfo{Name: runtime}}
	})
}

func (n *fakeNode) start(pid uint32) {
	time.Sleep(time.Millisecond)
	n.change(func() { n.begin(pid) })
}

func (n *fakeNode) begin(pid uint32) {
	n.task = &tasktypes.Process{Pid: pid, Status: tasktypes.Status_RUNNING}
	if n.box.Runtime.Name == ours {
		n.ledger.Records = append(n.ledger.Records, ledger.Record{
			RunID: string(rune('a' + len(n.ledger.Records))), Pid: pid, CreatedAt: time.Now(),
			BootNumber: 1, ContainerCreatedAt: n.box.CreatedAt,
		})
	}
}

func (n *fakeNode) exit(code uint32) time.Time {
	n.change(func() { n.end(code, ledger.SourceWait) })
	return time.Now()
}

func (n *fakeNode) end(code uint32, source ledger.Source) {
	if n.task != nil {
		n.task.Status, n.task.ExitStatus, n.task.ExitedAt = tasktypes.Status_STOPPED, code, timestamppb.Now()
	}
	if n.box.Runtime.Name == ours {
		r := &n.ledger.Records[len(n.ledger.Records)-1]
		r.ExitCode, r.ExitedAt, r.Source = &code, time.Now(), source
	}
}

func (n *fakeNode) fail(err error) { n.change(func() { n.fault = err }) }

func (n *fakeNode) dropTask() { n.change(func() { n.task = nil }) }

func (n *fakeNode) call(ctx context.Context, do func() error) error {
	n.mu.Lock()
	defer n.mu.Unlock()
	if ctx.Err() != nil {
		return ctx.Err()
	} else if n.fault != nil {
		return n.fault
	}
	return do()
}

func (n *fakeNode) container(ctx context.Context, _ string) (c containers.Container, err error) {
	err = n.call(ctx, func() error {
		if n.box == nil {
			return errdefs.ErrNotFound
		}
		c = *n.box
		return nil
	})
	return c, err
}

func (n *fakeNode) containers(ctx context.Context) ([]containerd.Container, error) {
	c, err := n.container(ctx, "job")
	return []containerd.Container{fakeContainer{info: c}}, err
}

func (n *fakeNode) process(ctx context.Context, _, _ string) (p *tasktypes.Process, err error) {
	err = n.call(ctx, func() error {
		if n.task == nil {
			return errdefs.ErrNotFound
		} else if n.task.Status == silent {
			return context.DeadlineExceeded
		}
		p = proto.CloneOf(n.task)
		return nil
	})
	return p, err
}

// silent is the status of a task whose shim does not answer.
const silent tasktypes.Status = -1

func (n *fakeNode) wait(ctx context.Context, _, _ string) (Exit, error) {
	var answer *Exit
	for first := true; ; first = false {
		var changed chan struct{}
		if err := n.call(ctx, func() error {
			if changed = n.changed; first {
				if n.waits++; n.onWait != nil {
					answer = n.onWait()
				}
			}
			switch {
			case answer != nil:
			case n.task == nil:
				return errdefs.ErrNotFound
			case n.task.Status == tasktypes.Status_STOPPED:
				answer = &Exit{Code: n.task.ExitStatus, At: n.task.ExitedAt.AsTime()}
			}
			return nil
		}); err != nil {
			return Exit{}, err
		} else if answer != nil {
			return *answer, nil
		}
		select {
		case <-changed:
		case <-ctx.Done():
		}
	}
}

func (n *fakeNode) deleteTask(ctx context.Context, _ string, _ bool) error {
	return n.call(ctx, func() error { n.task = nil; return nil })
}

func (n *fakeNode) deleteContainer(ctx context.Context, _ string) error {
	return n.call(ctx, func() error { n.box = nil; return nil })
}

func (n *fakeNode) exists() (task, container bool) {
	n.mu.Lock()
	defer n.mu.Unlock()
	return n.task != nil, n.box != nil
}

func (*fakeNode) locateLedger(context.Context) error { return nil }

func (n *fakeNode) runs(ledgerscan.Query) (ledger.Listing, error) {
	n.mu.Lock()
	defer n.mu.Unlock()
	if n.ledgerFault != nil {
		return ledger.Listing{}, n.ledgerFault
	}
	return ledger.Listing{Records: slices.Clone(n.ledger.Records), Problems: n.ledger.Problems}, nil
}

func (*fakeNode) gap(string, string, time.Time, string) error { return nil }

func (*fakeNode) uuid(context.Context) (string, error) { return "", nil }

func (*fakeNode) permanent(err error) error { return daemon.Permanent(new(containerd.Client), err) }

func (*fakeNode) redial() {}

type fakeContainer struct {
	containerd.Container
	info containers.Container
}

func (c fakeContainer) ID() string { return c.info.ID }

func (c fakeContainer) Info(context.Context, ...containerd.InfoOpts) (containers.Container, error) {
	return c.info, nil
}

// outcome is what a wait returned, and when.
type outcome struct {
	Exit
	err  error
	took time.Duration
}

func begin(ctx context.Context, wait func(context.Context) (Exit, error)) <-chan outcome {
	done, began := make(chan outcome, 1), time.Now()
	go func() {
		exit, err := wait(ctx)
		done <- outcome{exit, err, time.Since(began)}
	}()
	return done
}

func (o outcome) requireExit(t *testing.T, code uint32, at time.Time) {
	t.Helper()
	require.NoError(t, o.err)
	require.Equal(t, code, o.Code)
	require.True(t, at.Equal(o.At), "exited at %v, not %v", at, o.At)
}

func (o outcome) requireNoResult(t *testing.T, reason error) NoResultError {
	t.Helper()
	var failure *NoResultError
	require.ErrorAs(t, o.err, &failure)
	require.ErrorIs(t, o.err, reason)
	require.Zero(t, o.Exit)
	return *failure
}
