package examples

import (
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sandboxshim/sandboxshim/integration/internal/harness"
)

// goBlocks returns the manual's Go examples, under names like "waiting.md 2".
func goBlocks(t *testing.T) map[string]string {
	pages, err := filepath.Glob("../../docs/*.md")
	require.NoError(t, err)
	blocks := map[string]string{}
	for _, path := range append(pages, "../../README.md", "../../CHANGELOG.md") {
		page, err := os.ReadFile(path)
		require.NoError(t, err)
		for i, match := range regexp.MustCompile("(?s)```go\n(.*?)```").FindAllSubmatch(page, -1) {
			blocks[fmt.Sprint(filepath.Base(path), " ", i+1)] = string(match[1])
		}
	}
	return blocks
}

// manualProgram runs the example that its second argument names. Each finds what
// a newcomer would have: a bare context, and a client without a default namespace.
const manualProgram = `package main

import (
	"context"
	"fmt"
	"log"
	"os"

	containerd "github.com/containerd/containerd/v2/client"
	"github.com/containerd/containerd/v2/pkg/namespaces"

	"github.com/sandboxshim/sandboxshim/ledger"
	"github.com/sandboxshim/sandboxshim/reattach"
	"github.com/sandboxshim/sandboxshim/steady"
)

func must[T any](value T, err error) T {
	if err != nil {
		log.Fatal(err)
	}
	return value
}

func main() { must(0, run(context.Background(), os.Args[1], "new", must(containerd.New(os.Args[1])))) }

func run(ctx context.Context, address, id string, client *containerd.Client) error {
	inDefault := namespaces.WithNamespace(ctx, "default")
	switch os.Args[2] {
%s
	}
	return nil
}
`

// Every Go example in the manual is compiled in another module, and run on a node.
func TestGoExamplesOfTheManual(t *testing.T) {
	// before is what the example takes for granted, and after prints what it has done.
	examples := map[string]struct{ before, after, prints string }{
		"containerd.md 1": {"ctx = inDefault", "fmt.Print(must(must(container, err).Info(ctx)).Runtime.Name)", `^io.containerd.sandbox.v2$`},
		"containerd.md 2": {"", "fmt.Print(must(client, err).Runtime())", `^io.containerd.sandbox.v2$`},
		"ledger.md 1":     {"", "fmt.Print(*must(listing, err).Records[0].ExitCode)", `^42$`},
		"waiting.md 1": {"", `task := must(must(must(client, err).LoadContainer(inDefault, "web")).Task(inDefault, nil))
			fmt.Print((<-must(task.Wait(inDefault))).ExitCode())`, `^42$`},
		"waiting.md 2": {"", "", `^42 2\d\d\d-`},
	}
	blocks := goBlocks(t)
	delete(blocks, "shimtest.md 1") // TestShimtestFromAnotherModule runs it.
	inSuite, err := os.ReadFile("../example_test.go")
	require.NoError(t, err)
	assert.Contains(t, string(inSuite), blocks["testing.md 1"])
	delete(blocks, "testing.md 1")

	f := harness.New(t, harness.Options{Namespace: "default"})
	var cases strings.Builder
	for name, block := range blocks {
		require.Contains(t, examples, name, "each example needs a test")
		block = strings.ReplaceAll(block, "/var/lib/containerd", f.Root())
		fmt.Fprintf(&cases, "case %q:\n%s\n%s%s\n", name, examples[name].before, block, examples[name].after)
	}
	module := newImporter(t)
	checkout, err := filepath.Abs("../..")
	require.NoError(t, err)
	const steady = "github.com/sandboxshim/sandboxshim/steady"
	goIn(t, module, "mod", "edit", "-require="+steady+"@v0.0.0", "-replace="+steady+"="+checkout+"/steady")
	f.Must(os.WriteFile(filepath.Join(module, "main.go"), fmt.Appendf(nil, manualProgram, &cases), 0o644))
	goIn(t, module, "build", "-buildvcs=false", "-ldflags=-s -w", "-o", "manual")

	f.Wait(f.Run(harness.Container{ID: "web", Steps: "exit 42"}, nil))
	for name, example := range examples {
		assert.Regexp(t, example.prints, f.Output(filepath.Join(module, "manual"), f.Address(), name), name)
	}
}
