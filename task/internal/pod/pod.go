// Package pod is the Task service for the tasks of one keeper.
//
// Each handler checks its request, takes steps and returns its reply. Package replay runs it, and
// sees to it that it takes effect once although the server may crash at any point. Two rules are the handlers' own:
//
//   - Before a request makes something that would have to be undone, it commits a status that says so.
//   - An exit is in the ledger before it is committed, unless the disk fails or stalls, and is never changed afterwards.
//
// The package reaches the world only through Ports, so it also runs in a simulation.
package pod

import (
	"maps"
	"slices"

	"golang.org/x/sys/unix"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/emptypb"

	"github.com/sandboxshim/sandboxshim/internal/node/bundle"
	"github.com/sandboxshim/sandboxshim/internal/protocol/refusal"
	"github.com/sandboxshim/sandboxshim/internal/protocol/wire"
	"github.com/sandboxshim/sandboxshim/internal/sys/proc"
	"github.com/sandboxshim/sandboxshim/internal/sys/uptime"
	"github.com/sandboxshim/sandboxshim/task/internal/outbox"
	"github.com/sandboxshim/sandboxshim/task/internal/replay"
	"github.com/sandboxshim/sandboxshim/task/internal/state"
	"github.com/sandboxshim/sandboxshim/task/internal/taskapi"
)

// Ports is the world as a pod sees it.
type Ports struct {
	replay.Ports
	Events interface {
		Add(outbox.Event)
		Expedite(namespace, id string)
		// WasDown reports whether containerd was down at a recent moment.
		WasDown(at uptime.Instant) bool
		// DockerdHasRestored may block, and is not called in the loop.
		DockerdHasRestored(stdout string) bool
	}
	Kernel Kernel
	// Track tells the server of a task, until forget is called.
	Track func(t *state.Task) (forget func())
	// HoldUnwritten asks whether the keeper may go on storing a deleted task that the ledger has yet to take. If so,
	// the pod calls release once the run is written. If release is nil, the server writes the run itself.
	HoldUnwritten func(t *state.Task) (release func())
	// WatchBundle calls notify, which must not block, when a bundle may have been removed, and says whether it certainly has.
	WatchBundle func(dir bundle.Dir, notify func(gone bool)) (stop func(), err error)
	// APIIsClosed reports whether containerd takes no calls. It may block, and is not called in the loop.
	APIIsClosed func() bool
	// AwaitRemovalTurn blocks until the server has room to remove another container unasked. It is not called in the loop.
	AwaitRemovalTurn func() (done func())
	// LabelUnrecorded tells containerd that a run has no record. It may block, and is not called in the loop.
	LabelUnrecorded func(*state.Task) error
	// CountRefusal counts a Create that has failed.
	CountRefusal func(refusal.Cause)
	// LockFile is the server's value for the field of that name in state.Task.
	LockFile string
}

// Kernel is what a pod asks about containers. Package host documents the methods.
type Kernel interface {
	Admit() error
	ExpectCreate(*state.Task)
	ExpectExec()
	Identify(*state.Task)
	Pids(*state.Task) ([]uint32, error)
	Stats(*state.Task) (proto.Message, error)
	WatchMemory(t *state.Task, notify func()) (stop func(), err error)
	OOMKills(*state.Task) (kills uint64, initLives bool)
	Account(t *state.Task, e *state.Ending, samples []string)
	SignalOthers(*state.Task, unix.Signal)
	Thaw(*state.Task)
	KillHalfMade(t *state.Task, known []uint32)
	RemoveCgroup(*state.Task)
}

// Pod serves one keeper for the life of one connection to it. Its exported
// methods may be called from any goroutine. The rest runs in its session's loop.
type Pod struct {
	ports   Ports
	session *replay.Session
	hello   *wire.Hello
	keeper  proc.Identity

	tasks      map[string]*task
	launched   map[string]*process    // by the keeper's name for them
	unreleased map[string]*state.Task // deleted tasks that the ledger has yet to take, by run
	lastEvent  uint64
	lastLog    uint64 // numbers the runtime's log files
	// shutdownEnds is when the keeper's last report of a shutdown stops holding.
	shutdownEnds uptime.Instant
	// unapplied has the events whose commits the keeper has yet to apply, in order.
	unapplied []outbox.Event
	// newestEvent is each task's latest event, while that is undelivered.
	newestEvent map[string]*replay.Future[struct{}]
	// undelivered counts the events of all tasks, and lastDelivery is when that last fell.
	undelivered  int
	lastDelivery uptime.Instant
}

