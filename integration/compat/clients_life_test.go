//go:build compat

package compat

import (
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"strconv"
	"strings"

	"github.com/containerd/containerd/api/events"

	"github.com/sandboxshim/sandboxshim/integration/internal/harness"
	"github.com/sandboxshim/sandboxshim/ledger"
)

// The exit codes of the containers. Each way to end has its own.
const (
	codeOfExec     = 5
	codeOfFirstRun = 41
	codeOfExit     = 42
	codeOfSIGTERM  = 43
	codeOfSIGUSR1  = 44
	codeOfSIGKILL  = 137
)

// bulkLines is more than a container's pipe and its FIFO hold together.
const bulkLines = 10000

// A life takes one container from its start to its removal, and knows what a user should see on the way.
// The container has no script of its own. It runs the steps that it is told, as they are told.
type life struct {
	*transcript
	name, id string
	// pod is set by crictl's driver.
	pod string
	pid int

	// session is the command that has the container's streams, if any does.
	session *command
	// wantShown is what the session should have shown, or what waits in the FIFOs for the next one.
	wantShown, wantLogged output
	// logging is false while nothing passes the output on to the log.
	logging bool
	// exits are the codes of the runs that have ended.
	exits []string
	// over is set once the last run has ended, and wantState is what the client should say then.
	over      bool
	wantState string
	// abandoned is set if a step went wrong that the rest depend on.
	abandoned bool
	removed   bool
	marks     int
}

func newLife(s *site, name string, r row) *life {
	return &life{transcript: &transcript{site: s, row: r}, name: name, logging: !r.has(noLog)}
}

// workloadArgs are the container's arguments.
func (l *life) workloadArgs() []string { return []string{"follow", l.name + ".steps"} }

// must abandons the life unless ok.
func (l *life) must(ok bool) { l.abandoned = l.abandoned || !ok }

// steps runs each step until the life is abandoned.
func (l *life) steps(steps ...func()) {
	for _, step := range steps {
		if !l.abandoned {
			step()
		}
	}
}

// begin is the part of the life before the change of the host.
func (l *life) begin() {
	l.steps(l.start, func() { l.greet("first") })
	// No shim can start a task without a place for its bundle, so then the change meets the second run.
	if l.change.blocksNewTasks && !l.row.has(noRestart) {
		l.steps(l.failAndRestart)
	}
	l.steps(l.getReadyForChange)
}

// carryOn is the part of the life on the changed host.
func (l *life) carryOn() {
	if l.change.applyEach != nil && !l.abandoned {
		l.change.applyEach(l)
	}
	if l.change.endsRunWith != 0 {
		l.steps(l.noticeEnd)
	} else {
		l.steps(l.noticeChange, l.reattach, l.finishInput)
		if !l.row.has(noRestart) && len(l.exits) == 0 {
			l.steps(l.failAndRestart)
		}
	}
	if !l.over {
		l.steps(l.pauseAndResume, l.exec, l.probeVolume, l.end)
	}
	if !l.needsRoomToExit() {
		l.steps(l.checkEnd, l.remove)
	}
}

// finish is the part of the life after the change has been undone.
func (l *life) finish() {
	if l.needsRoomToExit() {
		l.steps(l.checkEnd, l.remove)
	}
	l.steps(l.checkEvents, l.checkLedger)
	if !l.removed {
		l.expect("remove by force", l.driver.remove(l, true))
	}
}

// needsRoomToExit is true for CRI, which tells of an exit only when it has saved it in containerd's root.
func (l *life) needsRoomToExit() bool {
	return l.client.name == crictlClient.name && l.change.fills == rootDir
}

func (l *life) start() {
	var err error
	if l.session, err = l.driver.start(l); err != nil {
		l.must(l.expect("start", err))
	}
}

// tell gives the container steps, and returns when it has taken them.
func (l *life) tell(what, steps string) {
	path := filepath.Join(l.SharedDir(), l.name+".steps")
	l.Must(os.WriteFile(path+".new", []byte(steps), 0o666))
	l.Must(os.Rename(path+".new", path))
	l.must(l.await(what, "begun", func() (string, error) {
		if _, err := os.Stat(path); err != nil {
			return "begun", nil
		}
		if l.session != nil && l.session.ended() {
			return "", lasting{l.session.failure()}
		}
		return "not begun", nil
	}))
}

