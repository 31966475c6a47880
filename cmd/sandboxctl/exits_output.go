package main

import (
	"bufio"
	"cmp"
	"errors"
	"fmt"
	"io"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"text/template"
	"time"

	"github.com/urfave/cli/v3"
	"golang.org/x/sys/unix"

	"github.com/sandboxshim/sandboxshim/internal/ledgerfile"
	"github.com/sandboxshim/sandboxshim/ledger"
)

// An exitWriter prints runs in one of the forms of the exits command.
type exitWriter interface {
	add([]ledgerfile.Record) error
	flush() error
}

func newExitWriter(cmd *cli.Command, withNamespace bool) (exitWriter, error) {
	for _, pair := range [][2]string{{"json", "quiet"}, {"json", "format"}, {"quiet", "format"}, {"summary", "quiet"}, {"summary", "follow"}, {"until", "follow"}} {
		if cmd.IsSet(pair[0]) && cmd.IsSet(pair[1]) {
			return nil, fmt.Errorf("--%s and --%s cannot be used together", pair[0], pair[1])
		}
	}
	var format func(io.Writer, any) error
	switch {
	case cmd.Bool("json"), cmd.String("format") == "json":
		format = writeJSON
	case cmd.IsSet("format"):
		var err error
		if format, err = parseFormat(cmd.String("format")); err != nil {
			return nil, fmt.Errorf("--format: %w", err)
		}
	case cmd.Bool("quiet"):
		format, _ = parseFormat("{{.ID}}")
	}
	out := bufio.NewWriterSize(cmd.Root().Writer, 64<<10)
	onTerminal := isTerminal(cmd.Root().Writer)
	style := tableStyle{
		withNamespace: withNamespace, short: onTerminal && !cmd.Bool("no-trunc"),
		podNames: onTerminal || cmd.IsSet("pod") || cmd.Bool("all") || cmd.Bool("no-trunc"),
	}
	switch {
	case cmd.Bool("summary"):
		return &summary{out: out, format: format, style: style, workloads: map[ledgerfile.Workload]*workloadLine{}}, nil
	case format != nil:
		return exitLines{out, format}, nil
	default:
		return &exitTable{style, style.newGrid(out, "ID", "NAME", "ENDED", "RAN", "CODE", "WHY")}, nil
	}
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
			err := writeJSON(&line, v)
			return strings.TrimSuffix(line.String(), "\n"), err
		},
	}).Parse(strings.NewReplacer(`\t`, "\t").Replace(text) + "\n")
	return func(w io.Writer, v any) error {
		return parsed.Execute(w, v.(interface{ printable() any }).printable())
	}, err
}

// exitLine is promised to scripts: fields may be added, but never changed.
type exitLine struct {
	Namespace     string        `json:"namespace"`
	ID            string        `json:"id"`
	Name          string        `json:"name"`
	RunID         string        `json:"run_id"`
	BootID        string        `json:"boot_id"`
	Pid           uint32        `json:"pid"`
	ExitCode      *uint32       `json:"exit_code"`
	Signal        int           `json:"signal"`
	OOMKilled     bool          `json:"oom_killed"`
	OOMKills      uint64        `json:"oom_kills"`
	CreatedAt     *string       `json:"created_at"`
	StartedAt     *string       `json:"started_at"`
	ExitedAt      *string       `json:"exited_at"`
	CPUTime       time.Duration `json:"cpu_time_ns"`
	PeakMemory    uint64        `json:"peak_memory_bytes"`
	Source        ledger.Source `json:"source"`
	Authoritative bool          `json:"authoritative"`
	ledger.Identity
	Stop         ledger.Stop `json:"stop,omitempty"`
	StopSignal   int         `json:"stop_signal,omitempty"`
	DuringOutage bool        `json:"during_outage,omitempty"`
	StartError   string      `json:"start_error,omitempty"`
	// These two are for templates. The other fields imply them.
	Reason string `json:"-"`
	Why    string `json:"-"`
}

func newExitLine(r *ledgerfile.Record) exitLine {
	return exitLine{
		Namespace: r.Namespace, ID: r.ID, Name: r.Name, RunID: r.RunID, BootID: r.BootID, Pid: r.Pid,
		ExitCode: r.ExitCode, Signal: r.Signal, OOMKilled: r.OOMKilled, OOMKills: r.OOMKills,
		CreatedAt: timestamp(r.CreatedAt), StartedAt: timestamp(r.StartedAt), ExitedAt: timestamp(r.ExitedAt),
		CPUTime: r.CPUTime, PeakMemory: r.PeakMemory, Source: r.Source, Authoritative: r.Source == ledger.SourceWait,
		Identity: r.Identity, Stop: r.Stop, StopSignal: r.StopSignal, DuringOutage: r.DuringOutage, StartError: r.StartError,
		Reason: r.Reason().String(), Why: why(r),
	}
}

