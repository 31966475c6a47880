//go:build compat

package compat

import (
	"cmp"
	"context"
	"flag"
	"fmt"
	"maps"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/sandboxshim/sandboxshim/integration/internal/harness"
)

var (
	allClientRows   = flag.Bool("clients.all", false, "run every row under every change of the host, and not only the quick subset")
	onlyRows        = flag.String("clients.rows", "", "run only the rows that have all of these choices, as in tty,detached")
	clientsPatience = flag.Duration("clients.patience", harness.Patience(), "how long to wait for what should be seen")
	printClients    = flag.Bool("clients.print", false, "print all that was observed")
)

// A frontend is a command-line client, and what it means for the containers that it runs.
type frontend struct {
	name string
	// cannot reports that the client has no way to ask for a row.
	cannot func(row) bool
	// options describe the client's node.
	options harness.Options
	// boot starts the daemons and gives them the test image.
	boot func(*site) driver

	// hasNoDaemon is set if the client knows only what containerd's tasks tell it at the time.
	hasNoDaemon bool
	// stopsReadingAtExit is set if the client drops the output that it has not read when it hears of the exit.
	stopsReadingAtExit bool
}

var frontends = []frontend{ctrClient, nerdctlClient, docker26Client, docker29Client, crictlClient}

func (c frontend) isDocker() bool { return strings.HasPrefix(c.name, "docker") }

// A driver turns the steps of a life into a client's commands.
type driver interface {
	// start starts the container, and returns the command that stays in the foreground, if the row has one.
	start(*life) (*command, error)
	// id returns containerd's name for the container.
	id(*life) (string, error)
	attach(*life) *command
	exec(l *life, tty bool, args ...string) *command
	// stop asks for the end with the container's stop signal.
	stop(*life) *command
	kill(*life) *command
	// state is "running", "paused", "exited CODE", or noTask.
	state(*life) (string, error)
	log(*life) (output, error)
	// remove removes the container, by force only if asked to.
	remove(l *life, force bool) error
	// awaitContainerd returns once the client is of use again after a restart of containerd.
	awaitContainerd()
}

// A pauser is the driver of a client that can pause a container.
type pauser interface {
	pause(*life) error
	resume(*life) error
}

// noTask is the state of a container of which the client knows neither a process nor an exit.
const noTask = "no task"

// A batch is the rows that share a node, and so go through one change of the host together.
type batch struct {
	client frontend
	change change
	rows   []row
}

func (b batch) title() string { return b.client.name + "/" + b.change.name }

func wholeTable() (batches []batch) {
	for _, c := range frontends {
		rows := c.table()
		for _, change := range changes {
			if change.cutsOff != dockerd || c.isDocker() {
				batches = append(batches, batch{c, change, rows})
			}
		}
	}
	return batches
}

// quickSubset has every client, change and choice. It leaves out what a busy machine can make the stock shim
// or a client get wrong, such as Docker's slow log, and whatever has to be waited for in vain.
func quickSubset(t testing.TB) (batches []batch) {
	add := func(c frontend, change change, rows ...[]choice) {
		b := batch{client: c, change: change}
		for _, choices := range rows {
			b.rows = append(b.rows, c.rowWith(t, choices...))
		}
		batches = append(batches, b)
	}
	add(nerdctlClient, stillHost, row{terminal, detached, fileLog, readOnly, stopSignal}, row{withStdin, binaryLog, terminalExec})
	add(ctrClient, clockStepsBack, row{terminal, withStdin, pipeExec, topReadOnly})
	add(ctrClient, clockStepsForward, row{detached, slowLog, restartOnce, pausedAfter})
	add(crictlClient, runtimeMoves, row{detached, pipeExec, stopped})
	add(ctrClient, stateOutOfBytes, row{detached, fileLog, stopped})
	add(crictlClient, stateOutOfInodes, row{detached, readOnly, stopped})
	add(docker26Client, rootOutOfBytes, row{detached, restartAlways, stopped})
	add(ctrClient, rootOutOfInodes, row{withStdin, killed})
	add(nerdctlClient, containerdRestarts, row{detached, fileLog, pausedAcross, pipeExec})
	add(ctrClient, exitDuringOutage, row{detached, fileLog})
	add(docker29Client, dockerdRestarts, row{withStdin, readOnly, pipeExec})
	add(docker26Client, shimIsKilled, row{withStdin}, row{terminal, detached, restartOnce})
	return batches
}

