package chaos

import (
	"errors"
	"slices"
	"syscall"
	"testing"
	"time"

	tasktypes "github.com/containerd/containerd/api/types/task"
	"github.com/containerd/containerd/v2/core/runtime"
	"github.com/stretchr/testify/assert"

	"github.com/sandboxshim/sandboxshim/integration/internal/harness"
	"github.com/sandboxshim/sandboxshim/ledger"
)

func second(n int) time.Time { return time.Unix(1e9+int64(n), 0).UTC() }

// A sample is a right history for a test to spoil: a task that has an exec, is paused and resumed, and exits on a trigger.
type sample struct {
	taskHistory
	init, exec *processHistory
}

// Places in the sample's lists.
const (
	createStep, runningStep, pausedStep, waitStep, stoppedStep, deleteStep = 0, 3, 5, 8, 9, 10
	startEvent, execExitEvent, exitEvent, deleteEvent                      = 1, 4, 7, 8
)

func newSample() *sample {
	exit, execExit := harness.NewExit(42, second(21)), harness.NewExit(143, second(8))
	at := func(n int, s step) step {
		s.Began, s.Ended = second(n), second(n+1)
		return s
	}
	s := &sample{
		init: &processHistory{
			processPlan: processPlan{ID: "c", Ending: onTrigger, Code: 42, Lines: 9}, Runs: 1, Output: output{Lines: 9},
			Steps: []step{
				at(0, step{Op: opCreate, Pid: 10}),
				at(1, step{Op: opState, Pid: 10, Status: tasktypes.Status_CREATED}),
				at(2, step{Op: opStart, Pid: 10}),
				at(3, step{Op: opState, Pid: 10, Status: tasktypes.Status_RUNNING}),
				at(12, step{Op: opPause}),
				at(13, step{Op: opState, Pid: 10, Status: tasktypes.Status_PAUSED}),
				at(14, step{Op: opResume}),
				at(20, step{Op: opTrigger}),
				at(22, step{Op: opWait, Exit: new(exit)}),
				at(24, step{Op: opState, Pid: 10, Status: tasktypes.Status_STOPPED, Exit: new(exit)}),
				at(26, step{Op: opDelete, Pid: 10, Exit: new(exit)}),
			},
		},
		exec: &processHistory{
			processPlan: processPlan{ID: "c", ExecID: "e", Ending: onSignal, Signal: syscall.SIGTERM, Code: 143}, Runs: 1,
			Steps: []step{
				at(5, step{Op: opExec}),
				at(6, step{Op: opStart, Pid: 11}),
				at(7, step{Op: opKill}),
				at(8, step{Op: opWait, Exit: new(execExit)}),
				at(9, step{Op: opDelete, Pid: 11, Exit: new(execExit)}),
			},
		},
	}
	s.Processes = []*processHistory{s.init, s.exec}
	s.Events = []event{
		{Topic: runtime.TaskCreateEventTopic, Pid: 10},
		{Topic: runtime.TaskStartEventTopic, Pid: 10},
		{Topic: runtime.TaskExecAddedEventTopic, ExecID: "e"},
		{Topic: runtime.TaskExecStartedEventTopic, ExecID: "e", Pid: 11},
		{Topic: runtime.TaskExitEventTopic, ExecID: "e", Pid: 11, Exit: execExit},
		{Topic: runtime.TaskPausedEventTopic},
		{Topic: runtime.TaskResumedEventTopic},
		{Topic: runtime.TaskExitEventTopic, Pid: 10, Exit: exit},
		{Topic: runtime.TaskDeleteEventTopic, Pid: 10, Exit: exit},
	}
	s.Records = []ledger.Record{{ID: "c", Pid: 10, StartedAt: second(2), ExitedAt: exit.At, ExitCode: new(exit.Code), Source: ledger.SourceWait}}
	return s
}

// agreeOn makes every source tell the same exit of init.
func (s *sample) agreeOn(code uint32, at time.Time) {
	exit := harness.NewExit(code, at)
	*s.init.Steps[waitStep].Exit, *s.init.Steps[stoppedStep].Exit, *s.init.Steps[deleteStep].Exit = exit, exit, exit
	s.Events[exitEvent].Exit, s.Events[deleteEvent].Exit = exit, exit
	s.Records[0].ExitCode, s.Records[0].ExitedAt = &code, at
}

// interrupt has containerd die during a first attempt at one of init's steps.
func (s *sample) interrupt(i int) {
	attempt := step{Op: s.init.Steps[i].Op, Began: s.init.Steps[i].Began, Err: errFailed, Interrupted: true}
	for j := i; j < len(s.init.Steps); j++ {
		s.init.Steps[j].Epoch++
	}
	s.init.Steps = slices.Insert(s.init.Steps, i, attempt)
	s.SettledEpoch++
}

func (s *sample) refuse(i int)    { s.init.Steps[i].Err, s.init.Steps[i].Exit = errFailed, nil }
func (s *sample) dropEvent(i int) { s.Events = slices.Delete(s.Events, i, i+1) }
func (s *sample) swapEvents(i, j int) {
	s.Events[i], s.Events[j] = s.Events[j], s.Events[i]
}

func (s *sample) addDroppedRun() {
	s.Records = append(s.Records, ledger.Record{ID: "c", Pid: 9, ExitedAt: second(0), ExitCode: new(uint32(137)), Source: ledger.SourceWait})
}

var errFailed = errors.New("failed")

