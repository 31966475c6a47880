package main

import (
	"cmp"
	"context"
	"errors"
	"os"
	"path/filepath"
	"regexp"
	"strings"

	"github.com/sandboxshim/sandboxshim/integration/internal/harness"
)

// shimless matches the client tests that never start a shim.
const shimless = `^Test(Image.*|Pull.*|Import|Export.*|Transfer.*|Convert|ContentClient|SnapshotterClient|Lease.*|Migration|MountManager` +
	`|Client.*|NewClient|DefaultRuntimeWithNamespaceLabels|NewTaskWithRuntimeOption|DaemonCustomCgroup|IDMappedOverlay` +
	`|NewContainer|Container(List|Extensions|Update|Info|Labels|Image|NoImage))$`

// runClient runs containerd's integration/client, which starts its own daemons.
func runClient(ctx context.Context, node *harness.Node, logs, focus string) ([]result, error) {
	// Without -test.root the suite runs nothing, and succeeds.
	args := []string{"-test.root", "-test.v", "-test.timeout", "14m", "-test.parallel", "2", "-test.run", cmp.Or(focus, "^Test"), "-test.skip", shimless}
	if node.Command(ctx, "criu", "check").Run() != nil {
		args = append(args, "-no-criu")
	}
	cmd := node.Command(ctx, "client.test", args...)
	cmd.Env = append(cmd.Env, "TEST_RUNTIME="+harness.Runtime())
	suiteLog := filepath.Join(logs, "suite.log")
	runErr := runLogged(cmd, suiteLog, filepath.Join(logs, "containerd.log"))
	output, err := os.ReadFile(suiteLog)
	return parseGoTest(string(output)), errors.Join(runErr, err)
}

var (
	goTestStart = regexp.MustCompile(`(?m)^=== RUN +(Test[^/\s]*)$`)
	// Not anchored: a container's output may lack its last newline.
	goTestEnd = regexp.MustCompile(`--- (PASS|FAIL|SKIP): (Test[^/\s]*) \(`)
)

// parseGoTest reads the top-level tests from "go test -v". One that never ended has failed.
func parseGoTest(output string) []result {
	ends := map[string]string{}
	for _, match := range goTestEnd.FindAllStringSubmatch(output, -1) {
		ends[match[2]] = match[1]
	}
	var results []result
	for _, match := range goTestStart.FindAllStringSubmatch(output, -1) {
		r := result{name: match[1], outcome: outcome(strings.ToLower(ends[match[1]]))}
		if r.outcome == "" {
			r.outcome, r.reason = fail, "it never ended"
		}
		results = append(results, r)
	}
	return results
}
