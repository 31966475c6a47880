package differential

import (
	"fmt"
	"strings"
	"syscall"
)

type phase string

const (
	absent  phase = "absent"
	created phase = "created"
	running phase = "running"
	stopped phase = "stopped"
	failed  phase = "failed" // an exec that the runtime did not start
)

// A process is the model's view of init or an exec.
type process struct {
	launch
	name  string
	phase phase
	// ran says that the program got as far as its output.
	ran         bool
	stdinClosed bool
	// doomed says that it exits as soon as it is not frozen.
	doomed bool
	// lastLine is the latest line that it has been given to write.
	lastLine string
	// awaited says that a Wait is in flight.
	awaited bool
}

// exists reports whether the kernel has the process. Init exists from its Create on.
func (p *process) exists() bool {
	return p.phase == running || p.phase == created && p.name == initName
}

func (p *process) ended() bool { return p.phase == stopped || p.phase == failed }

// finishes reports whether the program exits by itself once it runs.
func (p *process) finishes() bool { return p.program == job || p.program == filter && p.stdinClosed }

// A model follows a task closely enough to know what to wait for after a step.
type model struct {
	kind kind
	// cgroupV2 has a freezer that lets SIGKILL through.
	cgroupV2  bool
	processes map[string]*process
	paused    bool
	// events counts those that the latest step must have led to.
	events int
	// exitedInStart says that init may have exited before its Start returned.
	exitedInStart bool
	// forgotten says that the runtime has removed the container, in a Delete that failed all the same.
	forgotten bool
	// over says that the two sides can no longer be compared.
	over bool
}

func newModel(k kind, cgroupV2 bool) *model {
	m := &model{kind: k, cgroupV2: cgroupV2, processes: map[string]*process{}}
	m.forgetTask()
	return m
}

func (m *model) forgetTask() {
	m.exitedInStart, m.forgotten = false, false
	for _, name := range processNames {
		m.processes[name] = &process{name: name, phase: absent}
	}
}

func (m *model) init() *process { return m.processes[initName] }

func (m *model) count(matches func(*process) bool) (n int) {
	for _, p := range m.processes {
		if matches(p) {
			n++
		}
	}
	return n
}

// population is the number of processes in the container.
func (m *model) population() int {
	n := m.count((*process).exists)
	if m.kind.child && m.init().phase == running {
		n++
	}
	return n
}

// suits reports whether a step is one that a careful client would take now. It only steers the generator.
func (m *model) suits(s step) bool {
	p, init := m.processes[s.process], m.init()
	switch s.action {
	case create:
		return init.phase == absent
	case addExec:
		return p.phase == absent && init.exists() && !m.paused
	case start:
		return p.phase == created && init.exists() && !m.paused
	case remove:
		return p.phase != absent && p.phase != running
	case pause:
		return p.phase == running && !m.paused
	case resume:
		return m.paused
	case kill, update, listPids:
		return p.exists()
	case resize:
		return p.exists() && p.stdio == terminal
	case checkpoint:
		return false
	}
	return p.phase != absent
}

// advances reports whether a step leads to more running processes, or lets a signal that is pending act.
func (m *model) advances(s step) bool {
	if m.paused {
		return s.action == kill && s.signal == syscall.SIGTERM && m.suits(s) || s.action == resume && m.hasDoomed()
	}
	return (s.action == create || s.action == start || s.action == addExec) && m.suits(s)
}

func (m *model) hasDoomed() bool { return m.count(func(p *process) bool { return p.doomed }) > 0 }

