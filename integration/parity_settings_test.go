package integration

import (
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"syscall"
	"testing"

	runtimeoptions "github.com/containerd/containerd/api/types/runtimeoptions/v1"
	"github.com/containerd/containerd/v2/pkg/cio"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sandboxshim/sandboxshim/integration/internal/harness"
	"github.com/sandboxshim/sandboxshim/ledger"
)

func editSettings(f *harness.Fixture, format string, args ...any) {
	f.T.Helper()
	f.Must(os.WriteFile(f.SettingsPath(), fmt.Appendf(nil, format, args...), 0o644))
}

func runToDeletion(f *harness.Fixture, c harness.Container) {
	f.T.Helper()
	task := f.Run(c, nil)
	f.Wait(task)
	f.Delete(task)
}

func TestSettingsAreReadAtEachCreate(t *testing.T) {
	t.Parallel()
	f := harness.New(t, harness.Options{RuntimeWrapper: recordCalls})
	earlier := f.Run(harness.Container{ID: "earlier", Steps: "await go exit 1"}, nil)

	elsewhere := filepath.Join(f.Dir, "elsewhere")
	editSettings(f, "\ufeffLEDGER_DIR = %q\r\nroot = '/run/node'\r\nNoNewKeyring = true\r\n", elsewhere)
	runToDeletion(f, harness.Container{ID: "later", Steps: "exit 2"})
	assert.Equal(t, "/run/node/test", recordedCall(f, "create", "later").value("--root"))
	var files int
	f.Must(filepath.WalkDir(elsewhere, func(_ string, entry fs.DirEntry, err error) error {
		if err == nil && entry.Type().IsRegular() {
			files++
		}
		return err
	}))
	assert.Positive(t, files, "files in ledger_dir")

	// A task's options win, key by key.
	runToDeletion(f, harness.Container{ID: "own", Steps: "exit 0", RuntimeOptions: &runtimeoptions.Options{ConfigBody: []byte("Root = '/run/own'")}})
	assert.Equal(t, "/run/own/test", recordedCall(f, "create", "own").value("--root"))
	assert.Contains(t, recordedCall(f, "create", "own"), "--no-new-keyring")

	// A task keeps the settings that it was created with, and readers find both places.
	f.Must(f.KillServer(f.Ctx))
	f.Must(f.Trigger("go"))
	f.Wait(earlier)
	f.Delete(earlier)
	assert.Equal(t, "/run/containerd/runc/test", recordedCall(f, "delete", "earlier").value("--root"))
	assert.Equal(t, new(uint32(1)), f.Record("earlier").ExitCode)
	assert.Equal(t, new(uint32(2)), f.Record("later").ExitCode)
}

func TestSettingsBadEditStopsOnlyNewTasks(t *testing.T) {
	t.Parallel()
	f := harness.New(t, harness.Options{})
	var out harness.Buffer
	task := f.Run(harness.Container{ID: "running", Pod: "pod", Steps: "await go echo last exit 42"}, f.Streams(nil, &out, &out))

	for i, tc := range []struct{ content, key string }{
		{"spool_limt = '1MiB'", "spool_limt"},
		{"LedgerMaxAge = 'a month'", "LedgerMaxAge"},
		{"binary_name = crun", "binary_name"},
	} {
		editSettings(f, "%s", tc.content)
		for _, pod := range []string{"", "pod"} {
			err := refusal(f, harness.Container{ID: fmt.Sprint("new", i, pod), Pod: pod, Steps: "pause"}, cio.NullIO)
			require.ErrorContains(t, err, f.SettingsPath())
			require.ErrorContains(t, err, tc.key)
		}
	}

	f.Must(f.KillServer(f.Ctx))
	f.Restart(syscall.SIGKILL)
	assert.EqualValues(t, 5, f.Wait(f.Exec(task, "e", "exit 5", nil)).Code)
	f.Must(f.Trigger("go"))
	assert.EqualValues(t, 42, f.Wait(task).Code)
	f.Delete(task)
	assert.Equal(t, "last\n", out.String())
	assert.True(t, f.Record("running").Authoritative())

	editSettings(f, "")
	runToDeletion(f, harness.Container{ID: "mended", Steps: "exit 0"})
}

// CRI asks once, when containerd starts, and would go without user namespaces until the next start.
func TestSettingsBadEditKeepsTheRuntimesFeatures(t *testing.T) {
	t.Parallel()
	f := harness.New(t, harness.Options{Settings: "spool_limt = 1"})
	info, err := f.Client.RuntimeInfo(f.Ctx, harness.Runtime(), nil)
	f.Must(err)
	assert.NotNil(t, info.Features)
}

func TestSettingsRetention(t *testing.T) {
	t.Parallel()
	f := harness.New(t, harness.Options{})
	for _, id := range []string{"a", "b", "c", "d"} {
		runToDeletion(f, harness.Container{ID: id, Steps: "exit 0"})
	}
	// A new server applies retention.
	f.Must(f.AwaitNoLeaks(f.Ctx))
	editSettings(f, "ledger_max_runs = 2")
	f.Run(harness.Container{ID: "live", Steps: "pause"}, nil)
	f.Eventually("the oldest runs go", func() bool {
		listing, err := f.Ledger(ledger.Query{Namespace: f.Namespace})
		f.Must(err)
		kept := map[string]bool{}
		for _, record := range listing.Records {
			kept[record.ID] = true
		}
		return !kept["a"] && !kept["b"] && kept["d"] && kept["live"]
	})
}
