package sim

import (
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/containerd/containerd/api/events"
	api "github.com/containerd/containerd/api/runtime/task/v3"
	"github.com/containerd/containerd/api/types"
	tasktypes "github.com/containerd/containerd/api/types/task"
	"github.com/containerd/ttrpc"
	"golang.org/x/sys/unix"
	"google.golang.org/grpc/codes"
	"google.golang.org/protobuf/proto"

	"github.com/sandboxshim/sandboxshim/internal/protocol/wire"
	"github.com/sandboxshim/sandboxshim/internal/server/timeouts"
	"github.com/sandboxshim/sandboxshim/task/internal/disk"
)

// hearsay is what clients have asked of a process, and what they have been told.
type hearsay struct {
	killAsked, sigkillAsked, deleteAsked bool
	pokesAsked, pokesTold                int
	closeAsked                           bool
	// startFailedForCRI says that the Start has failed of a task which CRI may have been told is running.
	startFailedForCRI bool
	// The keeper has taken the commits that answer a CloseIO and a Start, and the one that settles the exit.
	closeAnswered, startAnswered, settled bool

	createTold, startTold, exitTold, deleteTold bool
	name, keeperStdout                          string // the keeper's
	exitEvent                                   *event
	killedUnannounced                           bool
	// settledBy is the pod that told of the exit, and flushed says that the readers have had their time since.
	settledBy *link
	flushed   bool
	// deletedAt is when a Delete succeeded.
	deletedAt time.Duration
}

// excuses are the faults that a guarantee makes an exception for.
type excuses struct {
	// exitWriteTroubled: an exit is reported anyway if the ledger's disk fails or stalls.
	exitWriteTroubled bool
	// unmountTroubled and removalTroubled: a Create that is undone tries each step once, and waits for none that is stuck.
	unmountTroubled, removalTroubled bool
	// fileRemovalLost: a temporary file is removed once, and otherwise goes with the bundle.
	fileRemovalLost bool
	// logTroubled: a process whose log cannot be made does not start.
	logTroubled bool
	// stateUnknown: the runtime may have been unable to say in time whether a container has started.
	stateUnknown, startComplained bool
	// slowLink: the result of a step may have come after the server had stopped waiting for it.
	slowLink bool
}

func (e *excuses) excuseDisk(op any) {
	switch op.(type) {
	case disk.Finish:
		e.exitWriteTroubled = true
	case disk.CreateLog, disk.MakeFIFOs:
		e.logTroubled = true
	case disk.Unmount:
		e.unmountTroubled = true
	}
}

func (e *excuses) excuseRuntime(verb string) {
	e.removalTroubled = e.removalTroubled || verb == "delete"
	e.stateUnknown = e.stateUnknown || verb == "state"
}

// exitCondemned reports whether the settling of an exit has been blamed for crashes. It is then only told.
func (w *world) exitCondemned(p *process) bool {
	return w.crashLog.condemned("exit of process " + p.name)
}

func (p *process) announced() bool    { return p.startTold || p.isInit() && p.createTold }
func (p *process) takenOver() bool    { return p.isInit() && p.stdout == criFIFO }
func (p *process) mayBeDeleted() bool { return p.deleteAsked || p.run.init.deleteAsked }

// mustBeWithheld reports whether CRI or dockerd has a backlog to read before it may hear of an exit.
func (w *world) mustBeWithheld(p *process) bool {
	r := p.run
	if !p.isInit() || !r.drainsFirst() || w.unread(p) == 0 {
		return false
	}
	return !p.sigkillAsked && !p.deleteAsked && !w.exitCondemned(p) && !w.crashLog.condemned("withheld exit of run "+r.runID)
}

// checkDisclosure is for whatever tells of an exit.
func (w *world) checkDisclosure(p *process, where string) {
	if w.mustBeWithheld(p) {
		w.failf("%s tells of the exit of %v before its reader has caught up", where, p)
	}
}

