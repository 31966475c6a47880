package main

import (
	"bufio"
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"slices"
	"strconv"
	"syscall"
	"time"

	"github.com/urfave/cli/v3"
	"golang.org/x/sys/unix"

	"github.com/sandboxshim/sandboxshim/ledger"
)

func exitsCommand() *cli.Command {
	return &cli.Command{
		Name:      "exits",
		Usage:     "list the runs that have ended, oldest first",
		ArgsUsage: "[ID]",
		Description: "ID may also be the name or a unique ID prefix of a nerdctl container.\n" +
			"While containerd is down, give its root directory with --root.",
		Flags: []cli.Flag{
			jsonFlag("print a line of JSON for each run"),
			&cli.DurationFlag{
				Name: "since", Usage: "only runs that ended in the last `DURATION`, such as 90m or 48h",
				HideDefault: true, Validator: positive,
			},
			&cli.BoolFlag{Name: "failed", Usage: "only runs that are not known to have exited 0"},
			&cli.BoolFlag{Name: "all-namespaces", Aliases: []string{"A"}, Usage: "list every namespace"},
		},
		Action: listExits,
	}
}

func positive(d time.Duration) error {
	if d <= 0 {
		return errors.New("the duration must be positive")
	}
	return nil
}

func listExits(ctx context.Context, cmd *cli.Command) error {
	if err := atMostArguments(cmd, 1); err != nil {
		return err
	}
	root, err := findRoot(ctx, cmd)
	if err != nil {
		return err
	}
	history, err := ledger.OpenRoot(root)
	if err != nil {
		return err
	}
	var query ledger.Query
	if !cmd.Bool("all-namespaces") {
		query.Namespace = namespace(cmd)
	}
	if cmd.Args().Present() {
		if query, err = narrow(history, query, cmd.Args().First()); err != nil {
			return err
		}
	}
	query.Failed = cmd.Bool("failed")
	if cmd.IsSet("since") {
		query.Since = time.Now().Add(-cmd.Duration("since"))
	}
	listing, err := history.List(query)
	if err != nil {
		return err
	}
	for _, problem := range listing.Problems {
		warn(cmd, problem)
	}
	var runs []*ledger.Record
	for i := range listing.Records {
		if listing.Records[i].Ended() {
			runs = append(runs, &listing.Records[i])
		}
	}
	slices.SortStableFunc(runs, func(a, b *ledger.Record) int { return a.ExitedAt.Compare(b.ExitedAt) })
	if cmd.Bool("json") {
		return writeExitLines(cmd.Root().Writer, runs)
	}
	return writeExitTable(cmd.Root().Writer, runs, query.Namespace == "")
}

// narrow limits a query to what reference is: an ID, or else a name, or else an ID's prefix.
func narrow(history *ledger.Ledger, all ledger.Query, reference string) (ledger.Query, error) {
	if reference == "" {
		return all, errors.New("the ID is empty")
	}
	byID, byName, byPrefix := all, all, all
	byID.ID, byName.Name, byPrefix.IDPrefix = reference, reference, reference
	for _, query := range []ledger.Query{byID, byName} {
		if found, err := history.List(query); err != nil || len(found.Records)+len(found.Problems) > 0 {
			return query, err
		}
	}
	found, err := history.List(byPrefix)
	if err != nil {
		return all, err
	}
	var ids []string
	for _, r := range found.Records {
		if abbreviates(reference, r.ID, r.Name) {
			ids = append(ids, r.ID)
		}
	}
	for _, p := range found.Problems {
		if abbreviates(reference, p.ID, "") {
			ids = append(ids, p.ID)
		}
	}
	if len(ids) == 0 {
		where := "any namespace"
		if all.Namespace != "" {
			where = "namespace " + all.Namespace
		}
		return all, fmt.Errorf("the ledger has no run of %q in %s", reference, where)
	}
	byID.ID, err = onlyID(reference, ids)
	return byID, err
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
}

func writeExitLines(w io.Writer, runs []*ledger.Record) error {
	out := bufio.NewWriterSize(w, 64<<10)
	for _, r := range runs {
		if err := writeJSON(out, exitLine{
			Namespace: r.Namespace, ID: r.ID, Name: r.Name, RunID: r.RunID, BootID: r.BootID, Pid: r.Pid,
			ExitCode: r.ExitCode, Signal: r.Signal, OOMKilled: r.OOMKilled, OOMKills: r.OOMKills,
			CreatedAt: timestamp(r.CreatedAt), StartedAt: timestamp(r.StartedAt), ExitedAt: timestamp(r.ExitedAt),
			CPUTime: r.CPUTime, PeakMemory: r.PeakMemory, Source: r.Source, Authoritative: r.Authoritative(),
		}); err != nil {
			return err
		}
	}
	return out.Flush()
}

func writeExitTable(w io.Writer, runs []*ledger.Record, withNamespace bool) error {
	first := 1
	if withNamespace {
		first = 0
	}
	t := newTable(w)
	t.row([]any{"NAMESPACE", "ID", "NAME", "ENDED", "RAN", "CODE", "WHY"}[first:]...)
	for _, r := range runs {
		code, ran := "-", "-"
		if r.ExitCode != nil {
			code = strconv.FormatUint(uint64(*r.ExitCode), 10)
		}
		if r.Authoritative() && !r.StartedAt.IsZero() {
			ran = roughly(r.ExitedAt.Sub(r.StartedAt)).String()
		}
		t.row([]any{r.Namespace, r.ID, cmp.Or(r.Name, "-"), r.ExitedAt.Local().Format(time.RFC3339), ran, code, why(r)}[first:]...)
	}
	return t.flush()
}

func roughly(d time.Duration) time.Duration {
	if d < time.Minute {
		return d.Round(time.Millisecond)
	}
	return d.Round(time.Second)
}

// why says in words how a run ended.
func why(r *ledger.Record) string {
	var reason string
	switch {
	case r.Source == ledger.SourceReboot:
		reason = "lost in a reboot (not authoritative)"
	case r.Source == ledger.SourceShimLost:
		reason = "shim lost (not authoritative)"
	case !r.Authoritative():
		reason = fmt.Sprintf("%s (not authoritative)", r.Source)
	case r.OOMKilled:
		return "killed: out of memory"
	case r.StartedAt.IsZero():
		reason = "never started"
	case r.Signal != 0:
		reason = "killed by " + cmp.Or(unix.SignalName(syscall.Signal(r.Signal)), fmt.Sprint("signal ", r.Signal))
	case *r.ExitCode == 0:
		reason = "completed"
	default:
		reason = "exited with an error"
	}
	if r.OOMKills > 0 {
		reason += fmt.Sprintf("; OOM kills in the container: %d", r.OOMKills)
	}
	return reason
}
