package state

import (
	"cmp"
	"time"

	"golang.org/x/sys/unix"

	"github.com/sandboxshim/sandboxshim/internal/wire"
	"github.com/sandboxshim/sandboxshim/ledger"
	"github.com/sandboxshim/sandboxshim/runtime"
)

// Unknown returns the ending of a process that never ran, or that nobody saw end.
func Unknown() *Ending { return &Ending{At: time.Now().UTC()} }

// SetStatus fills in the code and signal from a wait status.
func (e *Ending) SetStatus(status unix.WaitStatus) {
	code := uint32(status.ExitStatus())
	if status.Signaled() {
		e.Signal = int(status.Signal())
		code = 128 + uint32(e.Signal)
	}
	e.Code = &code
}

// Observed returns the ending that the keeper saw.
func Observed(exited *wire.Exited) *Ending {
	e := &Ending{
		At:         time.Unix(0, exited.UnixNano).UTC(),
		Source:     ledger.SourceWait,
		CPUTime:    exited.CPUTime,
		PeakMemory: exited.MaxRSS,
	}
	e.SetStatus(unix.WaitStatus(exited.WaitStatus))
	return e
}

// Account adds the container's figures to init's ending. samples are the
// keeper's readings at the exit, if any.
func (t *Task) Account(e *Ending, samples []string) {
	if !t.OwnCgroup {
		return
	}
	usage := t.Cgroup.Usage(samples)
	kills := max(usage.OOMKills, t.OOM.Reported, t.OOM.Before)
	if usage.Gone && e.Signal == int(unix.SIGKILL) && t.diedOfOOM() {
		kills = max(kills, t.OOM.Survived+1, t.OOM.Before+1)
	}
	e.OOMKills = kills - t.OOM.Before
	// The kernel counts kills but does not name the victim. It was init if init
	// died of a SIGKILL that no client sent, with a kill that it did not outlive.
	e.OOMKilled = e.Signal == int(unix.SIGKILL) && !t.OOM.KillSent && kills > max(t.OOM.Survived, t.OOM.Before)
	e.CPUTime = cmp.Or(usage.CPUTime, e.CPUTime)
	e.PeakMemory = cmp.Or(usage.PeakMemory, e.PeakMemory)
}

// diedOfOOM judges init's death by SIGKILL when its cgroup is gone. The kernel's
// log is exact. Without it, a kill among the siblings must do as evidence.
func (t *Task) diedOfOOM() bool {
	if logged, err := runtime.LoggedOOMKill(int(t.Init.Pid), t.CreatedAt); err == nil {
		return logged
	}
	return !t.OOM.KillSent && t.Cgroup.ParentOOMKills() > t.OOM.ParentBefore
}
