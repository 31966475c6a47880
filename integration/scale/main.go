// Scale measures how the shim's cost grows with containers, execs and calls, and
// prints Markdown tables. Its tests check the same where no timing is involved.
//
//	make bench-scale BENCH='-containers 50 -execs 300 -calls 20000 -flood 1000'
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"os"
	"os/signal"
	"strings"
	"syscall"
	"time"

	"github.com/sandboxshim/sandboxshim/integration/internal/harness"
)

func main() {
	containers := flag.Int("containers", 1000, "idle containers; 0 leaves that part out")
	idle := flag.Duration("idle", 2*time.Minute, "how long to watch them idle; Go collects garbage at least every 2m")
	execs := flag.Int("execs", 5000, "execs in one container; 0 leaves that part out")
	calls := flag.Int("calls", 1_000_000, "State calls on one connection; 0 leaves that part out")
	waits := flag.Int("waits", 20_000, "canceled Waits for one task; 0 leaves that part out")
	flood := flag.Int("flood", 8000, "Exec calls in one pod while its neighbours exit; 0 leaves that part out")
	flag.Parse()
	if flag.NArg() > 0 || min(*containers, *execs, *calls, *waits, *flood) < 0 || *idle <= 0 {
		fmt.Fprintln(os.Stderr, "scale: counts cannot be negative, -idle must be positive, and there are no arguments: see -help")
		os.Exit(2)
	}

	ctx, stop := signal.NotifyContext(context.Background(), syscall.SIGINT, syscall.SIGTERM)
	var err error
	if *containers > 0 {
		err = onNode(ctx, func(ctx context.Context, n *harness.Node) error { return measureGrowth(ctx, n, *containers, *idle) })
	}
	if err == nil && *execs > 0 {
		err = onNode(ctx, func(ctx context.Context, n *harness.Node) error { return measureExecs(ctx, n, *execs) })
	}
	if err == nil && *calls > 0 {
		err = onNode(ctx, func(ctx context.Context, n *harness.Node) error { return measureCalls(ctx, n, *calls) })
	}
	if err == nil && *calls > 0 {
		err = measureTTRPC(ctx, *calls)
	}
	if err == nil && *waits > 0 {
		err = onNode(ctx, func(ctx context.Context, n *harness.Node) error { return measureWaits(ctx, n, *waits) })
	}
	if err == nil && *flood > 0 {
		err = measureFairness(ctx, *flood)
	}
	stop()
	if err != nil {
		fmt.Fprintln(os.Stderr, "scale:", err)
		os.Exit(1)
	}
}

func onNode(ctx context.Context, measure func(context.Context, *harness.Node) error) error {
	n, err := harness.Start(ctx, harness.Options{})
	if err != nil {
		return err
	}
	if err = measure(n.Context(ctx), n); err != nil {
		err = fmt.Errorf("%w\n%s", err, n.ServerLog())
	}
	return errors.Join(err, n.Close())
}

func printHeader(title string, columns ...string) {
	fmt.Printf("\n%s\n\n| %s |\n|%s\n", title, strings.Join(columns, " | "), strings.Repeat("--:|", len(columns)))
}

func printRow(cells ...any) {
	for _, cell := range cells {
		fmt.Printf("| %v ", cell)
	}
	fmt.Println("|")
}

// inStages does work up to each of some percentages of a total, and reports after each.
func inStages(total int, percentages []int, work func(from, to int) error, report func(done int) error) error {
	done := 0
	for _, percent := range percentages {
		next := total * percent / 100
		if next == done {
			continue
		}
		if err := work(done, next); err != nil {
			return err
		}
		done = next
		// Let the clean-up that follows the last answer end.
		time.Sleep(time.Second)
		if err := report(done); err != nil {
			return err
		}
	}
	return nil
}
