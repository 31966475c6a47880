package main

import (
	"context"
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"

	"github.com/sandboxshim/sandboxshim/integration/internal/harness"
)

// A suite is one run of an upstream test program.
type suite struct {
	name, title string
	programs    []string // from the tools directory
	config      string   // containerd's
	// namesRunc is for tests that ask for io.containerd.runc.v2: the shim is installed under that name too.
	namesRunc bool
	run       func(ctx context.Context, node *harness.Node, logs, focus string) ([]result, error)

	// tests is how many the suite has, so that none can go missing.
	tests int
	// The patterns match "NAME: REASON". Skips are judged by what they are and
	// not by their number, which varies with the host and from run to run.
	stockSkips       []string
	containerdLimits []string
}

// critestSkips are those that no shim has a say in.
var critestSkips = []string{
	`benchmark about .*: $`,
	`public image with digest should be pulled .*: $`,
	`: AppArmor is disabled on this host$`,
	`: ID mapping is not supported with path`,
	`: Image Volume digest reporting .* is not yet supported`,
	`NRI plugin synchronization .*: spec discrepancy: containerd los`,
}

var suites = []suite{
	{
		name: "client", title: "containerd's integration/client",
		programs: []string{"client.test", "runc-fp"}, namesRunc: true, run: runClient,
		tests: 68, stockSkips: []string{`^TestCheckpoint\w*: `}, // without a CRIU that works
	},
	{
		name: "critest", title: "critest",
		programs: []string{"critest"}, config: criConfig(""), run: runCritest,
		tests: 142, stockSkips: critestSkips,
	},
	{
		name: "critest-options", title: "critest, with an options table",
		programs: []string{"critest"}, config: criConfig(`BinaryName = "runc"`), run: runCritest,
		tests: 142, stockSkips: critestSkips,
		// containerd sets the streams' owner in options that it takes to be runc's, before it calls any shim.
		containerdLimits: []string{`UserNamespaces .*failed to get runtime v2 options: can't unmarshal type`},
	},
}

type outcome string

const (
	pass outcome = "pass"
	fail outcome = "fail"
	skip outcome = "skip"
)

type result struct {
	name    string
	outcome outcome
	reason  string
}

type verdict struct {
	passed, failed, skipped int
	limited                 int // among the skipped
	faults                  []string
}

// judge counts a test that runs into a limit of containerd's as skipped. Of a run that is not whole, it judges only the failures.
func (s suite) judge(results []result, whole bool) verdict {
	var v verdict
	for _, r := range results {
		description := r.name + ": " + r.reason
		switch {
		case r.outcome == pass:
			v.passed++
		case r.outcome == skip:
			v.skipped++
			if whole && !matchesAny(s.stockSkips, description) {
				v.faults = append(v.faults, "skipped, unlike with the stock shim: "+description)
			}
		case matchesAny(s.containerdLimits, description):
			v.skipped++
			v.limited++
		default:
			v.failed++
			v.faults = append(v.faults, fmt.Sprintf("%.600s", description))
		}
	}
	if whole && len(results) < s.tests {
		v.faults = append(v.faults, fmt.Sprintf("only %d of %d tests have a result", len(results), s.tests))
	}
	if v.passed == 0 {
		v.faults = append(v.faults, "no test passed")
	}
	return v
}

func matchesAny(patterns []string, text string) bool {
	return slices.ContainsFunc(patterns, func(pattern string) bool { return regexp.MustCompile(pattern).MatchString(text) })
}

func writeResults(dir string, results []result) error {
	var lines strings.Builder
	for _, r := range results {
		fmt.Fprintf(&lines, "%s\t%s\t%s\n", r.outcome, r.name, r.reason)
	}
	return os.WriteFile(filepath.Join(dir, "results.tsv"), []byte(lines.String()), 0o644)
}
