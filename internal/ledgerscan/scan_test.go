package ledgerscan

import (
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sandboxshim/sandboxshim/internal/ledgerfile"
	"github.com/sandboxshim/sandboxshim/internal/ledgerstore"
	"github.com/sandboxshim/sandboxshim/internal/ledgertest"
)

var everything = Filter{Match: func(*ledgerfile.Record) bool { return true }}

func newScanner(t *testing.T, dir string) *Scanner {
	s, err := New(ledgerfile.Dir(dir), "", func(path string, err error) { t.Error(path, err) })
	require.NoError(t, err)
	return s
}

func names(runs []ledgerfile.Record) (names []string) {
	for _, r := range runs {
		names = append(names, r.Name)
	}
	return names
}

func exits(t *testing.T, s *Scanner, filter Filter) (all []string) {
	require.NoError(t, s.Exits(filter, func(runs []ledgerfile.Record) error {
		all = append(all, names(runs)...)
		return nil
	}))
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
		assert.Equal(t, want, exits(t, newScanner(t, dir), everything))
		for _, n := range []int{0, 3, 200, 999} {
			s := newScanner(t, dir)
			runs, err := s.Tail(everything, n)
			require.NoError(t, err)
			assert.True(t, slices.Equal(want[max(len(want)-n, 0):], names(runs)), "the last %d", n)
			assert.Empty(t, exits(t, s, everything))
		}
		runs, err := newScanner(t, dir).Tail(Filter{Match: func(r *ledgerfile.Record) bool { return r.Name == "job-1" }}, 5)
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
	assert.Len(t, exits(t, newScanner(t, dir), Filter{Since: time.Now().Add(-30 * time.Minute), Match: everything.Match}), 600)
}

func TestExitInPlaceIsFoundInADirectoryThatHasNotChanged(t *testing.T) {
	dir := t.TempDir()
	r := ledgertest.Exited(t, "job", 0, time.Now())
	r.Name = "job"
	longAgo := time.Now().Add(-time.Hour)
	require.NoError(t, os.Chtimes(filepath.Dir(ledgertest.Put(t, dir, ledgertest.Unfinished(r))), longAgo, longAgo))
	s := newScanner(t, dir)
	require.Empty(t, exits(t, s, everything))
	_, err := ledgerstore.New(dir).Finish(r)
	require.NoError(t, err)
	assert.Equal(t, []string{"job"}, exits(t, s, everything))
	assert.Empty(t, exits(t, s, everything))
}

func TestTotalsAreExactWhileRetentionRuns(t *testing.T) {
	dir := t.TempDir()
	resident := newScanner(t, dir)
	for round := range uint64(6) {
		for i := range 20 {
			ledgertest.Put(t, dir, ledgertest.Exited(t, fmt.Sprint("job-", round, "-", i), 1, time.Now()))
		}
		swept := make(chan []error, 1)
		go func() { swept <- ledgerstore.New(dir).Maintain(ledgerstore.Retention{MaxRuns: 5}) }()
		for done := false; !done; {
			done = len(swept) > 0
			for _, s := range []*Scanner{resident, newScanner(t, dir)} {
				size, totals, err := s.Measure()
				require.NoError(t, err)
				require.Equal(t, 20*(round+1), totals.ByReason[ledgerfile.Error])
				require.True(t, !done || size.Records == 5, "%d records", size.Records)
			}
		}
		require.Empty(t, <-swept)
	}
}
