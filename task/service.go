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

	"github.com/containerd/containerd/v2/pkg/identifiers"
	"github.com/containerd/log"

	"github.com/sandboxshim/sandboxshim/internal/node/containerinfo"
	"github.com/sandboxshim/sandboxshim/internal/protocol/control"
	"github.com/sandboxshim/sandboxshim/internal/protocol/refusal"
	"github.com/sandboxshim/sandboxshim/internal/protocol/rendezvous"
	"github.com/sandboxshim/sandboxshim/internal/protocol/wire"
	"github.com/sandboxshim/sandboxshim/internal/server/crashlog"
	"github.com/sandboxshim/sandboxshim/internal/server/shimlog"
	"github.com/sandboxshim/sandboxshim/internal/server/timeouts"
	"github.com/sandboxshim/sandboxshim/internal/settings"
	"github.com/sandboxshim/sandboxshim/internal/sys/proc"
	"github.com/sandboxshim/sandboxshim/task/internal/disk"
	"github.com/sandboxshim/sandboxshim/task/internal/host"
	"github.com/sandboxshim/sandboxshim/task/internal/loop"
	"github.com/sandboxshim/sandboxshim/task/internal/outbox"
	"github.com/sandboxshim/sandboxshim/task/internal/pod"
	"github.com/sandboxshim/sandboxshim/task/internal/replay"
	"github.com/sandboxshim/sandboxshim/task/internal/state"
)

// StateFormat is the newest format of task state that this build reads.
const StateFormat = state.Format

// Service serves the keepers of one containerd.
type Service struct {
	address     string // containerd's, which unlike the one in a keeper's environment is absolute
	outbox      *outbox.Outbox
	logs        *shimlog.Writer
	terminating func()
	disk        disk.Client
	crashes     *crashlog.Log
	lockFile    string
	dir         rendezvous.Dir
	// ledgerWork counts upkeep and salvage that are not done.
	ledgerWork atomic.Int64
	unwritten  unwrittenRuns
	removals   removalTurns

	mu            sync.Mutex
	pods          map[*pod.Pod]*keeperConn
	upkeepDue     map[string]chan struct{}      // by ledger
	salvagedExits map[string]context.CancelFunc // by run, while salvage may still announce its exit
	lastSIGTERM   time.Time
	youngest      proc.Identity // of the keepers so far
}

// NewService returns a service for the containerd at address. It sends events to the ttrpc address
// until ctx ends. It offers the bundles' log FIFOs to logs, and calls
// terminating when a keeper reports that the machine is shutting down.
func NewService(ctx context.Context, address, ttrpcAddress string, logs *shimlog.Writer, terminating func()) *Service {
	s := &Service{
		address: address, logs: logs, terminating: terminating, crashes: new(crashlog.Log), removals: newRemovalTurns(),
		pods: map[*pod.Pod]*keeperConn{}, upkeepDue: map[string]chan struct{}{}, salvagedExits: map[string]context.CancelFunc{},
	}
	s.outbox = outbox.New(ctx, ttrpcAddress, &s.disk)
	s.unwritten.write = s.releaseRun
	return s
}

// UseSharedFiles gives the service what it shares with earlier and later servers: the log of crashes,
// the file that keeps their disk work in order, and the runs that wait for the ledger. Call it before Serve.
func (s *Service) UseSharedFiles(crashes *crashlog.Log, dir rendezvous.Dir) {
	s.crashes, s.lockFile, s.dir = crashes, dir.Locks(), dir
	s.unwritten.load(dir.Unwritten())
}

