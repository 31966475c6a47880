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
	SourceShutdown Source = "shutdown"
	// SourceStartFailed occurs only in a directory of start failures.
	SourceStartFailed Source = "start-failed"
)

// Record describes one run. It is also the public ledger.Record, which documents
// the fields. So what only this module needs of it is a function, not a method.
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
	// Restarted is not stored. A reader sets it if it finds the next attempt.
	Restarted bool
	// FollowsStop is the same fact as the next attempt knows it. Totals go by this, since they count each record once.
	FollowsStop bool

	BootNumber         uint64
	CreatedUptime      time.Duration
	ContainerCreatedAt time.Time
	WorkDirID          string
}

// Ended reports whether the run is over.
func (r Record) Ended() bool { return r.Source != "" }

// Authoritative reports whether the exit code is the run's result: the kernel's, taken when the process ended.
func (r Record) Authoritative() bool { return r.Source == SourceWait }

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
