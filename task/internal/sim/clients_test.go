package sim

import (
	"fmt"
	"time"

	api "github.com/containerd/containerd/api/runtime/task/v3"
	"github.com/containerd/containerd/api/types"
	"golang.org/x/sys/unix"
	"google.golang.org/grpc/codes"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/anypb"

	"github.com/sandboxshim/sandboxshim/internal/protocol/wire"
	"github.com/sandboxshim/sandboxshim/task/internal/taskapi"
)

const (
	bundles = "/io.containerd.runtime.v2.task/sim/"
	criFIFO = "/io.containerd.grpc.v1.cri/containers/fifo"
	logger  = "binary:///logger"
	// poke is a signal that processes count and survive.
	poke = unix.SIGUSR1
)

var emptyJSON = &anypb.Any{Value: []byte("{}")}

// startClients gives the pod a few task IDs, each of which is used several times.
func (w *world) startClients() {
	for _, id := range []string{"a", "b", "c"}[:1+w.rand.IntN(3)] {
		w.startActivity(func() {
			for range 1 + w.rand.IntN(3) {
				if w.strikes(ledgerOutage) {
					w.ledgerFailsUntil = w.now + w.between(time.Millisecond, 30*time.Second)
				}
				if r := w.newRun(id); w.chance(0.07) {
					w.recoveredLifecycle(r)
				} else {
					w.lifecycle(r)
				}
			}
		})
	}
}

func (w *world) startActivity(work func()) {
	w.busy++
	w.clients.Go("client", func(turn func()) { turn() }, func() {
		work()
		w.busy--
	})
}

// meanwhile starts work that the run's lifecycle waits for at its end.
func (w *world) meanwhile(r *run, work func()) {
	r.activities++
	w.startActivity(func() {
		work()
		r.activities--
		r.changed.Signal()
	})
}

func (w *world) wake(r *run) { w.clients.Post(r.changed.Signal) }

func (w *world) await(r *run, limit time.Duration, done func() bool) bool {
	var until time.Time
	if limit > 0 {
		until = w.Now().Add(limit)
	}
	return w.clients.Await(until, done, &r.changed)
}

func (w *world) sleep(d time.Duration) { w.clients.Await(w.Now().Add(d), func() bool { return false }) }

// dawdle mostly takes about as long as a request, so that requests overlap.
func (w *world) dawdle() {
	if w.chance(0.1) {
		w.sleep(w.between(100*time.Millisecond, 10*time.Second))
	} else {
		w.sleep(w.between(50*time.Microsecond, 50*time.Millisecond))
	}
}

func (w *world) newRun(id string) *run {
	r := &run{
		id: id, runID: fmt.Sprint(id, len(w.runs)), native: w.chance(0.7), sharesPids: w.chance(0.3), poisonedExit: w.strikes(poisonedExit),
		files: map[string]bool{}, asked: map[string]int{}, succeeded: map[string]int{}, ran: map[string]int{}, told: map[string]int{},
	}
	if w.current[id] == nil {
		w.containerd.events[id] = new(eventLog)
	}
	r.init = w.newProcess(r, "")
	w.runs, w.current[id] = append(w.runs, r), r
	w.tally.lifecycles++
	w.tracef("client: run %s, native %v, shared pids %v", r.runID, r.native, r.sharesPids)
	return r
}

func (w *world) newProcess(r *run, execID string) *process {
	p := &process{run: r, execID: execID, terminal: w.chance(0.2), code: w.rand.Uint32N(100)}
	if w.chance(0.6) {
		p.stdout = []string{"/fifo", "file:///log", logger, criFIFO, r.dockerFIFO()}[w.rand.IntN(5)]
		if w.strikes(outputBacklog) {
			p.backlog = w.between(10*time.Millisecond, time.Minute)
		}
	}
	if w.chance(0.15) {
		p.lifetime = w.between(10*time.Microsecond, 20*time.Millisecond)
	} else if w.chance(0.6) {
		p.lifetime = w.between(20*time.Millisecond, 3*time.Second)
	}
	return p
}

func (r *run) dockerFIFO() string { return "/docker/containerd/" + r.id + "/fifo" }

func (r *run) readByDocker() bool { return r.init.stdout == r.dockerFIFO() }

func (r *run) drainsFirst() bool { return r.init.stdout == criFIFO || r.readByDocker() }

