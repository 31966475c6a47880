package main

import (
	"bufio"
	"errors"
	"fmt"
	"io"
	"strings"
	"text/template"

	"github.com/urfave/cli/v3"

	"github.com/sandboxshim/sandboxshim/internal/ledger/exitline"
	"github.com/sandboxshim/sandboxshim/internal/ledger/ledgerfile"
	"github.com/sandboxshim/sandboxshim/internal/safetext"
)

// A nodeRun is an ended run. Its node is known only if it came as a line from an agent.
type nodeRun struct {
	*ledgerfile.Record
	node string
}

// An exitForm is one of the forms in which the exits command prints runs.
type exitForm interface {
	add(nodeRun) error
	flush() error
}

// An exitWriter prints runs. Its style may change until the first is added.
type exitWriter struct {
	exitForm
	style tableStyle
}

func newExitWriter(cmd *cli.Command) (*exitWriter, error) {
	for _, pair := range [][2]string{{"json", "quiet"}, {"json", "format"}, {"quiet", "format"}, {"summary", "quiet"}, {"summary", "follow"}, {"until", "follow"}} {
		if cmd.IsSet(pair[0]) && cmd.IsSet(pair[1]) {
			return nil, fmt.Errorf("--%s and --%s cannot be used together", pair[0], pair[1])
		}
	}
	var format func(io.Writer, any) error
	switch {
	case cmd.Bool("json"), cmd.String("format") == "json":
		format = safetext.WriteJSON
	case cmd.IsSet("format"):
		var err error
		if format, err = parseFormat(cmd.String("format")); err != nil {
			return nil, fmt.Errorf("--format: %w", err)
		}
	case cmd.Bool("quiet"):
		format, _ = parseFormat("{{.ID}}")
	}
	out := bufio.NewWriterSize(cmd.Root().Writer, 64<<10)
	w := &exitWriter{style: tableStyle{withNode: cmd.Bool("stdin")}}
	if !cmd.Bool("no-trunc") {
		w.style.width = terminalWidth(cmd.Root().Writer)
	}
	switch {
	case cmd.Bool("summary"):
		w.exitForm = &summary{out: out, format: format, style: &w.style, workloads: map[ledgerfile.Workload]*workloadLine{}}
	case format != nil:
		w.exitForm = exitLines{out, format}
	default:
		w.exitForm = &exitTable{out: out, style: &w.style}
	}
	return w, nil
}

// parseFormat returns a function that prints a value with a template, on a line.
// Only the template itself may hold control characters.
func parseFormat(text string) (func(io.Writer, any) error, error) {
	if text == "" {
		return nil, errors.New("the template is empty")
	}
	parsed, err := template.New("format").Funcs(template.FuncMap{
		"json": func(v any) (string, error) {
			var line strings.Builder
			err := safetext.WriteJSON(&line, v)
			return strings.TrimSuffix(line.String(), "\n"), err
		},
	}).Parse(strings.NewReplacer(`\t`, "\t").Replace(text) + "\n")
	return func(w io.Writer, v any) error {
		return parsed.Execute(w, v.(interface{ printable() any }).printable())
	}, err
}

type exitLine struct{ exitline.Line }

func (l exitLine) printable() any {
	makePrintable(&l.Namespace, &l.ID, &l.Name, &l.BootID, (*string)(&l.Source), (*string)(&l.Stop), &l.StartError, &l.Why,
		&l.PodNamespace, &l.PodName, &l.PodUID, &l.ContainerName, &l.Image, &l.Owner, &l.Node, &l.RunID)
	return l
}

func makePrintable(texts ...*string) {
	for _, text := range texts {
		*text = safetext.Printable(*text)
	}
}

type exitLines struct {
	out    *bufio.Writer
	format func(io.Writer, any) error
}

func (w exitLines) add(r nodeRun) error {
	line := exitline.New(*r.Record)
	line.Node = r.node
	return w.format(w.out, exitLine{line})
}

func (w exitLines) flush() error { return w.out.Flush() }
