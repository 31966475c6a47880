package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"os/signal"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/urfave/cli/v3"
	"golang.org/x/sys/unix"

	"github.com/sandboxshim/sandboxshim/internal/ledgerfile"
	"github.com/sandboxshim/sandboxshim/internal/ledgerscan"
	"github.com/sandboxshim/sandboxshim/ledger"
)

// followInterval is how often --follow looks for new exits.
const followInterval = 500 * time.Millisecond

func exitsCommand() *cli.Command {
	return &cli.Command{
		Name:      "exits",
		Usage:     "list the runs that have ended, oldest first",
		ArgsUsage: "[ID]",
		Description: "ID may also be a container's name in nerdctl or Docker, a unique prefix of its ID, or containerd://ID.\n" +
			"A TIME is a time ago, such as 90m or 1d, or a date, such as 2026-03-01 or 2026-03-01T12:00:00Z.\n" +
			"While containerd is down, give its root directory with --root.",
		Flags: []cli.Flag{
			&cli.StringFlag{Name: "pod", Usage: "only the pod `[NAMESPACE/]NAME`, or the pods whose names start with NAME"},
			&cli.StringFlag{Name: "since", Usage: "only runs that ended at or after `TIME`"},
			&cli.StringFlag{Name: "until", Usage: "only runs that ended at or before `TIME`"},
			&cli.BoolFlag{Name: "failed", Usage: "only runs that are not known to have exited 0"},
			&cli.IntFlag{Name: "tail", Usage: "only the last `N` runs", HideDefault: true},
			&cli.BoolFlag{Name: "all", Usage: "include pause containers, and containers that could not be created"},
			&cli.BoolFlag{Name: "all-namespaces", Aliases: []string{"A"}, Usage: "list every namespace"},
			&cli.BoolFlag{Name: "follow", Aliases: []string{"f"}, Usage: "go on to print runs as they end"},
			&cli.BoolFlag{Name: "summary", Usage: "print a line for each workload, worst first"},
			&cli.BoolFlag{Name: "quiet", Aliases: []string{"q"}, Usage: "print only IDs"},
			&cli.StringFlag{Name: "format", Usage: "print each run with a Go `TEMPLATE`, such as '{{.PodName}} {{.ExitCode}}'"},
			&cli.BoolFlag{Name: "no-trunc", Usage: "do not shorten IDs and other text on a terminal"},
			jsonFlag("print a line of JSON for each run"),
		},
		Action: listExits,
	}
}

// An inquiry is one run of the exits command.
type inquiry struct {
	cmd     *cli.Command
	root    string
	history *ledger.Ledger
	selection
	// reported has the paths of the records that a warning has named.
	reported map[string]bool
}

func listExits(ctx context.Context, cmd *cli.Command) (err error) {
	if err := atMostArguments(cmd, 1); err != nil {
		return err
	}
	q := inquiry{cmd: cmd, reported: map[string]bool{}}
	if q.selection, err = parseSelection(cmd, time.Now()); err != nil {
		return err
	}
	out, err := newExitWriter(cmd, q.query.Namespace == "")
	if err != nil {
		return err
	}
	if q.root, err = findRoot(ctx, cmd); err != nil {
		return err
	}
	if q.history, err = ledger.OpenRoot(q.root); err != nil {
		return err
	}
	if cmd.Args().Present() {
		if err := q.resolve(); err != nil {
			return err
		}
	}
	found := false
	follow, err := q.list(func(runs []ledgerfile.Record) error {
		found = found || len(runs) > 0
		return out.add(runs)
	})
	if err != nil {
		return err
	}
	if err := out.flush(); err != nil {
		return err
	}
	if !found {
		if hint := q.hint(); hint != "" {
			warn(cmd, hint)
		}
	}
	if !cmd.Bool("follow") {
		return nil
	}
	ctx, stop := signal.NotifyContext(ctx, unix.SIGINT, unix.SIGTERM)
	defer stop()
	for {
		select {
		case <-ctx.Done():
			return nil
		case <-time.After(followInterval):
			if err := errors.Join(follow.Exits(q.filter, out.add), out.flush()); err != nil {
				return err
			}
		}
	}
}

// list emits the runs that have ended so far. With --follow, it returns a scanner that has passed them.
func (q *inquiry) list(emit func([]ledgerfile.Record) error) (*ledgerscan.Scanner, error) {
	q.filter.Match = q.matches
	if q.reference != "" && !q.cmd.Bool("follow") {
		return nil, q.listContainer(emit)
	}
	scanner, err := ledgerscan.New(ledgerfile.DefaultDir(q.root), q.query.Namespace, q.report)
	if err != nil {
		return nil, err
	}
	q.reportSetAside()
	if !q.cmd.IsSet("tail") {
		return scanner, scanner.Exits(q.filter, emit)
	}
	runs, err := scanner.Tail(q.filter, q.cmd.Int("tail"))
	if err != nil {
		return nil, err
	}
	return scanner, emit(runs)
}

