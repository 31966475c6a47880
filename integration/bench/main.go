// Bench compares the shim with containerd's stock shim, and prints a Markdown table.
//
// Each shim gets a private containerd, and the samples of a figure alternate
// between them. A missed target is reported; only a failed call is an error.
//
//	make bench BENCH='-figures lifecycle,kill -samples 20'
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"os"
	"os/signal"
	"slices"
	"strings"
	"syscall"
)

type options struct {
	figures    []figure
	samples    int
	containers int
	outputMiB  int
	probes     int
}

func main() {
	var o options
	var all []string
	for _, f := range figures {
		all = append(all, f.name)
	}
	chosen := flag.String("figures", strings.Join(all, ","), "the figures to measure")
	flag.IntVar(&o.samples, "samples", 0, "samples of each figure for each shim (default: the figure's own number)")
	flag.IntVar(&o.containers, "containers", 100, "containers for memory, working, recovery and startup")
	flag.IntVar(&o.outputMiB, "output", 256, "MiB to send through stdout")
	flag.IntVar(&o.probes, "probes", 60, "exec probes of each container for working; a keeper has its final size after about 40")
	flag.Parse()

	names := strings.Split(*chosen, ",")
	for _, name := range names {
		if !slices.Contains(all, name) {
			fail(fmt.Errorf("unknown figure %q: choose from %s", name, strings.Join(all, ", ")))
		}
	}
	if flag.NArg() > 0 || o.samples < 0 || min(o.containers, o.outputMiB, o.probes) < 1 {
		fail(errors.New("counts must be positive, and there are no arguments: see -help"))
	}
	o.figures = slices.DeleteFunc(slices.Clone(figures), func(f figure) bool { return !slices.Contains(names, f.name) })

	ctx, stop := signal.NotifyContext(context.Background(), syscall.SIGINT, syscall.SIGTERM)
	err := run(ctx, o)
	stop()
	if err != nil {
		fail(err)
	}
}

func fail(err error) {
	fmt.Fprintln(os.Stderr, "bench:", err)
	os.Exit(1)
}

func run(ctx context.Context, o options) (err error) {
	load := loadAverage()
	ours, stock, err := startSubjects(ctx, o)
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, ours.Close(), stock.Close()) }()

	var results []result
	for _, f := range o.figures {
		fmt.Fprintln(os.Stderr, "measuring", f.name)
		r, err := measure(ours.Context(ctx), f, ours, stock, o)
		if err != nil {
			return fmt.Errorf("%s: %w\n%s", f.name, err, ours.ServerLog())
		}
		results = append(results, r)
	}
	printTable(os.Stdout, results, o)
	fmt.Printf("\n%s; load average %s before the run.\n", describeMachine(ctx, ours), load)
	return nil
}

func measure(ctx context.Context, f figure, ours, stock *subject, o options) (result, error) {
	// One container is always there, as on any node in use: without it the server would come and go.
	residents := 1
	if f.crowded {
		residents = o.containers
	}
	if err := errors.Join(ours.populate(ctx, residents), stock.populate(ctx, residents)); err != nil {
		return result{}, err
	}

	type series struct {
		subject *subject
		take    sampler
		into    *samples
	}
	r := result{figure: f}
	turns := []series{{ours, f.sample, &r.ours}}
	if !f.oursOnly {
		turns = append(turns, series{stock, f.sample, &r.stock})
	}
	if f.floor != nil {
		turns = append(turns, series{stock, f.floor, &r.floor})
	}
	count := f.samples
	if o.samples > 0 {
		count = o.samples
	}
	// Round 0 warms the caches, and does not count.
	for round := range count + 1 {
		// Whoever goes next pays for the clean-up that the last one left running, so the order rotates.
		for i := range turns {
			turn := turns[(round+i)%len(turns)]
			value, err := turn.take(turn.subject, ctx)
			if err != nil {
				return result{}, fmt.Errorf("%s: %w", turn.subject.runtime, err)
			}
			if round > 0 {
				*turn.into = append(*turn.into, value)
			}
		}
	}
	return r, nil
}