// request makes a call, and returns its code. That is Unavailable if the client heard no answer.
func (w *world) request(p *process, method string, m proto.Message) codes.Code {
	var timeout time.Duration
	switch {
	case method == "Wait":
	case w.strikes(shortDeadline):
		timeout = w.between(100*time.Microsecond, time.Second)
	case w.chance(0.7):
		timeout = w.between(2*time.Second, 2*time.Minute)
	}
	return w.requestWithin(timeout, p, method, m)
}

// requestWithin is request with a given timeout, or zero for none.
func (w *world) requestWithin(timeout time.Duration, p *process, method string, m proto.Message) codes.Code {
	return w.awaitAnswer(w.send(timeout, p, method, m))
}

// send makes a call, and does not wait for its answer.
func (w *world) send(timeout time.Duration, p *process, method string, m proto.Message) *call {
	for w.now < w.containerd.downUntil {
		w.sleep(w.containerd.downUntil - w.now)
	}
	c := &call{Call: wire.Call{Service: "containerd.task.v3.Task", Method: method, Payload: taskapi.Marshal(m), Timeout: timeout}, subject: p}
	if timeout > 0 {
		c.deadline = w.now + timeout
	}
	c.poisoned = w.strikes(poisonedRequest) || method == w.script.poisonedMethod
	if w.strikes(containerdRestart) {
		w.after(w.between(10*time.Microsecond, 100*time.Millisecond), w.restartContainerd)
	}
	w.noteRequest(c, m)
	w.keeper.receive(c)
	return c
}

func (w *world) awaitAnswer(c *call) codes.Code {
	if w.await(c.subject.run, c.Timeout, func() bool { return c.heard || c.Abandoned }); !c.heard {
		return codes.Unavailable
	}
	return c.code
}

func (w *world) start(p *process) codes.Code {
	return w.request(p, "Start", &api.StartRequest{ID: p.run.id, ExecID: p.execID})
}

func (w *world) state(p *process) codes.Code {
	return w.request(p, "State", &api.StateRequest{ID: p.run.id, ExecID: p.execID})
}

func (w *world) kill(p *process, signal unix.Signal, all bool) codes.Code {
	return w.request(p, "Kill", &api.KillRequest{ID: p.run.id, ExecID: p.execID, Signal: uint32(signal), All: all})
}

func (w *world) closeInput(p *process) codes.Code {
	return w.request(p, "CloseIO", &api.CloseIORequest{ID: p.run.id, ExecID: p.execID, Stdin: true})
}

func (w *world) pause(r *run) codes.Code {
	return w.request(r.init, "Pause", &api.PauseRequest{ID: r.id})
}

func (w *world) resume(r *run) codes.Code {
	return w.request(r.init, "Resume", &api.ResumeRequest{ID: r.id})
}

// delete reports whether the process is gone.
func (w *world) delete(p *process) bool {
	code := w.request(p, "Delete", &api.DeleteRequest{ID: p.run.id, ExecID: p.execID})
	return code == codes.OK || code == codes.NotFound
}

// watch keeps a Wait in flight until one is answered, which it then reports.
func (w *world) watch(p *process) (answered func() bool) {
	done := false
	w.meanwhile(p.run, func() {
		for w.request(p, "Wait", &api.WaitRequest{ID: p.run.id, ExecID: p.execID}) == codes.Unavailable {
			w.request(p.run.init, wire.MethodProbe, &api.PidsRequest{ID: p.run.id})
		}
		done = true
	})
	return func() bool { return done }
}

func (w *world) lifecycle(r *run) {
	init := r.init
	create := &api.CreateTaskRequest{ID: r.id, Bundle: bundles + r.id, Stdout: init.stdout, Terminal: init.terminal}
	if w.chance(0.8) {
		create.Rootfs = []*types.Mount{{Type: "overlay"}}
	}
	if w.request(init, "Create", create) != codes.OK {
		w.await(r, 0, func() bool { return r.pending == 0 })
	}
	if init.createTold {
		exited := w.watch(init)
		if w.chance(0.1) {
			w.meanwhile(r, func() { w.meddle(r) })
		}
		if w.chance(0.9) && w.start(init) != codes.OK && w.chance(0.5) {
			w.start(init)
		}
		for range w.rand.IntN(5) {
			w.meanwhile(r, func() { w.meddle(r) })
		}
		r.ending = true
		w.end(init, exited)
		w.askAgain(init)
	}
	w.removeBundle(r)
}

