package state

import (
	"cmp"
	"time"

	"golang.org/x/sys/unix"

	"github.com/sandboxshim/sandboxshim/internal/protocol/wire"
	"github.com/sandboxshim/sandboxshim/ledger"
	"github.com/sandboxshim/sandboxshim/runtime"
)

// Unknown returns the ending of a process that never ran, or that nobody saw end.
func Unknown(now time.Time) *Ending { return &Ending{At: now.UTC()} }

// HadOOMKill reports whether the kernel killed any of the container's processes for memory.
func (e *Ending) HadOOMKill() bool { return e.OOMKilled || e.OOMKills > 0 }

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

// Account adds the figures of the container's cgroup to init's ending. If the
// cgroup was gone too soon to be read, diedOfOOM judges a death by SIGKILL.
func (t *Task) Account(e *Ending, usage runtime.Usage, diedOfOOM func() bool) {
	kills := max(usage.OOMKills, t.OOM.Reported, t.OOM.Before)
	if usage.Gone && e.Signal == int(unix.SIGKILL) && diedOfOOM() {
		kills = max(kills, t.OOM.Survived+1, t.OOM.Before+1)
	}
	e.OOMKills = kills - t.OOM.Before
	// The kernel counts kills but does not name the victim. It was init if init
	// died of a SIGKILL that no client sent, with a kill that it did not outlive.
	e.OOMKilled = e.Signal == int(unix.SIGKILL) && !t.OOM.KillSent && kills > max(t.OOM.Survived, t.OOM.Before)
	e.CPUTime = cmp.Or(usage.CPUTime, e.CPUTime)
	e.PeakMemory = cmp.Or(usage.PeakMemory, e.PeakMemory)
}
