package ledgerfile

import (
	"fmt"
	"os"
	"strconv"
	"strings"
	"time"
)

// Source says how an exit was learned. Package ledger documents the values.
type Source string

// The sources that format 1 is written with.
const (
	SourceWait     Source = "wait"
	SourceShimLost Source = "shim-lost"
	SourceReboot   Source = "reboot"
	// SourceStartFailed occurs only in a directory of start failures.
	SourceStartFailed Source = "start-failed"
)

// Record converts to and from ledger.Record, which documents the fields.
type Record struct {
	Namespace  string
	ID         string
	RunID      string
	Name       string
	Bundle     string
	BootID     string
	Pid        uint32
	CreatedAt  time.Time
	StartedAt  time.Time
	ExitedAt   time.Time
	ExitCode   *uint32
	Signal     int
	OOMKilled  bool
	OOMKills   uint64
	CPUTime    time.Duration
	PeakMemory uint64
	Source     Source
	Identity
	Stop         Stop
	StopSignal   int
	DuringOutage bool
	StartError   string
}

// Key returns what the record's files are named after.
func (r Record) Key() Key { return Key{Namespace: r.Namespace, ID: r.ID, RunID: r.RunID} }

// Ended reports whether the record holds the end of its run.
func (r Record) Ended() bool { return r.Source != "" }

// Boot identifies a run of the kernel.
type Boot struct {
	ID   string
	Time time.Time
}

// BootID returns the kernel's identity for this boot.
func BootID() (string, error) {
	id, err := os.ReadFile("/proc/sys/kernel/random/boot_id")
	if err != nil {
		return "", fmt.Errorf("read boot ID: %w", err)
	}
	return strings.TrimSpace(string(id)), nil
}

// ThisBoot returns the current boot.
func ThisBoot() (Boot, error) {
	id, err := BootID()
	if err != nil {
		return Boot{}, err
	}
	// Unlike the clock minus the uptime, btime is the same for every caller.
	stat, err := os.ReadFile("/proc/stat")
	if err != nil {
		return Boot{}, fmt.Errorf("read boot time: %w", err)
	}
	_, btime, _ := strings.Cut(string(stat), "\nbtime ")
	btime, _, _ = strings.Cut(btime, "\n")
	seconds, err := strconv.ParseInt(btime, 10, 64)
	if err != nil {
		return Boot{}, fmt.Errorf("read boot time from /proc/stat: %w", err)
	}
	return Boot{ID: id, Time: time.Unix(seconds, 0).UTC()}, nil
}

// Settle returns r, marked as lost if it was still going when an earlier boot
// ended. Nobody saw when that was; it was over by the time this boot began.
func (b Boot) Settle(r Record) Record {
	if r.Ended() || r.BootID == b.ID {
		return r
	}
	r.Source, r.ExitedAt = SourceReboot, b.Time
	// A machine without a battery clock boots in the past.
	for _, alive := range []time.Time{r.CreatedAt, r.StartedAt} {
		if alive.After(r.ExitedAt) {
			r.ExitedAt = alive
		}
	}
	return r
}
