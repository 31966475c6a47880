//go:build compat

package compat

import (
	"errors"
	"fmt"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"

	"github.com/sandboxshim/sandboxshim/integration/internal/harness"
	"github.com/sandboxshim/sandboxshim/internal/build/version"
)

// An observation is one thing that a user could see, next to what it should have been.
type observation struct {
	step, want, got string
}

// A transcript is all that was observed of one container, or of the node if it has no row.
type transcript struct {
	*site
	row  row
	seen []observation
}

func (t *transcript) String() string {
	if t.row == nil {
		return "the node"
	}
	return t.row.String()
}

func observe(step, want, got string, err error) observation {
	if err != nil {
		got = "failed: " + err.Error()
	}
	return observation{step, want, got}
}

// expect records the result of a step that is to succeed, and reports whether it did.
func (t *transcript) expect(step string, err error) bool {
	t.seen = append(t.seen, observe(step, "ok", "ok", err))
	return err == nil
}

// A lasting error is one that no further look can mend.
type lasting struct{ error }

// await looks until it sees what it wants, records the last look, and reports whether that was right.
func (t *transcript) await(step, want string, look func() (string, error)) bool {
	start := time.Now()
	for pause := 2 * time.Millisecond; ; pause = min(2*pause, time.Second/2) {
		got, err := look()
		o := observe(step, want, got, err)
		allowed := o.got != want && t.allowance(o) != nil
		waited := time.Since(start)
		inVain := waited > t.patience()
		// A value that is allowed gets only a moment to turn into the right one.
		if o.got == want || errors.As(err, new(lasting)) || inVain || allowed && waited > harness.Scaled(time.Second) {
			t.seen = append(t.seen, o)
			t.impatient = t.impatient || inVain
			return o.got == want
		}
		time.Sleep(pause)
	}
}

func (s *site) patience() time.Duration {
	if s.impatient {
		return *clientsPatience / 6
	}
	return *clientsPatience
}

// judge returns the faults in a transcript, and the differences that are allowed. The stock shim is held to the
// expected values too, which keeps them honest. A limit of any shim excuses ours only where stock did no better.
func (t *transcript) judge(stock *transcript) (faults, allowed []string) {
	for _, o := range t.seen {
		if o.got == o.want {
			continue
		}
		theirs := observation{got: "(not observed)"}
		if i := slices.IndexFunc(stock.seen, func(other observation) bool { return other.step == o.step }); i >= 0 {
			theirs = stock.seen[i]
		}
		if a := t.allowance(o); a != nil && theirs.got != theirs.want {
			allowed = append(allowed, fmt.Sprintf("%v: %s: allowed: %s", t, o.step, a.name))
			continue
		}
		fault := fmt.Sprintf("%v: %s:\n  want  %s\n  stock %s", t, o.step, o.want, theirs.got)
		if t != stock {
			fault += "\n  ours  " + o.got
		}
		faults = append(faults, fault)
	}
	return faults, allowed
}

// report fails the test for each fault. stock is empty if that shim's subtest did not run to its end.
func report(t testing.TB, transcripts, stock []*transcript) {
	for i, judged := range transcripts {
		counterpart := &transcript{}
		if len(stock) > 0 {
			counterpart = stock[i]
		}
		if *printClients {
			for _, o := range judged.seen {
				t.Logf("%v: %s: %s", judged, o.step, o.got)
			}
		}
		faults, allowed := judged.judge(counterpart)
		for _, line := range allowed {
			t.Log(line)
		}
		for _, fault := range faults {
			t.Error(fault)
		}
	}
}

func TestClientsVerdicts(t *testing.T) {
	t.Parallel()
	const right = "exited 137"
	for name, c := range map[string]struct {
		change      change
		stock, ours string
		faults      int
	}{
		"both are right":                   {stillHost, right, right, 0},
		"both are wrong alike":             {stillHost, "exited 255", "exited 255", 2},
		"stock uses its allowance":         {exitDuringOutage, "exited 255", right, 0},
		"stock exceeds its allowance":      {exitDuringOutage, "exited 0", right, 1},
		"ours uses stock's allowance":      {exitDuringOutage, "exited 255", "exited 255", 1},
		"both meet the client's limit":     {shimIsKilled, "exited 255", "exited 255", 0},
		"only ours meets the client's one": {shimIsKilled, right, "exited 255", 1},
	} {
		saw := func(runtime, got string) *transcript {
			return &transcript{
				site: &site{batch: batch{client: crictlClient, change: c.change}, runtime: runtime},
				seen: []observation{{"state at the end", right, got}},
			}
		}
		stock := saw(harness.StockRuntime, c.stock)
		stockFaults, _ := stock.judge(stock)
		ourFaults, _ := saw(version.RuntimeName, c.ours).judge(stock)
		assert.Len(t, append(stockFaults, ourFaults...), c.faults, name)
	}
}

// An output is what a container wrote to its two streams.
type output struct{ stdout, stderr string }

// errorLine matches the lines that containers write to stderr.
var errorLine = regexp.MustCompile(`oops-\w+\n`)

// unmix separates two streams that went to one place.
func unmix(both string) output {
	return output{errorLine.ReplaceAllString(both, ""), strings.Join(errorLine.FindAllString(both, -1), "")}
}

// String is short enough to read, and yet differs for any two outputs that differ in more than carriage returns.
func (o output) String() string {
	return fmt.Sprintf("stdout %q, stderr %q", abridge(o.stdout), abridge(o.stderr))
}

// abridge puts "[0-99]" for each run of numbered lines.
func abridge(text string) string {
	var short strings.Builder
	first, next := 0, 0
	endRun := func() {
		if next > first {
			fmt.Fprintf(&short, "[%d-%d]", first, next-1)
		}
	}
	for line := range strings.Lines(strings.ReplaceAll(text, "\r", "")) {
		n, err := strconv.Atoi(strings.TrimSuffix(line, "\n"))
		switch {
		case err != nil || len(line) != harness.LineSize || !strings.HasSuffix(line, "\n"):
			endRun()
			first, next = 0, 0
			short.WriteString(line)
		case n != next:
			endRun()
			first, next = n, n+1
		default:
			next++
		}
	}
	endRun()
	return short.String()
}

func TestClientsAbridgedOutputShowsEveryFlaw(t *testing.T) {
	t.Parallel()
	for want, text := range map[string]string{
		"a\n[0-99]b\n":          "a\r\n" + numbered(100) + "b\n",
		"[0-9][11-19]":          numbered(10) + string(harness.Numbered(11, 9)),
		"[0-9][0-9]":            numbered(10) + numbered(10),
		"[0-8]000000000000009":  strings.TrimSuffix(numbered(10), "\n"),
		"00000000000000\n[1-2]": numbered(3)[1:],
	} {
		assert.Equal(t, want, abridge(text))
	}
}