func (l exitLine) printable() any {
	makePrintable(&l.Namespace, &l.ID, &l.Name, &l.BootID, (*string)(&l.Source), (*string)(&l.Stop), &l.StartError, &l.Why,
		&l.PodNamespace, &l.PodName, &l.PodUID, &l.ContainerName, &l.Image)
	return l
}

func makePrintable(texts ...*string) {
	for _, text := range texts {
		*text = printable(*text)
	}
}

type exitLines struct {
	out    *bufio.Writer
	format func(io.Writer, any) error
}

func (w exitLines) add(runs []ledgerfile.Record) error {
	for i := range runs {
		if err := w.format(w.out, newExitLine(&runs[i])); err != nil {
			return err
		}
	}
	return nil
}

func (w exitLines) flush() error { return w.out.Flush() }

type tableStyle struct {
	withNamespace bool
	// short fits the table to a terminal.
	short bool
	// podNames puts pods in the NAME column, where scripts expect a dash.
	podNames bool
}

func (s tableStyle) newGrid(out *bufio.Writer, header ...string) *grid {
	g := &grid{out: out}
	header = s.cells("NAMESPACE", header...)
	for _, title := range header {
		g.flexible = append(g.flexible, slices.Contains([]string{"NAMESPACE", "ID", "NAME", "WORKLOAD", "WHY"}, title))
	}
	if g.rows = [][]string{header}; s.short {
		g.limit = terminalWidth
	}
	return g
}

func (s tableStyle) cells(namespace string, rest ...string) []string {
	if s.withNamespace {
		return append([]string{namespace}, rest...)
	}
	return rest
}

func (s tableStyle) id(id string) string {
	if s.short && len(id) == 64 && abbreviates(id, id, "") {
		return id[:12]
	}
	return id
}

func (s tableStyle) time(t time.Time) string {
	if s.short {
		return t.Local().Format(time.DateTime)
	}
	return t.Local().Format(time.RFC3339)
}

type exitTable struct {
	style tableStyle
	*grid
}

func (t *exitTable) add(runs []ledgerfile.Record) error {
	for i := range runs {
		r := &runs[i]
		name, ran := cmp.Or(r.Name, "-"), "-"
		if t.style.podNames && r.PodName != "" {
			name = containerName(r.Identity)
		}
		if r.Source == ledger.SourceWait && !r.StartedAt.IsZero() {
			ran = roughly(r.ExitedAt.Sub(r.StartedAt)).String()
		}
		if err := t.row(t.style.cells(r.Namespace, t.style.id(r.ID), name, t.style.time(r.ExitedAt), ran, exitCode(r.ExitCode), why(r))); err != nil {
			return err
		}
	}
	return nil
}

// containerName is NAMESPACE/POD/CONTAINER for a pod's container.
func containerName(who ledger.Identity) string {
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

func roughly(d time.Duration) time.Duration {
	if d < time.Minute {
		return d.Round(time.Millisecond)
	}
	return d.Round(time.Second)
}

// why says in words how a run ended.
func why(r *ledgerfile.Record) string {
	var words string
	switch r.Reason() {
	case ledgerfile.OutOfMemory:
		return "killed: out of memory"
	case ledgerfile.Completed:
		words = "completed"
	case ledgerfile.Error:
		words = "exited with an error"
	case ledgerfile.Stopped:
		words = "stopped"
	case ledgerfile.StopIgnored:
		words = "killed after " + signalName(r.StopSignal) + " was ignored"
	case ledgerfile.KilledFromOutside:
		words = "killed from outside (" + signalName(r.Signal) + ")"
	case ledgerfile.Killed, ledgerfile.Signaled:
		words = "killed by " + signalName(r.Signal)
	case ledgerfile.NeverStarted:
		words = "never started"
	case ledgerfile.StartFailed:
		words = "failed to start: " + r.StartError
	case ledgerfile.ShimLost:
		words = "shim lost (not authoritative)"
	case ledgerfile.Reboot:
		words = "lost in a reboot (not authoritative)"
	default:
		words = fmt.Sprintf("%s (not authoritative)", r.Source)
	}
	if r.OOMKills > 0 {
		words += fmt.Sprintf("; OOM kills in the container: %d", r.OOMKills)
	}
	return words
}

func signalName(signal int) string {
	return cmp.Or(unix.SignalName(syscall.Signal(signal)), fmt.Sprint("signal ", signal))
}
