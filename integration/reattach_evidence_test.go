package integration

import (
	"os"
	"path/filepath"
	"syscall"
	"testing"

	"github.com/containerd/containerd/v2/pkg/cio"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sandboxshim/sandboxshim/integration/internal/harness"
	"github.com/sandboxshim/sandboxshim/reattach"
)

// These tests show that reattach says "never started" only with evidence. A controller would run the job again.

func waitUnder(f *harness.Fixture, root, id string) (reattach.Exit, error) {
	return reattach.New(f.Client, reattach.Options{Root: f.HostPath(root)}).Wait(f.Ctx, id)
}

func exit42AndDelete(f *harness.Fixture, id string) {
	f.T.Helper()
	runToDeletion(f, harness.Container{ID: id, Steps: "exit 42"})
}

func requireInDoubt(f *harness.Fixture, id, cause string) {
	f.T.Helper()
	_, err := waitUnder(f, f.Root(), id)
	require.ErrorIs(f.T, err, reattach.ErrLost)
	require.ErrorContains(f.T, err, cause)
}

// requireNewContainerIsNotStarted shows that a doubt does not spread to later containers.
func requireNewContainerIsNotStarted(f *harness.Fixture, id string) {
	f.T.Helper()
	f.Must(errorOf(f.NewContainer(f.Ctx, harness.Container{ID: id})))
	require.ErrorIs(f.T, errorOf(waitUnder(f, f.Root(), id)), reattach.ErrNotStarted)
}

func TestReattachNeedsALedgerUnderItsRoot(t *testing.T) {
	f := parallelNode(t, harness.Options{})
	requireNewContainerIsNotStarted(f, "before-any-task")
	exit42AndDelete(f, "job")

	for _, root := range []string{f.Root(), f.LedgerDir()} {
		exit, err := waitUnder(f, root, "job")
		f.Must(err)
		assert.EqualValues(t, 42, exit.Code)
		assert.ErrorIs(t, errorOf(waitUnder(f, root, "before-any-task")), reattach.ErrNotStarted)
	}

	empty := t.TempDir()
	client := reattach.New(f.Client, reattach.Options{Root: empty})
	inventory, recoverErr := client.Recover(f.Ctx, nil)
	assert.Empty(t, inventory.NeverStarted)
	for _, err := range []error{errorOf(client.Wait(f.Ctx, "job")), recoverErr} {
		assert.ErrorContains(t, err, "there is no ledger at "+empty)
		assert.NotErrorIs(t, err, reattach.ErrNotStarted)
	}
}

// A node with k3s, or with a containerd of Docker's own, often has an idle /var/lib/containerd too.
func TestReattachKnowsTheRootOfAnotherContainerd(t *testing.T) {
	f := parallelNode(t, harness.Options{})
	other := harness.New(t, harness.Options{})
	exit42AndDelete(f, "job")
	for range 2 {
		_, err := reattach.New(f.Client, reattach.Options{Root: other.HostPath(other.Root())}).Wait(f.Ctx, "job")
		assert.ErrorContains(t, err, "is the root of another")
		exit42AndDelete(other, "job")
		other.Must(other.RemoveContainers(other.Ctx))
		requireNewContainerIsNotStarted(other, "new")
		other.Must(other.RemoveContainers(other.Ctx))
	}
}

func TestReattachKnowsThatTheLedgerWasDeleted(t *testing.T) {
	f := parallelNode(t, harness.Options{})
	exit42AndDelete(f, "job")
	f.Must(f.AwaitNoLeaks(f.Ctx))
	f.Must(os.RemoveAll(f.LedgerDir()))
	requireInDoubt(f, "job", "has been deleted")
	exit42AndDelete(f, "other")
	requireInDoubt(f, "job", "deletion")
	requireNewContainerIsNotStarted(f, "new")
}

