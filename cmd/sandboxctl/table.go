package main

import (
	"bufio"
	"fmt"
	"io"
	"strings"
	"unicode/utf8"

	"github.com/sandboxshim/sandboxshim/internal/safetext"
)

const (
	// minFlexible is as narrow as a column gets. Less would leave nothing of a pod's name.
	minFlexible = 20
	columnGap   = 2
	// maxHeldRows is the most rows that a table holds back to align them.
	maxHeldRows = 5000
)

// A table aligns rows, and makes every cell printable. Unlike text/tabwriter, it can
// be endless and can fit a terminal. Its columns widen for later rows, so only rows
// that are flushed together are sure to align.
type table struct {
	out *bufio.Writer
	// width, if set, is what the table should fit, and flexible says which columns shrink for that.
	// The last never does. A terminal wraps a row whose last cell cannot be made to fit.
	width    int
	flexible []bool
	widths   []int
	rows     [][]string
}

func newTable(w io.Writer) *table { return &table{out: bufio.NewWriter(w)} }

// row adds a row. An empty one starts a new table.
func (t *table) row(cells ...any) {
	texts := make([]string, len(cells))
	for i, cell := range cells {
		texts[i] = fmt.Sprint(cell)
	}
	t.textRow(texts)
	if len(cells) == 0 {
		t.write()
		t.widths = nil
	}
}

func (t *table) textRow(cells []string) {
	for i := range cells {
		cells[i] = safetext.Printable(cells[i])
	}
	if t.rows = append(t.rows, cells); len(t.rows) == maxHeldRows {
		t.write()
	}
}

// flush also reports the errors of earlier writes.
func (t *table) flush() error {
	t.write()
	return t.out.Flush()
}

func (t *table) write() {
	if t.measure(); t.width > 0 {
		t.fit()
	}
	for _, cells := range t.rows {
		for i, cell := range cells {
			if i < len(cells)-1 {
				cell = elide(cell, t.widths[i])
				cell += strings.Repeat(" ", t.widths[i]+columnGap-utf8.RuneCountInString(cell))
			}
			_, _ = t.out.WriteString(cell)
		}
		_ = t.out.WriteByte('\n')
	}
	t.rows = t.rows[:0]
}

func (t *table) measure() {
	for _, cells := range t.rows {
		for i, cell := range cells {
			if i == len(t.widths) {
				t.widths = append(t.widths, 0)
			}
			t.widths[i] = max(t.widths[i], utf8.RuneCountInString(cell))
		}
	}
}

// fit shrinks the widest flexible columns, for the longest of the last cells that this can make room for.
func (t *table) fit() {
	before := t.widths[:len(t.widths)-1]
	used, spare := 0, 0
	for i, width := range before {
		if used += width + columnGap; t.flexible[i] {
			spare += max(width-minFlexible, 0)
		}
	}
	excess := 0
	for _, cells := range t.rows {
		if over := used + utf8.RuneCountInString(cells[len(cells)-1]) - t.width; over <= spare {
			excess = max(excess, over)
		}
	}
	for range excess {
		widest := -1
		for i, width := range before {
			if t.flexible[i] && (widest < 0 || width > before[widest]) {
				widest = i
			}
		}
		before[widest]--
	}
}

// elide cuts from the middle, since names differ most at their ends.
func elide(text string, width int) string {
	if utf8.RuneCountInString(text) <= width {
		return text
	}
	runes, head := []rune(text), (width-1)/2
	return string(runes[:head]) + "…" + string(runes[len(runes)-(width-1-head):])
}