func (w *world) noteRequest(c *call, m proto.Message) {
	p := c.subject
	w.tally.requests++
	p.run.asked[c.Method]++
	c.askedAfterCreate = p.createTold
	c.mustFind = p.createTold && !p.mayBeDeleted()
	switch m := m.(type) {
	case *api.DeleteRequest:
		p.deleteAsked = true
	case *api.CloseIORequest:
		p.closeAsked = true
	case *api.KillRequest:
		if c.signal, c.all = unix.Signal(m.GetSignal()), m.GetAll(); c.signal == poke {
			p.pokesAsked++
		} else {
			p.killAsked, p.sigkillAsked = true, p.sigkillAsked || c.signal == unix.SIGKILL
		}
	}
	change := c.Method == "Pause" || c.Method == "Resume" || c.Method == "Update" || c.Method == "Kill" && c.signal != unix.SIGKILL
	c.incidental = change && c.mustFind && p.run.ending
}

// checkTruth is the first two guarantees: an exit that anyone is given is the real one.
func (w *world) checkTruth(p *process, where string, code uint32, at time.Time) {
	if !p.dead {
		w.failf("%s says that %v has exited with %d, but it runs", where, p, code)
	} else if code != p.exitCode() || !at.Equal(p.diedAt) {
		w.failf("%s says that %v exited with %d at %v, but it was %d at %v", where, p, code, at.Sub(epoch), p.exitCode(), p.diedAt.Sub(epoch))
	}
}

// checkExit adds the third guarantee for what a client hears.
func (w *world) checkExit(p *process, where string, code uint32, at time.Time) {
	// An exec whose start was never announced has no exit to give, unless it goes with its task after a real one.
	if !p.isInit() && !p.startTold && (!p.dead || !p.run.init.deleteTold || !at.Equal(p.diedAt)) {
		if code != 255 && (where != "Delete" || code != 0) || at.Before(epoch) {
			w.failf("%s gives %v, which never started, the code %d at %v", where, p, code, at)
		}
		return
	}
	w.checkTruth(p, where, code, at)
	if r := p.run; p.isInit() && !r.recorded() && !r.exitWriteTroubled && !w.exitCondemned(p) {
		w.failf("%s tells of the exit of %v, which is not on disk", where, p)
	}
}

// checkKill is the rest of the second guarantee: no process dies of the shim unasked.
func (w *world) checkKill(p *process) {
	switch init := p.run.init; {
	case p.killAsked:
	case !p.isInit() && (init.killAsked || init.doomed):
	case !init.startTold && (init.deleteAsked || init.startFailedForCRI):
	case p.isInit() && !p.createTold, !p.isInit() && !p.startTold:
		p.killedUnannounced = true // which is right only if its request fails
	default:
		w.failf("%v is killed, and no client has asked for that", p)
	}
}

// checkSeal and checkRelease are the server's part in the fourth guarantee.
func (w *world) checkSeal(p *process, cut bool) {
	if cut && (!p.isInit() || !p.run.readByDocker() || w.mustBeWithheld(p)) {
		w.failf("the output of %v is cut short, though its reader has time", p)
	}
	if p.announced() && (!p.dead || !p.isInit() && !p.terminal) {
		w.failf("the output of %v is sealed while more may come", p)
	}
}

func (w *world) checkRelease(p *process) {
	if p.announced() && (!p.mayBeDeleted() || !p.dead && !p.run.init.dead) {
		w.failf("the output of %v is released before its time", p)
	}
}

func (w *world) checkPoke(p *process) {
	if p.pokes++; p.pokes > p.pokesAsked {
		w.failf("%v gets %d signals for %d requests", p, p.pokes, p.pokesAsked)
	}
}

// methodOf has the commands that only a request may run, and only once.
var methodOf = map[string]string{
	"create": "Create", "start": "Start", "exec": "Start", "pause": "Pause", "update": "Update",
	"checkpoint": "Checkpoint", "restore": "Start",
}

