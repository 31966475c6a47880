package installer

import (
	"slices"
	"strings"

	"github.com/pelletier/go-toml/v2/unstable"

	"github.com/sandboxshim/sandboxshim/internal/node/discovery"
)

// A statement is a table's header or an assignment, in the text of a TOML file.
// Editing these in place keeps the comments and the layout of everything else.
type statement struct {
	// key is the whole path from the top of the file.
	key      []string
	isHeader bool
	// Its lines are text[start:end], and its own key ends at keyEnd.
	start, keyEnd, end int
}

// statements returns none for a text that is not TOML, such as a template of k3s.
func statements(text string) (all []statement) {
	body := strings.TrimPrefix(text, discovery.ByteOrderMark)
	skipped := len(text) - len(body)
	var header []string
	open := false
	// A statement ends with the last line that is not blank before whatever follows it.
	closeAt := func(next int) {
		if open {
			last := len(strings.TrimRight(text[:next], " \t\r\n"))
			rest, _, _ := strings.Cut(text[last:], "\n")
			all[len(all)-1].end, open = min(last+len(rest)+1, len(text)), false
		}
	}
	lineOf := func(n *unstable.Node) int { return skipped + strings.LastIndexByte(body[:n.Raw.Offset], '\n') + 1 }

	parser := unstable.Parser{KeepComments: true}
	for parser.Reset([]byte(body)); parser.NextExpression(); {
		expression := parser.Expression()
		if expression.Kind == unstable.Comment {
			closeAt(lineOf(expression))
			continue
		}
		s := statement{isHeader: expression.Kind != unstable.KeyValue}
		for parts := expression.Key(); parts.Next(); {
			part := parts.Node()
			s.key = append(s.key, string(part.Data))
			s.start, s.keyEnd = lineOf(part), skipped+int(part.Raw.Offset+part.Raw.Length)
		}
		if s.isHeader {
			header = s.key
		} else {
			s.key = slices.Concat(header, s.key)
		}
		closeAt(s.start)
		all, open = append(all, s), true
	}
	if closeAt(len(text)); parser.Error() != nil {
		return nil
	}
	return all
}

// isWithin ignores case, as containerd does for the names of settings but not for those of handlers.
func isWithin(key, table []string) bool {
	for i, name := range table {
		if i == len(key) || !strings.EqualFold(key[i], name) || i > 0 && table[i-1] == "runtimes" && key[i] != name {
			return false
		}
	}
	return true
}

// withoutKey takes a key out of the text, with all that is below it.
func withoutKey(text string, key []string) string {
	for _, s := range slices.Backward(statements(text)) {
		if isWithin(s.key, key) {
			text = text[:s.start] + text[s.end:]
		}
	}
	return text
}

// withValue sets a key to a value, which is given in TOML. A new key goes below the header of the nearest table.
func withValue(text string, key []string, value string) string {
	var nearest statement
	for _, s := range statements(text) {
		switch {
		case !isWithin(key, s.key):
		case !s.isHeader && len(s.key) == len(key):
			return text[:s.keyEnd] + " = " + value + "\n" + text[s.end:]
		case !s.isHeader:
			return text // The key is inside an inline table.
		case len(s.key) > len(nearest.key):
			nearest = s
		}
	}
	if nearest.key == nil {
		return text
	}
	return terminated(text[:nearest.end]) + strings.Join(key[len(nearest.key):], ".") + " = " + value + "\n" + text[nearest.end:]
}

func terminated(text string) string { return strings.TrimSuffix(text, "\n") + "\n" }
