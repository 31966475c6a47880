package shimtest

import (
	"context"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
)

const helperPackages = "github.com/sandboxshim/sandboxshim/shimtest/internal/"

// buildHelpers compiles nodeinit and workload from the version of this module that the test uses.
// The test binary cannot stand in for them: the image has no C library, and the
// test's own init functions would run in every container.
func buildHelpers(ctx context.Context, dir string) error {
	// GOFLAGS may ask for -race, which needs cgo, or for -cover, which makes a program print a warning.
	cmd := exec.CommandContext(ctx, "go", "build", "-race=false", "-cover=false", "-buildvcs=false", "-ldflags=-s -w",
		"-o", dir+"/", helperPackages+"nodeinit", helperPackages+"workload")
	cmd.Env = append(os.Environ(), "CGO_ENABLED=0")
	if output, err := cmd.CombinedOutput(); err != nil {
		return fmt.Errorf("build the node's helper programs (run the test in its module with go on PATH, or set Options.Helpers): %w\n%s", err, output)
	}
	return nil
}

func (n *Node) helper(name string) string { return filepath.Join(n.helpers, name) }
