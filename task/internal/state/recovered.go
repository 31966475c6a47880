package state

import (
	"cmp"

	"github.com/sandboxshim/sandboxshim/internal/node/bundle"
	"github.com/sandboxshim/sandboxshim/internal/sys/uptime"
	"github.com/sandboxshim/sandboxshim/ledger"
)

// Recovery says why a task was made again from its record. It is empty for any other task.
type Recovery string

// The reasons.
const (
	AfterReboot     Recovery = "reboot"
	AfterLostKeeper Recovery = "lost-keeper"
)

// FromRecord returns a stopped task for a run that has ended.
//
// The task has no runtime, cgroup, mount, stream or process identity. Its pid is
// only a number to report, and both that and its ID may be another container's now.
func FromRecord(r ledger.Record, why Recovery) *Task {
	return &Task{
		Namespace: r.Namespace, ID: r.ID, RunID: r.RunID, Name: r.Name, Bundle: bundle.Dir(r.Bundle),
		BootID: r.BootID, CreatedAt: r.CreatedAt, Recovery: why, Identity: r.Identity, FollowsStop: r.FollowsStop,
		CreatedUptime: uptime.Instant(r.CreatedUptime), ContainerCreatedAt: r.ContainerCreatedAt, WorkDirID: bundle.DirID(r.WorkDirID),
		Init: Process{Status: Recovered, Pid: r.Pid, StartedAt: r.StartedAt, Exit: EndingOf(r)},
	}
}

// AsRecovered returns a task that has ended, and whose Recovery is set, with only what a recovered task may have.
func (t *Task) AsRecovered() *Task {
	r := FromRecord(t.Record(), t.Recovery)
	r.LedgerDir, r.Recorded, r.FormerStdout, r.Signals = t.LedgerDir, t.Recorded, t.FormerStdout, t.Signals
	r.Init.Stdio = t.Init.Stdio
	r.InheritContainer(t)
	return r
}

// InheritContainer gives a recovered task what it needs to remove the container of its run, unless that has been done.
func (t *Task) InheritContainer(run *Task) {
	if !run.Init.Status.IsDeleted() {
		t.Runtime, t.RuntimeFixed, t.CgroupsPath = run.Runtime, run.RuntimeFixed, run.CgroupsPath
	}
}

// HasContainer reports whether the runtime may have something to remove.
func (t *Task) HasContainer() bool { return !t.IsRecovered() || t.Runtime.Path != "" }

// IsRecovered reports whether the task was made from its record, and so has no process.
func (t *Task) IsRecovered() bool { return t.Recovery != "" }

// Ran reports whether the run has had a process, and so keeps its record. A
// power cut may have taken a recovered run's pid.
func (t *Task) Ran() bool { return t.Init.Pid != 0 || t.IsRecovered() }

// ClientStdout returns the stdout that the task's client named, even if the task has no streams any more.
func (t *Task) ClientStdout() string { return cmp.Or(t.FormerStdout, t.Init.Stdio.Stdout) }
