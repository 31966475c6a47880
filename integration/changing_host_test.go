package integration

import (
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"time"

	taskapi "github.com/containerd/containerd/api/runtime/task/v3"
	"github.com/containerd/containerd/v2/pkg/cio"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sandboxshim/sandboxshim/integration/internal/harness"
	"github.com/sandboxshim/sandboxshim/internal/build/version"
)

// A clock that is set leaves the times of existing files in the future, or far in the past.
func TestStepOfTheClockMakesNoOutageAndHidesNone(t *testing.T) {
	t.Parallel()
	for name, step := range map[string]time.Duration{"back": time.Hour, "forwards": -time.Hour} {
		t.Run(name, func(t *testing.T) {
			f := parallelNode(t, harness.Options{})
			stepClock := func() { f.Must(os.Chtimes(f.Address()+".ttrpc", time.Time{}, time.Now().Add(step))) }
			stepClock()
			requireExit(f, f.Run(harness.Container{ID: "up", Steps: "exit 7"}, nil), 7)
			assert.False(t, f.Record("up").DuringOutage)

			// This exit is settled only when the outage is over.
			task := f.Run(harness.Container{ID: "down", Steps: "await go exit 42"}, nil)
			f.AwaitEvent(topicStart, "down", "")
			f.Down(syscall.SIGKILL)
			allow := banServer(f)
			endNow(f, "go", task)
			f.Up()
			stepClock()
			allow()
			requireExit(f, task, 42)
			assert.True(t, f.Record("down").DuringOutage)
		})
	}
}

func TestTaskOutlastsANewTimeOnItsSpec(t *testing.T) {
	f := parallelNode(t, harness.Options{})
	task := f.Run(harness.Container{ID: "touched", Steps: "pause"}, nil)
	f.Must(os.Chtimes(f.HostPath(f.Bundle("touched")+"/config.json"), time.Time{}, time.Now().Add(-time.Hour)))
	f.Must(os.RemoveAll(f.HostPath(f.Bundle("touched") + "/sandbox-shim")))
	awaitRecorded(f, requireOthersServed(f, task)...)
}

// RKE2 has a directory of programs for each version, and removes the last one's after an upgrade.
func TestRuntimeMovesToThePathOfTheNextContainerd(t *testing.T) {
	old, next := t.TempDir(), t.TempDir()
	f := parallelNode(t, harness.Options{Path: []string{old}})
	f.Must(os.Rename(filepath.Join(f.BinDir(), "runc"), filepath.Join(old, "runc")))
	steady := f.Run(harness.Container{ID: "steady", Pod: "pod", Steps: "pause"}, nil)
	exits := f.Run(harness.Container{ID: "exits", Pod: "pod", Steps: "await go exit 42", Spec: sharedPids}, nil)
	lost := f.Run(harness.Container{ID: "lost", Steps: "pause"}, nil)

	f.SetPath(next)
	f.Must(os.Rename(filepath.Join(old, "runc"), filepath.Join(next, "runc")))
	f.Restart(syscall.SIGTERM)

	endNow(f, "go")
	requireExit(f, exits, 42)
	requirePodWorks(f, "newcomer")
	f.Must(f.Signal(keeperPid(f, "lost"), syscall.SIGKILL))
	requireKilledWithItsShim(f, lost)
	awaitRecorded(f, requireOthersServed(f, steady)...)
}

func TestBundleWithoutAWorkLinkWritesToNoGuessedRoot(t *testing.T) {
	f := parallelNode(t, harness.Options{})
	f.Must(f.Mount("tmpfs", "/var/lib", "tmpfs", 0, ""))
	f.Run(harness.Container{ID: "first", Pod: "pod", Steps: "pause"}, nil)
	bundle, shim := handMadeBundle(f, "bare"), f.Shim("first")
	f.Must(os.Remove(filepath.Join(bundle, "work")))

	f.Must(errorOf(shim.Create(f.Ctx, &taskapi.CreateTaskRequest{ID: "bare", Bundle: bundle})))
	f.Must(errorOf(shim.Start(f.Ctx, &taskapi.StartRequest{ID: "bare"})))
	exit, err := shim.Wait(f.Ctx, &taskapi.WaitRequest{ID: "bare"})
	f.Must(err)
	assert.EqualValues(t, 42, exit.ExitStatus)
	f.Must(errorOf(shim.Delete(f.Ctx, &taskapi.DeleteRequest{ID: "bare"})))
	f.Must(shim.Close())

	assert.NoDirExists(t, f.HostPath("/var/lib/containerd"))
	awaitLog(f, "the run gets no record in the ledger")
}

func TestDebugLoggingEndsWithTheNextPodThatLacksIt(t *testing.T) {
	f := parallelNode(t, harness.Options{})
	// The server has a debug line for a Delete that cannot save the manifest.
	debugLinesAfterDeleting := func(id string) int {
		task := f.Run(harness.Container{ID: id, Steps: "exit 0"}, nil)
		f.Wait(task)
		manifest := f.HostPath(f.Bundle(id) + "/sandbox-shim/task.json")
		f.Must(os.Remove(manifest))
		f.Must(os.Mkdir(manifest, 0o700))
		f.Delete(task)
		// This makes the server log a warning, which follows that line if there is one.
		f.Run(harness.Container{ID: id + "-lost", Steps: "pause"}, nil)
		f.Must(f.Signal(keeperPid(f, id+"-lost"), syscall.SIGKILL))
		awaitLog(f, "id="+id+"-lost namespace="+f.Namespace+" runtime="+version.RuntimeName)
		return strings.Count(f.Logs(), "the delete command will clean up again")
	}
	config, err := os.ReadFile(f.ConfigPath())
	f.Must(err)
	restartWith := func(level string) {
		f.Must(os.WriteFile(f.ConfigPath(), append(config[:len(config):len(config)], "[debug]\nlevel = '"+level+"'\n"...), 0o644))
		f.Restart(syscall.SIGTERM)
	}
	restartWith("debug")
	f.Run(harness.Container{ID: "stays", Steps: "pause"}, cio.NullIO)
	require.Equal(t, 1, debugLinesAfterDeleting("loud"))
	restartWith("info")
	assert.Equal(t, 1, debugLinesAfterDeleting("quiet"))
}

// The stock shim passes --log to every command, and wrappers such as containerd's runc-fp fail without it.
func TestRuntimeAlwaysGetsALogThatKeepsItsComplaint(t *testing.T) {
	f := parallelNode(t, harness.Options{RuntimeWrapper: `log=$(printf '%s\n' "$@" | sed -n '/^--log$/{n;p;}')
[ -n "$log" ] || exit 2
[ "$verb" = pause ] && { echo '{"level":"error","msg":"no freezer"}' >>"$log"; echo 'printed afterwards'; exit 1; }`})
	task := f.Run(harness.Container{ID: "wrapped", Steps: "await go exit 42"}, nil)
	assert.ErrorContains(t, task.Pause(f.Ctx), "pause failed: no freezer")
	endNow(f, "go")
	requireExit(f, task, 42)
}
