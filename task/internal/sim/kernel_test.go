package sim

import (
	"errors"
	"slices"
	"time"

	"golang.org/x/sys/unix"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/emptypb"

	"github.com/sandboxshim/sandboxshim/ledger"
	"github.com/sandboxshim/sandboxshim/runtime"
	"github.com/sandboxshim/sandboxshim/task/internal/loop"
	"github.com/sandboxshim/sandboxshim/task/internal/state"
)

// run is the truth about one life of a task.
type run struct {
	id, runID          string
	native, sharesPids bool
	sharesCgroup       bool
	largeExecSpecs     bool
	checkpoint         string // what it is restored from
	poisonedExit       bool
	recovered          bool // it ended under another keeper
	init               *process
	execs              []*process

	frozen    bool
	thaws     int
	oomKills  uint64
	notifyOOM func()

	mounts       int
	files        map[string]bool // in the bundle
	bundleGone   bool
	notifyBundle func(gone bool)
	record       *ledger.Record
	held         bool

	// asked counts requests by method, succeeded their successes, and ran the runtime's commands by verb.
	asked, succeeded, ran map[string]int
	told                  map[string]int // events, by topic
	excuses

	pending    int // calls that no server has answered
	activities int
	ending     bool // its client has only to kill and delete it
	changed    loop.Cond
}

// process is the truth about an init or an exec.
type process struct {
	run      *run
	execID   string
	terminal bool
	stdout   string
	code     uint32        // what it exits with if left alone
	lifetime time.Duration // after which it does; zero for never
	backlog  time.Duration // how long its reader needs after the exit

	pid          uint32 // zero until it is made
	started      bool
	doomed, dead bool
	oomKilled    bool
	stuck        bool // in the kernel, where no signal ends it
	status       unix.WaitStatus
	diedAt       time.Time
	pokes        int // the harmless signals that it has got

	hearsay
}

func (p *process) String() string { return p.run.runID + "/" + p.execID }
func (p *process) isInit() bool   { return p == p.run.init }
func (p *process) lives() bool    { return p.pid != 0 && !p.dead }

func (p *process) exitCode() uint32 {
	if p.status.Signaled() {
		return 128 + uint32(p.status.Signal())
	}
	return uint32(p.status.ExitStatus())
}

// unread returns how long the reader of a process that has exited still needs.
func (w *world) unread(p *process) time.Duration {
	if !p.started || !p.dead {
		return 0
	}
	return max(p.diedAt.Add(p.backlog).Sub(w.Now()), 0)
}

func (r *run) processes() []*process { return append(slices.Clone(r.execs), r.init) }

func (r *run) process(execID string) *process {
	if i := slices.IndexFunc(r.execs, func(p *process) bool { return p.execID == execID }); i >= 0 {
		return r.execs[i]
	}
	return r.init
}

func (w *world) runOf(t *state.Task) *run {
	return w.runs[slices.IndexFunc(w.runs, func(r *run) bool { return r.runID == t.RunID })]
}

func (w *world) spawn(p *process) {
	if p.pid != 0 {
		w.failf("%v was made twice", p)
	}
	w.lastPid++
	p.pid = w.lastPid
}

func (w *world) startProgram(p *process) {
	if p.started = true; p.lifetime > 0 {
		w.after(p.lifetime, func() { w.doom(p, unix.WaitStatus(p.code<<8)) })
	}
}

// signal delivers a signal that the shim has sent, by whatever way.
func (w *world) signal(p *process, signal unix.Signal) {
	switch {
	case !p.lives():
	case signal == poke:
		w.checkPoke(p)
	case !p.doomed:
		w.checkKill(p)
		w.doom(p, unix.WaitStatus(signal))
	}
}

// doom ends a process in a moment, or when its cgroup is thawed.
func (w *world) doom(p *process, status unix.WaitStatus) {
	if p.lives() && !p.doomed {
		p.doomed, p.status = true, status
		w.dieSoon(p)
	}
}

func (w *world) dieSoon(p *process) {
	w.after(w.between(10*time.Microsecond, 2*time.Millisecond), func() {
		if !p.run.frozen && !p.stuck {
			w.die(p)
		}
	})
}

func (w *world) die(p *process) {
	if !p.lives() {
		return
	}
	if p.isInit() && !p.run.sharesPids {
		for _, exec := range p.run.execs {
			w.doom(exec, unix.WaitStatus(unix.SIGKILL))
			w.die(exec)
		}
	}
	p.dead, p.diedAt = true, w.Now()
	w.tracef("kernel: %v (pid %d) ends with %d", p, p.pid, p.exitCode())
	w.keeper.observe(p)
}

