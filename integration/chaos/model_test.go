package chaos

import (
	"fmt"
	"slices"
	"syscall"
	"time"

	tasktypes "github.com/containerd/containerd/api/types/task"
	"github.com/containerd/containerd/v2/core/runtime"

	"github.com/sandboxshim/sandboxshim/integration/internal/harness"
	"github.com/sandboxshim/sandboxshim/ledger"
)

// A breach is a kind of broken promise. Its text labels its count in the figures.
type breach string

const (
	lostExit    breach = "Lost exits"
	wrongExit   breach = "Wrong exits"
	killed      breach = "Containers and execs killed"
	wrongState  breach = "Wrong states, pids or numbers of runs"
	wrongOutput breach = "Outputs with a gap or a repeat"
	wrongEvents breach = "Events missing or out of order"
	failedCall  breach = "Calls that failed or hung"
)

var breaches = []breach{lostExit, wrongExit, killed, wrongState, wrongOutput, wrongEvents, failedCall}

type violation struct {
	breach breach
	detail string
}

// A checker holds the history of one task against its plan.
type checker struct {
	*taskHistory
	init       *processHistory
	violations []violation
}

func check(h *taskHistory) []violation {
	c := checker{taskHistory: h, init: h.Processes[0]}
	if h.Failure != nil {
		c.report(failedCall, c.init, "%v", h.Failure)
	}
	c.checkRuns()
	for _, p := range h.Processes {
		c.checkCalls(p)
		c.checkStates(p)
		c.checkExits(p)
		c.checkPids(p)
		// After a failure the rest is missing for a reason that has been reported.
		if h.Failure == nil {
			c.checkWorkload(p)
			c.checkEvents(p)
		}
	}
	return c.violations
}

func (c *checker) report(b breach, p *processHistory, format string, args ...any) {
	c.violations = append(c.violations, violation{b, p.name() + ": " + fmt.Sprintf(format, args...)})
}

// checkCalls allows a refusal only of a change that an interrupted attempt may have made.
func (c *checker) checkCalls(p *processHistory) {
	for _, s := range p.Steps {
		switch {
		case s.Err == nil || s.Interrupted:
		case s.Op == opWait || s.Op == opState:
			c.report(lostExit, p, "%s failed: %v", s.Op, s.Err)
		case p.interruptions(s.Op) == 0:
			c.report(failedCall, p, "%s failed: %v", s.Op, s.Err)
		}
	}
}

// checkStates replays the changes, and compares each State with the status that they lead to.
func (c *checker) checkStates(p *processHistory) {
	want, exitKnown := tasktypes.Status_UNKNOWN, time.Time{}
	for _, s := range p.Steps {
		if s.Interrupted {
			continue
		}
		switch s.Op {
		case opCreate, opExec:
			want = tasktypes.Status_CREATED
		case opStart, opResume:
			want = tasktypes.Status_RUNNING
		case opPause:
			want = tasktypes.Status_PAUSED
		case opState:
			// Whether it may have stopped is for checkExits to say.
			if s.Err != nil || s.Status == tasktypes.Status_STOPPED {
				break
			}
			if !exitKnown.IsZero() && s.Began.After(exitKnown) {
				c.report(wrongState, p, "State is %v after the exit was reported", s.Status)
			} else if s.Status != want {
				c.report(wrongState, p, "State is %v, not %v", s.Status, want)
			}
		}
		if s.Exit != nil && exitKnown.IsZero() {
			exitKnown = s.Ended
		}
	}
}

// cause returns the step from which on the process may end.
func (c *checker) cause(p *processHistory) (step, bool) {
	switch p.Ending {
	case byItself:
		return p.first(opStart)
	case withInit:
		return c.cause(c.init)
	}
	return p.first(opTrigger, opKill)
}

func (c *checker) checkExits(p *processHistory) {
	type told struct {
		by   string
		exit harness.Exit
	}
	var reports []told
	var firstHeard time.Time
	for _, s := range p.Steps {
		if s.Exit != nil {
			if reports = append(reports, told{string(s.Op), *s.Exit}); firstHeard.IsZero() {
				firstHeard = s.Ended
			}
		}
	}
	if c.Failure == nil && !slices.ContainsFunc(reports, func(r told) bool { return r.by == string(opWait) }) {
		c.report(lostExit, p, "no Wait returned the exit")
	}
	for _, e := range c.Events {
		if e.ExecID == p.ExecID && (e.Topic == runtime.TaskExitEventTopic || e.Topic == runtime.TaskDeleteEventTopic) && !c.ofDroppedRun(e) {
			reports = append(reports, told{"the event " + e.Topic, e.Exit})
		}
	}
	for _, r := range c.startedRuns() {
		if p == c.init && r.ExitCode != nil {
			reports = append(reports, told{"the ledger", harness.NewExit(*r.ExitCode, r.ExitedAt)})
		}
	}
	if len(reports) == 0 {
		return
	}

	first := reports[0]
	switch cause, caused := c.cause(p); {
	case first.exit.At.IsZero():
		c.report(wrongExit, p, "%s gives no time", first.by)
	case !caused || first.exit.At.Before(cause.Began):
		c.report(killed, p, "%s gives %v, before it had a reason to end", first.by, first.exit)
	case first.exit.Code != p.Code && first.exit.Code == codeOf(syscall.SIGKILL):
		c.report(killed, p, "%s gives %d, not %d", first.by, first.exit.Code, p.Code)
	case first.exit.Code != p.Code:
		c.report(wrongExit, p, "%s gives %d, not %d", first.by, first.exit.Code, p.Code)
	case !firstHeard.IsZero() && first.exit.At.After(firstHeard):
		c.report(wrongExit, p, "%s gives a time that had not yet come", first.by)
	}
	for _, r := range reports[1:] {
		if r.exit != first.exit {
			c.report(wrongExit, p, "%s gives %v, but %s gives %v", r.by, r.exit, first.by, first.exit)
		}
	}
}

