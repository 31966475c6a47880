// Package safetext prints text that others have supplied, so that no terminal acts on it.
package safetext

import (
	"encoding/json"
	"fmt"
	"io"
	"strconv"
	"strings"
	"unicode"
	"unicode/utf16"
	"unicode/utf8"
)

// Printable spells out whatever a terminal would act on instead of showing:
// control characters, bidirectional overrides and invalid UTF-8.
func Printable(s string) string {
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

// WriteJSON writes v on one line. It also escapes the unprintable characters that JSON allows.
func WriteJSON(w io.Writer, v any) error {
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