func (w *world) thaw(r *run) {
	r.frozen = false
	r.thaws++
	for _, p := range r.processes() {
		if p.doomed && !p.dead {
			w.dieSoon(p)
		}
	}
}

// oomKill kills a process for want of memory, or with nil a child that the shim does not know.
func (w *world) oomKill(r *run, victim *process) {
	if !r.init.started || r.init.doomed || r.frozen {
		return
	}
	w.tracef("kernel: an OOM kill in %s", r.runID)
	if r.oomKills++; r.notifyOOM != nil {
		r.notifyOOM()
	}
	if victim != nil && victim.lives() && !victim.doomed {
		victim.oomKilled = true
		w.doom(victim, unix.WaitStatus(unix.SIGKILL))
	}
}

// kernel is pod.Kernel. A server that has crashed changes nothing through it.
type kernel struct{ *link }

func (k kernel) Admit() error             { k.step(); return nil }
func (k kernel) ExpectCreate(*state.Task) { k.step() }
func (k kernel) ExpectExec()              { k.step() }

// slowStep is a call that a container can make slow, so no other pod may have to wait for it.
func (k kernel) slowStep() bool {
	if job := k.w.crashLog.watched; job != "" && !k.closed {
		k.w.failf("%q asks the kernel while it holds the crash log", job)
	}
	// Which job asks cannot be seen from here, and a condemned one must not be struck again.
	return k.stepThat(len(k.w.crashLog.crashes) == 0)
}

func (k kernel) Identify(t *state.Task) {
	k.slowStep()
	r := k.w.runOf(t)
	t.OwnCgroup, t.OOM = r.init.lives() && !r.sharesCgroup, state.OOM{Before: r.oomKills, Reported: r.oomKills}
}

func (k kernel) Pids(t *state.Task) (pids []uint32, _ error) {
	k.slowStep()
	for _, p := range k.w.runOf(t).processes() {
		if p.lives() {
			pids = append(pids, p.pid)
		}
	}
	return pids, nil
}

func (k kernel) Stats(*state.Task) (proto.Message, error) {
	k.slowStep()
	return new(emptypb.Empty), nil
}

func (k kernel) WatchMemory(t *state.Task, notify func()) (stop func(), err error) {
	r := k.w.runOf(t)
	if !k.step() || r.init.dead {
		return nil, errors.New("the cgroup is gone")
	}
	r.notifyOOM = notify
	return func() { r.notifyOOM = nil }, nil
}

func (k kernel) OOMKills(t *state.Task) (kills uint64, initLives bool) {
	k.slowStep()
	r := k.w.runOf(t)
	if !t.OwnCgroup {
		k.w.failf("the OOM kills of %s are read from a cgroup that is not its own", r.runID)
	}
	return r.oomKills, r.oomKills > t.OOM.Before && !r.init.doomed
}

func (k kernel) Account(t *state.Task, e *state.Ending, _ []string) {
	r := k.w.runOf(t)
	if r.poisonedExit && !k.closed && k.w.chance(0.2) {
		panic(injectedPanic)
	}
	if k.slowStep(); t.OwnCgroup {
		t.Account(e, runtime.Usage{OOMKills: r.oomKills}, nil)
	}
}

func (k kernel) SignalOthers(t *state.Task, signal unix.Signal) {
	if k.slowStep() && t.OwnCgroup {
		for _, p := range k.w.runOf(t).execs {
			k.w.signal(p, signal)
		}
	}
}

func (k kernel) Thaw(t *state.Task) {
	if r := k.w.runOf(t); k.slowStep() && t.OwnCgroup {
		if r.frozen && !r.init.doomed {
			k.w.failf("%s is thawed before it has been killed", r.runID)
		}
		k.w.thaw(r)
	}
}

func (k kernel) KillHalfMade(t *state.Task, known []uint32) {
	// The pid of an exec that is gone may be the half-made init's by now. The list was made a moment ago.
	for _, r := range k.w.runs {
		for _, p := range r.execs {
			if p.pid != 0 && p.deletedAt != 0 && k.w.now > p.deletedAt+time.Millisecond && slices.Contains(known, p.pid) {
				k.w.failf("the pid of %v is spared after its deletion", p)
			}
		}
	}
	if r := k.w.runOf(t); k.slowStep() && !slices.Contains(known, r.init.pid) {
		k.w.signal(r.init, unix.SIGKILL)
		k.w.thaw(r)
	}
}

func (k kernel) RemoveCgroup(*state.Task) { k.slowStep() }
