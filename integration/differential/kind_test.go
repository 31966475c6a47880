package differential

import (
	"fmt"
	"math/rand/v2"
)

// A kind is the container on which a sequence runs.
type kind struct {
	init  launch
	pids  pidNamespace
	hooks hooks
	// child gives init a child that keeps its output open.
	child bool
	// wrapped puts a script in front of runc, so that a step can have a fault.
	wrapped bool
}

func (k kind) String() string {
	return fmt.Sprintf("%v, %s, %s, child=%t, wrapped=%t", k.init, k.pids, k.hooks, k.child, k.wrapped)
}

// A launch is what a process runs, and where its streams go.
type launch struct {
	program program
	stdio   stdio
}

func (l launch) String() string { return fmt.Sprintf("%s on %s", l.program, l.stdio) }

type program string

const (
	daemon  program = "daemon"  // runs until it gets a signal
	filter  program = "filter"  // copies stdin to stdout, and exits at its end
	job     program = "job"     // writes more than a pipe holds, and exits
	missing program = "missing" // is not in the container
)

type stdio string

const (
	fifos    stdio = "FIFOs"
	terminal stdio = "a terminal"
	logFile  stdio = "a log file"
	null     stdio = "/dev/null"
)

func (s stdio) hasStdin() bool { return s == fifos || s == terminal }

type pidNamespace string

const (
	ownPids  pidNamespace = "its own pid namespace"
	hostPids pidNamespace = "the host's pid namespace"
	podPids  pidNamespace = "its pod's pid namespace"
)

type hooks string

const (
	noHooks      hooks = "no hooks"
	goodHooks    hooks = "hooks"
	badCreate    hooks = "a createRuntime hook that fails"
	badPoststart hooks = "a poststart hook that fails"
	badPoststop  hooks = "a poststop hook that fails"
)

// weighted is a choice and its share of the draws.
type weighted[T any] struct {
	weight int
	choice T
}

func draw[T any](r *rand.Rand, choices []weighted[T]) T {
	total := 0
	for _, c := range choices {
		total += c.weight
	}
	n := r.IntN(total)
	for _, c := range choices {
		if n -= c.weight; n < 0 {
			return c.choice
		}
	}
	panic("unreachable")
}

func drawKind(r *rand.Rand) kind {
	k := kind{
		init:    drawLaunch(r, []weighted[program]{{24, daemon}, {8, filter}, {3, job}, {1, missing}}),
		pids:    draw(r, []weighted[pidNamespace]{{6, ownPids}, {3, hostPids}, {1, podPids}}),
		hooks:   draw(r, []weighted[hooks]{{22, noHooks}, {4, goodHooks}, {1, badCreate}, {1, badPoststart}, {2, badPoststop}}),
		wrapped: r.IntN(3) == 0,
	}
	if k.hooks == badPoststart {
		// runc kills the container at a moment when it may or may not have written or exited.
		k.init = launch{daemon, null}
	} else {
		k.child = k.init.program == daemon && r.IntN(3) == 0
	}
	return k
}

func drawLaunch(r *rand.Rand, programs []weighted[program]) launch {
	l := launch{draw(r, programs), fifos}
	if l.program != filter {
		l.stdio = draw(r, []weighted[stdio]{{3, fifos}, {3, terminal}, {1, logFile}, {2, null}})
	}
	return l
}
