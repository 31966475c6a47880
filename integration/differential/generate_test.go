package differential

import (
	"fmt"
	"math/rand/v2"
	"syscall"
)

// An action is a call of containerd's Tasks service, or one of two things that go around it.
type action string

const (
	create     action = "Create"
	start      action = "Start"
	addExec    action = "Exec"
	kill       action = "Kill"
	remove     action = "Delete"
	pause      action = "Pause"
	resume     action = "Resume"
	state      action = "State"
	wait       action = "Wait"
	listPids   action = "Pids"
	stats      action = "Stats"
	update     action = "Update"
	resize     action = "ResizePty"
	closeIO    action = "CloseIO"
	checkpoint action = "Checkpoint"

	feed action = "write to" // sends a line to the process's stdin
	quit action = "let exit" // makes the process exit without the shim's help
)

// runtimeVerbs has the command of the OCI runtime that an action on init leads to.
var runtimeVerbs = map[action]string{
	create: "create", start: "start", kill: "kill", remove: "delete", pause: "pause", resume: "resume", listPids: "ps", update: "update",
}

// A fault is what a wrapped runtime does during a step. The wrapper knows these words.
type fault string

const (
	fails       fault = "fails"
	beginsLate  fault = "begins-late"
	returnsLate fault = "returns-late"
)

// A flaw makes a request invalid.
type flaw string

const (
	notJSON  flaw = "a body that is not JSON"
	badValue flaw = "a value out of range"
)

const initName = "init"

var processNames = []string{initName, "a", "b"}

// A step is one action on one process.
type step struct {
	action  action
	process string
	launch  launch         // of Create and Exec
	signal  syscall.Signal // of Kill
	all     bool           // of Kill
	number  int            // the size of ResizePty, the limit of Update, the line that is written
	flaw    flaw
	fault   fault
}

func (s step) String() string {
	text := fmt.Sprintf("%s %s", s.action, s.process)
	switch s.action {
	case addExec:
		text += fmt.Sprintf(" (%v)", s.launch)
	case kill:
		text += fmt.Sprintf(" (signal %d, all=%t)", s.signal, s.all)
	case resize, update, feed:
		text += fmt.Sprintf(" (%d)", s.number)
	}
	if s.flaw != "" {
		text += " with " + string(s.flaw)
	}
	if s.fault != "" {
		text += ", while the runtime " + string(s.fault)
	}
	return text
}

// runtimeVerb is the command of the OCI runtime that the step leads to, if any.
func (s step) runtimeVerb() string {
	switch {
	case s.process == initName:
		return runtimeVerbs[s.action]
	case s.action == start:
		return "exec"
	}
	return ""
}

// sequenceLength does not count the steps that remove the task at the end.
const sequenceLength = 22

// A generator makes the steps of one sequence.
type generator struct {
	random *rand.Rand
	model  *model
	made   int
}

// next returns the next step, or false when the sequence is over and its task is gone.
func (g *generator) next() (step, bool) {
	m := g.model
	if g.made++; g.made > sequenceLength || m.over {
		return m.closingStep()
	}
	if m.init().phase == absent && g.made > sequenceLength/2 {
		return step{}, false
	}
	wanted := draw(g.random, []weighted[func(step) bool]{
		{3, m.advances},
		{4, m.suits},
		{3, func(s step) bool { return m.processes[s.process].phase != absent || m.suits(s) }},
		{1, func(step) bool { return true }},
	})
	// What is wanted may not be on offer, as when nothing can advance.
	const tries = 200
	for try := 0; ; try++ {
		s := g.drawStep()
		if !m.allows(s) || try < tries && !wanted(s) {
			continue
		}
		// A runtime's fault shows only where both shims have reason to call it.
		if m.kind.wrapped && m.suits(s) && s.runtimeVerb() != "" && g.random.IntN(2) == 0 {
			s.fault = draw(g.random, []weighted[fault]{{3, fails}, {1, beginsLate}, {2, returnsLate}})
		}
		return s, true
	}
}

func (g *generator) drawStep() step {
	r := g.random
	s := step{
		action: draw(r, []weighted[action]{
			{3, create}, {12, start}, {5, addExec}, {9, kill}, {5, remove}, {5, pause}, {4, resume}, {7, state}, {5, wait},
			{2, listPids}, {2, stats}, {2, update}, {5, resize}, {4, closeIO}, {1, checkpoint}, {6, feed}, {2, quit},
		}),
		process: processNames[r.IntN(len(processNames))],
		number:  100 + r.IntN(100),
	}
	switch s.action {
	case create:
		s.process, s.launch = initName, g.model.kind.init
	case pause, resume, listPids, stats, checkpoint:
		s.process = initName
	case update:
		s.process, s.flaw = initName, draw(r, []weighted[flaw]{{3, ""}, {1, notJSON}, {1, badValue}})
	case addExec:
		s.process = processNames[1+r.IntN(len(processNames)-1)]
		s.launch = drawLaunch(r, []weighted[program]{{4, daemon}, {2, filter}, {2, job}, {1, missing}})
		s.flaw = draw(r, []weighted[flaw]{{6, ""}, {1, notJSON}})
	case resize:
		s.flaw = draw(r, []weighted[flaw]{{6, ""}, {1, badValue}})
	case kill:
		const noSuchSignal = 100
		s.signal = draw(r, []weighted[syscall.Signal]{{4, syscall.SIGTERM}, {3, syscall.SIGKILL}, {1, syscall.SIGWINCH}, {1, 0}, {1, noSuchSignal}})
		s.all = r.IntN(3) == 0
	}
	return s
}
