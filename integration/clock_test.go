package integration

import (
	"encoding/json"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	containerd "github.com/containerd/containerd/v2/client"
	"github.com/containerd/containerd/v2/pkg/cio"
	"github.com/containerd/containerd/v2/pkg/oci"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sandboxshim/sandboxshim/integration/internal/harness"
	"github.com/sandboxshim/sandboxshim/internal/ledger/ledgerfile"
	"github.com/sandboxshim/sandboxshim/ledger"
	"github.com/sandboxshim/sandboxshim/reattach"
)

// No test may set the machine's clock. These write records again, as a clock that was wrong would have left them.

func rewriteRecord(f *harness.Fixture, r ledger.Record) {
	f.T.Helper()
	content, err := ledgerfile.Encode(r)
	f.Must(err)
	f.Must(os.WriteFile(ledgerfile.Dir(f.LedgerDir()).Record(ledgerfile.KeyOf(r)), content, 0o600))
}

// shifted returns the record of a run during which the clock was off.
func shifted(r ledger.Record, by time.Duration) ledger.Record {
	r.CreatedAt, r.StartedAt, r.ExitedAt = r.CreatedAt.Add(by), r.StartedAt.Add(by), r.ExitedAt.Add(by)
	return r
}

// runAgain runs the container "job" with other steps until it exits. It returns the task and its record.
func runAgain(f *harness.Fixture, steps string) (containerd.Task, ledger.Record) {
	f.T.Helper()
	container := containerNamed(f, "job")
	spec, err := container.Spec(f.Ctx)
	f.Must(err)
	f.Must(container.Update(f.Ctx, containerd.UpdateContainerOpts(containerd.WithSpec(spec, oci.WithProcessArgs(harness.ProcessSpec(steps).Args...)))))
	task, err := container.NewTask(f.Ctx, cio.NullIO)
	f.Must(err)
	f.Must(task.Start(f.Ctx))
	exit := f.Wait(task)
	records, err := f.Records("job")
	f.Must(err)
	for _, r := range records {
		if r.ExitedAt.Equal(exit.At) {
			return task, r
		}
	}
	f.T.Fatal("the run has no record")
	return nil, ledger.Record{}
}

// runAndDelete runs a new container "job", deletes its task, and returns its record.
func runAndDelete(f *harness.Fixture, steps string) ledger.Record {
	f.T.Helper()
	task := f.Run(harness.Container{ID: "job", Steps: steps}, nil)
	f.Wait(task)
	f.Delete(task)
	return f.Record("job")
}

func TestLatestRunIsFoundAfterTheClockIsSetBack(t *testing.T) {
	t.Parallel()
	for name, reboot := range map[string]bool{"within a boot": false, "by a reboot": true} {
		t.Run(name, func(t *testing.T) {
			f := parallelNode(t, harness.Options{})
			first := shifted(runAndDelete(f, "exit 0"), time.Hour)
			if reboot {
				f.Must(f.Reboot())
				f.Up()
				first.CreatedUptime += time.Hour // A node's uptime goes on, where a machine's starts again.
			}
			rewriteRecord(f, first)
			task, _ := runAgain(f, "exit 42")
			f.Delete(task)

			assert.Equal(t, "42", strings.TrimSpace(f.Output("sandboxctl", "--address", f.Address(), "wait", "job")))
			assert.Equal(t, "42", strings.TrimSpace(f.Output("sandboxctl", "--root", f.Root(), "exits", "--tail", "1", "--format", "{{.ExitCode}}", "job")))
			var summary struct {
				LastExitCode int `json:"last_exit_code"`
			}
			f.Must(json.Unmarshal([]byte(f.Output("sandboxctl", "--root", f.Root(), "exits", "--summary", "--json")), &summary))
			assert.Equal(t, 42, summary.LastExitCode)
		})
	}
}

func TestEarlierContainersExitIsNotGivenAfterTheClockIsSetBack(t *testing.T) {
	f := parallelNode(t, harness.Options{})
	rewriteRecord(f, shifted(runAndDelete(f, "exit 0"), time.Hour))
	f.Must(f.RemoveContainers(f.Ctx))
	f.Must(errorOf(f.NewContainer(f.Ctx, harness.Container{ID: "job"})))
	_, err := reattacher(f).Wait(f.Ctx, "job")
	require.ErrorIs(t, err, reattach.ErrNotStarted)
}

func TestRunThatSeemsOlderThanItsContainerIsFound(t *testing.T) {
	f := parallelNode(t, harness.Options{})
	rewriteRecord(f, shifted(runAndDelete(f, "exit 42"), -time.Hour))
	exit, err := reattacher(f).Wait(f.Ctx, "job")
	require.NoError(t, err)
	assert.EqualValues(t, 42, exit.Code)
}

func TestRecoverMatchesAWorkDirectoryWhateverTheClockSaid(t *testing.T) {
	f := parallelNode(t, harness.Options{})
	first := runAndDelete(f, "exit 0")
	_, second := runAgain(f, "exit 42")
	f.Must(f.Reboot())
	// The clock was set back between the runs, and again just after the second one's work directory was made.
	rewriteRecord(f, shifted(first, time.Minute))
	rewriteRecord(f, shifted(second, -time.Minute))

	require.Equal(t, 1, f.Recover())
	f.Up()
	task, err := loadTask(f, "job")
	f.Must(err)
	assert.EqualValues(t, 42, f.Delete(task).Code)
}

func TestRecoverGivesNoExitToAnotherShimsTaskAfterTheClockIsSetBack(t *testing.T) {
	f := parallelNode(t, harness.Options{})
	rewriteRecord(f, shifted(runAndDelete(f, "exit 0"), time.Minute))
	f.Must(f.RemoveContainers(f.Ctx))
	f.Run(harness.Container{ID: "job", Steps: "pause", Runtime: "io.containerd.runc.v2"}, nil)
	f.Must(f.Reboot())
	assert.Zero(t, f.Recover())
}

func TestReattachDoesNotSayNeverStartedWhileTheLedgerIsFull(t *testing.T) {
	f := parallelNode(t, harness.Options{})
	dir := filepath.Join(f.Dir, "small")
	f.Must(f.Mount("tmpfs", dir, "tmpfs", 0, "size=1m"))
	writeSettings(f, "ledger_dir = '"+dir+"'\n")
	f.Wait(f.Run(harness.Container{ID: "earlier", Steps: "exit 0"}, nil))
	f.Must(errorOf(f.NewContainer(f.Ctx, harness.Container{ID: "job"})))
	wait := func() string {
		out, err := f.Command(f.Ctx, "sandboxctl", "--address", f.Address(), "wait", "job").CombinedOutput()
		require.Error(t, err)
		return string(out)
	}
	free := fillDisk(f, dir)
	assert.Contains(t, wait(), reattach.ErrLost.Error())
	free()
	assert.Contains(t, wait(), reattach.ErrNotStarted.Error())
}
