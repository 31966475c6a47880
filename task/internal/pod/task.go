package pod

import (
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/containerd/errdefs"
	"github.com/containerd/log"

	"github.com/sandboxshim/sandboxshim/internal/protocol/wire"
	"github.com/sandboxshim/sandboxshim/internal/sys/uptime"
	"github.com/sandboxshim/sandboxshim/task/internal/loop"
	"github.com/sandboxshim/sandboxshim/task/internal/replay"
	"github.com/sandboxshim/sandboxshim/task/internal/state"
	"github.com/sandboxshim/sandboxshim/task/internal/taskapi"
)

// task is a container.
type task struct {
	state.Task
	pod   *Pod
	init  *process
	execs map[string]*process
	log   *log.Entry
	// changed is signalled when any of its processes changes.
	changed loop.Cond

	removal         *replay.Order // the latest run of the runtime's delete command
	removalTimeout  time.Duration // of that run
	removalKilledAt time.Duration // the longest timeout at which such a run has been killed
	enforcingKill   bool
	readings        int      // how often a client has begun to read a recovered task's output
	oomPolls        int      // how many are still to be done
	cleanups        []func() // for when the task leaves this server
}

// process is a task's init or an exec.
type process struct {
	*state.Process
	task    *task
	changed loop.Cond
	// report is the keeper's report of the exit. It may come in any status, and waits here until that allows an exit.
	report *wire.Exited
	// reportUptime is when that exit happened.
	reportUptime uptime.Instant
	waiters      []*replay.Request
	// reminder is set while the exit may have to be announced again.
	reminder *reminder
}

func (p *Pod) addTask(s *state.Task) *task {
	t := &task{Task: *s, pod: p, execs: map[string]*process{}, log: p.ports.Log.WithField("id", s.ID)}
	t.init = &process{Process: &t.Init, task: t}
	t.LockFile = p.ports.LockFile
	t.cleanups = append(t.cleanups, p.ports.Track(&t.Task))
	p.tasks[t.ID] = t
	t.init.setName(t.Init.Name)
	return t
}

// freeID makes room for a new task, if containerd is done with the one that has its ID.
func (p *Pod) freeID(j *replay.Job, id string) error {
	if t := p.tasks[id]; t != nil && t.Init.Status == state.Tombstone {
		t.commit("forgotten", t.init.forget())
	} else if t != nil {
		t.forgetIfDisowned(j)
	}
	if p.tasks[id] != nil {
		return fmt.Errorf("task %s: %w", id, errdefs.ErrAlreadyExists)
	}
	return nil
}

// find returns the process that a request names.
func (p *Pod) find(a taskapi.Address) (*process, error) {
	t := p.tasks[a.ID]
	switch {
	case t == nil || !t.isVisible():
		return nil, fmt.Errorf("task %s: container not created: %w", a.ID, errdefs.ErrNotFound)
	case t.process(a.ExecID) == nil:
		return nil, fmt.Errorf("process does not exist %s: %w", a.ExecID, errdefs.ErrNotFound)
	}
	return t.process(a.ExecID), nil
}

// lookUp is find for a process of any status. It returns nil if there is none.
func (p *Pod) lookUp(a taskapi.Address) *process {
	if t := p.tasks[a.ID]; t != nil {
		return t.process(a.ExecID)
	}
	return nil
}

// begin returns the process that a request is changing. It calls admit only until
// the request has committed its number with a new status of that process.
func (p *Pod) begin(r *replay.Request, admit func() (*process, error)) (*process, error) {
	if pr := p.begunBy(r); pr != nil {
		return pr, nil
	}
	return admit()
}

func (p *Pod) begunBy(r *replay.Request) *process {
	if pr := p.lookUp(r.Address); pr != nil && pr.Call == r.ID {
		return pr
	}
	return nil
}

func (t *task) isVisible() bool { return t.Init.Status.Visible() }

// isCurrent reports false once the task has been forgotten, when its ID may be another's.
func (t *task) isCurrent() bool { return t.pod.tasks[t.ID] == t }

func (t *task) cleanUp() {
	t.withdrawReminders()
	for _, cleanup := range t.cleanups {
		cleanup()
	}
	t.cleanups = nil
}

// process returns the exec with this ID or nil, or init if the ID is empty.
func (t *task) process(execID string) *process {
	if execID == "" {
		return t.init
	}
	return t.execs[execID]
}

// sortedExecs has a fixed order, which keeps a simulation repeatable.
func (t *task) sortedExecs() []*process {
	return slices.SortedFunc(maps.Values(t.execs), func(a, b *process) int { return strings.Compare(a.ExecID, b.ExecID) })
}

// processes has init last.
func (t *task) processes() []*process { return append(t.sortedExecs(), t.init) }

// jobName names work for a run in the same way under every server.
func jobName(work string, t *state.Task) string { return work + " of run " + t.RunID }

// background starts work that no request waits for.
func (t *task) background(name string, work func(*replay.Job)) {
	t.pod.session.Go(jobName(name, &t.Task), work)
}

// afterWaiting calls wait and then finish, in the background. If that keeps crashing the server, only finish is called.
func (t *task) afterWaiting(name string, wait func(*replay.Job), finish func()) {
	t.pod.session.GoOrElse(jobName(name, &t.Task), func(j *replay.Job) {
		wait(j)
		finish()
	}, func(*replay.Job) { finish() })
}

// askKernel calls ask with a copy of the task. A container can make that slow, with a huge tree of cgroups.
func (t *task) askKernel(j *replay.Job, ask func(Kernel, *state.Task)) {
	snapshot := t.Task
	j.Outside(func() { ask(t.pod.ports.Kernel, &snapshot) })
}

func (pr *process) session() *replay.Session { return pr.task.pod.session }

func (pr *process) isInit() bool { return pr == pr.task.init }

func (pr *process) address() taskapi.Address {
	return taskapi.Address{ID: pr.task.ID, ExecID: pr.ExecID}
}

// setName sets the keeper's name for a process, which is empty unless it has been launched.
func (pr *process) setName(name string) {
	launched := pr.task.pod.launched
	delete(launched, pr.Name)
	if pr.Name = name; name != "" {
		launched[name] = pr
	}
}

func (pr *process) ended() bool { return pr.Status.Ended() }

// exited reports whether the process is known to be dead, even if that has not been announced.
func (pr *process) exited() bool { return pr.report != nil || pr.ended() }

// awaitEnd waits until the process's exit has been settled.
func (pr *process) awaitEnd(j *replay.Job, limit time.Duration) bool {
	return j.Await(limit, &pr.changed, pr.ended)
}

// awaitLaunch waits while the runtime is making a process whose pid is not yet known.
func (pr *process) awaitLaunch(j *replay.Job) bool {
	return j.Await(replay.Forever, &pr.changed, func() bool { return pr.Pid != 0 || pr.Status != state.Starting })
}

// must applies an event that the caller knows the status to allow.
func (pr *process) must(e state.Event) {
	if err := pr.Apply(e); err != nil {
		panic(err)
	}
	pr.signalChange()
}

func (pr *process) signalChange() {
	pr.changed.Signal()
	pr.task.changed.Signal()
}
