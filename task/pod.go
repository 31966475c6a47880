package task

import (
	"bufio"
	"context"
	"fmt"
	"os"
	"slices"
	"strings"
	"sync"
	"sync/atomic"

	"github.com/containerd/containerd/v2/pkg/identifiers"
	"github.com/containerd/errdefs"
	"github.com/containerd/log"

	"github.com/sandboxshim/sandboxshim/internal/proc"
	"github.com/sandboxshim/sandboxshim/internal/wire"
	"github.com/sandboxshim/sandboxshim/task/internal/lane"
	"github.com/sandboxshim/sandboxshim/task/internal/link"
	"github.com/sandboxshim/sandboxshim/task/internal/recorder"
	"github.com/sandboxshim/sandboxshim/task/internal/state"
)

// pod is the tasks of one keeper, for the life of one connection to it.
type pod struct {
	service  *Service
	hello    *wire.Hello
	keeper   *link.Keeper
	keeperID proc.Identity
	log      *log.Entry
	lanes    lane.Set[address]

	ctx      context.Context // ends with the connection
	cancel   context.CancelFunc
	work     sync.WaitGroup
	restored atomic.Bool
	finished chan struct{}

	mu        sync.Mutex
	tasks     map[string]*task
	calls     map[uint64]*call // those not answered
	lastEvent uint64
	changed   chan struct{} // closed and replaced by every commit
}

// address names a process as a request does.
type address struct{ id, execID string }

// task is a container. Of its state, what Create sets at first can be read
// without the pod's mutex.
type task struct {
	state.Task
	pod   *pod
	init  *process
	execs map[string]*process
	log   *log.Entry

	ledger    *ledgerPlace
	recorder  *recorder.Recorder
	oomChecks atomic.Int32
	cleanups  []func() // for when the task leaves this server
}

// process is a task's init or an exec.
type process struct {
	*state.Process
	task *task

	exited  *wire.Exited // from the keeper; Exit is set when it is settled
	waiters []*call
	// flushing holds the waiters back while readers catch up with the output.
	flushing bool
}

func newPod(ctx context.Context, s *Service, conn *os.File, pid int, hello *wire.Hello) (*pod, error) {
	if err := identifiers.Validate(hello.Namespace); err != nil {
		return nil, fmt.Errorf("namespace: %w", err)
	}
	id, err := proc.Identify(pid)
	if err != nil {
		return nil, err
	}
	p := &pod{
		service: s, hello: hello, keeper: link.New(conn), keeperID: id,
		log:      log.G(ctx).WithField("namespace", hello.Namespace),
		finished: make(chan struct{}), changed: make(chan struct{}),
		tasks: map[string]*task{}, calls: map[uint64]*call{},
	}
	p.ctx, p.cancel = context.WithCancel(ctx)
	return p, nil
}

// serve restores the pod, then handles what the keeper reports. Nothing here may
// wait, or the keeper would take the server for hung.
func (p *pod) serve(r *bufio.Reader) error {
	if err := p.restore(r); err != nil {
		return err
	}
	for {
		frame, err := wire.ReadFrame(r)
		if err != nil {
			return err
		}
		switch m := frame.Message.(type) {
		case *wire.Call:
			p.dispatch(m)
		case *wire.Abandon:
			p.abandon(m.Call)
		case *wire.Exited:
			if pr := p.noteExit(m); pr != nil {
				p.work.Go(pr.settle)
			}
		case *wire.Result:
			p.keeper.Deliver(frame.Sequence, m)
		case *wire.Ping:
			p.keeper.Send(&wire.Pong{})
		case *wire.Terminating:
			p.service.terminating()
		}
	}
}

// finish stops the pod's work after the connection has closed.
func (p *pod) finish() {
	defer close(p.finished)
	p.cancel()
	p.keeper.Close()
	p.work.Wait()

	p.mu.Lock()
	var orphans []*task
	for _, t := range p.tasks {
		orphans = append(orphans, t)
	}
	p.mu.Unlock()
	if len(orphans) > 0 && p.keeperID.Ends(keeperDeathWait) {
		var salvaging sync.WaitGroup
		for _, t := range orphans {
			salvaging.Go(t.salvage)
		}
		salvaging.Wait()
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	for _, t := range orphans {
		t.cleanUp()
	}
}

// getenv reads the keeper's environment, which is that of the containerd that started it.
func (p *pod) getenv(name string) string {
	for _, entry := range slices.Backward(p.hello.Env) {
		if value, ok := strings.CutPrefix(entry, name+"="); ok {
			return value
		}
	}
	return ""
}

// addTask takes on a task. The caller holds mu.
func (p *pod) addTask(s *state.Task) *task {
	t := &task{Task: *s, pod: p, execs: map[string]*process{}, log: p.log.WithField("id", s.ID)}
	t.init = &process{Process: &t.Init, task: t}
	t.ledger = p.service.ledgerAt(t.LedgerDir, p)
	t.recorder = p.service.newRecorder(s)
	t.cleanups = append(t.cleanups, p.service.logs.Offer(t.Bundle.Log()))
	p.tasks[t.ID] = t
	return t
}

// cleanUp frees what the server holds for the task. The caller holds mu.
func (t *task) cleanUp() {
	for _, f := range t.cleanups {
		f()
	}
	t.cleanups = nil
}

// find returns the process that a request names. The caller holds mu.
func (p *pod) find(a address) (*process, error) {
	t := p.tasks[a.id]
	if t == nil || t.Init.Status == state.Creating || t.Init.Status == state.Deleted {
		return nil, fmt.Errorf("task %s: container not created: %w", a.id, errdefs.ErrNotFound)
	}
	if a.execID == "" {
		return t.init, nil
	}
	if pr := t.execs[a.execID]; pr != nil {
		return pr, nil
	}
	return nil, fmt.Errorf("process does not exist %s: %w", a.execID, errdefs.ErrNotFound)
}

// view is a process and its task as they were at one moment.
type view struct {
	*process
	now    state.Process
	owner  state.Task
	ending bool // it has exited, and that is not settled
}

func (p *pod) look(a address) (view, error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	pr, err := p.find(a)
	if err != nil {
		return view{}, err
	}
	return pr.viewLocked(), nil
}

func (pr *process) view() view {
	pr.task.pod.mu.Lock()
	defer pr.task.pod.mu.Unlock()
	return pr.viewLocked()
}

func (pr *process) viewLocked() view {
	return view{process: pr, now: *pr.Process, owner: pr.task.Task, ending: pr.exited != nil && !pr.Status.Ended()}
}

func (pr *process) isInit() bool { return pr == pr.task.init }

func (pr *process) address() address { return address{pr.task.ID, pr.ExecID} }

// await waits until done, which runs under the mutex, reports true.
func (p *pod) await(ctx context.Context, done func() bool) error {
	for {
		p.mu.Lock()
		ok, changed := done(), p.changed
		p.mu.Unlock()
		if ok {
			return nil
		}
		select {
		case <-changed:
		case <-ctx.Done():
			return ctx.Err()
		}
	}
}

// awaitEnd waits until the process's exit is settled.
func (pr *process) awaitEnd(ctx context.Context) error {
	return pr.task.pod.await(ctx, func() bool { return pr.Status.Ended() })
}
