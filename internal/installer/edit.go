package installer

import (
	"fmt"
	"maps"
	"regexp"
	"slices"
	"strings"

	"github.com/pelletier/go-toml/v2"

	"github.com/sandboxshim/sandboxshim/internal/node/discovery"
)

// Additions to the operator's files are marked, so that taking them out restores
// each byte, even in a template. withdraw.go copes where a tool has dropped the marks.
// Patterns cannot know all of TOML, so containerd checks each result.
const (
	beginMark = "# BEGIN " + product + ": its installer overwrites these lines"
	endMark   = "# END " + product
	// displacedMark turns a line of the operator's into a comment.
	displacedMark = "# " + product + " displaced: "
	createdMark   = "# Created by " + product + ".\n"
	dropInMark    = "# The installer of " + product + " overwrites this file.\n"

	defaultKey   = "default_runtime_name"
	defaultValue = ` = "` + discovery.HandlerName + `"`
	defaultLine  = defaultKey + defaultValue
)

var (
	markedText     = regexp.MustCompile(`(?ms)^` + beginMark + `.*?^` + endMark + `\r?(\n|\z)|^` + displacedMark)
	marks          = regexp.MustCompile(`(?m)^(` + beginMark + `|` + endMark + `)\r?(\n|\z)|^` + displacedMark)
	defaultSetting = regexp.MustCompile(`(?m)^[ \t]*` + defaultKey + `[ \t]*=`)
	ourDefault     = regexp.MustCompile(`(?m)^.*` + defaultValue + `\r?\n((?:` + endMark + `\r?\n)?` + displacedMark + `)`)
)

func marked(text string) string { return beginMark + "\n" + text + endMark + "\n" }

// unmarked returns the text without the additions that are still marked.
func unmarked(text string) string {
	if strings.Count(text, beginMark) == strings.Count(text, endMark) {
		return markedText.ReplaceAllString(text, "")
	}
	// With a mark lost, the lines between two others may be the operator's.
	return marks.ReplaceAllString(ourDefault.ReplaceAllString(text, "$1"), "")
}

// An addition is what goes into one file.
type addition struct {
	// plugin is the one whose table gets the handlers.
	plugin    string
	handlers  map[string]table
	isDefault bool
}

func (a addition) tables() string {
	var text strings.Builder
	write := func(header string, values table) {
		fmt.Fprintf(&text, "[%s]\n", header)
		_ = toml.NewEncoder(&text).SetTablesInline(true).Encode(values) // They were read from TOML.
	}
	for _, name := range slices.Sorted(maps.Keys(a.handlers)) {
		header := fmt.Sprintf("plugins.%q.containerd.runtimes.%q", a.plugin, name)
		values := maps.Clone(a.handlers[name])
		delete(values, "options")
		write(header, values)
		if options := a.handlers[name].table("options"); options != nil {
			write(header+".options", options)
		}
	}
	return text.String()
}

// text is the addition on its own.
func (a addition) text() string {
	if !a.isDefault {
		return a.tables()
	}
	return fmt.Sprintf("[plugins.%q.containerd]\n%s\n%s", a.plugin, defaultLine, a.tables())
}

func (a addition) appendedTo(text string) string { return terminated(text) + marked(a.text()) }

// mergedInto is appendedTo for a file that may have the default's table already, which TOML allows only once.
func (a addition) mergedInto(text string) string {
	if !a.isDefault {
		return a.appendedTo(text)
	}
	text = terminated(text)
	at, key, isSet := placeOfDefault(text, a.plugin)
	if key == "" {
		return a.appendedTo(text)
	}
	line := marked(key + defaultValue + "\n")
	if isSet {
		line += displacedMark
	}
	return text[:at] + line + text[at:] + marked(a.tables())
}

// placeOfDefault returns the start of the line at which a text sets the default, or could, and the key as it must be spelt there.
// The key is empty if the text does not have the default's table.
func placeOfDefault(text, plugin string) (at int, key string, isSet bool) {
	all := statements(text)
	if found := defaultSetting.FindStringIndex(text); all == nil && found != nil {
		return found[0], defaultKey, true // A template need not be TOML.
	}
	own, header := criKey(plugin), []string(nil)
	for _, s := range all {
		switch {
		case s.isHeader:
			if header = s.key; len(header) == len(own) && isWithin(header, own) {
				at, key = s.end, defaultKey
			}
		case isWithin(s.key, criKey(plugin, defaultKey)):
			return s.start, strings.TrimSpace(text[s.start:s.keyEnd]), true
		case len(header) == len(own)-1 && len(s.key) > len(own) && isWithin(s.key, own):
			// A dotted key has made the table, which can then have no header.
			at, key = s.start, s.key[len(header)]+"."+defaultKey
		}
	}
	return at, key, false
}

// criKey returns the path of a key in the table that has CRI's handlers and their default.
func criKey(plugin string, below ...string) []string {
	return append([]string{"plugins", plugin, "containerd"}, below...)
}
