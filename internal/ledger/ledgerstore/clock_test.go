package ledgerstore

import (
	"os"
	"path/filepath"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sandboxshim/sandboxshim/internal/ledger/ledgerfile"
	"github.com/sandboxshim/sandboxshim/internal/ledger/ledgertest"
	"github.com/sandboxshim/sandboxshim/internal/sys/uptime"
	"github.com/sandboxshim/sandboxshim/ledger"
)

const day = 24 * time.Hour

// inBoot returns a run of "job" in an earlier boot, whose clock makes it seem to have some age.
func inBoot(t *testing.T, number uint64, created, age time.Duration, code uint32) ledger.Record {
	r := ledgertest.Exited(t, "job", code, time.Now().Add(-age))
	r.BootID, r.BootNumber, r.CreatedUptime = ledgertest.HexID(number), number, created
	return r
}

func codes(t *testing.T, s *Store) (codes []uint32) {
	for _, r := range list(t, s, ledger.Query{}).Records {
		codes = append(codes, *r.ExitCode)
	}
	return codes
}

func TestOrderHoldsWhateverTheClockSaidAndWheneverTheRecordIsMade(t *testing.T) {
	s := New(t.TempDir())
	// The last boot's clock was far ahead.
	last := inBoot(t, 1<<40, time.Hour, -day, 1)
	ledgertest.Put(t, string(s.dir), last)
	boots := filepath.Join(string(s.dir), "boots")
	require.NoError(t, os.Mkdir(boots, 0o700))
	require.NoError(t, os.Symlink("1099511627776", filepath.Join(boots, last.BootID)))
	ledgertest.Put(t, string(s.dir), ledgertest.Exited(t, "job", 0, time.Now().Add(-9*day)))

	for _, code := range []uint32{4, 2, 3} {
		r := ledgertest.Exited(t, "job", code, time.Now().Add(-time.Duration(code)*time.Hour))
		r.CreatedUptime = time.Duration(code) * time.Second
		mustFinish(t, s, r)
	}
	assert.Equal(t, []uint32{0, 1, 2, 3, 4}, codes(t, s))

	// So it is after the earlier version has been installed again.
	ledgertest.Put(t, string(s.dir), ledgertest.Exited(t, "job", 5, time.Now().Add(2*day)))
	assert.Equal(t, []uint32{0, 1, 2, 3, 4, 5}, codes(t, s))
}

func TestRetentionTakesNoRunBeforeAnEarlierOne(t *testing.T) {
	for name, c := range map[string]struct {
		keep Retention
		want []uint32
	}{
		"age":   {Retention{MaxAge: 30 * day}, []uint32{1, 2, 3}},
		"count": {Retention{MaxRuns: 1}, []uint32{3}},
	} {
		s := New(t.TempDir())
		for _, r := range []ledger.Record{
			inBoot(t, 1, time.Minute, 40*day, 0), inBoot(t, 1, time.Hour, day, 1),
			inBoot(t, 1, 2*time.Hour, 2*day, 2), inBoot(t, 2, time.Second, 9999*day, 3),
		} {
			ledgertest.Put(t, string(s.dir), r)
		}
		require.Empty(t, s.Maintain(c.keep))
		assert.Equal(t, c.want, codes(t, s), name)
	}
}

func TestRunOfThisBootDoesNotAgeByAStepForward(t *testing.T) {
	s := New(t.TempDir())
	r := ledgertest.Exited(t, "job", 42, time.Now().Add(-9999*day))
	r.CreatedUptime = time.Duration(uptime.Now())
	mustFinish(t, s, r)
	require.Empty(t, s.Maintain(Retention{MaxAge: time.Hour}))
	assert.Equal(t, []uint32{42}, codes(t, s))
	require.Empty(t, maintainIn(s, 2*time.Hour, Retention{MaxAge: time.Hour}))
	assert.Empty(t, codes(t, s))
}

func TestHoldOfADamagedRecordLastsUntilTheNextBoot(t *testing.T) {
	s, r := New(t.TempDir()), newRun(t, "job")
	require.NoError(t, s.Reserve(r))
	edit(t, s.path(r), "job", "jab")
	hold := s.dir.Hold(ledgerfile.KeyOf(r))
	require.NoError(t, os.Chtimes(hold, time.Unix(1, 0), time.Unix(1, 0)))
	require.Len(t, s.Maintain(Retention{}), 1)
	require.Empty(t, s.Maintain(Retention{}))
	require.FileExists(t, hold)

	edit(t, s.dir.Sweep(), r.BootID, "earlier")
	require.Empty(t, s.Maintain(Retention{}))
	assert.NoFileExists(t, hold)
}
