//go:build compat

package compat

import (
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"

	containerd "github.com/containerd/containerd/v2/client"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sandboxshim/sandboxshim/integration/internal/harness"
)

const steadyModule = "github.com/sandboxshim/sandboxshim/steady"

// A client is a version of containerd's Go client, and the daemon that it is tried with.
type client struct {
	module, version, daemon string
	// renames are pairs of a name in the current client and its name in this one.
	renames []string
}

var clients = []client{
	{"github.com/containerd/containerd", "v1.7.32", v17, []string{"containerd/v2/client", "containerd", "containerd.Opt", "containerd.ClientOpt"}},
	{"github.com/containerd/containerd/v2", "v2.0.14", v20, nil},
	{"github.com/containerd/containerd/v2", "v2.4.2", current, nil},
}

// adoptSteady does what the controller's authors would. It makes a module with the
// oldest versions that the client allows, adds steady, and builds the program.
func adoptSteady(t *testing.T, c client) string {
	checkout, err := filepath.Abs("../..")
	require.NoError(t, err)
	dir := t.TempDir()
	run := func(program string, args ...string) {
		cmd := exec.CommandContext(t.Context(), program, args...)
		cmd.Dir = dir
		out, err := cmd.CombinedOutput()
		require.NoError(t, err, "%s", out)
	}
	// add copies a source file, and returns the lines that go.mod then has.
	add := func(file string) []string {
		source, err := os.ReadFile(filepath.Join(checkout, "integration/controller", file))
		require.NoError(t, err)
		ported := strings.NewReplacer(c.renames...).Replace(string(source))
		require.NoError(t, os.WriteFile(filepath.Join(dir, file), []byte(ported), 0o644))
		run("go", "mod", "tidy")
		goMod, err := os.ReadFile(filepath.Join(dir, "go.mod"))
		require.NoError(t, err)
		var lines []string
		for line := range strings.Lines(string(goMod)) {
			lines = append(lines, strings.Trim(strings.TrimPrefix(line, "require"), " \t\n()"))
		}
		return slices.DeleteFunc(lines, func(line string) bool { return line == "" })
	}

	run("go", "mod", "init", "example.com/controller")
	run("go", "mod", "edit", "-go=1.21", "-require="+c.module+"@"+c.version)
	before := add("main.go")
	require.Contains(t, before, c.module+" "+c.version)
	run("go", "mod", "edit", "-require="+steadyModule+"@v0.0.0", "-replace="+steadyModule+"="+checkout+"/steady")
	require.ElementsMatch(t, append(before, steadyModule+" v0.0.0", "replace "+steadyModule+" => "+checkout+"/steady"), add("steady.go"))

	program := filepath.Join(dir, "controller")
	run(filepath.Join(checkout, "tools/quick-build.sh"), "build", dir, "example.com/controller", program)
	return program
}

func TestSteadyWithEachClient(t *testing.T) {
	for _, c := range clients {
		t.Run(c.version, func(t *testing.T) {
			// The other tests begin only when the builds have stopped taking the CPU.
			controller := adoptSteady(t, c)
			t.Parallel()
			f := harness.New(t, harness.Options{Containerd: tool(t, c.daemon)})
			run := func(trigger string, ids ...string) (tasks []containerd.Task) {
				for _, id := range ids {
					tasks = append(tasks, f.Run(harness.Container{ID: id, Steps: "await " + trigger + " exit 42"}, nil))
				}
				return tasks
			}

			// As it is, the controller takes its cancelled context for three exits, and kills three healthy containers.
			run("never", "a", "b", "c")
			plain := f.Controller(controller, "-cancel", "a", "b", "c")
			for range 3 {
				exit, err := plain.Next()
				assert.ErrorContains(t, err, "context canceled")
				assert.Equal(t, harness.Exit{Code: 255}, exit)
			}
			f.Must(plain.Wait())
			for _, id := range []string{"a", "b", "c"} {
				assert.EqualValues(t, syscall.SIGKILL, f.Record(id).Signal)
			}

			// With the one line, it gets the real exits, although containerd restarts too.
			tasks := run("go", "d", "e", "f")
			exec := f.Exec(tasks[0], "x", "await first exit 42", nil)
			steady := f.Controller(controller, "-cancel", "-ignore-cancel", "d/x", "d", "e", "f")
			f.Restart(syscall.SIGTERM)
			f.Must(f.Trigger("first"))
			exit, err := steady.Next()
			f.Must(err)
			assert.EqualValues(t, 42, exit.Code)
			f.Eventually("the controller deletes the exec", func() bool {
				_, err := exec.Status(f.Ctx)
				return err != nil
			})
			// This call takes its turn after the deletion, which the outage must not interrupt.
			f.Wait(f.Exec(tasks[0], "y", "exit 0", nil))
			outage := endDuringOutage(f, syscall.SIGKILL, int(tasks[0].Pid()), int(tasks[1].Pid()), int(tasks[2].Pid()))
			f.Up()
			for range tasks {
				exit, err := steady.Next()
				f.Must(err)
				assert.EqualValues(t, 42, exit.Code)
				outage.assertHolds(t, exit.At)
			}
			f.Must(steady.Wait())
		})
	}
}
