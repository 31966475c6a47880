package sim

import (
	"context"
	"fmt"
	"io"
	"path"
	"strings"
	"time"

	eventsapi "github.com/containerd/containerd/api/services/ttrpc/events/v1"
	"github.com/containerd/log"
	"github.com/sirupsen/logrus"

	"github.com/sandboxshim/sandboxshim/internal/node/bundle"
	"github.com/sandboxshim/sandboxshim/internal/protocol/refusal"
	"github.com/sandboxshim/sandboxshim/internal/protocol/wire"
	"github.com/sandboxshim/sandboxshim/internal/server/timeouts"
	"github.com/sandboxshim/sandboxshim/internal/sys/proc"
	"github.com/sandboxshim/sandboxshim/internal/sys/uptime"
	"github.com/sandboxshim/sandboxshim/task/internal/outbox"
	"github.com/sandboxshim/sandboxshim/task/internal/pod"
	"github.com/sandboxshim/sandboxshim/task/internal/replay"
	"github.com/sandboxshim/sandboxshim/task/internal/state"
)

const injectedPanic = "injected panic"

// server is one process. Its outbox and its disk worker outlast a pod that panics.
type server struct {
	dead   bool
	outbox *outbox.Outbox
	// end stops the outbox and closes its connections.
	end context.CancelFunc
}

var silent = logrus.NewEntry(&logrus.Logger{Out: io.Discard, Level: logrus.PanicLevel})

func (w *world) startServer() *server {
	ctx, end := context.WithCancel(log.WithLogger(context.Background(), silent))
	s := &server{end: end}
	s.outbox = outbox.NewWithPorts(ctx, "containerd", outbox.Ports{
		Clock: &w.threads, Receive: w.threads.receive, Restored: w.dockerdHasRestored, ViewDockerd: w.viewDockerd,
		AskDockerd: func(context.Context, *state.Task, string) bool { return false }, // The model of dockerd has no API.
		Dial: func(ctx context.Context, _ string, lost func()) (eventsapi.TTRPCEventsService, proc.Identity, error) {
			return w.dialContainerd(ctx, s, lost)
		},
	})
	return s
}

// podEvents is the outbox as one pod has it, with a step before each order.
type podEvents struct {
	*outbox.Outbox
	link *link
}

func (p podEvents) Add(e outbox.Event) {
	if p.link.step(); !p.link.closed {
		p.Outbox.Add(e)
	}
}

func (p podEvents) Expedite(namespace, id string) {
	if w := p.link.w; p.link.step() {
		w.containerd.events[id].awaitedUntil = w.now + timeouts.EventFlush
		p.Outbox.Expedite(namespace, id)
	}
}

// link is one connection between the keeper and a server, and the ports of its pod.
//
// A crash may come in the middle of a turn. The pod then runs on to the turn's
// end, but nothing that it does has any effect.
type link struct {
	w        *world
	server   *server
	pod      *pod.Pod
	up, down lane
	began    time.Duration
	welcomed bool
	closed   bool
	// doomed says that the server crashes as soon as a job is watched, or else a moment after its start.
	doomed bool

	// These count what the pod has told the server of, and not yet taken back.
	tracked, unwritten int

	goroutines, mostGoroutines int
	// byChance says that the panic which is under way is no fault of its job.
	byChance bool
}

// accept starts a server if there is none, and connects the keeper to it.
func (w *world) accept() *link {
	if w.server == nil || w.server.dead {
		w.server = w.startServer()
	}
	w.tracef("keeper: connects")
	l := &link{w: w, server: w.server, began: w.now, doomed: w.script.doomedStarts > 0}
	if l.doomed {
		w.script.doomedStarts--
		l.AfterFunc(10*time.Millisecond, l.crash)
	}
	l.pod = pod.New(pod.Ports{
		Ports: replay.Ports{
			Keeper: l, Disk: l, Crashes: l, Clock: l,
			Log: logrus.NewEntry(&logrus.Logger{Out: io.Discard, Formatter: l, Level: logrus.ErrorLevel}),
		},
		Events: podEvents{l.server.outbox, l}, Kernel: kernel{l}, LockFile: lockFile,
		Track: counter(&l.tracked), HoldUnwritten: counter(&l.unwritten),
		APIIsClosed:      func() bool { return w.script.apiClosed },
		AwaitRemovalTurn: func() func() { return func() {} },
		LabelUnrecorded:  func(*state.Task) error { return nil },
		CountRefusal:     func(refusal.Cause) {},
		WatchBundle: func(dir bundle.Dir, notify func(gone bool)) (func(), error) {
			w.current[path.Base(string(dir))].notifyBundle = notify
			return func() {}, nil
		},
	}, proc.Identity{Pid: 1}, &wire.Hello{Protocol: w.keeper.protocol, Namespace: "sim", Socket: "/keeper"})
	return l
}

// counter returns a port that counts a task until the pod takes it back.
func counter(n *int) func(*state.Task) func() {
	return func(*state.Task) func() {
		*n++
		return func() { *n-- }
	}
}

// Format reads the server's log, which is where its own panics show.
func (l *link) Format(entry *logrus.Entry) ([]byte, error) {
	if l.server.dead {
		return nil, nil
	}
	text := entry.Message
	if strings.HasPrefix(text, "recovered") && !strings.Contains(text, injectedPanic) ||
		strings.HasPrefix(text, "cannot restore") || strings.Contains(text, "left undone") {
		l.w.failf("the server logs: %s", text)
	}
	line, _, _ := strings.Cut(text, "\n")
	l.w.tracef("server: logs %s", line)
	return nil, nil
}

