package crashlog

import (
	"fmt"
	"os"
	"path/filepath"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sandboxshim/sandboxshim/internal/server/timeouts"
	"github.com/sandboxshim/sandboxshim/internal/sys/uptime"
)

// useBubblesClock makes the uptime pass with the time of package synctest.
func useBubblesClock(t *testing.T) {
	boot := time.Now().Add(-time.Hour)
	now = func() uptime.Instant { return uptime.Instant(time.Since(boot)) }
	t.Cleanup(func() { now = uptime.Now })
}

// crashIn leaves the file as a server does that dies during a piece of work.
func crashIn(t *testing.T, path, name string) {
	t.Helper()
	l, _ := Open(path)
	l.Watch("innocent", func() {})
	l.Watch(name, func() { require.NoError(t, l.file.Close()) })
}

func TestOnlyTheWorkThatWasRunningIsBlamed(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		useBubblesClock(t)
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
		useBubblesClock(t)
		path := filepath.Join(t.TempDir(), "crashes")
		var pauses []time.Duration
		for range 100 {
			_, pause := Open(path)
			pauses = append(pauses, pause)
			time.Sleep(pause)
		}
		assert.Zero(t, pauses[freeRestarts])
		assert.IsNonDecreasing(t, pauses)
		assert.Equal(t, timeouts.CrashLoop().Longest(), pauses[99])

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

func TestTimesAheadOfTheClockAreNotRecent(t *testing.T) {
	for name, history := range map[string]string{
		"the wall clock's, from an earlier version": `{"ServingSince":"2999-01-01T00:00:00Z","ShortLives":9,"Restarts":9,"Suspects":{"work":{"Crashes":2,"Last":"2999-01-01T00:00:00Z"}}}`,
		"of an earlier boot":                        `{"ServingSinceUptime":9000000000000000000,"ShortLives":9,"Restarts":9,"Suspects":{"work":{"Crashes":2,"LastUptime":9000000000000000000}}}`,
	} {
		path := filepath.Join(t.TempDir(), "crashes")
		require.NoError(t, os.WriteFile(path, fmt.Appendf(nil, "%*s%s", slotSize, "", history), 0o600))
		l, pause := Open(path)
		assert.Zero(t, pause, name)
		assert.Zero(t, l.Crashes("work"), name)
		assert.Equal(t, 10, Restarts(path), name)
	}
}
