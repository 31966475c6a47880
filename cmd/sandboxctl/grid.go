package main

import (
	"bufio"
	"io"
	"os"
	"strings"
	"unicode/utf8"

	"golang.org/x/term"
)

const (
	terminalWidth = 120
	columnGap     = 2
	// gridRows is the most rows that a grid holds back to align them.
	gridRows = 5000
)

func isTerminal(w io.Writer) bool {
	file, ok := w.(*os.File)
	return ok && term.IsTerminal(int(file.Fd()))
}

// A grid is a table that can be endless, and can be cut to a width. Its columns
// widen for later rows, so only rows that are flushed together are sure to align.
type grid struct {
	out *bufio.Writer
	// limit, unless it is 0, is the width that the flexible columns shrink to fit.
	limit    int
	flexible []bool
	widths   []int
	rows     [][]string
}

func (g *grid) row(cells []string) error {
	for i := range cells {
		cells[i] = printable(cells[i])
	}
	if g.rows = append(g.rows, cells); len(g.rows) < gridRows {
		return nil
	}
	return g.flush()
}

func (g *grid) flush() error {
	g.measure()
	for _, cells := range g.rows {
		for i, cell := range cells {
			cell = elide(cell, g.widths[i])
			if i < len(cells)-1 {
				cell += strings.Repeat(" ", g.widths[i]+columnGap-utf8.RuneCountInString(cell))
			}
			_, _ = g.out.WriteString(cell) // Flush reports it.
		}
		_ = g.out.WriteByte('\n')
	}
	g.rows = g.rows[:0]
	return g.out.Flush()
}

func (g *grid) measure() {
	if g.widths == nil {
		g.widths = make([]int, len(g.flexible))
	}
	total := -columnGap
	for i := range g.widths {
		for _, cells := range g.rows {
			g.widths[i] = max(g.widths[i], utf8.RuneCountInString(cells[i]))
		}
		total += g.widths[i] + columnGap
	}
	for ; g.limit > 0 && total > g.limit; total-- {
		widest := len(g.widths) - 1
		for i, width := range g.widths {
			if g.flexible[i] && width >= g.widths[widest] {
				widest = i
			}
		}
		g.widths[widest]--
	}
}

// elide cuts from the middle, since names and errors differ most at their ends.
func elide(text string, width int) string {
	if utf8.RuneCountInString(text) <= width {
		return text
	}
	runes, head := []rune(text), (width-1)/2
	return string(runes[:head]) + "…" + string(runes[len(runes)-(width-1-head):])
}
