package integration

import (
	"fmt"
	"os"
	"path/filepath"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/sandboxshim/sandboxshim/integration/internal/harness"
)

const workDirs = "/io.containerd.runtime.v2.task"

// spoolFileBytes is the size of the spools as a walk of containerd's root finds it.
func spoolFileBytes(f *harness.Fixture) (total int64) {
	paths, _ := filepath.Glob(f.HostPath(f.Root() + workDirs + "/*/*/spool-*"))
	for _, path := range paths {
		if info, err := os.Stat(path); err == nil {
			total += info.Size()
		}
	}
	return total
}

func TestSpoolsShareTheNodesLimit(t *testing.T) {
	const limit, lines = 2 << 20, 3 * linesPerMiB
	f := parallelNode(t, harness.Options{Settings: fmt.Sprint("spool_total_limit = ", limit)})
	steps := fmt.Sprintf("mark started count 0 %d mark done", lines)
	requireFull := func() {
		t.Helper()
		f.Eventually("the spools fill", func() bool { return spooled(f) >= limit })
		assert.EqualValues(t, limit, spoolFileBytes(f))
	}
	f.Run(harness.Container{ID: "first", Steps: steps}, newFIFO(f, "first").asStdout())
	requireFull()
	stdout := newFIFO(f, "second")
	second := f.Run(harness.Container{ID: "second", Steps: steps}, stdout.asStdout())
	f.Eventually("both write", func() bool { return f.Marks("started") == 2 })
	beginWait(f, second).requirePending()
	requireFull()

	// A keeper that is killed gives its part back too.
	f.Must(f.Signal(keeperPid(f, "first"), syscall.SIGKILL))
	f.Eventually("the first task is cleaned up", func() bool {
		_, err := os.Stat(f.Root() + workDirs + "/test/first")
		return os.IsNotExist(err)
	})
	requireFull()
	assert.Zero(t, f.Marks("done"))
	requireNumbered(f, readAll(f, stdout.reader()), lines)
	assert.Zero(t, spoolFileBytes(f))
	requireExit(f, second, 0)
}

func TestSpoolsLeaveSpaceFree(t *testing.T) {
	t.Parallel()
	const diskMiB = 8
	for name, c := range map[string]struct {
		settings string
		freeMiB  int
	}{
		"default":    {"", diskMiB / 4},
		"configured": {`spool_min_free = "5MiB"`, 5},
	} {
		t.Run(name, func(t *testing.T) {
			f := parallelNode(t, harness.Options{Settings: c.settings})
			f.Must(f.Mount("tmpfs", f.Root()+workDirs, "tmpfs", 0, fmt.Sprintf("size=%dm", diskMiB)))
			stdout := newFIFO(f, "stdout")
			task := f.Run(harness.Container{ID: "flood", Steps: fmt.Sprint("count 0 ", 2*diskMiB*linesPerMiB)}, stdout.asStdout())
			floor := uint64(c.freeMiB << 20 / os.Getpagesize())
			f.Eventually("the spool reaches the floor", func() bool { return freeBlocks(f, f.Root()+workDirs) <= floor })
			requireHealthy(f, "neighbour")
			assert.Equal(t, floor, freeBlocks(f, f.Root()+workDirs))
			requireNumbered(f, readAll(f, stdout.reader()), 2*diskMiB*linesPerMiB)
			requireExit(f, task, 0)
		})
	}
}

func TestSpoolsOfAnEarlierBootAreRemoved(t *testing.T) {
	f := parallelNode(t, harness.Options{})
	f.Run(harness.Container{ID: "flood", Steps: "count 0 1000 pause"}, newFIFO(f, "stdout").asStdout())
	f.Eventually("output is spooled", func() bool { return spoolFileBytes(f) > 0 })
	f.Must(f.Reboot())
	f.Up()
	requireHealthy(f, "next")
	f.Eventually("the spool is removed", func() bool { return spoolFileBytes(f) == 0 })
}
