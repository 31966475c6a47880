//go:build compat

package compat

import (
	"slices"
	"strings"
	"sync"
	"testing"

	"github.com/stretchr/testify/assert"
)

// A choice is one value of a factor.
type choice string

const (
	noTerminal choice = "pipes"
	terminal   choice = "tty"

	noStdin   choice = "no-stdin"
	withStdin choice = "stdin"

	attached choice = "attached"
	detached choice = "detached"

	noLog     choice = "no-log"
	fileLog   choice = "file-log"
	binaryLog choice = "binary-log"
	slowLog   choice = "slow-log"

	noRestart     choice = "no-restart"
	restartOnce   choice = "on-failure"
	restartAlways choice = "always"

	exits      choice = "exits"
	stopped    choice = "stopped"
	stopSignal choice = "stop-signal" // stopped, with SIGUSR1 as the container's stop signal
	killed     choice = "killed"

	noVolume    choice = "no-volume"
	readOnly    choice = "read-only"
	topReadOnly choice = "top-read-only" // the user wants the submount to stay writable

	noExec       choice = "no-exec"
	pipeExec     choice = "exec"
	terminalExec choice = "tty-exec"

	noPause      choice = "no-pause"
	pausedAcross choice = "paused-across" // the host changes while the container is paused
	pausedAfter  choice = "paused-after"
)

var factors = [][]choice{
	{noTerminal, terminal},
	{noStdin, withStdin},
	{attached, detached},
	{noLog, fileLog, binaryLog, slowLog},
	{noRestart, restartOnce, restartAlways},
	{exits, stopped, stopSignal, killed},
	{noVolume, readOnly, topReadOnly},
	{noExec, pipeExec, terminalExec},
	{noPause, pausedAcross, pausedAfter},
}

// A row has one choice of each factor. It describes the life of one container.
type row []choice

// has reports whether the row has all of the choices.
func (r row) has(choices ...choice) bool {
	return !slices.ContainsFunc(choices, func(c choice) bool { return !slices.Contains(r, c) })
}

// hasAny reports whether the row has one of the choices.
func (r row) hasAny(choices ...choice) bool {
	return slices.ContainsFunc(choices, func(c choice) bool { return slices.Contains(r, c) })
}

// flags returns the words that a client has for the row's choices.
func (r row) flags(words map[choice]string) (flags []string) {
	for _, c := range r {
		flags = append(flags, strings.Fields(words[c])...)
	}
	return flags
}

func (r row) String() string {
	var words []string
	for _, c := range r {
		if !strings.HasPrefix(string(c), "no-") {
			words = append(words, string(c))
		}
	}
	return strings.Join(words, ",")
}

type pair [2]choice

func (r row) pairs() (pairs []pair) {
	for i, first := range r {
		for _, second := range r[i+1:] {
			pairs = append(pairs, pair{first, second})
		}
	}
	return pairs
}

var allRows = sync.OnceValue(func() []row {
	rows := []row{nil}
	for _, factor := range factors {
		var longer []row
		for _, r := range rows {
			for _, value := range factor {
				longer = append(longer, append(slices.Clone(r), value))
			}
		}
		rows = longer
	}
	// A container that always restarts has no last exit unless it is stopped.
	return slices.DeleteFunc(rows, func(r row) bool { return r.has(restartAlways) && r.hasAny(exits, killed) })
})

// everyRow lists all rows that a client can express, the plainest first.
func (c frontend) everyRow() []row { return slices.DeleteFunc(slices.Clone(allRows()), c.cannot) }

// table covers every pair of choices that a client can express. It keeps taking the first row that adds the most pairs.
func (c frontend) table() (table []row) {
	candidates := c.everyRow()
	gains := make([]int, len(candidates))
	uncovered := map[pair][]int{} // the candidates that have the pair
	for i, r := range candidates {
		for _, p := range r.pairs() {
			uncovered[p] = append(uncovered[p], i)
			gains[i]++
		}
	}
	for len(uncovered) > 0 {
		best := candidates[slices.Index(gains, slices.Max(gains))]
		table = append(table, best)
		for _, p := range best.pairs() {
			for _, i := range uncovered[p] {
				gains[i]--
			}
			delete(uncovered, p)
		}
	}
	return table
}

// rowWith returns the row with those choices, and the plainest of each other factor that the client allows.
func (c frontend) rowWith(t testing.TB, choices ...choice) row {
	t.Helper()
	for _, r := range allRows() {
		if r.has(choices...) && !c.cannot(r) {
			return r
		}
	}
	t.Fatalf("%s cannot express %v", c.name, choices)
	return nil
}

func TestClientsTableCoversEveryPair(t *testing.T) {
	t.Parallel()
	for _, c := range frontends {
		table, expressible := c.table(), map[pair]bool{}
		for _, r := range c.everyRow() {
			for _, p := range r.pairs() {
				expressible[p] = true
			}
		}
		for p := range expressible {
			assert.True(t, slices.ContainsFunc(table, func(r row) bool { return r.has(p[:]...) }), "%s lacks %v", c.name, p)
		}
		assert.False(t, slices.ContainsFunc(table, c.cannot), "%s has a row that it cannot express", c.name)
		t.Logf("%s: %d rows cover %d pairs", c.name, len(table), len(expressible))
	}
	for _, value := range slices.Concat(factors...) {
		assert.True(t, slices.ContainsFunc(frontends, func(c frontend) bool {
			return slices.ContainsFunc(allRows(), func(r row) bool { return r.has(value) && !c.cannot(r) })
		}), "no client can express %s", value)
	}
}
