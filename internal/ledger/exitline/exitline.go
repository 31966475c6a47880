// Package exitline defines the line of JSON that describes an ended run. The
// chart's agent prints it, and sandboxctl exits prints and reads it.
//
// To follow a node, make a ledgerscan.Reader with StartFailures and Restarts, call its Exits again
// and again, and leave out what ledgerfile.IsRoutinePause reports. A run then comes at most once as a failure.
package exitline

import (
	"errors"
	"time"

	"github.com/sandboxshim/sandboxshim/internal/ledger/ledgerfile"
)

// Line is promised to scripts and templates: fields may be added, but never changed.
//
// Lines with one RunID describe one run. A run that was stopped gets a second line
// if it turns out to have been restarted, and that line replaces the first.
type Line struct {
	// Node is set by the agent.
	Node          string            `json:"node,omitempty"`
	Namespace     string            `json:"namespace"`
	ID            string            `json:"id"`
	Name          string            `json:"name"`
	RunID         string            `json:"run_id"`
	BootID        string            `json:"boot_id"`
	Pid           uint32            `json:"pid"`
	ExitCode      *uint32           `json:"exit_code"`
	Signal        int               `json:"signal"`
	OOMKilled     bool              `json:"oom_killed"`
	OOMKills      uint64            `json:"oom_kills"`
	CreatedAt     *string           `json:"created_at"`
	StartedAt     *string           `json:"started_at"`
	ExitedAt      *string           `json:"exited_at"`
	CPUTime       time.Duration     `json:"cpu_time_ns"`
	PeakMemory    uint64            `json:"peak_memory_bytes"`
	Source        ledgerfile.Source `json:"source"`
	Authoritative bool              `json:"authoritative"`
	Reason        string            `json:"reason"`
	Failed        bool              `json:"failed"`
	Why           string            `json:"why"`
	ledgerfile.Identity
	Stop         ledgerfile.Stop `json:"stop,omitempty"`
	StopSignal   int             `json:"stop_signal,omitempty"`
	Restarted    bool            `json:"restarted,omitempty"`
	DuringOutage bool            `json:"during_outage,omitempty"`
	StartError   string          `json:"start_error,omitempty"`
}

// New returns the line of an ended run.
func New(r ledgerfile.Record) Line {
	reason := ledgerfile.ReasonOf(r)
	r.Owner = ledgerfile.OwnerOf(r.Identity)
	return Line{
		Namespace: r.Namespace, ID: r.ID, Name: r.Name, RunID: r.RunID, BootID: r.BootID, Pid: r.Pid,
		ExitCode: r.ExitCode, Signal: r.Signal, OOMKilled: r.OOMKilled, OOMKills: r.OOMKills,
		CreatedAt: Timestamp(r.CreatedAt), StartedAt: Timestamp(r.StartedAt), ExitedAt: Timestamp(r.ExitedAt),
		CPUTime: r.CPUTime, PeakMemory: r.PeakMemory, Source: r.Source, Authoritative: r.Authoritative(),
		Reason: reason.String(), Failed: reason.IsFailure(), Why: Why(r), Identity: r.Identity,
		Stop: r.Stop, StopSignal: r.StopSignal, Restarted: r.Restarted, DuringOutage: r.DuringOutage, StartError: r.StartError,
	}
}

// Record returns as much of the run as a line has.
func (l Line) Record() (ledgerfile.Record, error) {
	r := ledgerfile.Record{
		Namespace: l.Namespace, ID: l.ID, Name: l.Name, RunID: l.RunID, BootID: l.BootID, Pid: l.Pid,
		ExitCode: l.ExitCode, Signal: l.Signal, OOMKilled: l.OOMKilled, OOMKills: l.OOMKills,
		CPUTime: l.CPUTime, PeakMemory: l.PeakMemory, Source: l.Source, Identity: l.Identity,
		Stop: l.Stop, StopSignal: l.StopSignal, Restarted: l.Restarted, DuringOutage: l.DuringOutage, StartError: l.StartError,
	}
	if err := errors.Join(parse(l.CreatedAt, &r.CreatedAt), parse(l.StartedAt, &r.StartedAt), parse(l.ExitedAt, &r.ExitedAt)); err != nil {
		return r, err
	}
	return r, ledgerfile.ValidateEnd(r)
}

// Timestamp is RFC 3339 with all nine digits, so that it sorts as text. The zero time is null.
func Timestamp(t time.Time) *string {
	if t.IsZero() {
		return nil
	}
	return new(t.UTC().Format("2006-01-02T15:04:05.000000000Z07:00"))
}

func parse(timestamp *string, into *time.Time) error {
	if timestamp == nil {
		return nil
	}
	return into.UnmarshalText([]byte(*timestamp))
}
