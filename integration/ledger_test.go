package integration

import (
	"bytes"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"time"

	containerd "github.com/containerd/containerd/v2/client"
	"github.com/containerd/containerd/v2/pkg/cio"
	"github.com/containerd/containerd/v2/pkg/oci"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sandboxshim/sandboxshim/integration/internal/harness"
	"github.com/sandboxshim/sandboxshim/ledger"
)

func TestRecordDescribesTheRun(t *testing.T) {
	f := parallelNode(t, harness.Options{})
	named := []oci.SpecOpts{oci.WithAnnotations(map[string]string{"nerdctl/name": "friendly"})}
	begun := time.Now()
	task := f.Create(harness.Container{ID: "measured", Steps: "alloc 48 burn 300ms await go exit 42", Spec: named}, nil)
	created := time.Now()
	f.Must(task.Start(f.Ctx))
	started := time.Now()
	f.Eventually("the record has the start", func() bool { return !f.Record("measured").StartedAt.IsZero() })
	running := f.Record("measured")
	assert.False(t, running.Ended())
	assert.Nil(t, running.ExitCode)
	assert.Equal(t, task.Pid(), running.Pid)

	endNow(f, "go")
	requireExit(f, task, 42)
	f.Must(f.RemoveContainers(f.Ctx))
	record := f.Record("measured")
	assert.Equal(t, f.Namespace, record.Namespace)
	assert.Equal(t, "friendly", record.Name)
	assert.Regexp(t, "^[0-9a-f]{32}$", record.RunID)
	assert.Equal(t, running.RunID, record.RunID)
	assert.Equal(t, f.Bundle("measured"), record.Bundle)
	assert.Equal(t, bootID(f), record.BootID)
	span{begun, created}.check(t, record.CreatedAt)
	span{created, started}.check(t, record.StartedAt)
	assert.Equal(t, ledger.SourceWait, record.Source)
	assert.Zero(t, record.Signal)
	assert.Zero(t, record.OOMKills)
	// Some kernels count CPU time in ticks.
	assert.Greater(t, record.CPUTime, 250*time.Millisecond)
	assert.Less(t, record.CPUTime, 2*record.ExitedAt.Sub(record.CreatedAt)+time.Second)
	assert.GreaterOrEqual(t, record.PeakMemory, uint64(48<<20))
	assert.Less(t, record.PeakMemory, uint64(96<<20))
}

func bootID(f *harness.Fixture) string {
	f.T.Helper()
	id, err := os.ReadFile(f.HostPath("/proc/sys/kernel/random/boot_id"))
	f.Must(err)
	return strings.TrimSpace(string(id))
}

func TestExitIsRecordedBeforeAnyoneHears(t *testing.T) {
	f := parallelNode(t, harness.Options{Lenient: true})
	for id, hear := range map[string]func(containerd.Task){
		"wait":  func(task containerd.Task) { f.Wait(task) },
		"event": func(task containerd.Task) { f.AwaitEvent(topicExit, task.ID(), "") },
		"state": func(task containerd.Task) {
			f.Eventually("State says stopped", func() bool { return f.Status(task).Status == containerd.Stopped })
		},
	} {
		task := f.Run(harness.Container{ID: id, Steps: "await " + id + " exit 42"}, nil)
		// The write is held up until the keeper replaces the server.
		f.Must(f.Arm("ledger.finish.before", "stop"))
		f.Must(f.Trigger(id))
		hear(task)
		assert.True(t, f.Record(id).Authoritative(), id)
		assert.False(t, f.Armed("ledger.finish.before"))
	}
}

func TestLedgerInAConfiguredPlace(t *testing.T) {
	f := parallelNode(t, harness.Options{})
	before := f.Run(harness.Container{ID: "before", Steps: "await go exit 1"}, nil)
	elsewhere := filepath.Join(f.Dir, "elsewhere")
	writeSettings(f, fmt.Sprintf("ledger_dir = %q", elsewhere))
	requireHealthy(f, "after")
	endNow(f, "go")
	requireExit(f, before, 1)

	moved, err := ledger.Open(elsewhere)
	f.Must(err)
	listing, err := moved.List(ledger.Query{})
	f.Must(err)
	assert.Equal(t, []string{"after"}, idsOf(listing))
}