// Serve serves a keeper that has said hello, until the connection closes. If the
// keeper has died by then, Serve cleans up after it.
func (s *Service) Serve(ctx context.Context, conn *os.File, r *bufio.Reader, pid int, hello *wire.Hello) {
	identity, err := proc.Identify(pid)
	if err = errors.Join(err, identifiers.Validate(hello.Namespace)); err != nil {
		log.G(ctx).WithError(err).Errorf("cannot serve keeper %d", pid)
		return
	}
	// The youngest keeper knows containerd's present address.
	if address := hello.Getenv("TTRPC_ADDRESS"); address != "" {
		s.outbox.AddAddress(address, identity.StartTicks)
	}
	env := disk.Env{Path: hello.Getenv("PATH"), Settings: hello.Getenv(settings.EnvPath), Address: s.address}
	keeper := &keeperConn{identity: identity, env: env, conn: conn, sender: wire.NewSender(conn), disk: &s.disk}
	p := pod.New(pod.Ports{
		Ports: replay.Ports{
			Keeper: keeper, Disk: keeper, Crashes: s.crashes, Clock: loop.SystemClock{}, Log: log.G(ctx).WithField("namespace", hello.Namespace),
		},
		Events: s.outbox, Kernel: host.Kernel{}, WatchBundle: watchBundle, LockFile: s.lockFile,
		Track: func(t *state.Task) func() { return s.track(t, env, hello.Protocol) }, HoldUnwritten: s.unwritten.hold,
		APIIsClosed: func() bool { return apiIsClosed(s.address) }, AwaitRemovalTurn: s.removals.await,
		LabelUnrecorded: func(t *state.Task) error {
			return containerinfo.LabelUnrecorded(s.address, t.Namespace, t.ID, t.CreatedAt, timeouts.ContainerInfo)
		},
		CountRefusal: func(cause refusal.Cause) { refusal.Count(s.dir, cause) },
	}, identity, hello)
	s.mu.Lock()
	s.pods[p] = keeper
	s.followLogLevel(identity, hello.Debug)
	if time.Since(s.lastSIGTERM) < timeouts.SameShutdown {
		keeper.sender.Send(&wire.ShuttingDown{})
	}
	s.mu.Unlock()

	connected, disconnect := context.WithCancel(ctx)
	if hello.Protocol >= 2 {
		go repairSocket(connected, p, hello.Socket)
	}
	if err := s.relay(r, p); errors.Is(err, wire.ErrMalformed) || errors.Is(err, wire.ErrOversized) {
		log.G(ctx).WithError(err).Errorf("closing the connection to keeper %d", pid)
	}
	disconnect()
	// The keeper connects again when it sees the close, so the pod's work must have ended by then.
	left := p.Stop()
	keeper.Close()
	if len(left.Tasks)+len(left.Unreleased)+len(left.Events) > 0 && identity.Ends(timeouts.Stuck) {
		for _, e := range left.Events {
			s.outbox.Add(e)
		}
		s.salvage(context.WithoutCancel(ctx), left.Tasks, left.Unreleased)
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	delete(s.pods, p)
}

// followLogLevel takes the level of the youngest keeper, which is containerd's present one. It needs mu held.
func (s *Service) followLogLevel(keeper proc.Identity, debug bool) {
	if cmp.Or(cmp.Compare(keeper.StartTicks, s.youngest.StartTicks), cmp.Compare(keeper.Pid, s.youngest.Pid)) < 0 {
		return
	}
	level := log.InfoLevel
	if debug {
		level = log.DebugLevel
	}
	s.youngest = keeper
	log.L.Logger.SetLevel(level)
}

// isServing reports whether a call of Serve for a keeper has yet to return.
func (s *Service) isServing(keeper proc.Identity) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	return slices.ContainsFunc(slices.Collect(maps.Values(s.pods)), func(k *keeperConn) bool { return k.identity == keeper })
}

// ShutDown tells the keepers that the server has got SIGTERM. Those that have got
// one too take it that the machine is shutting down.
func (s *Service) ShutDown() {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.lastSIGTERM = time.Now()
	for _, keeper := range s.pods {
		keeper.sender.Send(&wire.ShuttingDown{})
	}
}

// Busy reports whether events or ledger writes are outstanding.
func (s *Service) Busy() bool {
	return s.ledgerWork.Load() > 0 || s.unwritten.count() > 0 || s.disk.Busy() || s.outbox.Len() > 0
}

// RunsOnlyInMemory returns the number of runs whose records would be lost if the server ended now.
func (s *Service) RunsOnlyInMemory() int { return s.unwritten.stuckInMemory() }

// Status describes the keepers and their tasks. It leaves out the server.
func (s *Service) Status(ctx context.Context) control.Status {
	s.mu.Lock()
	status := control.Status{Keepers: []control.Keeper{}, Ledgers: slices.Sorted(maps.Keys(s.upkeepDue))}
	pods := slices.Collect(maps.Keys(s.pods))
	s.mu.Unlock()

	ctx, cancel := context.WithTimeout(ctx, 2*timeouts.Stuck)
	defer cancel()
	described := make(chan *control.Keeper, len(pods))
	for _, p := range pods {
		p.Describe(func(keeper *control.Keeper) { described <- keeper })
	}
	for range pods {
		select {
		case keeper := <-described:
			if keeper != nil {
				status.Keepers = append(status.Keepers, *keeper)
			}
		case <-ctx.Done():
		}
	}
	// Counted last, when a commit that was under way has queued its events.
	status.UndeliveredEvents, status.OldestEvent = s.outbox.Len(), s.outbox.Oldest()
	status.UnwrittenRuns = s.unwritten.count()
	slices.SortFunc(status.Keepers, func(a, b control.Keeper) int {
		return cmp.Or(cmp.Compare(a.Namespace, b.Namespace), cmp.Compare(a.Group, b.Group))
	})
	return status
}
