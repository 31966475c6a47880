package task

import (
	"bufio"
	"cmp"
	"context"
	"errors"
	"maps"
	"os"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/containerd/log"

	"github.com/sandboxshim/sandboxshim/internal/control"
	"github.com/sandboxshim/sandboxshim/internal/shimlog"
	"github.com/sandboxshim/sandboxshim/internal/wire"
	"github.com/sandboxshim/sandboxshim/task/internal/outbox"
	"github.com/sandboxshim/sandboxshim/task/internal/state"
)

// StateFormat is the newest format of task state that this build reads.
const StateFormat = state.Format

// measureWait is how long Status waits for keepers to say what they have spooled.
const measureWait = time.Second

// Service serves the keepers of one containerd.
type Service struct {
	outbox      *outbox.Outbox
	logs        *shimlog.Writer
	terminating func()
	// ledgerWork counts writes and upkeep that are not done.
	ledgerWork atomic.Int64

	mu      sync.Mutex
	pods    map[int]*pod // by the keeper's pid
	ledgers map[string]*ledgerPlace
}

// NewService returns a service that sends events to containerd's ttrpc address
// until ctx ends. It offers the bundles' log FIFOs to logs, and calls
// terminating when a keeper reports that the machine is shutting down.
func NewService(ctx context.Context, ttrpcAddress string, logs *shimlog.Writer, terminating func()) *Service {
	return &Service{
		outbox:      outbox.New(ctx, ttrpcAddress),
		logs:        logs,
		terminating: terminating,
		pods:        map[int]*pod{},
		ledgers:     map[string]*ledgerPlace{},
	}
}

// Serve serves a keeper that has said hello, until the connection closes. If the
// keeper has died by then, Serve cleans up after it.
func (s *Service) Serve(ctx context.Context, conn *os.File, r *bufio.Reader, pid int, hello *wire.Hello) {
	p, err := newPod(ctx, s, conn, pid, hello)
	if err != nil {
		log.G(ctx).WithError(err).Errorf("cannot serve keeper %d", pid)
		return
	}
	s.mu.Lock()
	previous := s.pods[pid]
	s.pods[pid] = p
	s.mu.Unlock()
	if previous != nil {
		// The keeper has connected again. Its calls must not run twice at once.
		<-previous.finished
	}

	if err := p.serve(r); errors.Is(err, errRestore) || errors.Is(err, wire.ErrMalformed) || errors.Is(err, wire.ErrOversized) {
		p.log.WithError(err).Error("closing the connection to a keeper")
	}
	_ = conn.Close()
	p.finish()

	s.mu.Lock()
	defer s.mu.Unlock()
	if s.pods[pid] == p {
		delete(s.pods, pid)
	}
}

// Busy reports whether events or ledger writes are outstanding.
func (s *Service) Busy() bool { return s.ledgerWork.Load() > 0 || s.outbox.Len() > 0 }

// runIDs returns the runs of the keepers that are connected.
func (s *Service) runIDs() map[string]bool {
	ids := map[string]bool{}
	for _, p := range s.allPods() {
		p.mu.Lock()
		for _, t := range p.tasks {
			ids[t.RunID] = true
		}
		p.mu.Unlock()
	}
	return ids
}

func (s *Service) allPods() []*pod {
	s.mu.Lock()
	defer s.mu.Unlock()
	return slices.Collect(maps.Values(s.pods))
}

// Status describes the keepers and their tasks. It leaves out the server.
func (s *Service) Status(ctx context.Context) control.Status {
	pods := s.allPods()
	s.mu.Lock()
	status := control.Status{Keepers: []control.Keeper{}, Ledgers: slices.Sorted(maps.Keys(s.ledgers))}
	s.mu.Unlock()

	ctx, cancel := context.WithTimeout(ctx, measureWait)
	defer cancel()
	var mu sync.Mutex
	var asking sync.WaitGroup
	for _, p := range pods {
		asking.Go(func() {
			if keeper, ok := p.describe(ctx); ok {
				mu.Lock()
				defer mu.Unlock()
				status.Keepers = append(status.Keepers, keeper)
			}
		})
	}
	asking.Wait()
	// Counted last, when a commit that was under way has queued its events.
	status.UndeliveredEvents = s.outbox.Len()
	slices.SortFunc(status.Keepers, func(a, b control.Keeper) int {
		return cmp.Or(cmp.Compare(a.Namespace, b.Namespace), cmp.Compare(a.Group, b.Group))
	})
	return status
}

// describe reports false for a pod that is not being served.
func (p *pod) describe(ctx context.Context) (control.Keeper, bool) {
	keeper := control.Keeper{
		Pid: p.keeperID.Pid, Version: p.hello.Version, Namespace: p.hello.Namespace, Group: p.hello.Group,
		Tasks: []control.Task{},
	}
	if !p.restored.Load() {
		return keeper, false
	}
	if result, err := p.keeper.Order(&wire.Measure{}).Await(ctx); err == nil {
		keeper.SpooledBytes = result.Spooled
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	for _, id := range slices.Sorted(maps.Keys(p.tasks)) {
		t := p.tasks[id]
		keeper.Tasks = append(keeper.Tasks, control.Task{
			ID: id, RunID: t.RunID, Pid: t.Init.Pid, Status: string(t.Init.Status), Execs: len(t.execs),
		})
	}
	return keeper, p.ctx.Err() == nil
}
