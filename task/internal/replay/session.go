package replay

import (
	"os"

	"github.com/containerd/log"

	"github.com/sandboxshim/sandboxshim/internal/protocol/wire"
	"github.com/sandboxshim/sandboxshim/internal/sys/proc"
	"github.com/sandboxshim/sandboxshim/task/internal/disk"
	"github.com/sandboxshim/sandboxshim/task/internal/loop"
)

// Ports is the world as a session sees it.
type Ports struct {
	// Keeper is the connection to the pod's keeper, which also runs the OCI runtime.
	Keeper interface {
		Send(wire.Frame)
		Close()
	}
	// Disk acts only once all that was sent to the keeper before is safe from a crash of the server.
	Disk interface {
		Do(request disk.Request, report func(disk.Reply))
	}
	Crashes CrashLog
	Clock   loop.Clock
	Log     *log.Entry
}

// Service is the logic that a session runs. Its functions are called in the session's loop.
type Service struct {
	// Restore takes the keeper's records. If it fails, the keeper holds everything for a server that can read them.
	Restore func(records map[string][]byte) error
	// Resume starts the work that the restored state calls for, after the exits and the requests.
	Resume   func()
	NoteExit func(*wire.Exited)
	// Method returns the zero Method for a name that it does not know.
	Method func(name string) Method
	// HasBegun reports whether a request has committed a change that it must now complete or undo.
	HasBegun func(*Request) bool
}

// Session is the work of one server for one keeper, for the life of one connection.
// Handle, Do, Post and Stop may be called from any goroutine. The rest runs in its loop.
type Session struct {
	ports   Ports
	service Service
	keeper  proc.Identity
	loop    *loop.Loop

	// backlog is what the keeper has sent so far, until it says Synced. Then it is nil.
	backlog *backlog
	// replaying says that an earlier server may have done what is being done now, and died of it.
	replaying bool
	// replying is the request that has made its last commit, and is about to return.
	replying *Request

	requests  map[uint64]*Request           // those not answered
	queues    map[queue][]*Request          // those that take turns, in order
	orders    map[uint32]func(*wire.Result) // those whose result has not come
	lastOrder uint32
}

// backlog is a keeper's account of its pod.
type backlog struct {
	records map[string][]byte
	exits   []*wire.Exited
	calls   []*wire.Call
}

// NewSession returns the session for a keeper that has said hello.
func NewSession(ports Ports, keeper proc.Identity, service Service) *Session {
	s := &Session{
		ports: ports, service: service, keeper: keeper, backlog: &backlog{records: map[string][]byte{}},
		requests: map[uint64]*Request{}, queues: map[queue][]*Request{}, orders: map[uint32]func(*wire.Result){},
	}
	s.loop = loop.New(ports.Clock, s.blameForPanic)
	return s
}

// Handle takes the keeper's next frame, and returns when the jobs have done what they can.
func (s *Session) Handle(frame wire.Frame) {
	s.loop.Do(func() {
		if s.backlog != nil {
			s.collect(frame.Message)
			return
		}
		switch m := frame.Message.(type) {
		case *wire.Call:
			s.receive(m)
		case *wire.Abandon:
			if r := s.requests[m.Call]; r != nil {
				r.abandon()
			}
		case *wire.Exited:
			s.service.NoteExit(m)
		case *wire.Result:
			if take := s.orders[frame.Sequence]; take != nil {
				delete(s.orders, frame.Sequence)
				take(m)
			}
		case *wire.Ping:
			s.Send(&wire.Pong{})
		}
	})
}

func (s *Session) collect(message wire.Message) {
	switch m := message.(type) {
	case *wire.Record:
		s.backlog.records[m.Key] = m.Value
	case *wire.Exited:
		s.backlog.exits = append(s.backlog.exits, m)
	case *wire.Call:
		s.backlog.calls = append(s.backlog.calls, m)
	case *wire.Synced:
		s.replay(s.backlog)
	}
}

// replay takes up the pod's work. The calls come in their first order, so the one
// that was under way is first in its queue again.
func (s *Session) replay(b *backlog) {
	if err := s.service.Restore(b.records); err != nil {
		s.ports.Log.WithError(err).Errorf("cannot restore the pod of keeper %d", s.keeper.Pid)
		s.ports.Keeper.Close()
		return
	}
	s.Send(&wire.Welcome{Pid: uint32(os.Getpid()), Rules: wire.TaskRules()})
	s.backlog, s.replaying = nil, true
	for _, exit := range b.exits {
		s.service.NoteExit(exit)
	}
	for _, call := range b.calls {
		s.receive(call)
	}
	s.service.Resume()
	s.replaying = false
}

// Serving reports whether the pod has been restored.
func (s *Session) Serving() bool { return s.backlog == nil }

// Do calls f in a turn of its own, unless the session has stopped.
func (s *Session) Do(f func()) { s.loop.Do(f) }

// Post is Do for a caller that must not wait, or that may be in the loop.
func (s *Session) Post(f func()) { s.loop.Post(f) }

// Stop ends every job where it waits, as a crash would, and then calls last.
func (s *Session) Stop(last func()) { s.loop.Stop(last) }

// Send sends the keeper a message that has no result.
func (s *Session) Send(m wire.Message) { s.ports.Keeper.Send(wire.Frame{Message: m}) }

// Order is the coming result of a message to the keeper.
type Order = Future[*wire.Result]

// Order sends the keeper a message that has a result, and that is safe to repeat.
func (s *Session) Order(m wire.Message) *Order {
	o := new(Order)
	s.order(m, o.Resolve)
	return o
}

func (s *Session) order(m wire.Message, take func(*wire.Result)) {
	s.lastOrder = max(s.lastOrder+1, 1)
	s.orders[s.lastOrder] = take
	s.ports.Keeper.Send(wire.Frame{Sequence: s.lastOrder, Message: m})
}