func (w *world) checkCommand(c *command, timeout time.Duration) {
	r, verb := c.run, c.args[0]
	if r.recovered {
		w.failf("%v is run for %s, which has no container", c.args, r.runID)
	}
	if c.unasked && verb != "delete" && (timeout == 0 || timeout > timeouts.CleanUp) {
		w.failf("%v may outlast %s, and reach the next container of that ID", c.args, r.runID)
	}
	if method, ok := methodOf[verb]; ok {
		if r.ran[method]++; r.ran[method] > r.asked[method] {
			w.failf("the runtime is run %d times for %d %s requests of %s", r.ran[method], r.asked[method], method, r.runID)
		}
	}
	if verb == "exec" && !r.files[c.args[2]] {
		// An earlier server may have given the Start up, and died before it could say so.
		start := c.call
		givenUp := start.answered || start.Abandoned || start.deadline != 0 && start.deadline <= w.now || start.subject.mayBeDeleted() || r.logTroubled
		if !givenUp {
			w.failf("the spec of %v is gone before its start", start.subject)
		}
	}
}

// checkSteps is for a call that is over. Only start and delete are left to finish, for their hooks.
func (w *world) checkSteps(c *call) {
	for _, s := range c.steps {
		if s.result == nil && s.name != "start" && s.name != "delete" {
			w.failf("%v leaves the runtime's %s running", c, s.name)
		}
	}
}

// checkInterrupt lets the poststop hooks of a Delete outlast its deadline, since a retry joins them.
func (w *world) checkInterrupt(c *call, s *step) {
	if s.name == "delete" && c.deadline != 0 && !w.crashLog.condemned(c.job()) {
		w.failf("the hooks of %v are killed", c)
	}
}

// checkBackOff is for a step of a call. One that may have crashed a server must first let the next serve others.
func (w *world) checkBackOff(l *link, c *call) {
	if w.now < l.began+timeouts.CrashRetry && !l.closed && l.Crashes(jobName(c.job())) > 0 {
		w.failf("%v is tried again at once, though it may have crashed the server", c)
	}
}

// checkSpool wants the node's limits for all output, and no spool for an exec whose client never comes back.
func (w *world) checkSpool(p *process, stdio wire.Stdio) {
	limit := int64(spoolLimit)
	if !p.isInit() && p.run.drainsFirst() {
		limit = 0
	}
	if stdio.SpoolLimit != limit || stdio.SpoolTotal != spoolTotal || stdio.SpoolLockFile != lockFile {
		w.failf("%v gets the wrong limits for its spool: %+v", p, stdio)
	}
}

func (w *world) checkCloseStdin(p *process) {
	if !p.closeAsked {
		w.failf("the input of %v is closed, and no client has asked for that", p)
	}
}

// checkInput is for a call that is over. A process whose input was closed before its start must not wait for more.
func (w *world) checkInput(c *call) {
	p, succeeded := c.subject, c.answered && c.code == codes.OK
	p.closeAnswered = p.closeAnswered || succeeded && c.Method == "CloseIO"
	p.startAnswered = p.startAnswered || succeeded && c.Method == "Start"
	if adopted := w.keeper.processes[p.name]; p.closeAnswered && p.startAnswered && p.lives() && adopted != nil && !adopted.inputClosed {
		w.failf("the input of %v is still open after %v", p, c)
	}
}

