package recovery

import (
	"bufio"
	"os"
	"time"

	"golang.org/x/sys/unix"

	"github.com/sandboxshim/sandboxshim/internal/protocol/wire"
	"github.com/sandboxshim/sandboxshim/internal/server/timeouts"
	"github.com/sandboxshim/sandboxshim/internal/sys/proc"
	"github.com/sandboxshim/sandboxshim/internal/sys/unixsock"
	"github.com/sandboxshim/sandboxshim/ledger"
	"github.com/sandboxshim/sandboxshim/task/internal/disk"
	"github.com/sandboxshim/sandboxshim/task/internal/host"
	"github.com/sandboxshim/sandboxshim/task/internal/state"
)

var kernel host.Kernel

// killed is the status of a container whose keeper was lost, as under the runc shim.
const killed = unix.WaitStatus(unix.SIGKILL)

// lostEnding is the exit of a container that is killed now, because its keeper is gone.
func lostEnding() *state.Ending {
	ending := state.Unknown(time.Now())
	ending.Source = ledger.SourceShimLost
	ending.SetStatus(killed)
	return ending
}

// wasKilledWithKeeper leaves out a lost run that has another code or none, as earlier releases recorded.
func wasKilledWithKeeper(r ledger.Record) bool {
	return r.Source == ledger.SourceShimLost && r.Signal == int(unix.SIGKILL)
}

// findEnding sets init's exit, and kills init unless somebody has observed one.
func (s *salvager) findEnding() {
	if s.Init.Exit == nil && s.Init.Pid == 0 {
		s.Init.Exit = state.Unknown(time.Now())
	}
	if s.Init.Exit != nil {
		return
	}
	if record, _ := onDisk(s, disk.Get{}); !s.takeRecord(record) && !s.readJournal() {
		s.forceEnding()
	}
}

// forceEnding kills init, and sets its exit.
//
// A keeper's death ends the container's input, breaks its pipes and hangs up its terminal.
// The process may answer that with any status, even 0. So one that it has ended with
// counts only if the keeper still held its streams afterwards.
func (s *salvager) forceEnding() {
	ending := state.Unknown(time.Now())
	ending.Source = ledger.SourceShimLost
	kernel.Account(s.Task, ending, nil)
	status, dead := killed, true
	if init, err := s.InitIdentity.Open(); err == nil {
		defer init.Close()
		dead = init.Ends(0) || s.kill(init)
		if own, known := init.Status(); known && s.Keeper.HoldsItsFiles() {
			status = own
		}
	}
	ending.SetStatus(status)
	// A keeper that is alive after all sees the exit, if it gets to run.
	for deadline := time.Now().Add(timeouts.Settling); !s.readJournal(); time.Sleep(10 * time.Millisecond) {
		if !dead || time.Now().After(deadline) || keeperIsGone(s.Task) {
			s.Init.Exit = ending
			return
		}
	}
}

// keeperIsGone reports whether a task's keeper has ended. One that was in another pid namespace,
// as in an earlier life of containerd's own container, can be judged only by its socket.
func keeperIsGone(t *state.Task) bool {
	if t.Keeper.Visible() {
		return t.Keeper.Ends(0)
	}
	conn, err := unixsock.Dial(t.KeeperSocket)
	if err == nil {
		_ = conn.Close()
	}
	return t.KeeperSocket == "" || unixsock.IsDead(err)
}

// kill kills the container, and reports whether init has ended.
func (s *salvager) kill(init *proc.Handle) bool {
	s.OOM.KillSent = true
	_ = init.Kill() // It fails only for a process that has just ended.
	// While init lives its cgroup is still this run's. The runtime may have lost track of both.
	if s.SharesPids {
		kernel.SignalOthers(s.Task, unix.SIGKILL)
	}
	kernel.Thaw(s.Task)
	return init.Ends(timeouts.KillEffect)
}

// takeRecord sets init's exit from the run's record, if there is one and it has an exit.
func (s *salvager) takeRecord(record *ledger.Record) bool {
	if record == nil {
		return false
	}
	if s.Init.StartedAt.IsZero() {
		s.Init.StartedAt = record.StartedAt
	}
	if record.Ended() {
		s.Init.Exit = state.EndingOf(*record)
	}
	return record.Ended()
}

// readJournal sets init's exit from the keeper's journal, if it is there.
func (s *salvager) readJournal() bool {
	f, err := os.Open(s.Journal())
	if err != nil {
		return false
	}
	defer f.Close()
	frame, err := wire.ReadFrame(bufio.NewReader(f))
	exited, ok := frame.Message.(*wire.Exited)
	if err != nil || !ok || exited.Pid != s.Init.Pid {
		return false
	}
	s.Init.Exit = state.Observed(exited)
	if exited.WaitStatus == 0 && exited.MayBeShutdown { // The keeper can no longer be asked.
		s.Init.Exit.Source = ledger.SourceShutdown
	}
	s.Signals.Complete = false // The manifest is older than the signals.
	kernel.Account(s.Task, s.Init.Exit, exited.Samples)
	return true
}
