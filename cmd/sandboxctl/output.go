package main

import (
	"bufio"
	"encoding/json"
	"fmt"
	"io"
	"strconv"
	"strings"
	"text/tabwriter"
	"time"
	"unicode"
	"unicode/utf16"
	"unicode/utf8"
)

// printable spells out whatever a terminal would act on instead of showing:
// control characters, bidirectional overrides and invalid UTF-8.
func printable(s string) string {
	if isPlainASCII(s) {
		return s
	}
	var b strings.Builder
	for len(s) > 0 {
		r, size := utf8.DecodeRuneInString(s)
		if unicode.IsPrint(r) && r != utf8.RuneError {
			b.WriteRune(r)
		} else {
			b.WriteString(strings.Trim(strconv.QuoteToASCII(s[:size]), `"`))
		}
		s = s[size:]
	}
	return b.String()
}

func isPlainASCII[T string | []byte](s T) bool {
	for i := range len(s) {
		if s[i] < ' ' || s[i] > '~' {
			return false
		}
	}
	return true
}

// writeJSON writes v on one line. It also escapes the unprintable characters that JSON allows.
func writeJSON(w io.Writer, v any) error {
	line, err := json.Marshal(v)
	if err != nil {
		return err
	}
	if !isPlainASCII(line) {
		var escaped []byte
		for _, r := range string(line) {
			if unicode.IsPrint(r) {
				escaped = utf8.AppendRune(escaped, r)
				continue
			}
			for _, unit := range utf16.AppendRune(nil, r) {
				escaped = fmt.Appendf(escaped, `\u%04x`, unit)
			}
		}
		line = escaped
	}
	_, err = w.Write(append(line, '\n'))
	return err
}

// A table aligns rows, and makes every cell printable.
type table struct {
	buffer  *bufio.Writer
	columns *tabwriter.Writer
}

func newTable(w io.Writer) table {
	buffer := bufio.NewWriter(w)
	return table{buffer, tabwriter.NewWriter(buffer, 0, 0, 2, ' ', 0)}
}

func (t table) row(cells ...any) {
	texts := make([]string, len(cells))
	for i, cell := range cells {
		texts[i] = printable(fmt.Sprint(cell))
	}
	_, _ = io.WriteString(t.columns, strings.Join(texts, "\t")+"\n") // flush reports it.
}

func (t table) flush() error {
	if err := t.columns.Flush(); err != nil {
		return err
	}
	return t.buffer.Flush()
}

// timestamp is RFC 3339 with all nine digits, so that it sorts as text. The zero time is null.
func timestamp(t time.Time) *string {
	if t.IsZero() {
		return nil
	}
	return new(t.UTC().Format("2006-01-02T15:04:05.000000000Z07:00"))
}

func counted(n int, noun string) string {
	if n != 1 {
		noun += "s"
	}
	return fmt.Sprintf("%d %s", n, noun)
}