// checkCommit checks all that a commit tells, at the moment that it leaves the server.
func (w *world) checkCommit(l *link, m *wire.Commit) {
	for _, name := range m.Settled {
		if p := w.keeper.processes[name]; p != nil && p.settledBy == nil {
			p.settledBy = l
		}
	}
	for _, record := range m.Records {
		if strings.HasPrefix(record.Key, "event/") && len(record.Value) > 0 {
			id, envelope := record.Key[strings.LastIndexByte(record.Key, '/')+1:], decode[types.Envelope](w, record.Value)
			w.checkEvent(w.current[id], envelope.GetTopic(), envelope.GetEvent().GetValue())
			w.noteEvent(w.current[id], envelope)
		}
	}
	if m.Call == 0 {
		return
	}
	if c := w.keeper.call(m.Call); c == nil || c.answered {
		w.failf("call %d is answered twice", m.Call)
	} else {
		w.checkAnswer(c, m.Response, false)
	}
}

func decode[T any, M interface {
	*T
	proto.Message
}](w *world, b []byte) M {
	m := M(new(T))
	if err := proto.Unmarshal(b, m); err != nil {
		w.failf("decode %T: %v", m, err)
	}
	return m
}

func (w *world) checkEvent(r *run, topic string, value []byte) {
	w.tracef("server: tells %s of %s", topic, r.runID)
	r.told[topic]++
	init := r.init
	// first sets a flag that must not have been set, after another that must.
	first := func(flag *bool, inOrder bool) {
		if *flag || !inOrder {
			w.failf("the event %s of %s is repeated, untrue or out of order", topic, r.runID)
		}
		*flag = true
	}
	// CRI and dockerd may hear of an OOM kill again when they delete the task.
	if topic == "/tasks/oom" && r.drainsFirst() && init.deleteAsked && init.exitTold && r.oomKills > 0 {
		return
	}
	if init.deleteTold || !init.createTold && topic != "/tasks/create" {
		w.failf("the event %s lies outside the life of %s", topic, r.runID)
	}
	switch topic {
	case "/tasks/create":
		first(&init.createTold, decode[events.TaskCreate](w, value).GetPid() == init.pid && !init.killedUnannounced)
	case "/tasks/start":
		first(&init.startTold, !init.exitTold && (init.started || init.dead))
	case "/tasks/exec-added":
		first(&r.process(decode[events.TaskExecAdded](w, value).GetExecID()).createTold, !init.exitTold)
	case "/tasks/exec-started":
		e := decode[events.TaskExecStarted](w, value)
		p := r.process(e.GetExecID())
		first(&p.startTold, p.createTold && p.started && e.GetPid() == p.pid && !p.killedUnannounced)
		w.tally.execs++
	case "/tasks/oom":
		if uint64(r.told[topic]) > r.oomKills || init.exitTold && !r.recovered {
			w.failf("an OOM event of %s is untrue or late", r.runID)
		}
	case "/tasks/exit":
		e := decode[events.TaskExit](w, value)
		p := r.process(e.GetID())
		first(&p.exitTold, (p.isInit() || p.startTold) && e.GetPid() == p.pid)
		w.checkDisclosure(p, "the exit event")
		w.checkExit(p, "the exit event", e.GetExitStatus(), e.GetExitedAt().AsTime())
		if w.tally.exits++; p.isInit() && !w.exitCondemned(p) {
			w.checkInitIsLast(r)
		}
	case "/tasks/delete":
		e := decode[events.TaskDelete](w, value)
		first(&init.deleteTold, init.exitTold && init.deleteAsked)
		if r.recovered && init.oomKilled && r.told["/tasks/oom"] == 0 {
			w.failf("%s is deleted without its OOM event", r.runID)
		}
		w.checkExit(init, "the delete event", e.GetExitStatus(), e.GetExitedAt().AsTime())
	}
}

func (w *world) checkInitIsLast(r *run) {
	if r.init.oomKilled && r.told["/tasks/oom"] == 0 {
		w.failf("the exit of %s comes without its OOM event", r.runID)
	}
	for _, p := range r.execs {
		if p.startTold && !p.exitTold && w.Now().Sub(r.init.diedAt) < timeouts.CleanUp {
			w.failf("the exit of %s comes before that of %v", r.runID, p)
		}
	}
}

