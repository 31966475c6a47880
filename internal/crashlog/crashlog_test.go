package crashlog

import (
	"os"
	"path/filepath"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sandboxshim/sandboxshim/internal/timeouts"
)

// crashIn leaves the file as a server does that dies during a piece of work.
func crashIn(t *testing.T, path, name string) {
	t.Helper()
	l, _ := Open(path)
	l.Watch("innocent", func() {})
	l.Watch(name, func() { require.NoError(t, l.file.Close()) })
}

func TestOnlyTheWorkThatWasRunningIsBlamed(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		path := filepath.Join(t.TempDir(), "crashes")
		crashIn(t, path, "guilty")
		crashIn(t, path, "guilty")
		for range 2 { // a server that is killed while idle adds nothing
			l, _ := Open(path)
			assert.Equal(t, 2, l.Crashes("guilty"))
			assert.Zero(t, l.Crashes("innocent"))
		}
		time.Sleep(timeouts.CrashMemory + 1)
		l, _ := Open(path)
		assert.Zero(t, l.Crashes("guilty"))
	})
}

func TestRestartsBackOffUntilAServerLives(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		path := filepath.Join(t.TempDir(), "crashes")
		var pauses []time.Duration
		for range 100 {
			_, pause := Open(path)
			pauses = append(pauses, pause)
			time.Sleep(pause)
		}
		assert.Zero(t, pauses[freeRestarts])
		assert.IsNonDecreasing(t, pauses)
		assert.Equal(t, timeouts.MaxRestartPause, pauses[99])

		time.Sleep(timeouts.ShortLife + 1)
		_, pause := Open(path)
		assert.Zero(t, pause)
	})
}

func TestLogWorksWithoutAUsableFile(t *testing.T) {
	damaged := filepath.Join(t.TempDir(), "crashes")
	require.NoError(t, os.WriteFile(damaged, make([]byte, 3*slotSize), 0o600))
	for _, path := range []string{damaged, t.TempDir()} {
		l, pause := Open(path)
		assert.Zero(t, pause)
		l.Watch("work", func() { l.SetCrashes("work", 3) })
		assert.Equal(t, 3, l.Crashes("work"))
	}
}