func TestCheckerAcceptsRightHistories(t *testing.T) {
	for name, change := range map[string]func(*sample){
		"undisturbed":                          func(*sample) {},
		"an event delivered twice":             func(s *sample) { s.Events = slices.Insert(s.Events, exitEvent, s.Events[startEvent]) },
		"a Wait cut off":                       func(s *sample) { s.interrupt(waitStep) },
		"a Delete that took effect unanswered": func(s *sample) { s.refuse(deleteStep); s.interrupt(deleteStep) },
		"an event that died with containerd":   func(s *sample) { s.dropEvent(exitEvent); s.interrupt(waitStep) },
		"a Create that containerd gave up": func(s *sample) {
			s.interrupt(createStep)
			s.addDroppedRun()
			s.Events = slices.Insert(s.Events, 0, event{Topic: runtime.TaskExitEventTopic, Pid: 9, Exit: harness.NewExit(137, second(0))})
		},
	} {
		s := newSample()
		change(s)
		assert.Empty(t, check(&s.taskHistory), name)
	}
}

func TestCheckerCatchesWrongHistories(t *testing.T) {
	for _, c := range []struct {
		name  string
		want  breach
		spoil func(*sample)
	}{
		{"Wait fails", lostExit, func(s *sample) { s.refuse(waitStep) }},
		{"State fails after a restart", lostExit, func(s *sample) { s.refuse(stoppedStep); s.interrupt(stoppedStep) }},
		{"no record", lostExit, func(s *sample) { s.Records = nil }},
		{"a record that nobody observed", lostExit, func(s *sample) { s.Records[0].Source = ledger.SourceShimLost }},
		{"all agree on 255", wrongExit, func(s *sample) { s.agreeOn(255, second(21)) }},
		{"all agree on the zero time", wrongExit, func(s *sample) { s.agreeOn(42, time.Time{}) }},
		{"all agree on a time after Wait returned", wrongExit, func(s *sample) { s.agreeOn(42, second(25)) }},
		{"State's time is off by a nanosecond", wrongExit, func(s *sample) { s.init.Steps[stoppedStep].Exit.At = second(21).Add(1) }},
		{"Delete's code", wrongExit, func(s *sample) { s.init.Steps[deleteStep].Exit.Code = 0 }},
		{"the ledger's code", wrongExit, func(s *sample) { *s.Records[0].ExitCode = 0 }},
		{"an exec's event", wrongExit, func(s *sample) { s.Events[execExitEvent].Exit.Code = 0 }},
		{"a second exit event that differs", wrongExit, func(s *sample) {
			s.Events = append(s.Events, event{Topic: runtime.TaskExitEventTopic, Exit: harness.NewExit(255, second(30))})
		}},
		{"SIGKILL in place of its own exit", killed, func(s *sample) { s.agreeOn(137, second(21)) }},
		{"the right code too early", killed, func(s *sample) { s.agreeOn(42, second(19)) }},
		{"created after Start", wrongState, func(s *sample) { s.init.Steps[runningStep].Status = tasktypes.Status_CREATED }},
		{"running after Pause", wrongState, func(s *sample) { s.init.Steps[pausedStep].Status = tasktypes.Status_RUNNING }},
		{"running after Wait", wrongState, func(s *sample) {
			s.init.Steps[stoppedStep].Status, s.init.Steps[stoppedStep].Exit = tasktypes.Status_RUNNING, nil
		}},
		{"another pid", wrongState, func(s *sample) { s.init.Steps[pausedStep].Pid++ }},
		{"an exec that ran twice", wrongState, func(s *sample) { s.exec.Runs = 2 }},
		{"a second run with no excuse", wrongState, (*sample).addDroppedRun},
		{"short output", wrongOutput, func(s *sample) { s.init.Output.Lines-- }},
		{"a gap in the output", wrongOutput, func(s *sample) { s.init.Output.Fault = "gap" }},
		{"no exit event", wrongEvents, func(s *sample) { s.dropEvent(exitEvent) }},
		{"no exit event, and the restart was earlier", wrongEvents, func(s *sample) { s.dropEvent(exitEvent); s.interrupt(pausedStep) }},
		{"no exit event of an exec", wrongEvents, func(s *sample) { s.dropEvent(execExitEvent) }},
		{"delete before exit", wrongEvents, func(s *sample) { s.swapEvents(exitEvent, deleteEvent) }},
		{"an exec's exit before its start", wrongEvents, func(s *sample) { s.swapEvents(execExitEvent-1, execExitEvent) }},
		{"an OOM event", wrongEvents, func(s *sample) { s.Events = append(s.Events, event{Topic: runtime.TaskOOMEventTopic}) }},
		{"Delete fails with no excuse", failedCall, func(s *sample) { s.refuse(deleteStep) }},
		{"a hang", failedCall, func(s *sample) { s.Failure = errHung }},
	} {
		s := newSample()
		c.spoil(s)
		var found []breach
		for _, v := range check(&s.taskHistory) {
			found = append(found, v.breach)
		}
		assert.Equal(t, []breach{c.want}, slices.Compact(found), c.name)
	}
}

func TestSeedDecidesThePlans(t *testing.T) {
	plans := func(seed uint64) (list []taskPlan) {
		for i := range 20 {
			list = append(list, planTask(seed, i))
		}
		return list
	}
	assert.Equal(t, plans(1), plans(1))
	assert.NotEqual(t, plans(1), plans(2))
	assert.Equal(t, planFaults(1, 20), planFaults(1, 20))
	assert.NotEqual(t, planFaults(1, 20), planFaults(2, 20))
}
