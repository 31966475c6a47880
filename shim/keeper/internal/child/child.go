// Package child starts, signals and reaps the keeper's children.
//
// Starting, signalling and reaping share one lock. An unreaped child's pid
// cannot be reused, so no signal reaches a bystander and no exit goes to the
// wrong process.
package child

import (
	"errors"
	"fmt"
	"os"
	"slices"
	"sync"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
)

const adoptRetry = 5 * time.Millisecond

// ErrExited reports a signal to a child that has exited.
var ErrExited = errors.New("process already finished")

// Exit is how and when a child ended.
type Exit struct {
	Pid     int
	Status  unix.WaitStatus
	At      time.Time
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
	watches  []*Watch
}

// NewReaper makes this process the parent of its orphaned descendants.
func NewReaper() (*Reaper, error) {
	if err := unix.Prctl(unix.PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0); err != nil {
		return nil, fmt.Errorf("become a subreaper: %w", err)
	}
	return &Reaper{children: map[int]*Child{}}, nil
}

// Start starts a program.
func (r *Reaper) Start(path string, argv []string, attr *syscall.ProcAttr) (*Child, error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	pid, err := syscall.ForkExec(path, argv, attr)
	if err != nil {
		return nil, &os.PathError{Op: "start", Path: argv[0], Err: err}
	}
	return r.track(pid, nil), nil
}

func (r *Reaper) track(pid int, observe func(Exit)) *Child {
	c := &Child{Pid: pid, Done: make(chan struct{}), reaper: r, observe: observe}
	r.children[pid] = c
	return c
}

// Reap collects every child that has exited. Call it on SIGCHLD.
func (r *Reaper) Reap() {
	r.mu.Lock()
	defer r.mu.Unlock()
	for {
		exit, err := peek(unix.P_ALL, 0)
		if err != nil || exit.Pid == 0 {
			return
		}
		if c := r.children[exit.Pid]; c != nil {
			r.finish(c, exit)
		} else {
			for _, w := range r.watches {
				w.strays[exit.Pid] = exit
			}
		}
		_, _ = unix.Wait4(exit.Pid, nil, unix.WNOHANG, nil)
	}
}

func (r *Reaper) finish(c *Child, exit Exit) {
	delete(r.children, c.Pid)
	c.Exit = exit
	if c.observe != nil {
		c.observe(exit)
	}
	close(c.Done)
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
	reaper *Reaper
	strays map[int]Exit
}

// Watch starts a Watch. Close it when the runtime's process is adopted.
func (r *Reaper) Watch() *Watch {
	r.mu.Lock()
	defer r.mu.Unlock()
	w := &Watch{reaper: r, strays: map[int]Exit{}}
	r.watches = append(r.watches, w)
	return w
}

// Adopt takes on a process that became our child during the watch. It calls
// observe with the exit, before the process is reaped unless it already has been.
// The Reaper is locked meanwhile.
//
// A runtime's helper may outlive the runtime, and be the parent for a moment
// longer. The kernel does not announce a new parent, so Adopt tries until the deadline.
func (w *Watch) Adopt(pid int, deadline time.Time, observe func(Exit)) (*Child, error) {
	for {
		// Whoever gets the number of a process that another has reaped is not the one.
		gone := errors.Is(unix.Kill(pid, 0), unix.ESRCH)
		c, err := w.adopt(pid, observe)
		if err == nil || gone || time.Now().After(deadline) {
			return c, err
		}
		time.Sleep(adoptRetry)
	}
}

func (w *Watch) adopt(pid int, observe func(Exit)) (*Child, error) {
	r := w.reaper
	r.mu.Lock()
	defer r.mu.Unlock()
	// A present child outranks a stray, which had the number before it.
	if _, err := peek(unix.P_PID, pid); err == nil && r.children[pid] == nil {
		return r.track(pid, observe), nil
	}
	exit, ok := w.strays[pid]
	if !ok {
		return nil, fmt.Errorf("process %d is not a new child of the shim", pid)
	}
	for _, other := range r.watches {
		delete(other.strays, pid)
	}
	c := &Child{Pid: pid, Done: make(chan struct{}), Exit: exit, reaper: r}
	observe(exit)
	close(c.Done)
	return c, nil
}

// Close ends the watch.
func (w *Watch) Close() {
	r := w.reaper
	r.mu.Lock()
	defer r.mu.Unlock()
	r.watches = slices.DeleteFunc(r.watches, func(other *Watch) bool { return other == w })
}
