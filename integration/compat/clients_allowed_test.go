//go:build compat

package compat

import (
	"regexp"

	"github.com/sandboxshim/sandboxshim/integration/internal/harness"
)

// An allowance lets an observation have one kind of wrong value.
type allowance struct {
	name string
	// anyShim marks a limit of the client, containerd or runc. Otherwise only the stock shim has the allowance.
	anyShim bool
	// choices are what the row must have.
	choices row
	// These are regular expressions, which must match in full. A batch is named as in "ctr/still".
	batch, step, got string
}

var allowances = []allowance{
	{
		name:    "a client's Wait fails when the shim dies under it",
		anyShim: true, choices: row{attached},
		batch: "(ctr|nerdctl)/shim-killed", step: "exit code by the change", got: "failed: .*ttrpc: closed.*",
	},
	{
		name:    "CRI makes up a code when its Wait fails, and keeps that one",
		anyShim: true,
		batch:   "crictl/shim-killed", step: "state at the end", got: "exited 255",
	},
	{
		name:    "an exec needs room in the state directory, for the client's FIFOs and for runc",
		anyShim: true,
		batch:   ".*/state-no-(bytes|inodes)", step: "exec", got: "failed: .*(no space left on device|OCI runtime exec failed).*",
	},

	{
		name:  "the stock shim can quit before it has published the exit of a task that is deleted at once",
		batch: "(ctr|nerdctl|crictl)/.*", step: "exit events", got: "41|",
	},
	{
		name:    "on a busy machine, the end of a terminal's output is lost under the stock shim",
		choices: row{terminal},
		batch:   "ctr/.*", step: "output at the end of the last run", got: `.*changed\\n\[0-\d+\]\d*", stderr ""`,
	},
	{
		name:  "a killed stock shim leaves its socket",
		batch: ".*/shim-killed", step: "left on the node", got: "socket",
	},

	{
		name:  "containerd deletes a stock task that has exited during an outage",
		batch: "(ctr|nerdctl)/exit-during-outage", step: "state at the end", got: noTask,
	},
	{
		name:    "the restart monitor takes that missing task for a success",
		choices: row{restartOnce},
		batch:   "(ctr|nerdctl)/exit-during-outage", step: "second run", got: "not begun",
	},
	{
		name:    "the run that follows that missing task cannot write to nerdctl's own log",
		choices: row{noTerminal, fileLog, restartAlways},
		batch:   "nerdctl/exit-during-outage", step: "write in the second run", got: "not done",
	},
	{
		name:  "CRI makes up a code for that missing task",
		batch: "crictl/exit-during-outage", step: "state at the end", got: "exited 255",
	},
	{
		name:  "dockerd never hears of a stock task's exit during an outage",
		batch: "docker../exit-during-outage", step: "exit code by the change|state at the end|second run", got: "still runs|running|not begun",
	},
	{
		name:  "the stock shim of such a task stays when its last task is gone",
		batch: ".*/exit-during-outage", step: "left on the node", got: "process, socket",
	},

	{
		name:  "the stock shim looks for runc only on the PATH that it started with",
		batch: ".*/runtime-moves", step: "exec|pause|resume|exit code of the stop|state at the end|remove", got: "failed: .*executable file not found.*",
	},
	{
		name:  "a daemon waits for the end although the stock shim has found no runc to send the signal",
		batch: "(crictl|docker..)/runtime-moves", step: "exit code of the stop", got: "still runs",
	},
	{
		name:  "CRI tells of an exit only after the task's deletion, for which the stock shim has found no runc",
		batch: "crictl/runtime-moves", step: "state at the end", got: "running",
	},
	{
		name:  "no run can follow one that the stock shim has found no runc to delete",
		batch: ".*/runtime-moves", step: "second run", got: "not begun",
	},
	{
		name:  "clients give up on the tasks that the stock shim has found no runc to delete",
		batch: ".*/runtime-moves", step: "left on the node", got: ".*",
	},
}

func (t *transcript) allowance(o observation) *allowance {
	matches := func(pattern, text string) bool { return regexp.MustCompile("^(?s:" + pattern + ")$").MatchString(text) }
	for i, a := range allowances {
		if (a.anyShim || t.runtime == harness.StockRuntime) && t.row.has(a.choices...) &&
			matches(a.batch, t.title()) && matches(a.step, o.step) && matches(a.got, o.got) {
			return &allowances[i]
		}
	}
	return nil
}
