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

	"github.com/sandboxshim/sandboxshim/internal/wire"
	"github.com/sandboxshim/sandboxshim/task/internal/taskapi"
)

const (
	bundles = "/io.containerd.runtime.v2.task/sim/"
	criFIFO = "/io.containerd.grpc.v1.cri/containers/fifo"
	// poke is a signal that processes count and survive.
	poke = unix.SIGUSR1
)

var emptyJSON = &anypb.Any{Value: []byte("{}")}

// startClients gives the pod a few task IDs, each of which is used several times.
func (w *world) startClients() {
	for _, id := range []string{"a", "b", "c"}[:1+w.rand.IntN(3)] {
		w.startActivity(func() {
			for range 1 + w.rand.IntN(3) {
				w.lifecycle(w.newRun(id))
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
	p := &process{run: r, execID: execID, terminal: w.chance(0.2), output: w.chance(0.6), code: w.rand.Uint32N(100)}
	if w.chance(0.15) {
		p.lifetime = w.between(10*time.Microsecond, 20*time.Millisecond)
	} else if w.chance(0.6) {
		p.lifetime = w.between(20*time.Millisecond, 3*time.Second)
	}
	return p
}

func (p *process) stdout() string {
	if p.output {
		dockerFIFO := "/docker/containerd/" + p.run.id + "/fifo"
		return []string{"/fifo", "file:///log", "binary:///logger", criFIFO, dockerFIFO}[p.code%5]
	}
	return ""
}

// request makes a call, and returns its code. That is Unavailable if the client heard no answer.
func (w *world) request(p *process, method string, m proto.Message) codes.Code {
	for w.now < w.containerd.downUntil {
		w.sleep(w.containerd.downUntil - w.now)
	}
	c := &call{Call: wire.Call{Service: "containerd.task.v3.Task", Method: method, Payload: taskapi.Marshal(m)}, subject: p}
	switch {
	case method == "Wait":
	case w.strikes(shortDeadline):
		c.Timeout = w.between(100*time.Microsecond, time.Second)
	case w.chance(0.7):
		c.Timeout = w.between(2*time.Second, 2*time.Minute)
	}
	if c.Timeout > 0 {
		c.deadline = w.now + c.Timeout
	}
	c.poisoned = w.strikes(poisonedRequest)
	if w.strikes(containerdRestart) {
		w.after(w.between(10*time.Microsecond, 100*time.Millisecond), w.restartContainerd)
	}
	w.noteRequest(c, m)
	w.keeper.receive(c)
	if w.await(p.run, c.Timeout, func() bool { return c.heard || c.Abandoned }); !c.heard {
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
	create := &api.CreateTaskRequest{ID: r.id, Bundle: bundles + r.id, Stdout: init.stdout(), Terminal: init.terminal}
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
		// The reply to Delete may have been lost.
		for w.chance(0.3) {
			w.dawdle()
			w.request(init, wire.MethodProbe, &api.PidsRequest{ID: r.id})
			w.state(init)
			w.watch(init)
			w.delete(init)
		}
	}
	w.await(r, 0, func() bool { return r.pending+r.activities == 0 })
	w.checkBundle(r)
	r.bundleGone, r.mounts = true, 0
	if r.notifyBundle != nil && w.chance(0.9) {
		r.notifyBundle()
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
		w.request(init, "Pause", &api.PauseRequest{ID: r.id})
		if w.dawdle(); w.chance(0.7) {
			w.request(init, "Resume", &api.ResumeRequest{ID: r.id})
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
		w.request(init, "CloseIO", &api.CloseIORequest{ID: r.id, Stdin: true})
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

func (w *world) exec(r *run) {
	p := w.newProcess(r, fmt.Sprint("e", len(r.execs)))
	r.execs = append(r.execs, p)
	w.request(p, "Exec", &api.ExecProcessRequest{ID: r.id, ExecID: p.execID, Spec: emptyJSON, Stdout: p.stdout(), Terminal: p.terminal})
	if !p.createTold {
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
				w.request(p, "CloseIO", &api.CloseIORequest{ID: r.id, ExecID: p.execID, Stdin: true})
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
