//go:build compat

package compat

import (
	"encoding/json"
	"os"
	"path/filepath"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sandboxshim/sandboxshim/integration/internal/harness"
)

// The daemons' names in the tools directory.
const (
	current = "containerd"
	v17     = "containerd-1.7"
	v20     = "containerd-2.0"
)

func tool(t testing.TB, name string) string {
	t.Helper()
	path := filepath.Join(harness.ToolsDir(), name)
	require.FileExists(t, path, `run "make test-compat"`)
	return path
}

// A period is the time within which something happened.
type period struct{ from, to time.Time }

func (p period) assertHolds(t testing.TB, moment time.Time) {
	t.Helper()
	assert.WithinRange(t, moment, p.from, p.to, "the time of the exit")
}

// endDuringOutage stops containerd, lets the workloads pass "await go", and
// waits until they are reaped, since that is when the time is taken. It leaves containerd down.
func endDuringOutage(f *harness.Fixture, signal syscall.Signal, pids ...int) period {
	f.T.Helper()
	f.Down(signal)
	from := time.Now()
	f.Must(f.Trigger("go"))
	for _, pid := range pids {
		f.Must(f.AwaitExit(f.Ctx, uint32(pid)))
	}
	return period{from, time.Now()}
}

// assertSameText keeps megabytes out of a failure's message.
func assertSameText(t testing.TB, want, got string) {
	t.Helper()
	assert.True(t, got == want, "want %d bytes ending in %q, got %d ending in %q", len(want), want[max(0, len(want)-40):], len(got), got[max(0, len(got)-40):])
}

func numbered(lines int) string { return string(harness.Numbered(0, lines)) }

func writeJSON(f *harness.Fixture, name string, value any) string {
	f.T.Helper()
	content, err := json.Marshal(value)
	f.Must(err)
	path := filepath.Join(f.Dir, name+".json")
	f.Must(os.WriteFile(path, content, 0o644))
	return path
}