func idsOf(listing ledger.Listing) (ids []string) {
	for _, record := range listing.Records {
		ids = append(ids, record.ID)
	}
	return ids
}

func TestRetentionSparesTasksThatExist(t *testing.T) {
	t.Parallel()
	for name, c := range map[string]struct {
		settings string
		kept     []string
	}{
		"by count": {"ledger_max_runs = 2", []string{"running", "undeleted", "old-3", "old-4"}},
		"by age":   {`ledger_max_age = "1s"`, []string{"running", "undeleted"}},
	} {
		t.Run(name, func(t *testing.T) {
			f := parallelNode(t, harness.Options{})
			running := f.Run(harness.Container{ID: "running", Steps: "pause"}, nil)
			undeleted := f.Run(harness.Container{ID: "undeleted", Steps: "exit 2"}, nil)
			f.Wait(undeleted)
			for i := range 5 {
				f.Must(errorOf(runToEnd(f.Ctx, f.Node, harness.Container{ID: fmt.Sprint("old-", i), Steps: "exit 0"})))
			}
			recorded := func() []string {
				listing, err := f.Ledger(ledger.Query{})
				f.Must(err)
				return idsOf(listing)
			}
			time.Sleep(time.Until(f.Record("old-4").ExitedAt.Add(time.Second)))
			require.Len(t, recorded(), 7)

			// A server applies retention soon after it starts.
			writeSettings(f, c.settings)
			crashServer(f)
			f.Eventually("retention takes the old runs", func() bool { return len(recorded()) <= len(c.kept) })
			assert.Equal(t, c.kept, recorded())
			requireRunning(f, running)
			requireExit(f, undeleted, 2)
		})
	}
}

func TestRetentionKeepsUpWithDeletions(t *testing.T) {
	f := parallelNode(t, harness.Options{Settings: "ledger_max_runs = 2"})
	for i := range 6 {
		requireHealthy(f, fmt.Sprint("run-", i))
	}
	f.Must(f.AwaitNoLeaks(f.Ctx))
	listing, err := f.Ledger(ledger.Query{})
	f.Must(err)
	assert.Equal(t, []string{"run-4", "run-5"}, idsOf(listing))
}

// The exits of existing tasks are recorded, in the space that was reserved at Create.
func TestFullLedgerDisk(t *testing.T) {
	f := parallelNode(t, harness.Options{})
	f.Must(f.Mount("tmpfs", f.LedgerDir(), "tmpfs", 0, "size=1m"))
	task := f.Run(harness.Container{ID: "reserved", Steps: "await go exit 42"}, nil)
	free := fillDisk(f, f.LedgerDir())

	f.Must(f.KillServer(f.Ctx))
	endNow(f, "go")
	requireExit(f, task, 42)
	free()
	requireHealthy(f, "later")
}

// Clients get the exit all the same, and the write is retried, also after Delete.
func TestFailingLedgerDiskIsRetried(t *testing.T) {
	t.Parallel()
	for name, deleted := range map[string]bool{"task exists": false, "task deleted": true} {
		t.Run(name, func(t *testing.T) {
			f := parallelNode(t, harness.Options{})
			f.Must(f.Mount("tmpfs", f.LedgerDir(), "tmpfs", 0, "size=1m"))
			remount := func(flags uintptr) {
				// It is busy while a record is open for writing.
				f.Must(harness.Until(f.Ctx, func() error { return f.Mount("", f.LedgerDir(), "", syscall.MS_REMOUNT|flags, "") }))
			}
			task := f.Run(harness.Container{ID: "unlucky", Steps: "await go exit 42"}, nil)
			remount(syscall.MS_RDONLY)

			ended := endNow(f, "go", task)
			exit := requireStopped(f, task, 42)
			ended.check(t, exit.At)
			awaitLog(f, "read-only file system")
			if deleted {
				requireDeleted(f, "unlucky", exit)
			}

			// The retry is owed by whichever server runs when the disk is back.
			crashServer(f)
			assert.False(t, f.Record("unlucky").Ended())
			remount(0)
			f.Eventually("the exit is recorded after all", func() bool { return f.Record("unlucky").Ended() })
			requireRecorded(f, f.Record("unlucky"), task, exit)
		})
	}
}

