package ledgerscan

import (
	"fmt"
	"os"
	"path/filepath"
	"runtime"
	"slices"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sandboxshim/sandboxshim/internal/ledger/ledgerfile"
	"github.com/sandboxshim/sandboxshim/internal/ledger/ledgerstore"
	"github.com/sandboxshim/sandboxshim/internal/ledger/ledgertest"
)

var everything = Filter{Match: func(*ledgerfile.Record) bool { return true }}

func newReader(t *testing.T, dir string) *Reader {
	s, err := New(ledgerfile.Dir(dir), Query{}, func(_ ledgerfile.Key, path string, err error) { t.Error(path, err) })
	require.NoError(t, err)
	return s
}

func names(runs []*ledgerfile.Record) (names []string) {
	for _, r := range runs {
		names = append(names, r.Name)
	}
	return names
}

func exits(t *testing.T, s *Reader, filter Filter) (all []string) {
	for run, err := range s.Exits(filter) {
		require.NoError(t, err)
		all = append(all, run.Name)
	}
	return all
}

func TestOrderHoldsAcrossWindowsWithAndWithoutIndexes(t *testing.T) {
	defer func(window, batch int) { windowSize, batchSize = window, batch }(windowSize, batchSize)
	windowSize, batchSize = 70, 8
	dir := t.TempDir()
	ledgertest.Fill(t, dir, 400)
	var want []string
	for i := range 400 {
		want = append(want, fmt.Sprint("job-", i))
	}
	check := func() {
		t.Helper()
		assert.Equal(t, want, exits(t, newReader(t, dir), everything))
		for _, n := range []int{0, 3, 200, 999} {
			s := newReader(t, dir)
			runs, err := s.Tail(everything, n)
			require.NoError(t, err)
			assert.True(t, slices.Equal(want[max(len(want)-n, 0):], names(runs)), "the last %d", n)
			assert.Empty(t, exits(t, s, everything))
		}
		runs, err := newReader(t, dir).Tail(Filter{Match: func(r *ledgerfile.Record) bool { return r.Name == "job-1" }}, 5)
		require.NoError(t, err)
		assert.Equal(t, []string{"job-1"}, names(runs))
	}
	check()

	require.Empty(t, ledgerstore.New(dir).Maintain(ledgerstore.Retention{}))
	late := ledgertest.Exited(t, "late", 0, time.Now())
	late.Name, want = "late", append(want, "late")
	ledgertest.Put(t, dir, late)
	check()

	indexes, _ := filepath.Glob(filepath.Join(dir, "index", "*"))
	require.NotEmpty(t, indexes)
	require.NoError(t, os.Truncate(indexes[0], 333))
	check()
}

func TestIndexSparesReadingOldRecords(t *testing.T) {
	dir := t.TempDir()
	ledgertest.Fill(t, dir, 600)
	old := ledgertest.Put(t, dir, ledgertest.Exited(t, "old", 0, time.Now().Add(-time.Hour)))
	require.Empty(t, ledgerstore.New(dir).Maintain(ledgerstore.Retention{}))
	require.NoError(t, os.Truncate(old, 1)) // A reader would complain.
	assert.Len(t, exits(t, newReader(t, dir), Filter{Since: time.Now().Add(-30 * time.Minute), Match: everything.Match}), 600)
}

// trustFreshTimes lets a reader skip a directory that has only just been changed.
func trustFreshTimes(t *testing.T) {
	step := timeStep
	timeStep = 0
	t.Cleanup(func() { timeStep = step })
}

func TestNewRunIsFoundInADirectoryWhoseTimeWasPutBack(t *testing.T) {
	trustFreshTimes(t)
	dir, longAgo := t.TempDir(), time.Now().Add(-time.Hour)
	s := newReader(t, dir)
	for _, name := range []string{"first", "second"} {
		r := ledgertest.Exited(t, "job", 0, time.Now())
		r.Name = name
		shard := filepath.Dir(ledgertest.Put(t, dir, r))
		require.NoError(t, os.Chtimes(shard, longAgo, longAgo))
		require.Equal(t, []string{name}, exits(t, s, everything))
		require.Empty(t, exits(t, s, everything))
		time.Sleep(20 * time.Millisecond) // The kernel's times go in ticks of up to 10 ms.
	}
}

func TestExitInPlaceIsFoundInADirectoryThatHasNotChanged(t *testing.T) {
	dir := t.TempDir()
	r := ledgertest.Exited(t, "job", 0, time.Now())
	r.Name = "job"
	trustFreshTimes(t)
	ledgertest.Put(t, dir, ledgertest.Unfinished(r))
	s := newReader(t, dir)
	require.Empty(t, exits(t, s, everything))
	_, err := ledgerstore.New(dir).Finish(r)
	require.NoError(t, err)
	assert.Equal(t, []string{"job"}, exits(t, s, everything))
	assert.Empty(t, exits(t, s, everything))
}