// askAgain is for a task that has been deleted, since the reply to that may have been lost.
func (w *world) askAgain(init *process) {
	for w.chance(0.3) {
		w.dawdle()
		w.request(init, wire.MethodProbe, &api.PidsRequest{ID: init.run.id})
		w.state(init)
		w.watch(init)
		w.delete(init)
	}
}

func (w *world) removeBundle(r *run) {
	w.await(r, 0, func() bool { return r.pending+r.activities == 0 })
	w.checkBundle(r)
	r.bundleGone, r.mounts = true, 0
	if r.notifyBundle != nil && w.chance(0.9) {
		r.notifyBundle(w.chance(0.5))
	}
}

// end waits a while for an exit, or brings it about, and then deletes the process.
func (w *world) end(p *process, exited func() bool) {
	r := p.run
	w.await(r, w.between(10*time.Millisecond, 5*time.Second), exited)
	for pause := time.Millisecond; ; pause = min(4*pause, 5*time.Second) {
		if !exited() && (p.startTold || w.chance(0.5)) {
			code := w.kill(p, unix.SIGKILL, w.chance(0.3))
			// A SIGKILL that was accepted must end the Wait, with no further help.
			if code == codes.OK && p.isInit() && w.chance(0.7) {
				for !w.await(r, time.Minute, exited) {
					w.thawIfKillIsLeftOut(r)
				}
			}
		}
		if w.delete(p) {
			return
		}
		w.thawIfKillIsLeftOut(r)
		w.sleep(pause)
	}
}

// thawIfKillIsLeftOut does an operator's work, if crashes have been blamed on the job that would.
func (w *world) thawIfKillIsLeftOut(r *run) {
	if w.crashLog.condemned("kill of run " + r.runID) {
		w.thaw(r)
	}
}

// meddle does one more thing to a task, at any point of its life.
func (w *world) meddle(r *run) {
	w.dawdle()
	if r.init.lives() && w.strikes(frozenCgroup) {
		r.frozen, r.stateUnknown = true, true
	}
	switch init := r.init; w.rand.IntN(20) {
	case 0, 1, 2:
		w.pause(r)
		if w.dawdle(); w.chance(0.7) {
			w.resume(r)
		}
	case 3, 4:
		w.kill(init, poke, false)
	case 5:
		w.kill(init, []unix.Signal{unix.SIGTERM, unix.SIGKILL}[w.rand.IntN(2)], w.chance(0.3))
	case 6:
		w.delete(init)
	case 7:
		w.oomKill(r, append(r.processes(), nil)[w.rand.IntN(len(r.execs)+2)])
	case 8:
		w.start(init)
	case 9:
		w.request(init, "Update", &api.UpdateTaskRequest{ID: r.id, Resources: emptyJSON})
	case 10:
		w.request(init, "Pids", &api.PidsRequest{ID: r.id})
		w.request(init, "Stats", &api.StatsRequest{ID: r.id})
	case 11:
		w.closeInput(init)
		w.watch(init)
	case 12:
		for range 4 {
			w.state(init)
			w.dawdle()
		}
	default:
		w.exec(r)
	}
}

func (w *world) newExec(r *run) *process {
	p := w.newProcess(r, fmt.Sprint("e", len(r.execs)))
	r.execs = append(r.execs, p)
	return p
}

func (w *world) addExec(p *process) {
	spec := emptyJSON
	if p.run.largeExecSpecs {
		spec = &anypb.Any{Value: fmt.Appendf(nil, `{"cwd": "/%0100000d"}`, 0)}
	}
	w.request(p, "Exec", &api.ExecProcessRequest{ID: p.run.id, ExecID: p.execID, Spec: spec, Stdout: p.stdout, Terminal: p.terminal})
}

func (w *world) exec(r *run) {
	p := w.newExec(r)
	if w.addExec(p); !p.createTold {
		return // if it is added after all, it goes with its task
	}
	exited := w.watch(p)
	if w.chance(0.3) {
		w.meanwhile(r, func() {
			switch w.dawdle(); w.rand.IntN(5) {
			case 0:
				w.kill(p, poke, false)
			case 1:
				w.delete(p)
			case 2:
				w.closeInput(p)
			case 3:
				w.request(p, "ResizePty", &api.ResizePtyRequest{ID: r.id, ExecID: p.execID})
			default:
				w.state(p)
			}
		})
	}
	if w.chance(0.9) {
		w.start(p)
	}
	if w.chance(0.7) {
		w.end(p, exited)
	}
}
