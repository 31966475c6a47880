package integration

// The TestParity tests show that the shim does what io.containerd.runc.v2 does.
// SANDBOX_TEST_RUNTIME=io.containerd.runc.v2 runs them against that shim, which
// passes all but those about things that only ours has.

import (
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	taskapi "github.com/containerd/containerd/api/runtime/task/v3"
	containerd "github.com/containerd/containerd/v2/client"
	"github.com/containerd/containerd/v2/pkg/cio"
	"github.com/stretchr/testify/require"

	"github.com/sandboxshim/sandboxshim/integration/internal/harness"
)

// recordCalls is a runtime wrapper that keeps each call's arguments for recordedCall.
// The nodes have no systemd, so runc does not get to see that flag.
const recordCalls = `echo "$*" >>"$shared/call-$verb-${id##*/}"
for argument; do shift; [ "$argument" = --systemd-cgroup ] || set -- "$@" "$argument"; done
`

// runtimeCall is the arguments of one call of the OCI runtime.
type runtimeCall []string

// recordedCall returns the last call with that verb and last argument.
func recordedCall(f *harness.Fixture, verb, id string) runtimeCall {
	f.T.Helper()
	lines := strings.Split(strings.TrimSpace(sharedText(f, "call-"+verb+"-"+id)), "\n")
	require.NotEmpty(f.T, lines[0], "the runtime was not asked to %s %s", verb, id)
	return strings.Fields(lines[len(lines)-1])
}

func (c runtimeCall) value(flag string) string {
	if i := slices.Index(c, flag); i >= 0 && i+1 < len(c) {
		return c[i+1]
	}
	return ""
}

// sharedText returns a file of the shared directory, or nothing if it does not exist yet.
func sharedText(f *harness.Fixture, name string) string {
	content, _ := os.ReadFile(filepath.Join(f.SharedDir(), name))
	return string(content)
}

func procText(f *harness.Fixture, pid int, file string) string {
	f.T.Helper()
	content, err := os.ReadFile(f.ProcPath(pid, file))
	f.Must(err)
	return strings.TrimSpace(string(content))
}

// shimPidOf returns the process that containerd knows as a task's shim.
func shimPidOf(f *harness.Fixture, id string) int {
	f.T.Helper()
	shim := f.Shim(id)
	defer shim.Close()
	reply, err := shim.Connect(f.Ctx, &taskapi.ConnectRequest{ID: id})
	f.Must(err)
	return int(reply.ShimPid)
}

// shimBinaryName is the file name of the runtime under test.
func shimBinaryName() string {
	parts := strings.Split(harness.Runtime(), ".")
	return "containerd-shim-" + strings.Join(parts[len(parts)-2:], "-")
}

// refusal returns the error of creating a task that must not be created.
func refusal(f *harness.Fixture, c harness.Container, stdio cio.Creator, opts ...containerd.NewTaskOpts) error {
	f.T.Helper()
	container, err := f.NewContainer(f.Ctx, c)
	f.Must(err)
	_, err = container.NewTask(f.Ctx, stdio, opts...)
	require.Error(f.T, err)
	return err
}

// onOneNode returns a function that runs subtests in turn on one node, which costs less than a node each.
func onOneNode(t *testing.T, options harness.Options) func(name string, test func(*testing.T, *harness.Fixture)) {
	t.Helper()
	f := harness.New(t, options)
	return func(name string, test func(*testing.T, *harness.Fixture)) {
		t.Run(name, func(t *testing.T) { test(t, f.For(t)) })
	}
}
