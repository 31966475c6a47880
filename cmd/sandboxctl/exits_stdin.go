package main

import (
	"bufio"
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"maps"
	"slices"
	"strings"

	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"

	"github.com/sandboxshim/sandboxshim/internal/ledger/exitline"
	"github.com/sandboxshim/sandboxshim/internal/ledger/ledgerscan"
)

// listLines lists the runs in the logs of the chart's agents, which may come in any order and more than once.
func (q *inquiry) listLines(in io.Reader) error {
	follow := q.cmd.Bool("follow")
	if follow && q.cmd.IsSet("tail") {
		return errors.New("--tail and --follow cannot be used together with --stdin; give --tail to kubectl")
	}
	q.out.style.withNamespace = q.namespaces == nil
	restarted, matches := map[string]bool{}, map[string]nodeRun{}
	namespaces, anyNamed := map[string]bool{}, false
	err := q.eachLine(in, func(run nodeRun) error {
		namespaces[run.Namespace], anyNamed = true, anyNamed || q.names(run)
		// A run's only news is that it has been restarted.
		if was, seen := restarted[run.RunID]; seen && (was || !run.Restarted) {
			return nil
		}
		if restarted[run.RunID] = run.Restarted; !q.matchesLine(run) {
			return nil
		}
		if follow {
			return errors.Join(q.out.add(run), q.out.flush())
		}
		matches[run.RunID] = run
		return nil
	})
	if err != nil {
		return err
	}
	runs := slices.SortedFunc(maps.Values(matches), func(a, b nodeRun) int { return ledgerscan.Compare(a.Record, b.Record) })
	if slices.ContainsFunc(runs, func(run nodeRun) bool { return run.Namespace != runs[0].Namespace }) {
		q.out.style.withNamespace = true
	}
	for _, run := range tail(q.cmd, runs) {
		if err := q.out.add(run); err != nil {
			return err
		}
	}
	if len(restarted) == 0 {
		warn(q.cmd, "standard input has no line of JSON that describes a run")
	} else if !anyNamed {
		message := fmt.Sprintf("standard input has no run of %q", q.reference)
		if strings.Contains(q.reference, "/") {
			message += "; " + podHint
		}
		warn(q.cmd, message)
	} else if hint := q.otherNamespaces(slices.Sorted(maps.Keys(namespaces))); len(runs) == 0 && !follow && hint != "" {
		warn(q.cmd, hint)
	}
	return q.out.flush()
}

// names reports whether the argument, if there is one, means a run's container.
func (q *inquiry) names(run nodeRun) bool {
	return q.reference == "" || run.ID == q.reference || run.Name == q.reference || abbreviates(q.reference, run.ID, run.Name)
}

func (q *inquiry) matchesLine(run nodeRun) bool {
	return q.names(run) && q.hasNamespace(run.Namespace) && q.filter.Matches(run.Record)
}

// eachLine skips whatever kubectl or a log pipeline has put around a line's JSON, and
// lines that are about something else. It names those of a run that it cannot read.
func (q *inquiry) eachLine(in io.Reader, visit func(nodeRun) error) error {
	lines := bufio.NewReader(transform.NewReader(in, unicode.BOMOverride(transform.Nop)))
	for number, atEnd := 1, false; !atEnd; number++ {
		text, err := lines.ReadBytes('\n')
		if atEnd = errors.Is(err, io.EOF); err != nil && !atEnd {
			return fmt.Errorf("read standard input: %w", err)
		}
		runs, err := parseLine(text)
		if err != nil {
			warn(q.cmd, fmt.Sprintf("line %d of standard input has a run that is left out: %v", number, err))
		}
		for _, run := range runs {
			if err := visit(run); err != nil {
				return err
			}
		}
	}
	return nil
}

// parseLine tries each brace, since a prefix may have one, and a run may follow another that was cut off.
func parseLine(text []byte) (runs []nodeRun, lastErr error) {
	expected := bytes.Count(text, []byte(`"run_id"`))
	for len(runs) < expected {
		start := bytes.IndexByte(text, '{')
		if start < 0 {
			return runs, lastErr
		}
		decoder := json.NewDecoder(bytes.NewReader(text[start:]))
		if run, err := decodeRun(decoder); err != nil {
			text, lastErr = text[start+1:], err
		} else {
			text, runs = text[start+int(decoder.InputOffset()):], append(runs, run)
		}
	}
	return runs, nil
}

func decodeRun(decoder *json.Decoder) (nodeRun, error) {
	var line exitline.Line
	if err := decoder.Decode(&line); errors.Is(err, io.ErrUnexpectedEOF) {
		return nodeRun{}, errors.New("it is cut off")
	} else if err != nil {
		return nodeRun{}, err
	} else if line.RunID == "" {
		return nodeRun{}, errors.New("it has no run ID")
	}
	record, err := line.Record()
	return nodeRun{&record, line.Node}, err
}
