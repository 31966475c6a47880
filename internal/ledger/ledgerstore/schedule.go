package ledgerstore

import (
	"bytes"
	"encoding/json"
	"os"
	"time"

	"github.com/sandboxshim/sandboxshim/internal/ledger/ledgerfile"
)

const (
	// smallLedger is the number of runs below which a sweep costs too little to put off.
	smallLedger = 256
	// maxUnindexed bounds the records that a reader must open, or else 1% of the runs does.
	maxUnindexed = 1024
	// sweepInterval bounds the time for which damage goes unnoticed.
	sweepInterval = 24 * time.Hour
)

// sweepNotes let Maintain tell that a sweep would find nothing to remove. Their
// file is a line of JSON, then a dot for each run released since. They are only
// a hint: without them, a sweep is due.
type sweepNotes struct {
	BootID  string        `json:"boot_id"`
	At      time.Time     `json:"at"`
	MaxAge  time.Duration `json:"max_age_ns"`
	MaxRuns int           `json:"max_runs"`
	// Runs counts the runs that the sweep left and that were not held. Oldest is the first one's end.
	Runs   int       `json:"runs"`
	Oldest time.Time `json:"oldest"`
	// Forgets is false after the sweep of a version that kept no file of forgotten containers. Readers look at it too.
	Forgets bool `json:"forgets"`
	// UnreadableHolds names the held runs whose records could not be read. In any later boot they are over.
	UnreadableHolds []string `json:"unreadable_holds,omitempty"`

	releases int
}

func (n sweepNotes) due(boot ledgerfile.Boot, keep Retention, now time.Time) bool {
	runs, since := n.Runs+n.releases, now.Sub(n.At)
	switch {
	case n.BootID != boot.ID, n.MaxAge != keep.MaxAge, n.MaxRuns != keep.MaxRuns:
		return true
	case n.Runs < smallLedger, since < 0, since > sweepInterval:
		return true
	case !n.Forgets, n.releases > max(maxUnindexed, n.Runs/100):
		return true
	case keep.MaxRuns > 0 && runs > keep.MaxRuns:
		return true
	default:
		// On a busy node some run is always about to expire.
		return keep.MaxAge > 0 && now.Sub(n.Oldest) > keep.MaxAge && since > min(keep.MaxAge/100, time.Hour)
	}
}

func (s *Store) lastSweep() sweepNotes {
	data, _ := os.ReadFile(s.dir.Sweep())
	line, tally, _ := bytes.Cut(data, []byte("\n"))
	var notes sweepNotes
	if json.Unmarshal(line, &notes) != nil {
		notes = sweepNotes{}
	}
	notes.releases = len(tally)
	return notes
}

func (m *maintenance) noteSweep(last sweepNotes, left []candidate) {
	notes := sweepNotes{
		BootID: m.boot.ID, At: m.now, MaxAge: m.keep.MaxAge, MaxRuns: m.keep.MaxRuns,
		Runs: len(left), Oldest: oldest(left), Forgets: true, UnreadableHolds: m.unreadable,
	}
	// The sweep may have missed runs that were released while it ran.
	tally := bytes.Repeat([]byte("."), max(0, m.lastSweep().releases-last.releases))
	if line, err := json.Marshal(notes); err == nil {
		_ = os.WriteFile(m.dir.Sweep(), append(append(line, '\n'), tally...), 0o600)
	}
}

func (s *Store) tallyRelease() {
	if file, err := os.OpenFile(s.dir.Sweep(), os.O_WRONLY|os.O_APPEND, 0); err == nil {
		_, _ = file.WriteString(".")
		_ = file.Close()
	}
}
