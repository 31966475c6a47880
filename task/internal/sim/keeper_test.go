package sim

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/containerd/containerd/api/types"
	"golang.org/x/sys/unix"
	"google.golang.org/grpc/codes"

	"github.com/sandboxshim/sandboxshim/internal/protocol/wire"
)

// writesSpecs is the first version of the protocol whose keepers write an exec's spec.
const writesSpecs = 5

// endsRunsWithServer is the first version of the protocol whose keepers kill a command when its server has gone.
const endsRunsWithServer = 5

// removesTemporaryFiles is the first version of the protocol whose keepers clean up after a launch.
const removesTemporaryFiles = 4

// keeper follows shim/keeper, as package wire describes it.
type keeper struct {
	w         *world
	protocol  uint32
	link      *link // nil between servers
	records   map[string][]byte
	answers   map[question]wire.Answer
	calls     []*call // those not answered, oldest first
	lastCall  uint64
	processes map[string]*child

	endingWithLink []*command

	spooled       int64
	socketRemoved bool
}

type question struct{ method, payload string }

// child is a process that the keeper has adopted.
type child struct {
	*process
	inputClosed   bool
	width, height uint32
}

// call is a client's request.
type call struct {
	wire.Call
	askedAfterCreate bool
	subject          *process
	deadline         time.Duration // since the epoch; zero for none
	sent             bool          // to any server
	steps            []*step
	poisoned         bool
	signal           unix.Signal // of a Kill
	all              bool        // of a Kill
	// mustFind says that the process existed, and that nobody had asked for its deletion.
	mustFind bool
	// incidental says that the task's own client goes on to delete it without waiting for this call.
	incidental bool

	answered bool // a server has sent the answer
	heard    bool // the client has it
	code     codes.Code
	message  string // of a refusal
	reply    []byte
}

// job is the server's name for the call's work.
func (c *call) job() string { return fmt.Sprintf("request %d (%s)", c.ID, c.Method) }

func (c *call) String() string { return fmt.Sprintf("%s %v (call %d)", c.Method, c.subject, c.ID) }

// tookEffect reports whether the call's first step has succeeded.
func (c *call) tookEffect() bool {
	return len(c.steps) > 0 && c.steps[0].result != nil && c.steps[0].result.Fault == wire.FaultNone && c.steps[0].result.WaitStatus == 0
}

// step is an order that happens once for its call.
type step struct {
	name    string
	command *command
	result  *wire.Result
	replies []func(wire.Result)
}

func newKeeper(w *world) keeper {
	return keeper{w: w, protocol: wire.Version, records: map[string][]byte{}, answers: map[question]wire.Answer{}, processes: map[string]*child{}}
}

func (k *keeper) call(id uint64) *call {
	if i := slices.IndexFunc(k.calls, func(c *call) bool { return c.ID == id }); i >= 0 {
		return k.calls[i]
	}
	return nil
}

// connect tells the next server everything.
func (k *keeper) connect() {
	k.link = k.w.accept()
	for _, key := range slices.Sorted(maps.Keys(k.records)) {
		k.report(&wire.Record{Key: key, Value: k.records[key]})
	}
	names := slices.Sorted(maps.Keys(k.processes))
	k.w.rand.Shuffle(len(names), func(i, j int) { names[i], names[j] = names[j], names[i] })
	for _, name := range names {
		if p := k.processes[name]; p.dead && !p.settled {
			k.reportExit(p)
		}
	}
	for _, c := range k.calls {
		k.sendCall(c)
	}
	k.report(&wire.Synced{})
}

// disconnect follows the last frame that a server has sent.
func (k *keeper) disconnect() {
	for _, c := range k.calls {
		if k.link.welcomed {
			c.Crashes++
		}
	}
	for _, c := range k.endingWithLink {
		c.kill()
	}
	k.link, k.endingWithLink = nil, nil
	k.w.after(cmp.Or(k.w.script.serverAway, k.w.between(time.Millisecond, time.Second)), k.connect)
}

func (k *keeper) report(m wire.Message) {
	if k.link != nil {
		k.link.toServer(wire.Frame{Message: m})
	}
}

