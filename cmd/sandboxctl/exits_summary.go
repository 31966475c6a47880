package main

import (
	"bufio"
	"cmp"
	"io"
	"maps"
	"slices"
	"strconv"
	"time"

	"github.com/sandboxshim/sandboxshim/internal/ledger/exitline"
	"github.com/sandboxshim/sandboxshim/internal/ledger/ledgerfile"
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
	LastNode     string  `json:"last_node,omitempty"`
	LastWhy      string  `json:"-"`

	lastExit time.Time
	lastRun  ledgerfile.Creation
}

func (l workloadLine) printable() any {
	makePrintable(&l.Namespace, &l.Workload, &l.LastNode, &l.LastWhy)
	return l
}

// A summary counts the runs of each workload, and prints them when it is flushed.
type summary struct {
	out *bufio.Writer
	// format is nil for a table.
	format    func(io.Writer, any) error
	style     *tableStyle
	workloads map[ledgerfile.Workload]*workloadLine
}

func (s *summary) add(run nodeRun) error {
	r := run.Record
	workload, reason, created := ledgerfile.WorkloadOf(*r), ledgerfile.ReasonOf(*r), ledgerfile.CreationOf(*r)
	line := s.workloads[workload]
	if line == nil {
		who := r.Identity
		who.PodName = workload.Owner
		line = &workloadLine{Namespace: r.Namespace, Workload: cmp.Or(containerName(who), r.Name, r.ID)}
		s.workloads[workload] = line
	}
	line.Runs++
	line.OOMKills += r.OOMKills
	if reason.IsFailure() {
		line.Failures++
	}
	if line.Runs == 1 || created.Compare(line.lastRun) > 0 {
		line.lastRun, line.lastExit, line.LastNode = created, r.ExitedAt, run.node
		line.LastExitCode, line.LastReason, line.LastWhy = r.ExitCode, reason.String(), exitline.Why(*r)
	}
	return nil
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
		line.LastExitedAt = exitline.Timestamp(line.lastExit)
		if err := s.format(s.out, *line); err != nil {
			return err
		}
	}
	return s.out.Flush()
}

func (s *summary) writeTable(lines []*workloadLine) error {
	t := s.style.newTable(s.out, s.style.cells("LAST NODE", "NAMESPACE", "WORKLOAD", "RUNS", "FAILURES", "OOM KILLS", "LAST EXIT", "CODE", "WHY")...)
	for _, l := range lines {
		t.textRow(s.style.cells(l.LastNode, l.Namespace, s.style.id(l.Workload), strconv.Itoa(l.Runs), strconv.Itoa(l.Failures),
			strconv.FormatUint(l.OOMKills, 10), s.style.time(l.lastExit), exitCode(l.LastExitCode), s.style.why(l.LastWhy)))
	}
	return t.flush()
}