// step is a point at which the server may crash or panic. It reports whether the server lives.
func (l *link) step() bool { return l.stepThat(true) }

func (l *link) stepThat(mayPanic bool) bool {
	switch crashLog := &l.w.crashLog; {
	case l.closed:
	case crashLog.crashes[crashLog.watched] >= condemnedAfter: // as many crashes again would leave the job undone, as documented
	case l.w.script.crashesNow() || l.w.strikes(serverCrash):
		crashLog.byChance[crashLog.watched]++
		l.crash()
	case mayPanic && l.w.strikes(serverPanic):
		l.byChance = true
		panic(injectedPanic)
	}
	return !l.server.dead
}

// poison is a step that no server survives.
func (l *link) poison() {
	if l.closed {
		return
	}
	l.w.tracef("server: meets poison")
	if scripted := l.w.script.poisonedMethod+l.w.script.poisonedOp != ""; l.w.script.poisonPanics || !scripted && l.w.chance(0.2) {
		panic(injectedPanic)
	}
	l.crash()
}

func (l *link) crash() {
	l.w.tracef("server: dies, with %q watched", l.w.crashLog.watched)
	l.w.crashLog.blameWatched()
	l.server.dead = true
	l.server.end()
	l.Close()
}

func (l *link) Close() {
	if !l.closed {
		l.closed = true
		l.down.carry(&l.w.clock, 0, func() {
			l.pod.Stop()
			l.w.keeper.disconnect()
		})
	}
}

func (l *link) Send(frame wire.Frame) {
	if c := l.w.keeper.call(callOfStep(frame.Message)); c != nil {
		if l.w.checkBackOff(l, c); c.poisoned && l.w.chance(0.5) {
			l.poison()
		} else if c.poisoned {
			defer l.poison()
		}
	}
	if l.step(); l.closed {
		return
	}
	if l.w.tracing {
		l.w.tracef("server: sends %s", describe(frame))
	}
	if m, ok := frame.Message.(*wire.Commit); ok {
		l.w.checkCommit(l, m)
	}
	l.down.carry(&l.w.clock, l.latency()+l.w.script.holdUp(frame), func() { l.w.keeper.obey(l, frame) })
	l.step()
}

func (l *link) toServer(frame wire.Frame) {
	l.up.carry(&l.w.clock, l.latency(), func() {
		if !l.closed {
			if l.w.tracing {
				l.w.tracef("server: gets %s", describe(frame))
			}
			l.pod.Handle(frame)
		}
	})
}

// latency is below the 3.5 s after which a keeper replaces its server.
func (l *link) latency() time.Duration {
	const usual = 200 * time.Microsecond
	delay := min(l.w.delay(usual, slowLink), 3*time.Second)
	if delay > usual {
		for _, r := range l.w.current {
			r.stateUnknown, r.slowLink = true, true
		}
	}
	return delay
}

func (l *link) Now() time.Time { return l.w.Now() }

func (l *link) Uptime() uptime.Instant { return l.w.Uptime() }

func (l *link) AfterFunc(d time.Duration, f func()) func() bool {
	return l.w.after(d, func() {
		if !l.closed {
			f()
		}
	}).stop
}

// Go runs goroutines in any order.
func (l *link) Go(f func()) {
	l.goroutines++
	l.mostGoroutines = max(l.mostGoroutines, l.goroutines)
	l.AfterFunc(l.w.between(time.Microsecond, 500*time.Microsecond), func() {
		l.goroutines--
		f()
	})
}

func callOfStep(message wire.Message) uint64 {
	switch m := message.(type) {
	case *wire.Run:
		return m.Call
	case *wire.Launch:
		return m.Run.Call
	case *wire.Signal:
		return m.Call
	}
	return 0
}

func describe(frame wire.Frame) string {
	text := fmt.Sprintf("%T%+v", frame.Message, frame.Message)
	switch m := frame.Message.(type) {
	case *wire.Commit:
		text = fmt.Sprintf("Commit call=%d settled=%v answers=%d", m.Call, m.Settled, len(m.Answers))
		for _, r := range m.Records {
			text += " " + describeRecord(r)
		}
	case *wire.Record:
		text = "Record " + describeRecord(*m)
	case *wire.Call:
		text = fmt.Sprintf("Call %d %s timeout=%v abandoned=%v", m.ID, m.Method, m.Timeout, m.Abandoned)
	case *wire.Run:
		text = fmt.Sprintf("Run call=%d %v", m.Call, verbAndArgs(m))
	case *wire.Launch:
		text = fmt.Sprintf("Launch call=%d %s in %s", m.Run.Call, m.Run.Step, m.Run.Dir)
	case *wire.Result:
		text = fmt.Sprintf("Result fault=%d status=%d pid=%d %s", m.Fault, m.WaitStatus, m.Pid, m.Output)
	case *wire.Welcome:
		text = "Welcome"
	}
	if text = strings.TrimPrefix(text, "*wire."); frame.Sequence != 0 {
		text += fmt.Sprintf(" #%d", frame.Sequence)
	}
	return text
}

func describeRecord(r wire.Record) string {
	if len(r.Value) == 0 {
		return "-" + r.Key
	}
	_, rest, _ := strings.Cut(string(r.Value), `"status":"`)
	status, _, _ := strings.Cut(rest, `"`)
	return r.Key + "=" + status
}