// checkAnswer checks a server's answer, or one that it has stored with the keeper.
func (w *world) checkAnswer(c *call, response []byte, stored bool) {
	p, r, answer := c.subject, c.subject.run, decode[ttrpc.Response](w, response)
	c.answered, c.code = true, codes.Code(answer.GetStatus().GetCode())
	c.message, c.reply = answer.GetStatus().GetMessage(), answer.GetPayload()
	w.tracef("answer: %v: %v %s", c, c.code, c.message)
	if c.code != codes.OK {
		w.checkRefusal(c, c.message)
		return
	}
	r.succeeded[c.Method]++
	done := true
	switch method := c.Method; method {
	case "Create", "Exec":
		done = p.createTold
	case "Start":
		done = p.startTold && decode[api.StartResponse](w, answer.GetPayload()).GetPid() == p.pid
	case "Pause":
		done = r.told["/tasks/paused"] == r.succeeded[c.Method]
	case "Kill":
		if c.signal == poke {
			p.pokesTold++
			done = p.pokesTold <= p.pokes || p.dead
		}
	case "Wait":
		reply := decode[api.WaitResponse](w, answer.GetPayload())
		w.checkDisclosure(p, method)
		w.checkExit(p, "Wait", reply.GetExitStatus(), reply.GetExitedAt().AsTime())
		if p.stdout != "" && p.exitTold && !p.flushed && p.settledBy == w.keeper.link && !p.mayBeDeleted() {
			w.failf("%v is answered before the readers have had their time", c)
		}
	case "Delete":
		reply := decode[api.DeleteResponse](w, answer.GetPayload())
		w.checkExit(p, "Delete", reply.GetExitStatus(), reply.GetExitedAt().AsTime())
		done, p.deletedAt = !p.isInit() || p.deleteTold, w.now
	case "State":
		if reply := decode[api.StateResponse](w, answer.GetPayload()); reply.GetStatus() == tasktypes.Status_STOPPED {
			w.checkDisclosure(p, method)
			w.checkExit(p, "State", reply.GetExitStatus(), reply.GetExitedAt().AsTime())
		} else if p.exitTold && (!stored || w.keeper.knowsOfExit(p)) {
			w.failf("State says that %v is %v after its exit", p, reply.GetStatus())
		} else if frozen := reply.GetStatus() == tasktypes.Status_PAUSED || reply.GetStatus() == tasktypes.Status_PAUSING; frozen && r.init.settled {
			w.failf("State says that %v is %v after the exit of its task", p, reply.GetStatus())
		}
	}
	if !done {
		w.failf("%v succeeds without its effect", c)
	}
}

func (w *world) checkRefusal(c *call, message string) {
	p := c.subject
	if strings.Contains(message, "the server crashed whenever") {
		if w.tally.blamed++; !c.poisoned && w.script.poisonedOp == "" && !w.crashLog.unlucky(c.job()) {
			w.failf("%v is blamed for crashes that it did not cause", c)
		}
	}
	if strings.Contains(message, errLedgerOutage.Error()) {
		w.failf("%v fails for the sake of the ledger: %s", c, message)
	}
	// containerd has the bundle for as long as it asks.
	if slices.Contains([]string{wire.MethodProbe, "State", "Wait", "Delete"}, c.Method) && c.code == codes.NotFound &&
		p.isInit() && c.askedAfterCreate && !w.crashLog.condemned("tombstone of run "+p.run.runID) {
		w.failf("%v does not find a task whose bundle is there", c)
	}
	switch c.Method {
	case "Wait": // containerd would take the failure for an exit
		if c.mustFind && !c.Abandoned {
			w.failf("%v fails: %s", c, message)
		}
	case "State", wire.MethodProbe:
		if c.mustFind && !p.mayBeDeleted() && c.code == codes.NotFound {
			w.failf("%v does not find the process", c)
		}
	case "Create", "Exec":
		if p.createTold {
			w.failf("%v takes effect, and fails: %s", c, message)
		}
	case "Kill": // its caller would take the exit for the process's own
		if c.code == codes.NotFound && c.tookEffect() && !c.all && !p.mayBeDeleted() {
			w.failf("%v denies that its signal was delivered: %s", c, message)
		}
	case "Resume":
		if c.code == codes.FailedPrecondition && c.tookEffect() && p.settledBy == nil {
			w.failf("%v denies that it has thawed the container: %s", c, message)
		}
	case "Start":
		p.startFailedForCRI = p.takenOver()
		if !p.isInit() && c.tookEffect() && c.code == codes.DeadlineExceeded && !p.run.slowLink {
			w.failf("%v gives up an exec that has started: %s", c, message)
		}
		// A start command that complains of a container which has ended since leaves it open whether that ran.
		unclear := p.dead && p.run.startComplained
		if len(c.steps) > 0 && !unclear && p.isInit() && p.started && !p.startTold && !p.run.stateUnknown {
			w.failf("%v denies that the container has started: %s", c, message)
		}
	}
}

