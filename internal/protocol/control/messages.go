// Package control is how sandboxctl and the shim's start command talk to the servers of one containerd.
package control

import (
	"time"

	"github.com/sandboxshim/sandboxshim/internal/ledger/ledgerfile"
)

// Status describes a server and the keepers attached to it.
type Status struct {
	Server            Server   `json:"server"`
	Keepers           []Keeper `json:"keepers"`
	UndeliveredEvents int      `json:"undelivered_events"`
	// OldestEvent is the timestamp of the oldest of those.
	OldestEvent time.Time `json:"oldest_event,omitzero"`
	// Ledgers are the directories that this server has written records to.
	Ledgers []string `json:"ledgers"`
	// UnwrittenRuns counts the deleted tasks that the ledger has yet to take.
	UnwrittenRuns int `json:"unwritten_runs,omitempty"`
}

// Server identifies a server process.
type Server struct {
	Pid     int    `json:"pid"`
	Version string `json:"version"`
	// Executable is the installed path that an upgrade starts.
	Executable string    `json:"executable"`
	StartedAt  time.Time `json:"started_at"`
}

// Keeper describes one pod's keeper.
type Keeper struct {
	Pid          int    `json:"pid"`
	Version      string `json:"version"`
	Namespace    string `json:"namespace"`
	Group        string `json:"group"`
	SpooledBytes int64  `json:"spooled_bytes"`
	Tasks        []Task `json:"tasks"`
}

// Task describes a task that has not been deleted.
type Task struct {
	ID     string `json:"id"`
	RunID  string `json:"run_id"`
	Pid    uint32 `json:"pid"`
	Status string `json:"status"`
	Execs  int    `json:"execs"`
	ledgerfile.Identity
	// Unrecorded says that the ledger has yet to take the run, or its exit.
	Unrecorded bool `json:"unrecorded,omitempty"`
}

// Handover is the result of one server's upgrade.
type Handover struct {
	Old Server `json:"old"`
	New Server `json:"new"`
	// Keepers counts the keepers that the new server took over.
	Keepers int `json:"keepers"`
}
