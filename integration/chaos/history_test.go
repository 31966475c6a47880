package chaos

import (
	"fmt"
	"strings"
	"time"

	tasktypes "github.com/containerd/containerd/api/types/task"

	"github.com/sandboxshim/sandboxshim/integration/internal/harness"
	"github.com/sandboxshim/sandboxshim/ledger"
)

// An op is a call to containerd, or something that the test does to a process by itself.
type op string

const (
	opCreate  op = "Create"
	opExec    op = "Exec"
	opStart   op = "Start"
	opPause   op = "Pause"
	opResume  op = "Resume"
	opKill    op = "Kill"
	opTrigger op = "trigger"
	opState   op = "State"
	opWait    op = "Wait"
	opDelete  op = "Delete"
)

// A step is one attempt at an op.
type step struct {
	Op           op
	Began, Ended time.Time
	// Epoch counts the kills of containerd before the step began.
	Epoch int
	Err   error
	// Interrupted says that the call failed because containerd was killed.
	Interrupted bool

	Pid    uint32
	Status tasktypes.Status
	Exit   *harness.Exit
}

type processHistory struct {
	processPlan
	// Steps are in the order in which they ended.
	Steps []step
	// Runs is how often the workload began.
	Runs   int
	Output output
}

// output is what a reader made of numbered lines.
type output struct {
	Lines int
	Fault string
}

// An event is a task event, reduced to what the model knows.
type event struct {
	Topic, ExecID string
	Pid           uint32
	Exit          harness.Exit
}

type taskHistory struct {
	// Processes begins with init.
	Processes []*processHistory
	// Failure is why the lifecycle could not go on.
	Failure error
	Events  []event
	// SettledEpoch is the epoch in which the task's last event arrived, or unsettled if containerd died first.
	SettledEpoch int
	Records      []ledger.Record
}

// Stand-ins for an epoch, which equal no other.
const (
	duringOutage = -1
	unsettled    = -2
)

func (p *processHistory) first(ops ...op) (step, bool) {
	for _, s := range p.Steps {
		for _, o := range ops {
			if s.Op == o {
				return s, true
			}
		}
	}
	return step{}, false
}

func (p *processHistory) interruptions(o op) (n int) {
	for _, s := range p.Steps {
		if s.Op == o && s.Interrupted {
			n++
		}
	}
	return n
}

const clock = "15:04:05.000"

func (h *taskHistory) String() string {
	var out strings.Builder
	for _, p := range h.Processes {
		fmt.Fprintf(&out, "%+v\n", p.processPlan)
		for _, s := range p.Steps {
			fmt.Fprintf(&out, "  %s to %s, epoch %d: %s: pid %d, %v, exit %v, error %v\n",
				s.Began.Format(clock), s.Ended.Format(clock), s.Epoch, s.Op, s.Pid, s.Status, s.Exit, s.Err)
		}
	}
	for _, e := range h.Events {
		fmt.Fprintf(&out, "event %v\n", e)
	}
	for _, r := range h.Records {
		fmt.Fprintf(&out, "record %+v\n", r)
	}
	return out.String()
}
