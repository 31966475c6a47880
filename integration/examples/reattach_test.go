// Package examples runs the example programs. Unlike the other tests, it needs the Go toolchain.
package examples

import (
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sandboxshim/sandboxshim/integration/internal/harness"
)

// goIn runs the go command, without cgo so that it shares the build cache with make build.
func goIn(t *testing.T, dir string, args ...string) string {
	t.Helper()
	cmd := exec.Command("go", args...)
	cmd.Dir, cmd.Env = dir, append(os.Environ(), "CGO_ENABLED=0")
	output, err := cmd.CombinedOutput()
	require.NoError(t, err, "%s", output)
	return strings.TrimSpace(string(output))
}

func TestReattachExamples(t *testing.T) {
	dir := t.TempDir()
	goIn(t, ".", "build", "-buildvcs=false", "-ldflags=-s -w", "-o", dir+"/", "../../reattach/examples/...")

	f := harness.New(t, harness.Options{})
	start := func(program string, args ...string) (*harness.Cmd, *harness.Buffer) {
		cmd := f.Command(f.Ctx, filepath.Join(dir, program), append([]string{"-address", f.Address(), "-namespace", f.Namespace}, args...)...)
		out := new(harness.Buffer)
		cmd.Stdout, cmd.Stderr = out, out
		f.Must(cmd.Start())
		return cmd, out
	}

	job, out := start("job", harness.Image, "job", "echo", "result", "exit", "3")
	require.EqualError(t, job.Wait(), "exit status 3", "%s", out)
	assert.Equal(t, "result\n", out.String())

	f.Run(harness.Container{ID: "sandbox", Steps: "await go exit 42"}, nil)
	controller, out := start("controller")
	f.Eventually("the controller has taken stock", func() bool { return strings.Contains(out.String(), "\n") })
	f.Restart(syscall.SIGKILL)
	f.Must(f.Trigger("go"))
	require.NoError(t, controller.Wait(), "%s", out)
	assert.Equal(t, "sandbox is running\nsandbox exited with 42\n", out.String())

	// A user whom the socket refuses is told so, and not left waiting as in an outage.
	f.Must(os.Chmod(filepath.Dir(dir), 0o755))
	refused := exec.CommandContext(f.Ctx, filepath.Join(dir, "controller"), "-address", f.Address())
	refused.SysProcAttr = &syscall.SysProcAttr{Credential: &syscall.Credential{Uid: 65534, Gid: 65534}}
	output, err := refused.CombinedOutput()
	require.EqualError(t, err, "exit status 1")
	assert.Contains(t, string(output), "list containers: permission denied")
}