// allows reports whether a step has one outcome under the runc shim, and leaves it alive.
func (m *model) allows(s step) bool {
	p, init := m.processes[s.process], m.init()
	// Two things that a thaw sets off would race.
	somethingPending := m.hasDoomed()
	switch s.action {
	case start:
		if p == init {
			// If init exits during its Start, the runc shim neither kills its execs nor waits for them.
			return p.phase != created || !m.endsInStart() || m.count((*process).exists) == 1
		}
		// A second Start of these crashes the runc shim, at once or at a later exit.
		return p.phase != running && p.phase != failed && !m.exitedInStart
	case kill:
		if p == init && s.signal == syscall.SIGKILL {
			// On a hybrid host, runc does not thaw a container in a shared pid namespace to kill it.
			staysFrozen := m.paused && m.kind.pids != ownPids && !m.cgroupV2
			return !staysFrozen && (!somethingPending || init.doomed)
		}
		return !somethingPending
	case closeIO:
		// Only this shim remembers it for an exec that has yet to start.
		return !somethingPending && (p == init || p.phase != created)
	case remove:
		// The runc shim would wait 10 s for the output of an init that it has not killed yet.
		return p != init || p.phase != created || p.stdio == null && m.kind.hooks != badPoststop
	case wait:
		return !p.awaited
	case checkpoint:
		// A real one needs CRIU.
		return p.phase != running
	case feed:
		// A terminal echoes by itself.
		return p.phase == running && !m.paused && !p.stdinClosed && (p.program == filter || p.stdio == terminal)
	case quit:
		return p.phase == running && !m.paused
	}
	return true
}

func (m *model) endsInStart() bool { return m.init().finishes() || m.kind.hooks == badPoststart }

// closingStep returns the next step towards removing the task, or false if it is gone.
func (m *model) closingStep() (step, bool) {
	s := step{action: kill, process: initName, signal: syscall.SIGKILL}
	switch {
	case m.init().phase == absent:
		return step{}, false
	case m.init().phase == stopped:
		s = step{action: remove, process: initName}
	case !m.allows(s):
		s = step{action: resume, process: initName}
	}
	return s, true
}

// apply takes in a step and the runc shim's reply to it.
func (m *model) apply(s step, r reply) {
	m.events = 0
	if r.err == nil {
		m.succeed(s)
	} else {
		m.fail(s, r)
	}
	if m.paused {
		return
	}
	initEnds := m.init().doomed
	for _, p := range m.processes {
		if p.exists() && (p.doomed || initEnds) {
			m.end(p)
		}
	}
}

func (m *model) end(p *process) {
	p.phase, p.doomed = stopped, false
	m.events++
}

func (m *model) succeed(s step) {
	p := m.processes[s.process]
	switch s.action {
	case create, addExec:
		*p = process{name: p.name, launch: s.launch, phase: created}
		m.events++
	case start:
		p.phase, p.ran, p.lastLine, p.doomed = running, true, greeting, p.finishes()
		m.exitedInStart = m.exitedInStart || p == m.init() && p.doomed
		m.events++
	case pause, resume:
		m.paused = s.action == pause
		m.events++
	case kill:
		m.signal(p, s.signal)
	case quit:
		p.doomed = true
	case feed:
		p.lastLine = line(s)
	case wait:
		p.awaited = p.phase != absent && !p.ended()
	case closeIO:
		if p.exists() && p.stdio.hasStdin() {
			p.stdinClosed = true
			// The end of a terminal's input hangs it up.
			p.doomed = p.stdio == terminal || p.phase == running && p.finishes()
		}
	case remove:
		if p != m.init() {
			*p = process{name: p.name, phase: absent}
			break
		}
		// The runc shim may publish the exit of an init that never started at any time, or never.
		m.over = p.phase == created
		m.forgetTask()
		m.events++
	}
}

func (m *model) signal(p *process, signal syscall.Signal) {
	if !p.exists() || signal != syscall.SIGKILL && signal != syscall.SIGTERM {
		return
	}
	p.doomed = true
	switch {
	case signal != syscall.SIGKILL:
	case p == m.init():
		m.paused = false // runc thaws the container to kill it.
	case m.cgroupV2:
		m.end(p)
	}
}

func (m *model) fail(s step, r reply) {
	p, message := m.processes[s.process], r.err.Error()
	switch {
	case s.action == start && strings.Contains(message, "OCI runtime exec failed"):
		p.phase = failed
	case s.action == start && strings.Contains(message, "poststart hook"):
		p.doomed, m.exitedInStart = true, true
	case s.action == remove && strings.Contains(message, "poststop hook"):
		m.forgotten = true
	}
}

// line is what a feed step writes.
func line(s step) string { return fmt.Sprint("line-", s.number) }