// New returns the pod of a keeper that has said hello.
func New(ports Ports, keeper proc.Identity, hello *wire.Hello) *Pod {
	p := &Pod{
		ports: ports, hello: hello, keeper: keeper, tasks: map[string]*task{}, launched: map[string]*process{},
		unreleased: map[string]*state.Task{}, newestEvent: map[string]*replay.Future[struct{}]{},
	}
	p.session = replay.NewSession(ports.Ports, keeper, replay.Service{
		Restore: p.restore, Resume: p.resumeWork, NoteExit: p.noteExit, Method: p.method,
		HasBegun: func(r *replay.Request) bool { return p.begunBy(r) != nil },
	})
	return p
}

// method lacks Shutdown, which the keeper answers.
func (p *Pod) method(name string) (m replay.Method) {
	switch name {
	case "Connect":
		m = replay.Handler(replay.AtOnce, p.connect)
	case wire.MethodProbe:
		m = replay.Handler(replay.AtOnce, p.probe)
	case "State":
		m = replay.Handler(replay.AtOnce, p.state)
	case "Wait": // containerd takes a failed Wait for an exit.
		m = replay.Handler(replay.AtOnce, p.wait)
		m.Enlist = p.enlistWaiter
	case "Pids":
		m = replay.Handler(replay.AtOnce, p.pids)
	case "Stats":
		m = replay.Handler(replay.AtOnce, p.stats)
	case "CloseIO":
		m = replay.Handler(replay.AtOnce, p.closeIO)
	case "ResizePty":
		m = replay.Handler(replay.AtOnce, p.resize)
	case "Create":
		m = replay.Handler(replay.InOrder, p.create)
		m.Undo = func(r *replay.Request, cause error) error { return p.begunBy(r).task.undoCreate(r, cause) }
	case taskapi.MethodRecover:
		m = replay.Handler(replay.InOrder, p.recover)
	case "Start":
		m = replay.Handler(replay.InOrder, p.start)
	case "Exec":
		m = replay.Handler(replay.InOrder, p.exec)
	case "Pause":
		m = replay.Handler(replay.InOrder, p.pause)
	case "Resume":
		m = replay.Handler(replay.InOrder, p.resume)
	case "Update":
		m = replay.Handler(replay.InOrder, p.update)
	case "Checkpoint":
		m = replay.Handler(replay.InOrder, p.checkpoint)
	case "Kill":
		m = replay.Handler(replay.Urgent, p.kill)
	case "Delete": // Its poststop hooks are left to finish.
		m = replay.Handler(replay.Urgent, p.delete)
		m.StepsOutlast = true
	}
	return m
}

var empty = new(emptypb.Empty)

// Handle takes the keeper's next frame, and returns when the pod has done what it can.
func (p *Pod) Handle(frame wire.Frame) { p.session.Handle(frame) }

// Remains is what a pod leaves to be cleaned up, if its keeper has died.
type Remains struct {
	Tasks, Unreleased []*state.Task
	// Events have not gone out, and no replay will make them again.
	Events []outbox.Event
}

// Stop ends the pod's work where it stands, after the connection has closed.
func (p *Pod) Stop() (left Remains) {
	p.session.Stop(func() {
		for _, t := range p.tasks {
			if t.cleanUp(); t.Init.Status != state.Tombstone {
				left.Tasks = append(left.Tasks, &t.Task)
			}
		}
		left.Unreleased, left.Events = slices.Collect(maps.Values(p.unreleased)), p.unapplied
	})
	return left
}

// Relisten has the keeper make its socket file again if that is gone, and then calls done.
func (p *Pod) Relisten(done func()) {
	p.session.Do(func() {
		p.session.Go("repair of the socket", func(j *replay.Job) {
			if o := p.session.Order(&wire.Relisten{}); o.Await(j, replay.Forever) && o.Value.Fault != wire.FaultNone {
				p.ports.Log.Warnf("keeper %d has lost its socket: %s", p.keeper.Pid, o.Value.Message)
			}
			done()
		})
	})
}