// do returns when the container has done the steps.
func (l *life) do(what, steps string) {
	l.marks++
	mark := fmt.Sprint(l.name, ".done.", l.marks)
	l.steps(func() { l.tell(what, steps+" mark "+mark) }, func() {
		l.seen = l.seen[:len(l.seen)-1] // the step has one observation, which is the later
		l.must(l.await(what, "done", func() (string, error) {
			if l.Marks(mark) == 0 {
				return "not done", nil
			}
			return "done", nil
		}))
	})
}

// wrote notes that the container has written something, or will.
func (l *life) wrote(stdout, stderr string) {
	if l.row.has(terminal) {
		stdout, stderr = stderr+stdout, ""
	}
	// ctr sends the output either to a log or to its own streams.
	if l.session != nil && l.client.name != ctrClient.name || !l.logging {
		l.wantShown = output{l.wantShown.stdout + stdout, l.wantShown.stderr + stderr}
	}
	if l.logging {
		l.wantLogged = output{l.wantLogged.stdout + stdout, l.wantLogged.stderr + stderr}
	}
}

func (l *life) checkOutput(when string) {
	if l.session != nil {
		l.await("output "+when, l.wantShown.String(), func() (string, error) { return l.session.output().String(), nil })
	}
	if !l.row.has(noLog) {
		l.await("log "+when, l.wantLogged.String(), func() (string, error) {
			logged, err := l.driver.log(l)
			return logged.String(), err
		})
	}
}

func (l *life) checkState(when, want string) bool {
	return l.await("state "+when, want, func() (string, error) { return l.driver.state(l) })
}

// greet makes a new run show that it works.
func (l *life) greet(run string) {
	l.do(run+" run", fmt.Sprintf("trap TERM %d trap USR1 %d", codeOfSIGTERM, codeOfSIGUSR1))
	l.steps(l.identify, func() {
		// Only an answer shows that crictl has attached. What comes before that, it does not get.
		if l.session != nil && l.row.has(withStdin) {
			l.tell("read a first line", "line")
			l.enter("hello\n")
			l.checkOutput("of the first line")
		}
	}, func() {
		l.do("write in the "+run+" run", "warn oops-"+run+" echo "+run)
		l.wrote(run+"\n", "oops-"+run+"\n")
	}, func() {
		l.checkOutput("of the " + run + " run")
	})
}

// identify finds the container's ID and the run's process.
func (l *life) identify() {
	var err error
	if l.id == "" {
		if l.id, err = l.driver.id(l); err != nil {
			l.must(l.expect("inspect", err))
			return
		}
	}
	for _, p := range l.Processes() {
		if len(p.Args) == 3 && p.Args[2] == l.workloadArgs()[1] {
			l.pid = p.Pid
		}
	}
	// containerd loses an event that is on its way when it stops.
	if len(l.exits) == 0 {
		l.AwaitEvent("/tasks/start", l.id, "")
	}
}

// enter types a line, which the container is to copy.
func (l *life) enter(line string) {
	_, _ = io.WriteString(l.session.stdin, line)
	l.wrote(line, "")
	if l.row.has(terminal) {
		l.wrote(line, "") // the terminal's echo
	}
}

// readsInput reports whether the container is reading its input when the host changes.
func (l *life) readsInput() bool {
	return l.row.has(withStdin) && len(l.exits) == 0 && l.change.name != exitDuringOutage.name
}

// inputCanEnd reports whether the container's input is to be closed. Only the command that started it does that.
func (l *life) inputCanEnd() bool {
	return l.row.has(withStdin, attached, noTerminal) && !l.losesSession()
}

// losesSession reports whether the change takes away the daemon that the client is connected to.
func (l *life) losesSession() bool {
	if l.client.isDocker() {
		return l.change.cutsOff == dockerd
	}
	return l.change.cutsOff == containerdDaemon
}

func (l *life) getReadyForChange() {
	switch {
	case !l.readsInput():
	case l.change.endsRunWith != 0:
		// If the change ends the input, then the container claims a success that it has not earned.
		l.tell("read input", "cat exit 0")
	case l.inputCanEnd():
		l.tell("read input", "cat")
	default:
		l.tell("read input", "line")
	}
	if l.row.has(pausedAcross) {
		l.pause()
		if l.change.name == exitDuringOutage.name {
			l.resume() // or it could not exit
		}
	}
}

// loseSession waits until the client has noticed that its daemon is gone.
func (l *life) loseSession() {
	if l.session == nil || l.abandoned {
		return
	}
	_, err := l.session.wait()
	l.must(l.expect("the client ends with its daemon", err))
	l.session, l.wantShown = nil, output{}
	// An attached nerdctl feeds the log itself.
	l.logging = l.logging && l.client.name != nerdctlClient.name
}