func TestReattachKnowsThatALedgerDirIsOutOfSight(t *testing.T) {
	f := parallelNode(t, harness.Options{})
	dir := filepath.Join(f.Dir, "moved")
	writeSettings(f, "ledger_dir = '"+dir+"'\n")
	exit42AndDelete(f, "job")
	f.Must(f.AwaitNoLeaks(f.Ctx))
	f.Must(os.Rename(dir, dir+".mounted"))

	_, err := waitUnder(f, f.Root(), "job")
	assert.ErrorContains(t, err, dir+", which is missing")
	exit, err := waitUnder(f, dir+".mounted", "job")
	f.Must(err)
	assert.EqualValues(t, 42, exit.Code)
}

func TestReattachKnowsWhoseRunsRetentionHasTaken(t *testing.T) {
	f := parallelNode(t, harness.Options{Settings: "ledger_max_runs = 1\n"})
	requireNewContainerIsNotStarted(f, "waiting")
	exit42AndDelete(f, "job")
	exit42AndDelete(f, "other")
	f.Eventually("retention takes the run", func() bool {
		records, err := f.Records("job")
		return err == nil && len(records) == 0
	})
	requireInDoubt(f, "job", "retention")
	assert.ErrorIs(t, errorOf(waitUnder(f, f.Root(), "waiting")), reattach.ErrNotStarted)

	f.Must(f.RemoveContainers(f.Ctx))
	requireNewContainerIsNotStarted(f, "job")
}

func TestReattachKnowsOfARunThatTheLedgerCouldNotTake(t *testing.T) {
	t.Parallel()
	for name, spoil := range map[string]func(*harness.Fixture, *harness.Disk) (mend func()){
		"frozen": func(_ *harness.Fixture, disk *harness.Disk) func() { return disk.Freeze() },
		"read-only": func(f *harness.Fixture, disk *harness.Disk) func() {
			remount := func(flags uintptr) {
				f.Must(f.Do(func() error { return syscall.Mount("", disk.Dir, "", syscall.MS_REMOUNT|flags, "") }))
			}
			remount(syscall.MS_RDONLY)
			return func() { remount(0) }
		},
	} {
		t.Run(name, func(t *testing.T) {
			f := parallelNode(t, harness.Options{})
			disk := f.NewDisk(f.LedgerDir())
			writeSettings(f, "ledger_wait = '50ms'\n")
			runToDeletion(f, harness.Container{ID: "rerun", Steps: "exit 0", Labels: map[string]string{"mine": "kept"}})
			f.Must(f.AwaitNoLeaks(f.Ctx))

			mend := spoil(f, disk)
			exit42AndDelete(f, "job")
			later, err := containerNamed(f, "rerun").NewTask(f.Ctx, cio.NullIO)
			f.Must(err)
			f.Must(later.Start(f.Ctx))
			laterExit := f.Wait(later)
			f.Delete(later)
			requireInDoubt(f, "job", "could not be written")
			requireInDoubt(f, "rerun", "could not be written")
			requireNewContainerIsNotStarted(f, "new")
			labels, err := containerNamed(f, "rerun").Labels(f.Ctx)
			f.Must(err)
			assert.Equal(t, "kept", labels["mine"])

			mend()
			f.Eventually("the records are written", func() bool {
				job, _ := waitUnder(f, f.Root(), "job")
				rerun, _ := waitUnder(f, f.Root(), "rerun")
				return job.Code == 42 && rerun.At.Equal(laterExit.At)
			})
		})
	}
}

func TestReattachKnowsOfAnUnrecordedRunAfterAReboot(t *testing.T) {
	f := parallelNode(t, harness.Options{})
	f.Must(os.WriteFile(f.LedgerDir(), nil, 0o600))
	f.Run(harness.Container{ID: "job", Steps: "pause"}, nil)
	const label = "io.containerd.sandbox.v2/unrecorded-run"
	labelled := func() bool {
		labels, _ := containerNamed(f, "job").Labels(f.Ctx)
		return labels[label] != ""
	}
	f.Eventually("the container is labelled", labelled)
	// The server might have crashed before it came to the label.
	f.Must(errorOf(containerNamed(f, "job").SetLabels(f.Ctx, map[string]string{label: ""})))
	crashServer(f)
	f.Eventually("the next server labels it", labelled)
	f.Must(f.Reboot())
	f.Must(os.Remove(f.LedgerDir()))
	f.Up()
	requireInDoubt(f, "job", "could not be written")
}
