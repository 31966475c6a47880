//go:build compat

package compat

import (
	"os"
	"path/filepath"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sandboxshim/sandboxshim/integration/internal/harness"
	"github.com/sandboxshim/sandboxshim/internal/build/version"
	"github.com/sandboxshim/sandboxshim/reattach"
)

// These tests are of a handler that has runc's type, and reaches the shim by its runtime_path.

func (n criNode) create(p pod, name string, config object) string {
	n.T.Helper()
	config["metadata"], config["image"] = object{"name": name}, object{"image": harness.Image}
	return n.crictl("create", "--no-pull", p.id, writeJSON(n.Fixture, "container-"+name, config), p.config)
}

// With the shim's own type, containerd 2.0 panics at this container.
func TestHandlerHasRecursiveReadOnlyMounts(t *testing.T) {
	t.Parallel()
	n := newCRINode(t, v20)
	volume := filepath.Join(n.Dir, "volume")
	n.Output("sh", "-ec", `mkdir -p "$0/below"; mount -t tmpfs tmpfs "$0/below"`, volume)
	defer n.Output("umount", volume+"/below")
	id := n.create(n.runPod("pod", ""), "reader", object{
		"args":   []string{"pause"},
		"mounts": []object{{"host_path": volume, "container_path": "/volume", "readonly": true, "recursive_read_only": true}},
	})
	n.crictl("start", id)
	assert.Regexp(t, `(?m)^tmpfs /volume/below tmpfs ro,`, n.Output("sh", "-c", "cat /proc/$0/mounts", n.crictl("inspect", "-o", "go-template", "--template", "{{.info.pid}}", id)))
}

// containerd 2.3 and later do not note a member's shim, and after a restart go by its runtime's name.
func TestMembersAreCleanedUpByOurShimAfterARestart(t *testing.T) {
	t.Parallel()
	n := newCRINode(t, current)
	called := filepath.Join(n.Dir, "called")
	n.Must(harness.InstallScript(`echo "$@" >>`+called+`; exec `+tool(t, "containerd-shim-runc-v2")+` "$@"`, filepath.Join(n.BinDir(), "containerd-shim-runc-v2")))
	p := n.runPod("pod", "")
	finished, killed := n.start(p, "finished", "await go exit 42"), n.start(p, "killed", "pause")
	n.Down(syscall.SIGTERM)
	n.up()

	n.Must(n.Trigger("go"))
	assert.Equal(t, 42, n.awaitExit(finished).Status.ExitCode)
	keeper, err := n.KeeperPid(p.id)
	n.Must(err)
	n.Must(n.Signal(keeper, syscall.SIGKILL))
	assert.NotZero(t, n.awaitExit(killed).Status.ExitCode) // CRI makes 255 of a Wait that fails, under any shim.
	n.crictl("rmp", "--all", "--force")
	assert.Equal(t, new(uint32(137)), n.Record(killed).ExitCode)
	calls, _ := os.ReadFile(called)
	assert.NotContains(t, string(calls), "delete")
}

func TestClientsKnowTheTasksOfTheHandler(t *testing.T) {
	t.Parallel()
	n := newCRINode(t, current)
	ours, stock := n.runPod("ours", ""), n.runPod("stock", "runc")
	finished := n.start(ours, "finished", "exit 42")
	require.Equal(t, harness.StockRuntime, n.awaitExit(finished).Info.RuntimeType)

	client := reattach.New(n.Client, reattach.Options{})
	exit, err := client.Wait(n.Ctx, finished)
	require.NoError(t, err)
	assert.EqualValues(t, 42, exit.Code)
	_, err = client.Find(n.Ctx, n.create(ours, "waiting", object{}))
	assert.ErrorIs(t, err, reattach.ErrNotStarted)
	_, err = client.Find(n.Ctx, n.create(stock, "waiting", object{}))
	assert.ErrorIs(t, err, reattach.ErrLost, "nothing tells whether it ran")

	findings := n.Output("sandboxctl", "doctor")
	assert.Regexp(t, `ok +config +CRI handler "undertest"`, findings)
	assert.Regexp(t, `ok +shim +\S+`+version.ShimBinary, findings)
}