func TestStalledLedgerDiskDelaysAnExitOnlyBriefly(t *testing.T) {
	requireExitPastAStall(parallelNode(t, harness.Options{}), "1s")
}

func TestLedgerWaitShortensTheDelay(t *testing.T) {
	requireExitPastAStall(parallelNode(t, harness.Options{Settings: `ledger_wait = "20ms"`}), "20ms")
}

func requireExitPastAStall(f *harness.Fixture, limit string) {
	task := f.Run(harness.Container{ID: "stalled", Steps: "await go exit 42"}, nil)
	unlock := stallRecord(f, "stalled")

	ended := endNow(f, "go", task)
	exit := requireStopped(f, task, 42)
	ended.check(f.T, exit.At)
	awaitLog(f, "ledger.finish: the disk has stalled for "+limit)
	requireHealthy(f, "neighbour")
	requireDeleted(f, "stalled", exit)

	unlock()
	f.Eventually("the exit is recorded after all", func() bool { return f.Record("stalled").Ended() })
	requireRecorded(f, f.Record("stalled"), task, exit)
}

// stallRecord locks a run's record. A writer waits for that lock as it would for the disk.
func stallRecord(f *harness.Fixture, id string) (unlock func()) {
	f.T.Helper()
	f.Eventually("the run has its record", func() bool { records, _ := f.Records(id); return len(records) > 0 })
	lock, err := os.Open(recordPath(f, id))
	f.Must(err)
	f.T.Cleanup(func() { _ = lock.Close() })
	f.Must(syscall.Flock(int(lock.Fd()), syscall.LOCK_EX))
	return func() { f.Must(syscall.Flock(int(lock.Fd()), syscall.LOCK_UN)) }
}

func TestStalledExitOfAnUnstartedTaskNeverShowsItRunning(t *testing.T) {
	f := parallelNode(t, harness.Options{Lenient: true})
	task := f.Create(harness.Container{ID: "unstarted", Steps: "pause"}, nil)
	unlock := stallRecord(f, "unstarted")

	f.Must(f.Signal(int(task.Pid()), syscall.SIGKILL))
	f.Eventually("State says stopped", func() bool {
		status := f.Status(task).Status
		require.Contains(t, []containerd.ProcessStatus{containerd.Created, containerd.Stopped}, status)
		return status == containerd.Stopped
	})
	unlock()
	requireExit(f, task, 137)
}

// Containers can still be stopped and removed. New ones are refused, as under the stock shim.
func TestFullStateDirectory(t *testing.T) {
	f := parallelNode(t, harness.Options{})
	f.Must(f.Mount("", "/run", "", syscall.MS_REMOUNT, "size=4m"))
	// The server's directory is normally on the same file system.
	f.Must(os.Mkdir(f.HostPath("/run/server"), 0o700))
	f.Must(f.Mount("/run/server", f.ServerDir(), "", syscall.MS_BIND, ""))
	task := f.Run(harness.Container{ID: "ends", Steps: "await init exit 42"}, nil)
	exec := f.Exec(task, "exec", "await exec exit 43", nil)
	killed := f.Run(harness.Container{ID: "killed", Steps: "pause"}, nil)
	waiting := beginWait(f, task)
	free := fillDisk(f, "/run")

	refused, err := f.NewContainer(f.Ctx, harness.Container{ID: "refused"})
	f.Must(err)
	_, err = refused.NewTask(f.Ctx, cio.NullIO)
	require.ErrorContains(t, err, "no space left on device")

	f.Must(f.KillServer(f.Ctx))
	endNow(f, "exec")
	requireExecExit(f, task, exec, 43)
	endNow(f, "init", task).check(t, waiting.exit().At)
	f.Must(killed.Kill(f.Ctx, syscall.SIGKILL))
	f.Must(f.KillServer(f.Ctx))
	requireStopped(f, killed, 137)
	requireExit(f, task, 42)
	requireExit(f, killed, 137)
	free()
	requireHealthy(f, "later")
}

