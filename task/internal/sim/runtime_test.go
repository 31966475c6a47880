package sim

import (
	"errors"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"github.com/sandboxshim/sandboxshim/internal/protocol/wire"
)

// The runtime's complaints are in runc's words, since the pod reads them.
var (
	errNoContainer = errors.New("container does not exist")
	errNotRunning  = errors.New("container not running")
	errInjected    = errors.New("injected failure")
)

// command is a run of the OCI runtime. It takes a while, has its effect all at
// once, and takes another while for its hooks. It may fail or be killed in either.
type command struct {
	w       *world
	args    []string // from the verb on
	call    *call    // nil if it is unasked, or its call has been answered
	unasked bool
	run     *run
	// mayHang says that something is bound to kill the command, if it never ends by itself.
	mayHang bool
	result  wire.Result
	next    *timer
	done    func(wire.Result) // nil once it has ended
}

// verbAndArgs drops the runtime's global flags.
func verbAndArgs(m *wire.Run) []string {
	return m.Args[slices.Index(m.Args, strings.TrimSuffix(m.Step, "-moved")):]
}

func (w *world) startCommand(m *wire.Run, done func(wire.Result)) *command {
	if m.Path != w.runtimePath {
		done(wire.Result{Fault: wire.FaultOther, Message: "no such file or directory"})
		return nil
	}
	c := &command{w: w, args: verbAndArgs(m), run: w.current[m.Dir[len(bundles):]], call: w.keeper.call(m.Call), unasked: m.Call == 0, done: done}
	c.result.UnixNano = w.Now().UnixNano()
	if w.containers[c.run.id] == c.run && w.strikes(lostState) {
		delete(w.containers, c.run.id)
		c.run.stateUnknown = true
	}
	c.mayHang = m.Timeout > 0 || c.call != nil && (c.call.deadline != 0 || c.call.incidental)
	c.findContainer()
	w.checkCommand(c, m.Timeout)
	if m.Timeout > 0 {
		w.after(m.Timeout, c.kill)
	}
	// Earlier keepers let the command run until its timeout. The model leaves out that it could then reach the next container of its ID.
	predatesEnding, orderedBy := w.keeper.protocol < endsRunsWithServer, w.keeper.link
	orphaned := func() bool { return predatesEnding && c.unasked && orderedBy.closed }
	if m.EndsWithServer && !predatesEnding {
		w.keeper.endingWithLink = append(w.keeper.endingWithLink, c)
	}
	late, hooksLate := w.script.stall(c.args[0])
	c.phase(late, func() {
		// The pod leaves start and delete to finish, on the premise that what takes long is their hooks.
		if verb := c.args[0]; verb != "start" && verb != "delete" && !orphaned() {
			c.findContainer()
		}
		err := c.takeEffect()
		w.tracef("runtime: %v for %s: %v", c.args, c.run.runID, err)
		if err != nil {
			c.end(err)
		} else {
			c.phase(hooksLate, func() { c.end(nil) })
		}
	})
	return c
}

// findContainer goes by the ID alone, which may have passed to a later run.
func (c *command) findContainer() {
	if r := c.w.containers[c.run.id]; r != nil && c.args[0] != "create" {
		c.run = r
	}
}

func (c *command) phase(late time.Duration, then func()) {
	const usual = 10 * time.Millisecond
	delay := c.w.delay(usual, runtimeStall) + late
	switch {
	case c.mayHang && c.w.strikes(runtimeHang):
		then = func() {}
		c.run.excuseRuntime(c.args[0])
	case c.w.strikes(runtimeFailure):
		then = func() { c.end(errInjected) }
		fallthrough
	case delay > usual:
		c.run.excuseRuntime(c.args[0])
	}
	c.next = c.w.after(delay, then)
}

func (c *command) kill() {
	c.result.Fault, c.result.WaitStatus = wire.FaultInterrupted, uint32(unix.SIGKILL)
	c.end(nil)
}

func (c *command) end(err error) {
	if done := c.done; done != nil {
		if err != nil {
			c.result.WaitStatus, c.result.Output = 1<<8, []byte(err.Error())
			c.run.startComplained = c.run.startComplained || c.args[0] == "start"
		}
		c.done = nil
		c.next.stop()
		done(c.result)
	}
}

func (r *run) status() string {
	switch {
	case r.frozen:
		return "paused"
	case !r.init.lives():
		return "stopped"
	case r.init.started:
		return "running"
	}
	return "created"
}

func (c *command) takeEffect() error {
	w, r, verb, status := c.w, c.run, c.args[0], c.run.status()
	switch {
	case verb == "create" && w.containers[r.id] != nil:
		return errors.New("container with given ID already exists")
	case verb == "create":
		w.containers[r.id] = r
		w.spawn(r.init)
		return nil
	case verb == "restore" && slices.Contains(c.args, r.checkpoint):
		w.containers[r.id] = r
		w.spawn(r.init)
		w.startProgram(r.init)
		return nil
	case w.containers[r.id] != r:
		return errNoContainer
	}
	switch verb {
	case "start":
		if w.script.startFails {
			r.excuseRuntime(verb)
			return errInjected
		}
		if status != "created" {
			return fmt.Errorf("cannot start a container in the %s state", status)
		}
		w.startProgram(r.init)
	case "exec":
		if status == "stopped" || status == "paused" {
			return fmt.Errorf("cannot exec in a %s container", status)
		}
		if !r.files[c.args[2]] {
			return errors.New("no such file or directory")
		}
		w.spawn(c.call.subject)
		w.startProgram(c.call.subject)
	case "pause":
		if status == "stopped" || status == "paused" {
			return errNotRunning
		}
		r.frozen = true
	case "resume":
		if status != "paused" {
			return errors.New("container not paused")
		}
		w.thaw(r)
	case "checkpoint":
		if r.files[c.args[slices.Index(c.args, "--work-path")+1]+"/dump.log"] = true; w.script.criuFails {
			return errInjected
		}
	case "state":
		c.result.Output = fmt.Appendf(nil, "%s{\n  \"status\": %q\n}", []string{"", "level=warning msg={}\n"}[w.rand.IntN(2)], status)
	case "ps":
		c.result.Output = fmt.Appendf(nil, "[%d]", r.init.pid)
	case "kill":
		signal, _ := strconv.Atoi(c.args[len(c.args)-1])
		return c.signal(unix.Signal(signal), c.args[1] == "--all")
	case "delete":
		if w.script.deleteFails {
			r.excuseRuntime(verb)
			return errInjected
		}
		if (status == "running" || status == "paused") && c.args[1] != "--force" {
			return fmt.Errorf("cannot delete container %s that is not stopped: %s", r.id, status)
		}
		_ = c.signal(unix.SIGKILL, true)
		delete(w.containers, r.id)
	}
	return nil
}

func (c *command) signal(signal unix.Signal, all bool) error {
	if all {
		for _, p := range c.run.execs {
			c.w.signal(p, signal)
		}
	} else if !c.run.init.lives() {
		return errNotRunning
	}
	if c.w.signal(c.run.init, signal); signal == unix.SIGKILL {
		c.w.thaw(c.run)
	}
	return nil
}