// listContainer reads only the records of one ID or name.
func (q *inquiry) listContainer(emit func([]ledgerfile.Record) error) error {
	listing, err := q.history.List(q.query)
	if err != nil {
		return err
	}
	for _, problem := range listing.Problems {
		q.report(problem.Path, problem.Err)
	}
	var runs []ledgerfile.Record
	for _, record := range listing.Records {
		if r := ledgerfile.Record(record); r.Ended() && q.filter.Covers(r.ExitedAt) && q.matches(&r) {
			runs = append(runs, r)
		}
	}
	slices.SortFunc(runs, ledgerscan.Compare)
	if q.cmd.IsSet("tail") {
		runs = runs[max(len(runs)-q.cmd.Int("tail"), 0):]
	}
	return emit(runs)
}

func (q *inquiry) report(path string, err error) {
	if !q.reported[path] {
		q.reported[path] = true
		warn(q.cmd, path+": "+err.Error())
	}
}

// reportSetAside names the damaged records that the shim has not been able to write again.
func (q *inquiry) reportSetAside() {
	places, _ := ledgerfile.DefaultDir(q.root).Places() // The scanner reports the error.
	for _, dir := range places {
		names, _ := ledgerfile.Entries(dir.Damaged())
		for _, name := range names {
			k, ok := ledgerfile.ParseKey(name)
			if !ok || k.Namespace != cmp.Or(q.query.Namespace, k.Namespace) {
				continue
			}
			if _, err := os.Lstat(dir.Record(k)); err != nil {
				q.report(filepath.Join(dir.Damaged(), name), fmt.Errorf("%w, set aside", ledger.ErrDamaged))
			}
		}
	}
}

// resolve limits the query to the container that the argument names. If a run has
// not answered to it, the next guesses are a failed start and a Docker container.
func (q *inquiry) resolve() error {
	guesses := []ledger.Query{q.query, q.query}
	guesses[1].StartFailures = true
	if q.mayBeDocker {
		guesses = append(guesses, ledger.Query{Namespace: dockerNamespace, StartFailures: true})
	}
	for _, guess := range guesses {
		if query, found, err := narrow(q.history, guess, q.reference); err != nil || found {
			q.query = query
			return err
		}
	}
	where := "any namespace"
	if q.query.Namespace != "" {
		where = "namespace " + q.query.Namespace
	}
	message := fmt.Sprintf("the ledger has no run of %q in %s", q.reference, where)
	if hint := q.hint(); hint != "" {
		message += "; " + hint
	}
	return errors.New(message)
}

// narrow limits a query to what reference is: an ID, or else a name, or else an ID's prefix.
func narrow(history *ledger.Ledger, all ledger.Query, reference string) (_ ledger.Query, found bool, _ error) {
	byID, byName, byPrefix := all, all, all
	byID.ID, byName.Name, byPrefix.IDPrefix = reference, reference, reference
	for _, query := range []ledger.Query{byID, byName} {
		if listing, err := history.List(query); err != nil || len(listing.Records)+len(listing.Problems) > 0 {
			return query, true, err
		}
	}
	listing, err := history.List(byPrefix)
	var ids []string
	for _, r := range listing.Records {
		if abbreviates(reference, r.ID, r.Name) {
			ids = append(ids, r.ID)
		}
	}
	for _, p := range listing.Problems {
		if abbreviates(reference, p.ID, "") {
			ids = append(ids, p.ID)
		}
	}
	if len(ids) == 0 {
		return all, false, err
	}
	byID.ID, err = onlyID(reference, ids)
	return byID, true, err
}

// hint says where the runs may be that were not found.
func (q *inquiry) hint() string {
	places, err := ledgerfile.DefaultDir(q.root).Places()
	if err == nil && len(places) == 0 {
		return fmt.Sprintf("%s has no ledger: the shim has run no task for this containerd, or --root is not its root directory", q.root)
	}
	var others, hints []string
	unlisted := false
	for _, dir := range places {
		others = append(others, namespacesWithRuns(dir)...)
		failed := namespacesWithRuns(dir.StartFailures())
		others = append(others, failed...)
		unlisted = unlisted || slices.ContainsFunc(failed, func(name string) bool { return name == cmp.Or(q.query.Namespace, name) })
	}
	others = slices.DeleteFunc(others, func(name string) bool { return name == cmp.Or(q.query.Namespace, name) })
	if slices.Sort(others); len(others) > 0 {
		hints = append(hints, fmt.Sprintf("other namespaces have runs: %s (use -n, or -A for all)", strings.Join(slices.Compact(others), ", ")))
	}
	if unlisted && !q.query.StartFailures && q.reference == "" {
		hints = append(hints, "some containers failed to start (use --all)")
	}
	return strings.Join(hints, "; ")
}

// namespacesWithRuns does its best, since it serves only a hint.
func namespacesWithRuns(dir ledgerfile.Dir) (namespaces []string) {
	shards, _ := dir.Shards("")
	for _, shard := range shards {
		found := slices.Contains(namespaces, shard.Namespace)
		if !found && shard.EachName(func([]byte) { found = true }) == nil && found {
			namespaces = append(namespaces, shard.Namespace)
		}
	}
	return namespaces
}