func (l *life) noticeChange() {
	if l.row.has(pausedAcross) {
		l.must(l.checkState("after the change", "paused"))
		l.steps(l.resume)
	} else {
		l.must(l.checkState("after the change", "running"))
	}
}

// noticeEnd deals with a change that has ended the run.
func (l *life) noticeEnd() {
	l.runEnded("by the change", l.change.endsRunWith)
	// containerd drops the task of a dead shim, and its restart monitor takes a missing task for a success.
	taskIsGone := l.client.hasNoDaemon && l.change.name == shimIsKilled.name
	switch {
	case taskIsGone && !l.row.has(restartAlways):
		l.over, l.wantState = true, noTask
	case l.row.has(noRestart):
		l.over = true
	default:
		l.steps(l.restarted)
	}
}

// reattach attaches to a container that has no session, if there is no other way to its streams.
func (l *life) reattach() {
	if l.session == nil && (l.readsInput() || !l.logging) {
		l.session = l.driver.attach(l)
	}
}

func (l *life) finishInput() {
	if l.readsInput() {
		l.enter("typed\n")
		if l.inputCanEnd() {
			_ = l.session.stdin.Close()
		}
	}
	l.do("write after the change", "warn oops-changed echo changed")
	l.wrote("changed\n", "oops-changed\n")
	l.steps(func() { l.checkOutput("after the change") })
}

func (l *life) failAndRestart() {
	l.tell("fail", fmt.Sprint("exit ", codeOfFirstRun))
	l.steps(func() { l.runEnded("of the first run", codeOfFirstRun) }, l.restarted)
}

// runEnded checks what becomes of the process and the session at the end of a run.
func (l *life) runEnded(which string, code int) {
	l.exits = append(l.exits, strconv.Itoa(code))
	l.wantState = fmt.Sprint("exited ", code)
	l.must(l.await("end "+which, "ended", func() (string, error) {
		if l.Alive(l.pid) {
			return "still runs", nil
		}
		return "ended", nil
	}))
	if l.session == nil || l.abandoned {
		return
	}
	want := strconv.Itoa(code)
	switch l.client.name {
	case crictlClient.name:
		want = "0" // CRI tells an attached client nothing of the exit
	case ctrClient.name:
		l.wantState = noTask // an attached ctr deletes the task
	}
	if !l.needsRoomToExit() {
		l.await("exit code "+which, want, l.session.status)
	}
	l.await("output at the end "+which, l.wantShown.String(), func() (string, error) { return l.session.output().String(), nil })
	l.session = nil
}

func (l *life) restarted() {
	l.logging = true
	l.greet("second")
}

func (l *life) pause() {
	l.must(l.expect("pause", l.driver.(pauser).pause(l)) && l.checkState("after pause", "paused"))
}

func (l *life) resume() {
	l.must(l.expect("resume", l.driver.(pauser).resume(l)) && l.checkState("after resume", "running"))
}

func (l *life) pauseAndResume() {
	if l.row.has(pausedAfter) {
		l.steps(l.pause, l.resume)
	}
}

func (l *life) exec() {
	if l.row.has(noExec) {
		return
	}
	// The process stays until its output has been seen, since a terminal's last words race with the exit in every client.
	release := l.name + ".exec"
	steps := fmt.Sprintf("/workload warn oops-exec echo inside line await %s exit %d", release, codeOfExec)
	exec := l.driver.exec(l, l.row.has(terminalExec), strings.Fields(steps)...)
	shows := func(step string, want output) bool {
		return l.await(step, want.String(), func() (string, error) {
			if exec.ended() {
				return "", lasting{exec.failure()}
			}
			return exec.output().String(), nil
		})
	}
	want, answer := output{"inside\n", "oops-exec\n"}, "typed\n"
	if l.row.has(terminalExec) {
		want, answer = output{stdout: "oops-exec\ninside\n"}, "typed\ntyped\n"
	}
	if !shows("exec", want) {
		_ = exec.cmd.Process.Kill()
		return
	}
	_, _ = io.WriteString(exec.stdin, "typed\n")
	shows("input of the exec", output{want.stdout + answer, want.stderr})
	l.Must(l.Trigger(release))
	l.await("exit code of the exec", strconv.Itoa(codeOfExec), exec.status)
}

