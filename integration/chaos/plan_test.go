package chaos

import (
	"fmt"
	"math/rand/v2"
	"syscall"
	"time"

	"github.com/sandboxshim/sandboxshim/integration/internal/harness"
)

// An ending is what makes a process end.
type ending string

const (
	byItself  ending = "by itself"
	onTrigger ending = "on a trigger" // a file, so it also works while containerd is down
	onSignal  ending = "on a signal"
	withInit  ending = "with its init"
)

// endless stands for the lines of a process that writes until its trigger.
const endless = -1

// A processPlan says what a task's init or an exec will do, and so how it must end.
type processPlan struct {
	ID, ExecID string
	Ending     ending
	Signal     syscall.Signal
	Trapped    bool
	Code       uint32
	// Life is how long the process is left running.
	Life time.Duration
	// Lines of output; with none, it has no FIFO.
	Lines int
	// LateReader opens the FIFO only after the exit, so the output is spooled.
	LateReader bool
}

type taskPlan struct {
	Pod   string
	Init  processPlan
	Execs []processPlan
	Pause bool
}

const (
	residentID  = "resident"
	residentPod = "pod-resident"
)

// residentPlan is the container that lives through every kill, writing all the while.
var residentPlan = taskPlan{Pod: residentPod, Init: processPlan{ID: residentID, Ending: onTrigger, Code: 42, Lines: endless}}

func (p processPlan) name() string {
	if p.ExecID == "" {
		return p.ID
	}
	return p.ID + "." + p.ExecID
}

func (p processPlan) trigger() string { return p.name() + ".end" }

// steps are the workload's arguments. It leaves its mark when it is ready to be ended.
func (p processPlan) steps() string {
	if p.Lines == endless {
		return fmt.Sprintf("mark %s %s exit %d", p.name(), harness.Stream(p.trigger()), p.Code)
	}
	ready := fmt.Sprintf("count 0 %d mark %s", p.Lines, p.name())
	switch {
	case p.Ending == byItself:
		return fmt.Sprintf("%s sleep %v exit %d", ready, p.Life, p.Code)
	case p.Ending == onTrigger:
		return fmt.Sprintf("%s await %s exit %d", ready, p.trigger(), p.Code)
	case p.Trapped:
		return fmt.Sprintf("trap TERM %d %s pause", p.Code, ready)
	}
	return ready + " pause"
}

func chance(r *rand.Rand, percent int) bool { return r.IntN(100) < percent }

func upTo(r *rand.Rand, limit time.Duration) time.Duration {
	return time.Duration(r.Int64N(limit.Milliseconds())) * time.Millisecond
}

func planTask(seed uint64, index int) taskPlan {
	r := rand.New(rand.NewPCG(seed, uint64(index)))
	id := fmt.Sprint("c", index)
	plan := taskPlan{Init: planProcess(r, id, "")}
	if chance(r, 10) {
		plan.Pod = residentPod
	} else if chance(r, 40) {
		// Neighbours run at about the same time, so some join a keeper just as it leaves.
		plan.Pod = fmt.Sprint("pod-", index/8)
	}
	if plan.Init.Ending != byItself {
		plan.Pause = chance(r, 30)
		for i := range r.IntN(3) {
			plan.Execs = append(plan.Execs, planProcess(r, id, fmt.Sprint("e", i)))
		}
	}
	return plan
}

func planProcess(r *rand.Rand, id, execID string) processPlan {
	p := processPlan{ID: id, ExecID: execID, Ending: byItself, Code: r.Uint32N(256)}
	if chance(r, 60) {
		p.Life = upTo(r, 300*time.Millisecond)
	}
	if chance(r, 70) {
		// Up to 256 KiB, which is more than a pipe and a FIFO hold together.
		p.Lines, p.LateReader = 1+r.IntN(1<<r.IntN(15)), chance(r, 25)
	}
	switch n := r.IntN(100); {
	case n < 30:
		p.Ending = onTrigger
	case n < 42:
		p.Ending, p.Signal, p.Trapped = onSignal, syscall.SIGTERM, true
	case n < 55:
		p.Ending, p.Signal, p.Code = onSignal, syscall.SIGKILL, codeOf(syscall.SIGKILL)
	case n < 65 && execID != "": // the kernel shields an init from this
		p.Ending, p.Signal, p.Code = onSignal, syscall.SIGTERM, codeOf(syscall.SIGTERM)
	case n < 75 && execID != "":
		p.Ending, p.Code = withInit, codeOf(syscall.SIGKILL)
	}
	return p
}

func codeOf(signal syscall.Signal) uint32 { return 128 + uint32(signal) }

// A fault is one blow, of one or more kills.
type fault struct {
	delay time.Duration
	// containerd stays down for the outage. The server's kills fall into it.
	containerd bool
	outage     time.Duration
	// serverKills has the pause before each. A short one hits a server that is still recovering.
	serverKills []time.Duration
}

func (f fault) kills() int {
	if f.containerd {
		return len(f.serverKills) + 1
	}
	return len(f.serverKills)
}

// planFaults returns faults that add up to at least that many kills.
func planFaults(seed uint64, kills int) []fault {
	r := rand.New(rand.NewPCG(^seed, 0))
	var faults []fault
	for kills > 0 {
		f := fault{delay: upTo(r, 200*time.Millisecond), containerd: chance(r, 35), outage: upTo(r, 400*time.Millisecond)}
		for again := !f.containerd || chance(r, 40); again && len(f.serverKills) < 3; again = chance(r, 25) {
			f.serverKills = append(f.serverKills, upTo(r, 40*time.Millisecond))
		}
		faults = append(faults, f)
		kills -= f.kills()
	}
	return faults
}
