package state

import (
	"cmp"

	"github.com/sandboxshim/sandboxshim/internal/bundle"
	"github.com/sandboxshim/sandboxshim/ledger"
)

// Recovery says why a task was made again from its record. It is empty for any other task.
type Recovery string

// The reasons.
const (
	AfterReboot     Recovery = "reboot"
	AfterLostKeeper Recovery = "lost-keeper"
)

// Recovered returns a stopped task for a run that has ended.
//
// The task has no runtime, cgroup, mount, stream or process identity. Its pid is
// only a number to report, and both that and its ID may be another container's now.
func Recovered(r ledger.Record, why Recovery) *Task {
	return &Task{
		Namespace: r.Namespace, ID: r.ID, RunID: r.RunID, Name: r.Name, Bundle: bundle.Dir(r.Bundle),
		BootID: r.BootID, CreatedAt: r.CreatedAt, Recovery: why, Identity: r.Identity,
		// No config.json has this time, so the bundle is the task's only while it has the task's manifest.
		SpecTime: r.CreatedAt,
		Init:     Process{Status: Stopped, Pid: r.Pid, StartedAt: r.StartedAt, Exit: EndingOf(r)},
	}
}

// IsRecovered reports whether the task was made from its record, and so has no container.
func (t *Task) IsRecovered() bool { return t.Recovery != "" }

// Ran reports whether the run has had a process, and so keeps its record. A
// power cut may have taken a recovered run's pid.
func (t *Task) Ran() bool { return t.Init.Pid != 0 || t.IsRecovered() }

// ClientStdout returns the stdout that the task's client named, even if the task has no streams any more.
func (t *Task) ClientStdout() string { return cmp.Or(t.Init.Stdio.Stdout, t.FormerStdout) }
