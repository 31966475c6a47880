package main

import (
	"bufio"
	"cmp"
	"io"
	"maps"
	"slices"
	"strconv"
	"time"

	"github.com/sandboxshim/sandboxshim/internal/ledgerfile"
)

// workloadLine is promised to scripts: fields may be added, but never changed.
type workloadLine struct {
	Namespace    string  `json:"namespace"`
	Workload     string  `json:"workload"`
	Runs         int     `json:"runs"`
	Failures     int     `json:"failures"`
	OOMKills     uint64  `json:"oom_kills"`
	LastExitedAt *string `json:"last_exited_at"`
	LastExitCode *uint32 `json:"last_exit_code"`
	LastReason   string  `json:"last_reason"`
	LastWhy      string  `json:"-"`

	lastExit time.Time
}

func (l workloadLine) printable() any {
	makePrintable(&l.Namespace, &l.Workload, &l.LastWhy)
	return l
}

// A summary counts the runs of each workload, and prints them when it is flushed.
type summary struct {
	out *bufio.Writer
	// format is nil for a table.
	format    func(io.Writer, any) error
	style     tableStyle
	workloads map[ledgerfile.Workload]*workloadLine
}

// add expects the oldest runs first.
func (s *summary) add(runs []ledgerfile.Record) error {
	for i := range runs {
		r := &runs[i]
		line := s.workloads[r.Workload()]
		if line == nil {
			line = &workloadLine{Namespace: r.Namespace, Workload: cmp.Or(containerName(r.Identity), r.Name, r.ID)}
			s.workloads[r.Workload()] = line
		}
		line.Runs++
		line.OOMKills += r.OOMKills
		if isFailure(r.Reason()) {
			line.Failures++
		}
		line.lastExit, line.LastExitCode, line.LastReason, line.LastWhy = r.ExitedAt, r.ExitCode, r.Reason().String(), why(r)
	}
	return nil
}

// isFailure leaves out the runs that ended as a client asked them to.
func isFailure(reason ledgerfile.Reason) bool {
	return reason != ledgerfile.Completed && reason != ledgerfile.Stopped && reason != ledgerfile.Killed
}

func (s *summary) flush() error {
	worstFirst := slices.SortedFunc(maps.Values(s.workloads), func(a, b *workloadLine) int {
		return cmp.Or(cmp.Compare(b.Failures, a.Failures), cmp.Compare(b.OOMKills, a.OOMKills), b.lastExit.Compare(a.lastExit),
			cmp.Compare(a.Namespace, b.Namespace), cmp.Compare(a.Workload, b.Workload))
	})
	if s.format == nil {
		return s.writeTable(worstFirst)
	}
	for _, line := range worstFirst {
		line.LastExitedAt = timestamp(line.lastExit)
		if err := s.format(s.out, *line); err != nil {
			return err
		}
	}
	return s.out.Flush()
}

func (s *summary) writeTable(lines []*workloadLine) error {
	g := s.style.newGrid(s.out, "WORKLOAD", "RUNS", "FAILURES", "OOM KILLS", "LAST EXIT", "CODE", "WHY")
	for _, l := range lines {
		if err := g.row(s.style.cells(l.Namespace, s.style.id(l.Workload), strconv.Itoa(l.Runs), strconv.Itoa(l.Failures),
			strconv.FormatUint(l.OOMKills, 10), s.style.time(l.lastExit), exitCode(l.LastExitCode), l.LastWhy)); err != nil {
			return err
		}
	}
	return g.flush()
}