// volume is a directory in the node with a mount below it.
func (s *site) volume() string { return filepath.Join(s.Dir, "volume") }

func (s *site) mountVolume() {
	s.Must(s.Mount("tmpfs", filepath.Join(s.volume(), "sub"), "tmpfs", 0, ""))
}

func (l *life) probeVolume() {
	if l.row.has(noVolume) {
		return
	}
	submount := "read-only"
	if l.row.has(topReadOnly) {
		submount = "writable"
	}
	// The verdicts go to a file, so that a wrong one is not counted against the output as well.
	verdicts := l.name + ".volume"
	l.do("write to the volume", fmt.Sprintf("probe /v/file %s probe /v/sub/file %[1]s", verdicts))
	content, err := os.ReadFile(filepath.Join(l.SharedDir(), verdicts))
	l.seen = append(l.seen, observe("volume and submount", "read-only "+submount, strings.Join(strings.Fields(string(content)), " "), err))
}

// end ends the last run right after a burst of output, so that a reader is behind at the exit.
func (l *life) end() {
	burst := fmt.Sprint("count 0 ", bulkLines)
	l.wrote(numbered(bulkLines), "")
	if l.client.stopsReadingAtExit {
		l.do("write much", burst)
		l.checkOutput("before the end")
		burst = ""
	}
	code, ask := codeOfSIGTERM, l.driver.stop
	switch {
	case l.row.has(exits):
		l.tell("exit", fmt.Sprint(burst, " exit ", codeOfExit))
		l.steps(func() { l.runEnded("of the last run", codeOfExit) })
		return
	case l.row.has(stopSignal):
		code = codeOfSIGUSR1
	case l.row.has(killed):
		code, ask = codeOfSIGKILL, l.driver.kill
	}
	l.do("write at the end", burst)
	l.steps(func() {
		if stop := ask(l); !l.needsRoomToExit() {
			l.must(l.await("exit code of the stop", "0", stop.status))
		}
	}, func() { l.runEnded("of the last run", code) })
}

func (l *life) checkEnd() {
	l.must(l.checkState("at the end", l.wantState))
	l.steps(func() { l.checkOutput("at the end") })
}

func (l *life) remove() { l.removed = l.expect("remove", l.driver.remove(l, false)) }

// checkEvents compares the codes in the exit events. A repeat of an event is no difference.
func (l *life) checkEvents() {
	// The test's own subscription comes too late for the event of an exit during an outage.
	if l.change.name == exitDuringOutage.name {
		return
	}
	l.await("exit events", strings.Join(l.exits, " "), func() (string, error) {
		var codes []string
		for _, event := range harness.Distinct(initExits(l.Events.Of(l.id))) {
			codes = append(codes, fmt.Sprint(event.Payload.(*events.TaskExit).ExitStatus))
		}
		return strings.Join(codes, " "), nil
	})
}

// checkLedger has no counterpart under the stock shim. The ledger must agree with what the client was told.
func (l *life) checkLedger() {
	if l.runtime == harness.StockRuntime {
		return
	}
	want := strings.Join(l.exits, " ")
	if l.change.name == exitDuringOutage.name {
		want = strings.Replace(want, l.exits[0], l.exits[0]+" (during an outage)", 1)
	}
	l.await("ledger", want, func() (string, error) {
		listing, err := l.Ledger(ledger.Query{ID: l.id})
		var codes []string
		for _, record := range listing.Records {
			code := "unknown"
			if record.ExitCode != nil {
				code = fmt.Sprint(*record.ExitCode)
			}
			if record.DuringOutage {
				code += " (during an outage)"
			}
			codes = append(codes, code)
		}
		for _, problem := range listing.Problems {
			err = errors.Join(err, problem)
		}
		return strings.Join(codes, " "), err
	})
}

// logPath is where a log goes that the client does not keep itself.
func (l *life) logPath() string { return filepath.Join(l.Dir, l.name+".log") }

// loggerURI names the workload as a logging binary.
func (l *life) loggerURI() string {
	step := "log"
	if l.row.has(slowLog) {
		step = "slow-log"
	}
	return fmt.Sprintf("binary://%s?%s=%s", harness.Workload(), step, l.logPath())
}

// loggerOutput returns what that logging binary has got.
func (l *life) loggerOutput() (output, error) {
	stdout, outErr := os.ReadFile(l.logPath() + ".stdout")
	stderr, errErr := os.ReadFile(l.logPath() + ".stderr")
	return output{string(stdout), string(stderr)}, errors.Join(outErr, errErr)
}