func recordPath(f *harness.Fixture, id string) string {
	f.T.Helper()
	paths, err := filepath.Glob(filepath.Join(f.LedgerDir(), "runs", f.Namespace, "*", id+"@*"))
	f.Must(err)
	require.Len(f.T, paths, 1)
	return paths[0]
}

func editRecord(f *harness.Fixture, id string, edit func([]byte) []byte) {
	f.T.Helper()
	path := recordPath(f, id)
	content, err := os.ReadFile(path)
	f.Must(err)
	edited := edit(bytes.Clone(content))
	require.NotEqual(f.T, content, edited)
	f.Must(os.WriteFile(path, edited, 0o600))
}

func replacing(old, replacement string) func([]byte) []byte {
	return func(b []byte) []byte { return bytes.Replace(b, []byte(old), []byte(replacement), 1) }
}

func TestDamagedRecordsAreNamedAndNeverReadAsExits(t *testing.T) {
	f := parallelNode(t, harness.Options{})
	damages := map[string]struct {
		edit func([]byte) []byte
		want error
	}{
		"truncated": {func(b []byte) []byte { return b[:len(b)-200] }, ledger.ErrDamaged},
		"zeroed":    {func(b []byte) []byte { return make([]byte, len(b)) }, ledger.ErrDamaged},
		"corrupt":   {replacing(`"exit_code":7`, `"exit_code":0`), ledger.ErrDamaged},
		"newer":     {replacing("sandboxshim-ledger 1", "sandboxshim-ledger 2"), ledger.ErrNewerFormat},
		"torn": {func(b []byte) []byte {
			cut := bytes.Index(b, []byte(`"exit_code":7`)) + len(`"exit_code":7`)
			copy(b[cut:len(b)-1], bytes.Repeat([]byte("-"), len(b)))
			return b
		}, ledger.ErrTorn},
	}
	requireHealthy(f, "sound")
	for id := range damages {
		requireHealthy(f, id)
	}
	f.Must(f.AwaitNoLeaks(f.Ctx))
	for id, damage := range damages {
		editRecord(f, id, damage.edit)
	}

	requireNamed := func() {
		t.Helper()
		listing, err := f.Ledger(ledger.Query{})
		f.Must(err)
		assert.Contains(t, idsOf(listing), "sound")
		for _, record := range listing.Records {
			_, damaged := damages[record.ID]
			assert.Equal(t, !damaged, record.Authoritative(), record.ID)
		}
		require.Len(t, listing.Problems, len(damages))
		for _, problem := range listing.Problems {
			assert.ErrorIs(t, problem, damages[problem.ID].want, problem.ID)
			assert.FileExists(t, problem.Path)
		}
	}
	requireNamed()

	// The next server's upkeep comes upon them.
	requireHealthy(f, "later")
	for _, id := range []string{"truncated", "zeroed", "corrupt"} {
		f.Eventually(id+" is set aside", func() bool { return len(setAside(f, id)) == 1 })
		awaitLog(f, id+"@")
	}
	assert.Empty(t, setAside(f, "newer"), "a later version can read it")
	requireNamed()
}

func setAside(f *harness.Fixture, id string) []string {
	paths, _ := filepath.Glob(filepath.Join(f.LedgerDir(), "damaged", "*@"+id+"@*"))
	return paths
}

func TestDamagedRecordOfARunningTaskIsSetAside(t *testing.T) {
	f := parallelNode(t, harness.Options{})
	task := f.Run(harness.Container{ID: "running", Steps: "await go exit 42"}, nil)
	f.Eventually("the record has the start", func() bool { return !f.Record("running").StartedAt.IsZero() })
	editRecord(f, "running", func(b []byte) []byte { return b[:100] })
	f.Must(f.KillServer(f.Ctx))
	requireRunning(f, task)

	endNow(f, "go")
	exit := requireStopped(f, task, 42)
	listing, err := f.Ledger(ledger.Query{ID: "running"})
	f.Must(err)
	require.Len(t, listing.Records, 1)
	requireRecorded(f, listing.Records[0], task, exit)
	assert.Len(t, setAside(f, "running"), 1)
}