func (k *keeper) reportExit(p *child) {
	k.report(&wire.Exited{Process: p.name, Pid: p.pid, WaitStatus: uint32(p.status), UnixNano: p.diedAt.UnixNano()})
}

func (k *keeper) observe(p *process) {
	for _, adopted := range k.processes {
		if adopted.process == p {
			k.reportExit(adopted)
		}
	}
}

// knowsOfExit is for an exit that a server has told of. One that was withheld may be in a commit that is on its way.
func (k *keeper) knowsOfExit(p *process) bool {
	return p.dead && k.processes[p.name] != nil && (p.backlog == 0 || k.link == nil || k.link.down.last < k.w.now)
}

// receive takes a client's request.
func (k *keeper) receive(c *call) {
	if a, ok := k.answers[question{c.Method, string(c.Payload)}]; ok && (k.processes[a.While] == nil || !k.processes[a.While].dead) {
		k.w.checkAnswer(c, a.Response, true)
		c.heard = true
		return
	}
	k.lastCall++
	c.ID, k.calls = k.lastCall, append(k.calls, c)
	k.w.tracef("client: %v, timeout %v, poisoned %v", c, c.Timeout, c.poisoned)
	c.subject.run.pending++
	k.sendCall(c)
}

func (k *keeper) sendCall(c *call) {
	if k.link != nil {
		m := c.Call
		if c.sent = true; c.deadline != 0 {
			m.Timeout = max(c.deadline-k.w.now, 1)
		}
		k.report(&m)
	}
}

// dropClient closes containerd's connection.
func (k *keeper) dropClient() {
	for _, c := range slices.Clone(k.calls) {
		if !c.Abandoned {
			if c.Abandoned = true; c.sent {
				k.report(&wire.Abandon{Call: c.ID})
			} else {
				k.finish(c)
			}
			k.w.wake(c.subject.run)
		}
	}
}

func (k *keeper) finish(c *call) {
	k.w.checkSteps(c)
	k.w.checkInput(c)
	k.calls = slices.DeleteFunc(k.calls, func(other *call) bool { return other == c })
	c.subject.run.pending--
	// A client without a deadline would wait for ever, which only a closed connection can end.
	c.heard = !c.Abandoned && (c.deadline == 0 || !k.w.strikes(lostReply))
	k.w.wake(c.subject.run)
}

// obey carries out a server's order.
func (k *keeper) obey(l *link, frame wire.Frame) {
	w := k.w
	reply := func(r wire.Result) {
		if frame.Sequence != 0 {
			l.toServer(wire.Frame{Sequence: frame.Sequence, Message: &r})
		}
	}
	switch m := frame.Message.(type) {
	case *wire.Run:
		k.once(m.Call, m.Step, reply, func(done func(wire.Result)) *command { return w.startCommand(m, done) })
		return
	case *wire.Launch:
		k.once(m.Run.Call, m.Run.Step, reply, func(done func(wire.Result)) *command { return k.launch(m, done) })
		return
	case *wire.Signal:
		k.once(m.Call, m.Step, reply, func(done func(wire.Result)) *command {
			if p := k.processes[m.Process]; p != nil && p.lives() {
				w.signal(p.process, unix.Signal(m.Signal))
				done(wire.Result{})
			} else {
				done(wire.Result{Fault: wire.FaultGone})
			}
			return nil
		})
		return
	case *wire.Release:
		if p := k.processes[m.Process]; p != nil {
			w.checkRelease(p.process)
			w.signal(p.process, unix.SIGKILL)
			w.after(w.delay(time.Millisecond, slowReader), func() {
				delete(k.processes, p.name)
				reply(wire.Result{})
			})
			return
		}
	case *wire.Flush:
		if p := k.processes[m.Process]; p != nil {
			w.after(min(w.delay(time.Millisecond, slowReader), m.Limit), func() {
				p.flushed = true
				reply(wire.Result{})
			})
			return
		}
	case *wire.CountUnread:
		if p := k.processes[m.Process]; p != nil && w.unread(p.process) > 0 {
			reply(wire.Result{Unread: 1 << 20})
			return
		}
	case *wire.AwaitOutput:
		if p := k.processes[m.Process]; p != nil {
			w.after(w.unread(p.process), func() { reply(wire.Result{}) })
			return
		}
	case *wire.CloseStdin:
		if p := k.processes[m.Process]; p != nil {
			w.checkCloseStdin(p.process)
			p.inputClosed = true
		}
	case *wire.Resize:
		if w.script.resizeFails {
			reply(wire.Result{Fault: wire.FaultOther, Message: errInjected.Error()})
			return
		} else if p := k.processes[m.Process]; p != nil {
			p.width, p.height = m.Width, m.Height
		}
	case *wire.Measure:
		reply(wire.Result{Spooled: k.spooled})
		return
	case *wire.Relisten:
		k.socketRemoved = false
	case *wire.Seal:
		if p := k.processes[m.Process]; p != nil {
			w.checkSeal(p.process, m.CutAfter > 0)
		}
	case *wire.Interrupt:
		if c := k.call(m.Call); c != nil {
			for _, s := range c.steps {
				if s.result == nil {
					w.checkInterrupt(c, s)
					s.command.kill()
				}
			}
		}
	case *wire.Welcome:
		l.welcomed = true
	case *wire.Commit:
		k.commit(m)
	}
	reply(wire.Result{})
}

