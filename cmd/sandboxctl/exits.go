package main

import (
	"context"
	"errors"
	"fmt"
	"os/signal"
	"slices"
	"strings"
	"time"

	"github.com/urfave/cli/v3"
	"golang.org/x/sys/unix"

	"github.com/sandboxshim/sandboxshim/internal/ledger/ledgerfile"
	"github.com/sandboxshim/sandboxshim/internal/ledger/ledgerscan"
)

// followInterval is how often --follow looks for new exits.
const followInterval = 500 * time.Millisecond

// podHint is for an argument that looks like a pod's name.
const podHint = "for a pod, use --pod NAMESPACE/NAME"

func exitsCommand() *cli.Command {
	return &cli.Command{
		Name:      "exits",
		Usage:     "list the runs that have ended, oldest first",
		ArgsUsage: "[ID]",
		Description: "ID may also be a container's name in nerdctl or Docker, a unique prefix of its ID, or containerd://ID.\n" +
			"A TIME is a time ago, such as 90m or 1d, or a time such as 22:00, yesterday, 2026-03-01 or 2026-03-01T12:00:00Z.\n" +
			"Unless a namespace is named, it lists those of ctr, nerdctl, Docker and Kubernetes.\n" +
			"While containerd is down, give its root directory with --root.",
		Flags: []cli.Flag{
			&cli.StringFlag{Name: "pod", Usage: "only the pod `[NAMESPACE/]NAME`, or the pods whose names start with NAME; NAMESPACE/NAME/CONTAINER picks a container"},
			&cli.StringFlag{Name: "since", Usage: "only runs that ended at or after `TIME`"},
			&cli.StringFlag{Name: "until", Usage: "only runs that ended at or before `TIME`"},
			&cli.BoolFlag{Name: "failed", Usage: "only runs that failed: not those that completed, or that a client stopped for good"},
			&cli.IntFlag{Name: "tail", Usage: "only the last `N` runs", HideDefault: true},
			&cli.BoolFlag{Name: "all", Usage: "include the pause containers with which nothing went wrong"},
			&cli.BoolFlag{Name: "all-namespaces", Aliases: []string{"A"}, Usage: "list every namespace"},
			&cli.BoolFlag{Name: "follow", Aliases: []string{"f"}, Usage: "go on to print runs as they end"},
			&cli.BoolFlag{Name: "stdin", Usage: "read lines of JSON, such as the logs of the chart's agents, in place of the ledger"},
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
	cmd  *cli.Command
	root string
	dir  ledgerfile.Dir
	selection
	query ledgerscan.Query
	// reported has the paths of the records that a warning has named.
	reported map[string]bool

	out     *exitWriter
	printed bool
}

func listExits(ctx context.Context, cmd *cli.Command) (err error) {
	if err := atMostArguments(cmd, 1); err != nil {
		return err
	}
	q := inquiry{cmd: cmd, reported: map[string]bool{}}
	if q.selection, err = parseSelection(cmd, time.Now()); err != nil {
		return err
	}
	if q.out, err = newExitWriter(cmd); err != nil {
		return err
	}
	if cmd.Bool("stdin") {
		return q.listLines(cmd.Root().Reader)
	}
	if q.root, err = findRoot(ctx, cmd); err != nil {
		return err
	}
	if q.dir, err = ledgerfile.Under(q.root); err != nil {
		return err
	}
	q.query = ledgerscan.Query{Namespaces: q.namespaces, StartFailures: true}
	if cmd.Args().Present() {
		if err := q.resolve(); err != nil {
			return err
		}
	}
	q.query.Restarts = true
	q.out.style.withNamespace = q.namespaces == nil || len(slices.DeleteFunc(namespacesWithRuns(q.dir), func(name string) bool { return !q.hasNamespace(name) })) > 1
	reader, err := ledgerscan.New(q.dir, q.query, q.report)
	if err != nil {
		return err
	}
	if err := q.printSoFar(reader); err != nil {
		return err
	}
	if err := q.out.flush(); err != nil {
		return err
	}
	if !q.printed {
		if hint := q.hint(); hint != "" {
			warn(cmd, hint)
		}
	}
	if cmd.Bool("follow") {
		return q.follow(ctx, reader)
	}
	return nil
}

func (q *inquiry) printSoFar(reader *ledgerscan.Reader) error {
	if q.reference != "" && !q.cmd.Bool("follow") {
		return q.printContainer(reader)
	}
	reader.ReportSetAside()
	if !q.cmd.IsSet("tail") {
		return q.printNew(reader)
	}
	runs, err := reader.Tail(q.filter, q.cmd.Int("tail"))
	if err != nil {
		return err
	}
	return q.print(runs...)
}

// printContainer reads only the records of one ID or name.
func (q *inquiry) printContainer(reader *ledgerscan.Reader) error {
	// It filters afterwards, so that a torn record is named even if its run does not match.
	runs, err := reader.All(ledgerscan.Filter{})
	if err != nil {
		return err
	}
	runs = slices.DeleteFunc(runs, func(r *ledgerfile.Record) bool { return !r.Ended() || !q.filter.Matches(r) })
	// In one namespace the runs follow each other, and the order of creation is right whatever the clock said.
	if q.namespaces == nil {
		slices.SortFunc(runs, ledgerscan.Compare)
	}
	return q.print(tail(q.cmd, runs)...)
}

// printNew prints the runs that the reader has not yet passed.
func (q *inquiry) printNew(reader *ledgerscan.Reader) error {
	for run, err := range reader.Exits(q.filter) {
		if err != nil {
			return err
		}
		if err := q.print(run); err != nil {
			return err
		}
	}
	return nil
}

func (q *inquiry) print(runs ...*ledgerfile.Record) error {
	for _, run := range runs {
		if err := q.out.add(nodeRun{Record: run}); err != nil {
			return err
		}
		q.printed = true
	}
	return nil
}

func (q *inquiry) follow(ctx context.Context, reader *ledgerscan.Reader) error {
	ctx, stop := signal.NotifyContext(ctx, unix.SIGINT, unix.SIGTERM)
	defer stop()
	for {
		select {
		case <-ctx.Done():
			return nil
		case <-time.After(followInterval):
			if err := errors.Join(q.printNew(reader), q.out.flush()); err != nil {
				return err
			}
		}
	}
}

func (q *inquiry) report(_ ledgerfile.Key, path string, err error) {
	if !q.reported[path] {
		q.reported[path] = true
		warn(q.cmd, path+": "+err.Error())
	}
}

// resolve limits the inquiry to the container that the argument names, in the first namespace that has one.
func (q *inquiry) resolve() error {
	searched, where := []string{""}, "any namespace"
	if q.namespaces != nil {
		searched, where = q.namespaces, "namespace "+strings.Join(q.namespaces, " or ")
	}
	for _, in := range lookups(searched, q.reference) {
		if query, runs, err := findRuns(q.dir, in, q.reference); err != nil || len(runs) > 0 {
			if q.query = query; in.namespace != "" {
				q.namespaces = []string{in.namespace}
			}
			return err
		}
	}
	message := fmt.Sprintf("the ledger has no run of %q in %s", q.reference, where)
	if hint := q.hint(); hint != "" {
		message += "; " + hint
	}
	return errors.New(message)
}

// hint says where the runs may be that were not found.
func (q *inquiry) hint() string {
	if places, err := q.dir.Places(); err == nil && len(places) == 0 {
		return fmt.Sprintf("%s has no ledger: the shim has run no task for this containerd, or --root is not its root directory", q.root)
	}
	if strings.Contains(q.reference, "/") {
		return podHint
	}
	return q.otherNamespaces(namespacesWithRuns(q.dir))
}

// otherNamespaces is the hint at those of the namespaces with runs that were not searched.
func (q *inquiry) otherNamespaces(withRuns []string) string {
	if others := slices.DeleteFunc(withRuns, q.hasNamespace); len(others) > 0 {
		return fmt.Sprintf("other namespaces have runs: %s (use -n, or -A for all)", strings.Join(others, ", "))
	}
	return ""
}

// namespacesWithRuns does its best, since it serves only a hint and the choice of a column.
func namespacesWithRuns(ledger ledgerfile.Dir) (namespaces []string) {
	places, _ := ledger.Places()
	for _, place := range places {
		runs, _ := place.Shards("")
		failures, _ := place.StartFailures().Shards("")
		for _, shard := range append(runs, failures...) {
			found := slices.Contains(namespaces, shard.Namespace)
			if !found && shard.EachName(func([]byte) { found = true }) == nil && found {
				namespaces = append(namespaces, shard.Namespace)
			}
		}
	}
	slices.Sort(namespaces)
	return namespaces
}
