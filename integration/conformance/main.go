// Conformance runs containerd's client tests and critest, unmodified and
// offline, against the shim. Run it with "make conformance".
//
//	conformance [-logs DIR] [-focus REGEXP] [SUITE...]
//
// The suites run side by side, each in a node of the harness. With
// SANDBOX_TEST_RUNTIME=io.containerd.runc.v2 they test the stock shim.
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"os"
	"os/signal"
	"path/filepath"
	"slices"
	"sync"
	"syscall"
	"time"
)

func main() {
	logs := flag.String("logs", "bin/conformance", "directory for the suites' logs")
	focus := flag.String("focus", "", "run only the tests that match, and do not judge skips")
	flag.Parse()
	ctx, stop := signal.NotifyContext(context.Background(), syscall.SIGINT, syscall.SIGTERM, syscall.SIGHUP)
	passed, err := run(ctx, flag.Args(), *logs, *focus)
	stop()
	if err != nil {
		fmt.Fprintln(os.Stderr, "conformance:", err)
	}
	if !passed {
		os.Exit(1)
	}
}

func run(ctx context.Context, names []string, logs, focus string) (passed bool, err error) {
	chosen, err := choose(names)
	if err != nil {
		return false, err
	}
	images, err := prerequisites()
	if err != nil {
		return false, err
	}
	if logs, err = filepath.Abs(logs); err != nil {
		return false, err
	}
	verdicts := make([]verdict, len(chosen))
	var running sync.WaitGroup
	for i, s := range chosen {
		running.Go(func() {
			began, dir := time.Now(), filepath.Join(logs, s.name)
			results, err := s.execute(ctx, images, dir, focus)
			verdicts[i] = s.judge(results, focus == "")
			if err = errors.Join(err, writeResults(dir, results)); err != nil {
				verdicts[i].faults = append(verdicts[i].faults, err.Error())
			}
			fmt.Printf("%s took %v; its logs are in %s\n", s.name, time.Since(began).Round(time.Second), dir)
		})
	}
	running.Wait()

	passed = true
	for i, v := range verdicts {
		for _, fault := range v.faults {
			fmt.Printf("FAIL %s: %s\n", chosen[i].name, fault)
			passed = false
		}
	}
	for i, v := range verdicts {
		title := chosen[i].title
		if v.limited > 0 {
			title += fmt.Sprintf(" (the skips include %d that containerd itself refuses)", v.limited)
		}
		fmt.Printf("%s:\n%d passed, %d failed, %d skipped\n", title, v.passed, v.failed, v.skipped)
	}
	return passed, nil
}

func choose(names []string) ([]suite, error) {
	if len(names) == 0 {
		return suites, nil
	}
	var chosen []suite
	for _, name := range names {
		i := slices.IndexFunc(suites, func(s suite) bool { return s.name == name })
		if i < 0 {
			return nil, fmt.Errorf("no suite is called %q: there are client, critest and critest-options", name)
		}
		chosen = append(chosen, suites[i])
	}
	return chosen, nil
}