func (k *keeper) commit(m *wire.Commit) {
	for _, r := range m.Records {
		if k.records[r.Key] = r.Value; len(r.Value) == 0 {
			delete(k.records, r.Key)
		} else if strings.HasPrefix(r.Key, "event/") {
			k.w.findEvent(decode[types.Envelope](k.w, r.Value)).applied = true
		}
	}
	for _, a := range m.Answers {
		q := question{a.Method, string(a.Payload)}
		if k.answers[q] = a; len(a.Response) == 0 {
			delete(k.answers, q)
		}
	}
	for _, name := range m.Settled {
		if p := k.processes[name]; p != nil {
			p.settled = true
		}
	}
	if c := k.call(m.Call); c != nil {
		k.finish(c)
	}
}

// once begins a step unless its call has had it before, and replies with the result either way.
func (k *keeper) once(id uint64, name string, reply func(wire.Result), begin func(done func(wire.Result)) *command) {
	s := &step{name: name, replies: []func(wire.Result){reply}}
	if c := k.call(id); c != nil {
		for _, earlier := range c.steps {
			if earlier.name != name {
				continue
			}
			if earlier.replies = append(earlier.replies, reply); earlier.result != nil {
				reply(*earlier.result)
			}
			return
		}
		c.steps = append(c.steps, s)
	}
	s.command = begin(func(result wire.Result) {
		s.result = &result
		for _, reply := range s.replies {
			reply(result)
		}
	})
}

func (k *keeper) launch(m *wire.Launch, done func(wire.Result)) *command {
	c := k.call(m.Run.Call)
	if c == nil {
		k.w.failf("process %s is launched for no call", m.Process)
		return nil
	}
	p := c.subject
	if m.SpecFile != "" {
		if k.protocol < writesSpecs {
			k.w.failf("a keeper of version %d is to write a spec", k.protocol)
		} else if m.Run.Path != k.w.runtimePath {
			done(wire.Result{Fault: wire.FaultMissing, Message: "no such file or directory"})
			return nil
		}
		p.run.files[m.SpecFile] = true
	}
	k.w.checkSpool(p, m.Stdio)
	p.name, p.keeperStdout = m.Process, m.Stdio.Stdout
	return k.w.startCommand(&m.Run, func(result wire.Result) {
		if k.protocol >= removesTemporaryFiles {
			p.run.removeFiles(m.Temporary)
		}
		switch {
		case result.WaitStatus == 0 && k.call(c.ID) != nil:
			result.Pid, k.processes[m.Process] = p.pid, &child{process: p}
			if p.dead {
				k.observe(p)
			}
		case !p.isInit() || k.w.chance(0.5): // an init may have left the process group, and written no pid yet
			k.w.signal(p, unix.SIGKILL)
		}
		done(result)
	})
}
