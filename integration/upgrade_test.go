package integration

import (
	"errors"
	"os"
	"path/filepath"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sandboxshim/sandboxshim/integration/internal/harness"
	"github.com/sandboxshim/sandboxshim/internal/build/version"
)

// reinstall puts fresh copies of the programs in place, which are other files than those that run.
func reinstall(f *harness.Fixture) {
	f.T.Helper()
	for _, name := range []string{version.KeeperBinary, version.ShimBinary} {
		f.Must(harness.Install(filepath.Join(harness.ShimDir(), name), filepath.Join(f.BinDir(), name)))
	}
}

func installedShim(f *harness.Fixture) string { return filepath.Join(f.BinDir(), version.ShimBinary) }

func stat(f *harness.Fixture, path string) os.FileInfo {
	f.T.Helper()
	info, err := os.Stat(path)
	f.Must(err)
	return info
}

func requireServerRuns(f *harness.Fixture, executable os.FileInfo) {
	f.T.Helper()
	require.True(f.T, os.SameFile(executable, stat(f, f.ProcPath(awaitServer(f).Server.Pid, "exe"))), "the server runs another executable")
}

func keeperPids(f *harness.Fixture) (pids []int) {
	for _, keeper := range f.Keepers() {
		pids = append(pids, keeper.Pid)
	}
	return pids
}

func TestUpgradeHandsOverWithWaitsAndOutputIntact(t *testing.T) {
	f := parallelNode(t, harness.Options{PrivateShim: true})
	s := startStreams(f)
	waiting, keepers := beginWait(f, s.fifo), keeperPids(f)
	old := stat(f, installedShim(f))

	reinstall(f)
	crashServer(f)
	requireServerRuns(f, old)

	f.Output("sandboxctl", "upgrade")
	upgraded := stat(f, installedShim(f))
	requireServerRuns(f, upgraded)
	assert.Len(t, awaitServer(f).Keepers, len(keepers))
	s.exercise()
	crashServer(f)
	requireServerRuns(f, upgraded)

	assert.Equal(t, keepers, keeperPids(f))
	requireHealthy(f, "under-a-new-keeper")
	waiting.requirePending()
	s.finish()
	assert.EqualValues(t, 42, waiting.exit().Code)
}

func TestUpgradeWhileContainerdIsDown(t *testing.T) {
	f := parallelNode(t, harness.Options{PrivateShim: true})
	task := f.Run(harness.Container{ID: "ends", Steps: "await go exit 42"}, nil)
	f.Down(syscall.SIGTERM)
	ended := endNow(f, "go", task)
	reinstall(f)
	f.Output("sandboxctl", "upgrade")
	requireServerRuns(f, stat(f, installedShim(f)))
	f.Up()
	ended.check(t, requireExit(f, task, 42).At)
}

// The command gives the reason, and the old version goes on serving, also after its next crash.
func TestUpgradeToABrokenBinaryIsRefused(t *testing.T) {
	t.Parallel()
	good := filepath.Join(harness.ShimDir(), version.ShimBinary)
	script := func(text string) func(string) error {
		return func(path string) error { return harness.InstallScript(text, path) }
	}
	for name, c := range map[string]struct {
		install func(path string) error
		reason  string
	}{
		"fails":   {script("echo cannot find my socks >&2; exit 3"), "cannot find my socks"},
		"is gone": {os.Remove, "no such file"},
		"is no program": {func(path string) error {
			// A child forked meanwhile would hold the file open, which gives another error.
			syscall.ForkLock.RLock()
			defer syscall.ForkLock.RUnlock()
			return errors.Join(os.Remove(path), os.WriteFile(path, []byte("half a download"), 0o755))
		}, "exec format error"},
		"fails only as a server": {
			script(`case " $* " in *" serve "*) echo cannot serve today >&2; exit 3; esac; exec ` + good + ` "$@"`),
			"cannot serve today",
		},
		"hangs": {script("exec sleep 3600"), version.ShimBinary},
	} {
		t.Run(name, func(t *testing.T) {
			f := parallelNode(t, harness.Options{PrivateShim: true})
			task := f.Run(harness.Container{ID: "steady", Steps: "await go exit 42"}, nil)
			waiting := beginWait(f, task)
			old := stat(f, installedShim(f))

			f.Must(c.install(installedShim(f)))
			require.ErrorContains(t, errorOf(f.Command(f.Ctx, "sandboxctl", "upgrade").Output()), c.reason)
			requireServerRuns(f, old)
			requireExecExit(f, task, f.Exec(task, "before-crash", "exit 1", nil), 1)
			crashServer(f)
			requireServerRuns(f, old)
			requireExecExit(f, task, f.Exec(task, "after-crash", "exit 2", nil), 2)

			reinstall(f)
			f.Output("sandboxctl", "upgrade")
			requireServerRuns(f, stat(f, installedShim(f)))
			endNow(f, "go", task).check(t, waiting.exit().At)
			requireExit(f, task, 42)
		})
	}
}
