// Package child starts, signals and reaps the keeper's children.
//
// Starting, signalling and reaping share one lock. An unreaped child's pid
// cannot be reused, so no signal reaches a bystander and no exit goes to the
// wrong process. The lock is not held while an exit is observed.
package child

import (
	"errors"
	"fmt"
	"maps"
	"os"
	"slices"
	"sync"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/sandboxshim/sandboxshim/internal/sys/uptime"
	"github.com/sandboxshim/sandboxshim/shim/keeper/internal/limits"
)

var (
	// ErrExited reports a signal to a child that has exited.
	ErrExited = errors.New("process already finished")
	// ErrCanceled reports that the caller gave up before the program was started.
	ErrCanceled = errors.New("its file system did not respond in time")
)

// Exit is how and when a child ended.
type Exit struct {
	Pid     int
	Status  unix.WaitStatus
	At      time.Time
	Uptime  uptime.Instant // the same moment
	CPUTime time.Duration
	MaxRSS  uint64 // bytes
}

// Child is a process that the Reaper started or adopted.
type Child struct {
	Pid  int
	Done chan struct{} // closed when Exit is set
	Exit Exit

	reaper  *Reaper
	observe func(Exit)
}

// Reaper reaps all the children of this process.
type Reaper struct {
	mu       sync.Mutex
	children map[int]*Child
	watches  []*Watch // oldest first
	// strays has the exits of unknown children since the oldest watch began.
	strays     map[int]stray
	strayCount uint64
}

type stray struct {
	exit   Exit
	number uint64 // the value of strayCount before it
}

// NewReaper makes this process the parent of its orphaned descendants.
func NewReaper() (*Reaper, error) {
	if err := unix.Prctl(unix.PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0); err != nil {
		return nil, fmt.Errorf("become a subreaper: %w", err)
	}
	return &Reaper{children: map[int]*Child{}, strays: map[int]stray{}}, nil
}

// Start starts a program, unless cancel is closed while its files are out of reach.
func (r *Reaper) Start(path string, argv []string, attr *syscall.ProcAttr, cancel <-chan struct{}) (*Child, error) {
	reached := make(chan struct{})
	go func() {
		touch(path, attr.Dir)
		close(reached)
	}()
	select {
	case <-reached:
	case <-cancel:
		return nil, &os.PathError{Op: "start", Path: argv[0], Err: ErrCanceled}
	}

	r.mu.Lock()
	defer r.mu.Unlock()
	pid, err := syscall.ForkExec(path, argv, attr)
	if err != nil {
		return nil, &os.PathError{Op: "start", Path: argv[0], Err: err}
	}
	return r.track(pid, nil), nil
}

// touch waits for whatever would block a new child's chdir and exec, such as a hung
// network file system. Go suspends the forking thread until the exec without giving
// up its processor, so a wait at that point would stop the whole keeper.
func touch(program, dir string) {
	var stat unix.Stat_t
	_ = unix.Stat(dir, &stat)
	if unix.Stat(program, &stat) != nil || stat.Mode&unix.S_IFMT != unix.S_IFREG {
		return
	}
	if f, err := os.Open(program); err == nil {
		_, _ = f.Read(make([]byte, 1))
		_ = f.Close()
	}
}

func (r *Reaper) track(pid int, observe func(Exit)) *Child {
	c := &Child{Pid: pid, Done: make(chan struct{}), reaper: r, observe: observe}
	r.children[pid] = c
	return c
}

// Reap collects every child that has exited. One goroutine calls it on each SIGCHLD.
func (r *Reaper) Reap() {
	for r.reapOne() {
	}
}

func (r *Reaper) reapOne() bool {
	r.mu.Lock()
	defer r.mu.Unlock()
	exit, err := peek(unix.P_ALL, 0)
	if err != nil || exit.Pid == 0 {
		return false
	}
	if c := r.children[exit.Pid]; c != nil {
		if c.observe != nil {
			// The zombie keeps its pid meanwhile, so a signal to it is harmless.
			r.mu.Unlock()
			c.observe(exit)
			r.mu.Lock()
		}
		delete(r.children, c.Pid)
		c.Exit = exit
		close(c.Done)
	} else if len(r.watches) > 0 {
		r.strays[exit.Pid] = stray{exit, r.strayCount}
		r.strayCount++
	}
	_, _ = unix.Wait4(exit.Pid, nil, unix.WNOHANG, nil)
	return true
}

// Signal signals the child.
func (c *Child) Signal(sig unix.Signal) error { return c.kill(c.Pid, sig) }

// KillGroup kills the process group that the child leads.
func (c *Child) KillGroup() error { return c.kill(-c.Pid, unix.SIGKILL) }

func (c *Child) kill(target int, sig unix.Signal) error {
	c.reaper.mu.Lock()
	defer c.reaper.mu.Unlock()
	if c.reaper.children[c.Pid] != c {
		return ErrExited
	}
	return unix.Kill(target, sig)
}

// Watch remembers the exits of unknown children while a runtime runs: the
// process that it creates can end before the runtime has told us its pid.
type Watch struct {
	reaper     *Reaper
	firstStray uint64 // the number of the first stray that it can see
}

// Watch starts a Watch. Close it when the runtime's process is adopted.
func (r *Reaper) Watch() *Watch {
	r.mu.Lock()
	defer r.mu.Unlock()
	w := &Watch{reaper: r, firstStray: r.strayCount}
	r.watches = append(r.watches, w)
	return w
}

// Adopt takes on a process that became our child during the watch. It calls
// observe with the exit, before the process is reaped unless it already has been.
// No other child is reaped meanwhile, so observe must return soon.
//
// A runtime's helper may outlive the runtime, and be the parent for a moment
// longer. The kernel does not announce a new parent, so Adopt tries until the deadline.
func (w *Watch) Adopt(pid int, deadline time.Time, observe func(Exit)) (*Child, error) {
	for checks := limits.Checks(); ; time.Sleep(checks.Next()) {
		// If another parent has reaped it, a later process with this pid is not the one.
		gone := errors.Is(unix.Kill(pid, 0), unix.ESRCH)
		c, reaped, err := w.adopt(pid, observe)
		if reaped {
			observe(c.Exit)
			close(c.Done)
		}
		if err == nil || gone || time.Now().After(deadline) {
			return c, err
		}
	}
}

func (w *Watch) adopt(pid int, observe func(Exit)) (c *Child, reaped bool, err error) {
	r := w.reaper
	r.mu.Lock()
	defer r.mu.Unlock()
	// If a child has the pid now, a stray with the same pid was an earlier process.
	if _, err := peek(unix.P_PID, pid); err == nil && r.children[pid] == nil {
		return r.track(pid, observe), false, nil
	}
	s, ok := r.strays[pid]
	if !ok || s.number < w.firstStray {
		return nil, false, fmt.Errorf("process %d is not a new child of the shim", pid)
	}
	delete(r.strays, pid)
	return &Child{Pid: pid, Done: make(chan struct{}), Exit: s.exit, reaper: r}, true, nil
}

// Close ends the watch.
func (w *Watch) Close() {
	r := w.reaper
	r.mu.Lock()
	defer r.mu.Unlock()
	i := slices.Index(r.watches, w)
	if r.watches = slices.Delete(r.watches, i, i+1); i == 0 {
		maps.DeleteFunc(r.strays, func(_ int, s stray) bool { return len(r.watches) == 0 || s.number < r.watches[0].firstStray })
	}
}
