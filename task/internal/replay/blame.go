package replay

import (
	"fmt"
	"time"

	"github.com/containerd/errdefs"

	"github.com/sandboxshim/sandboxshim/internal/server/timeouts"
)

// The keeper counts how often the server crashed while a call was open. That count rises for every open
// call of every pod, so it cannot name the cause. Instead, the server writes the name of each replayed
// job to a crash log before the job's turn, and the next server blames the job that it finds there.

// maxCrashes is the number of crashes after which a job is taken to be their
// cause. It then runs only to undo what it has begun, or to do the least that it
// must. If that crashes as often again, the job is left for the next upgrade.
const maxCrashes = 3

var errCrashes = fmt.Errorf("the server crashed whenever it handled this request: %w", errdefs.ErrAborted)

// CrashLog outlasts the server. Package crashlog documents the methods.
type CrashLog interface {
	Crashes(name string) int
	SetCrashes(name string, crashes int)
	Watch(name string, run func())
}

// crashes is the number of crashes that are held against a job.
type crashes int

// blamed reports whether the job has been found to crash the server.
func (c crashes) blamed() bool { return c >= maxCrashes }

// backOff lets other pods be served before a job that may have crashed the server is tried again.
func (c crashes) backOff(j *Job) {
	if c > 0 {
		j.Detached().Sleep(time.Duration(min(c, maxCrashes)) * timeouts.CrashRetry)
	}
}

// Go starts work that no request waits for, and that is left out if it crashes the server.
// Its name must be the same under the next server.
func (s *Session) Go(name string, work func(*Job)) {
	s.GoOrElse(name, work, func(*Job) { s.ports.Log.Errorf("the %s crashes the server, and is left out", name) })
}

// GoOrElse is Go for work of which some part must be done. If work crashes the server, least runs in its place.
func (s *Session) GoOrElse(name string, work, least func(*Job)) {
	s.start(name, func(c crashes) {
		j := &Job{session: s}
		if c.backOff(j); c.blamed() {
			least(j)
		} else {
			work(j)
		}
	})
}

// start starts a job, which must back off before it does anything of note. Jobs that a replayed one starts count as replayed.
func (s *Session) start(name string, work func(crashes)) {
	name = fmt.Sprintf("%d.%d %s", s.keeper.Pid, s.keeper.StartTicks, name)
	c := crashes(s.ports.Crashes.Crashes(name))
	if c >= 2*maxCrashes {
		s.ports.Log.Errorf("%s keeps crashing the server, and is left undone until the next upgrade", name)
		return
	}
	// A suspect only begins to back off in its first turn. That turn is not watched,
	// so that a server which crashes at every start does not run up the job's count.
	replayed, backsOff := s.replaying, c > 0
	s.loop.Go(name, func(turn func()) {
		if s.replaying = replayed; replayed && !backsOff {
			s.ports.Crashes.Watch(name, turn)
		} else {
			turn()
		}
		s.replaying, backsOff = false, false
	}, func() { work(c) })
}

// blameForPanic treats a panic as a crash of this pod alone, since the pod's
// state may be half changed. The keeper connects again, and all is replayed.
func (s *Session) blameForPanic(name string, value any, stack []byte) {
	s.ports.Log.Errorf("recovered from a panic in %q: %v\n%.2000s", name, value, stack)
	if name != "" {
		s.ports.Crashes.SetCrashes(name, (s.ports.Crashes.Crashes(name)/maxCrashes+1)*maxCrashes)
	}
	s.ports.Keeper.Close()
}