// checkBundle is for the moment at which containerd removes a task's bundle.
func (w *world) checkBundle(r *run) {
	if r.mounts > 0 && (r.init.createTold || !r.unmountTroubled) {
		w.failf("the root of %s is still mounted", r.runID)
	}
	if r.init.createTold && !r.init.deleteTold {
		w.failf("%s is gone without a delete event", r.runID)
	}
}

// checkPodIsEmpty stops the last pod, which must hold nothing but the runs whose release is left to a later server.
func (w *world) checkPodIsEmpty(l *link) {
	if l.tracked+l.unwritten > 0 {
		w.failf("the server still counts %d tasks and %d unwritten runs", l.tracked, l.unwritten)
	}
	left := l.pod.Stop()
	for _, t := range append(left.Tasks, left.Unreleased...) {
		if !w.crashLog.condemned("release of run " + t.RunID) {
			w.failf("the pod still has %s", t.RunID)
		}
	}
}

// checkNothingIsLeft is for a world in which nothing more happens.
func (w *world) checkNothingIsLeft() {
	k := &w.keeper
	if len(k.calls) > 0 || w.busy > 0 {
		w.failf("clients wait for ever, with these calls unanswered: %v", k.calls)
	}
	for _, r := range w.runs {
		for _, p := range r.processes() {
			if p.lives() {
				w.failf("%v still runs", p)
			}
			if p.announced() && r.files[p.keeperStdout] && !r.fileRemovalLost {
				w.failf("the FIFOs of the logger of %v are left in the bundle", p)
			}
		}
		if w.containers[r.id] == r && (r.init.createTold || !r.removalTroubled) {
			w.failf("the runtime still has %s", r.runID)
		}
		log := w.containerd.events[r.id]
		w.checkNoneIsMissing(log.committed[log.passed:])
		// A release that has been blamed for crashes is left to a later server, and the keeper holds the run.
		if key := "unreleased/" + r.runID; k.records[key] != nil && w.crashLog.condemned("release of run "+r.runID) {
			delete(k.records, key)
		} else if r.held || r.init.createTold != r.recorded() || !r.init.createTold && r.record != nil {
			w.failf("the ledger is left wrong for %s: held %v, record %+v", r.runID, r.held, r.record)
		}
	}
	if n := w.server.outbox.Len(); n+len(w.threads.waiting) > 0 {
		w.failf("the outbox is left with %d events and %d goroutines", n, len(w.threads.waiting))
	}
	if len(k.records)+len(k.answers)+len(k.processes) > 0 {
		w.failf("the keeper is left with the records %v, the processes %v and %d answers",
			slices.Sorted(maps.Keys(k.records)), slices.Sorted(maps.Keys(k.processes)), len(k.answers))
	}
}
