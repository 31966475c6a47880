package main

import (
	"cmp"
	"io"
	"slices"
	"strconv"
	"time"

	"github.com/sandboxshim/sandboxshim/internal/ledger/exitline"
	"github.com/sandboxshim/sandboxshim/internal/ledger/ledgerfile"
)

// A tableStyle is what the table of runs and that of workloads share.
type tableStyle struct {
	withNamespace, withNode bool
	// width is that of the terminal which the table is to fit, or 0 for whole IDs, times and errors.
	width int
}

func (s tableStyle) newTable(out io.Writer, header ...string) *table {
	t := newTable(out)
	t.width = s.width
	for _, title := range header {
		t.flexible = append(t.flexible, slices.Contains([]string{"NODE", "LAST NODE", "NAMESPACE", "ID", "NAME", "WORKLOAD"}, title))
	}
	t.textRow(header)
	return t
}

func (s tableStyle) cells(node, namespace string, rest ...string) (cells []string) {
	if s.withNode {
		cells = append(cells, cmp.Or(node, "-"))
	}
	if s.withNamespace {
		cells = append(cells, namespace)
	}
	return append(cells, rest...)
}

func (s tableStyle) id(id string) string {
	if s.width > 0 && len(id) == 64 && abbreviates(id, id, "") {
		return id[:12]
	}
	return id
}

func (s tableStyle) time(t time.Time) string {
	if s.width > 0 {
		return t.Local().Format(tableTime)
	}
	return t.Local().Format(time.RFC3339)
}

func (s tableStyle) why(words string) string {
	if s.width > 0 {
		return exitline.Brief(words)
	}
	return words
}

type exitTable struct {
	out   io.Writer
	style *tableStyle
	// table is nil until the first row or flush, when the style is settled.
	table *table
}

func (t *exitTable) begin() *table {
	if t.table == nil {
		t.table = t.style.newTable(t.out, t.style.cells("NODE", "NAMESPACE", "ID", "NAME", "ENDED", "RAN", "CODE", "WHY")...)
	}
	return t.table
}

func (t *exitTable) add(r nodeRun) error {
	s, ran := t.style, "-"
	if lived, known := exitline.Ran(*r.Record); known {
		ran = lived.String()
	}
	name := cmp.Or(r.Name, containerName(r.Identity), "-")
	t.begin().textRow(s.cells(r.node, r.Namespace, s.id(r.ID), name, s.time(r.ExitedAt), ran, exitCode(r.ExitCode), s.why(exitline.Why(*r.Record))))
	return nil
}

func (t *exitTable) flush() error { return t.begin().flush() }

// containerName is NAMESPACE/POD/CONTAINER for a pod's container.
func containerName(who ledgerfile.Identity) string {
	switch {
	case who.PodName == "":
		return who.ContainerName
	case who.Pause:
		return who.PodNamespace + "/" + who.PodName + "/(pause)"
	default:
		return who.PodNamespace + "/" + who.PodName + "/" + who.ContainerName
	}
}

func exitCode(code *uint32) string {
	if code == nil {
		return "-"
	}
	return strconv.FormatUint(uint64(*code), 10)
}