func TestClientsQuickSubsetTouchesEverything(t *testing.T) {
	t.Parallel()
	var have []string
	for _, b := range quickSubset(t) {
		have = append(have, b.client.name, b.change.name)
		for _, c := range slices.Concat(b.rows...) {
			have = append(have, string(c))
		}
	}
	for _, c := range frontends {
		assert.Contains(t, have, c.name)
	}
	for _, c := range changes {
		assert.Contains(t, have, c.name)
	}
	for _, c := range slices.Concat(factors...) {
		assert.Contains(t, have, string(c))
	}
}

// TestClients runs the same commands under the stock shim and under ours, and compares what a user sees.
func TestClients(t *testing.T) {
	t.Parallel()
	batches := quickSubset(t)
	if *allClientRows {
		batches = wholeTable()
	}
	var wanted []choice
	for word := range strings.FieldsFuncSeq(*onlyRows, func(r rune) bool { return r == ',' }) {
		wanted = append(wanted, choice(word))
	}
	for _, b := range batches {
		if b.rows = slices.DeleteFunc(slices.Clone(b.rows), func(r row) bool { return !r.has(wanted...) }); len(b.rows) == 0 {
			continue
		}
		t.Run(b.title(), func(t *testing.T) {
			t.Parallel()
			// Each shim is judged inside its subtest, so that a failure shows the logs of the right node.
			var stock []*transcript
			t.Run("stock", func(t *testing.T) {
				stock = b.run(t, harness.StockRuntime)
				report(t, stock, stock)
			})
			t.Run("ours", func(t *testing.T) { report(t, b.run(t, harness.Runtime()), stock) })
		})
	}
}

// A site is a node in which one batch runs under one shim.
type site struct {
	*harness.Fixture
	batch
	driver  driver
	runtime string
	// impatient is set once a wait has been in vain. The test has failed then, and need not be slow about it.
	impatient bool
}

// run returns a transcript for each row, and a last one for the node.
func (b batch) run(t *testing.T, runtime string) (transcripts []*transcript) {
	options := b.client.options
	// A busy machine must not make containerd give up on either shim.
	options.NoContainerd, options.Lenient = true, true
	s := &site{Fixture: harness.New(t, options), batch: b, runtime: runtime}
	// Every wait has a limit of its own, and a whole batch can take longer than a fixture allows.
	s.Ctx = context.WithoutCancel(s.Ctx)
	s.mountVolume()
	if b.change.prepare != nil {
		b.change.prepare(s)
	}
	s.driver = b.client.boot(s)
	if b.change.precede != nil {
		b.change.precede(s)
	}
	atFirst := s.Leaks()

	var lives []*life
	for i, r := range b.rows {
		lives = append(lives, newLife(s, fmt.Sprint("job", i), r))
		transcripts = append(transcripts, lives[i].transcript)
	}
	each := func(phase func(*life)) {
		for _, l := range lives {
			phase(l)
		}
	}
	each((*life).begin)
	if b.change.apply != nil {
		b.change.apply(s, lives)
	}
	each((*life).carryOn)
	if b.change.undo != nil {
		b.change.undo(s)
	}
	each((*life).finish)

	node := &transcript{site: s}
	if !node.await("left on the node", "nothing", func() (string, error) { return kindsOf(s.leftSince(atFirst)), nil }) {
		t.Logf("left on the node: %q", s.leftSince(atFirst))
		// That is on record now, and the harness need not wait for it to go as well.
		t.Cleanup(func() {
			if !t.Failed() {
				s.Must(s.Reboot())
			}
		})
	}
	return append(transcripts, node)
}

// leftSince lists what has appeared on the node, apart from daemons. The shim's server stays for
// a while after the last task, and the harness checks that it has gone when the test ends.
func (s *site) leftSince(atFirst []string) []string {
	daemons := []string{"socket " + s.ServerDir(), "socket /run/docker", "/dockerd-"}
	for _, server := range s.Servers() {
		daemons = append(daemons, fmt.Sprintf("process %d ", server.Pid), fmt.Sprintf(", parent %d)", server.Pid))
	}
	return slices.DeleteFunc(s.Leaks(), func(leak string) bool {
		return slices.Contains(atFirst, leak) || slices.ContainsFunc(daemons, func(mark string) bool { return strings.Contains(leak, mark) })
	})
}

// kindsOf keeps the first word of each leak, since the rest has pids and IDs.
func kindsOf(leaks []string) string {
	kinds := map[string]bool{}
	for _, leak := range leaks {
		kinds[strings.Fields(leak)[0]] = true
	}
	return cmp.Or(strings.Join(slices.Sorted(maps.Keys(kinds)), ", "), "nothing")
}