func TestTotalsAreExactWhileRetentionRuns(t *testing.T) {
	dir := t.TempDir()
	resident := newReader(t, dir)
	for round := range uint64(6) {
		for i := range 20 {
			ledgertest.Put(t, dir, ledgertest.Exited(t, fmt.Sprint("job-", round, "-", i), 1, time.Now()))
		}
		swept := make(chan []error, 1)
		go func() { swept <- ledgerstore.New(dir).Maintain(ledgerstore.Retention{MaxRuns: 5}) }()
		for done := false; !done; {
			done = len(swept) > 0
			for _, s := range []*Reader{resident, newReader(t, dir)} {
				size, totals, err := s.Measure()
				require.NoError(t, err)
				require.Equal(t, 20*(round+1), totals.ByReason[ledgerfile.Error])
				require.True(t, !done || size.Records == 5, "%d records", size.Records)
			}
		}
		require.Empty(t, <-swept)
	}
}

func TestAnEarlierRunDoesNotPassForTheLatestWhileASweepTakesBoth(t *testing.T) {
	defer runtime.GOMAXPROCS(runtime.GOMAXPROCS(1)) // The reads then take turns.
	dir := t.TempDir()
	paths := []string{ledgertest.Put(t, dir, ledgertest.Exited(t, "job", 0, time.Now())), ledgertest.Put(t, dir, ledgertest.Exited(t, "job", 1, time.Now()))}
	runs, err := restartReader(t, dir, Query{ID: "job"}).All(Filter{Match: func(*ledgerfile.Record) bool {
		for _, path := range paths {
			_ = os.Remove(path)
		}
		return true
	}})
	require.NoError(t, err)
	assert.Empty(t, runs)
}

func TestAFollowerMissesNothingAfterAnError(t *testing.T) {
	dir := t.TempDir()
	ledgertest.Fill(t, dir, 2)
	blocked, s := filepath.Join(dir, "runs", "blocked"), newReader(t, dir)
	require.NoError(t, os.WriteFile(blocked, nil, 0o600))
	for _, err := range s.Exits(everything) {
		require.Error(t, err)
	}
	require.NoError(t, os.Remove(blocked))
	assert.Equal(t, []string{"job-0", "job-1"}, exits(t, s, everything))
}

func TestAFollowerReadsARecordAgainAfterAnError(t *testing.T) {
	defer func(window int) { windowSize = window }(windowSize)
	windowSize = 1 // A record that fills the window must not hold up those after it.
	dir := t.TempDir()
	ledgertest.Fill(t, dir, 2)
	r := ledgertest.Exited(t, "job", 0, time.Now().Add(-time.Hour))
	r.Name = "unreadable"
	path, aside := ledgertest.Put(t, dir, r), filepath.Join(t.TempDir(), "record")
	s, err := New(ledgerfile.Dir(dir), Query{}, func(ledgerfile.Key, string, error) {})
	require.NoError(t, err)
	_, _, err = s.Measure() // This puts the record in the index.
	require.NoError(t, err)

	require.NoError(t, os.Rename(path, aside))
	require.NoError(t, os.Symlink(aside, path))
	assert.Equal(t, []string{"job-0", "job-1"}, exits(t, s, everything))
	assert.Empty(t, exits(t, s, everything))

	require.NoError(t, os.Rename(aside, path))
	assert.Equal(t, []string{"unreadable"}, exits(t, s, everything))
	assert.Empty(t, exits(t, s, everything))
}

func TestAFollowerForgetsWhatRetentionHasTaken(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		dir := t.TempDir()
		s := restartReader(t, dir, Query{})
		for day := range 20 {
			for i := range 10 {
				r := stoppedAttempt(t, "job", 0, time.Duration(i))
				r.PodUID = fmt.Sprint(day, "-", i)
				ledgertest.Put(t, dir, r)
			}
			require.Len(t, exits(t, s, everything), 10)
			time.Sleep(24 * time.Hour)
			require.Empty(t, ledgerstore.New(dir).Maintain(ledgerstore.Retention{MaxAge: 30 * time.Hour}))
		}
		assert.Less(t, len(s.shards[ledgerfile.Dir(dir).ShardOf("default", "job")].index.Entries), 100)
		assert.Less(t, len(s.restarts.attempts), 100)
	})
}