func (c *checker) startedRuns() []ledger.Record {
	return slices.DeleteFunc(slices.Clone(c.Records), func(r ledger.Record) bool { return r.StartedAt.IsZero() })
}

// ofDroppedRun reports whether an event is about a container that containerd gave up in an interrupted Create.
func (c *checker) ofDroppedRun(e event) bool {
	return e.ExecID == "" && e.Pid != 0 && c.init.interruptions(opCreate) > 0 &&
		slices.ContainsFunc(c.Records, func(r ledger.Record) bool { return r.Pid == e.Pid && r.StartedAt.IsZero() })
}

func (c *checker) checkRuns() {
	if c.Failure != nil {
		return
	}
	started := c.startedRuns()
	if len(started) == 0 {
		c.report(lostExit, c.init, "the ledger has no record of the run")
	} else if len(started) > 1 || len(c.Records) > 1+c.init.interruptions(opCreate) {
		c.report(wrongState, c.init, "the ledger has %d runs", len(c.Records))
	}
	for _, r := range c.Records {
		if !r.Ended() || !r.StartedAt.IsZero() && (!r.Authoritative() || r.ExitCode == nil) {
			c.report(lostExit, c.init, "the ledger has no observed exit for run %s", r.RunID)
		}
	}
}

func (c *checker) checkPids(p *processHistory) {
	pids := map[uint32]bool{}
	for _, s := range p.Steps {
		pids[s.Pid] = true
	}
	for _, e := range c.Events {
		if e.ExecID == p.ExecID && !c.ofDroppedRun(e) {
			pids[e.Pid] = true
		}
	}
	for _, r := range c.startedRuns() {
		if p == c.init {
			pids[r.Pid] = true
		}
	}
	if delete(pids, 0); len(pids) > 1 {
		c.report(wrongState, p, "it has had the pids %v", pids)
	}
}

func (c *checker) checkWorkload(p *processHistory) {
	if p.Runs != 1 {
		c.report(wrongState, p, "it ran %d times", p.Runs)
	}
	if p.Output.Fault != "" {
		c.report(wrongOutput, p, "%s", p.Output.Fault)
	} else if p.Output.Lines != p.Lines && (p.Lines != endless || p.Output.Lines == 0) {
		c.report(wrongOutput, p, "%d lines of %d arrived", p.Output.Lines, p.Lines)
	}
}

// An expectation is an event, and the first attempt at what causes it.
type expectation struct {
	topic, execID string
	cause         step
}

// expectedEvents lists, in order, the events of a process and those of its task that must enclose them.
func (c *checker) expectedEvents(p *processHistory) []expectation {
	var list []expectation
	expect := func(of *processHistory, topic string, o op) {
		cause, happened := of.first(o)
		if topic == runtime.TaskExitEventTopic {
			cause, happened = c.cause(of)
		}
		if happened {
			list = append(list, expectation{topic, of.ExecID, cause})
		}
	}
	expect(c.init, runtime.TaskCreateEventTopic, opCreate)
	expect(c.init, runtime.TaskStartEventTopic, opStart)
	if p == c.init {
		expect(p, runtime.TaskPausedEventTopic, opPause)
		expect(p, runtime.TaskResumedEventTopic, opResume)
	} else {
		expect(p, runtime.TaskExecAddedEventTopic, opExec)
		expect(p, runtime.TaskExecStartedEventTopic, opStart)
		expect(p, runtime.TaskExitEventTopic, "")
	}
	expect(c.init, runtime.TaskExitEventTopic, "")
	expect(c.init, runtime.TaskDeleteEventTopic, opDelete)
	return list
}

// checkEvents goes by each event's first arrival, since delivery is at least once.
func (c *checker) checkEvents(p *processHistory) {
	expected, latest := c.expectedEvents(p), -1
	for _, want := range expected {
		at := slices.IndexFunc(c.Events, func(e event) bool { return e.Topic == want.topic && e.ExecID == want.execID && !c.ofDroppedRun(e) })
		if at < 0 && want.execID == p.ExecID && want.cause.Epoch == c.SettledEpoch {
			c.report(wrongEvents, p, "the event %s is missing", want.topic)
		} else if at >= 0 && at < latest {
			c.report(wrongEvents, p, "the event %v came before %v", c.Events[at], c.Events[latest])
		}
		latest = max(latest, at)
	}
	for _, e := range c.Events {
		if e.ExecID == p.ExecID && !slices.ContainsFunc(expected, func(want expectation) bool { return want.topic == e.Topic && want.execID == e.ExecID }) {
			c.report(wrongEvents, p, "the event %s has no cause", e.Topic)
		}
	}
}
