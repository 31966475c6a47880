package ledgerstore

import (
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sandboxshim/sandboxshim/internal/ledger/ledgerfile"
	"github.com/sandboxshim/sandboxshim/internal/ledger/ledgertest"
	"github.com/sandboxshim/sandboxshim/ledger"
)

func finishedAgo(t testing.TB, s *Store, id string, age time.Duration) ledger.Record {
	r := newRun(t, id)
	require.NoError(t, s.Reserve(r))
	return mustFinish(t, s, ended(r, 0, time.Now().Add(-age)))
}

func releasedAgo(t testing.TB, s *Store, id string, age time.Duration) ledger.Record {
	r := finishedAgo(t, s, id, age)
	require.NoError(t, s.Release(r))
	return r
}

func maintainIn(s *Store, later time.Duration, keep Retention) []error {
	m := maintenance{Store: s, keep: keep, now: time.Now().Add(later)}
	m.note(m.run())
	return m.problems
}

func TestRetentionNeverTakesAHeldRun(t *testing.T) {
	for name, keep := range map[string]Retention{"age": {MaxAge: 150 * time.Minute}, "count": {MaxRuns: 2}} {
		t.Run(name, func(t *testing.T) {
			s := New(t.TempDir())
			running := newRun(t, "running")
			running.CreatedAt = running.CreatedAt.Add(-99 * time.Hour)
			require.NoError(t, s.Reserve(running))
			want := []ledger.Record{running, finishedAgo(t, s, "held", 99*time.Hour), releasedAgo(t, s, "one", time.Hour)}
			releasedAgo(t, s, "three", 3*time.Hour)
			want = append(want, releasedAgo(t, s, "two", 2*time.Hour))

			require.Empty(t, s.Maintain(Retention{}))
			require.Len(t, list(t, s, ledger.Query{}).Records, 5)
			require.Empty(t, s.Maintain(keep))
			assert.Equal(t, want, list(t, s, ledger.Query{}).Records)
			assert.NotContains(t, strings.Join(filesIn(t, string(s.dir)), " "), "three")
		})
	}
}

func TestMaintainMakesNoLedger(t *testing.T) {
	s := New(filepath.Join(t.TempDir(), "ledger"))
	assert.Empty(t, s.Maintain(Retention{MaxRuns: 1}))
	assert.NoDirExists(t, string(s.dir))
}

func TestRunsOfAnEarlierBoot(t *testing.T) {
	s := New(t.TempDir())
	alive, unheld, finished := newRun(t, "alive"), newRun(t, "unheld"), newRun(t, "finished")
	for _, r := range []*ledger.Record{&alive, &unheld, &finished} {
		r.BootID = "earlier"
		require.NoError(t, s.Reserve(*r))
	}
	finished = mustFinish(t, s, ended(finished, 42, time.Now()))
	// These links are not flushed, so a power cut may take them.
	require.NoError(t, s.Release(unheld))
	require.NoError(t, os.Remove(s.dir.NameLink(ledgerfile.KeyOf(unheld), unheld.Name)))

	before := list(t, s, ledger.Query{}).Records
	for _, r := range before[:2] {
		assert.Equal(t, ledger.SourceReboot, r.Source)
		assert.False(t, r.Authoritative())
		assert.Nil(t, r.ExitCode)
		assert.NotZero(t, r.ExitedAt)
	}
	assert.Equal(t, finished, before[2])
	held, err := s.Held()
	require.NoError(t, err)
	assert.Empty(t, held)

	require.Empty(t, s.Maintain(Retention{}))
	assert.Equal(t, before, []ledger.Record{mustGet(t, s, alive), mustGet(t, s, unheld), mustGet(t, s, finished)})
	assert.Empty(t, filesIn(t, s.dir.Held()))
	assert.Len(t, list(t, s, ledger.Query{Name: unheld.Name}).Records, 1)
}

func TestDamagedRecordIsSetAsideAndNewerOneIsLeft(t *testing.T) {
	s := New(t.TempDir())
	good, damaged, newer := releasedAgo(t, s, "good", 0), releasedAgo(t, s, "damaged", 0), releasedAgo(t, s, "newer", 0)
	edit(t, s.path(damaged), `"exit_code":0`, `"exit_code":1`)
	edit(t, s.path(newer), "ledger 1", "ledger 2")
	newerData, err := os.ReadFile(s.path(newer))
	require.NoError(t, err)

	problems := errors.Join(s.Maintain(Retention{})...)
	require.ErrorIs(t, problems, ledger.ErrDamaged)
	require.ErrorIs(t, problems, ledger.ErrNewerFormat)
	require.ErrorContains(t, problems, s.path(damaged))
	assert.NoFileExists(t, s.path(damaged))
	listing := list(t, s, ledger.Query{})
	assert.Equal(t, []ledger.Record{good}, listing.Records)
	require.Len(t, listing.Problems, 2)
	assert.Equal(t, filesIn(t, s.dir.Damaged()), []string{listing.Problems[0].Path})
	assert.Len(t, list(t, s, ledger.Query{Name: damaged.Name}).Problems, 1)

	_, err = s.Finish(newer)
	require.ErrorIs(t, err, ledger.ErrNewerFormat)
	require.ErrorIs(t, s.Discard(newer), ledger.ErrNewerFormat)
	require.Len(t, maintainIn(s, 2*time.Hour, Retention{MaxAge: time.Hour}), 1)
	for _, path := range filesIn(t, string(s.dir)) {
		assert.Contains(t, path, "newer", "all else has expired")
	}
	data, err := os.ReadFile(s.path(newer))
	require.NoError(t, err)
	assert.Equal(t, newerData, data)
}

func TestRunStaysHeldWhileItsRecordIsDamaged(t *testing.T) {
	s, r := New(t.TempDir()), newRun(t, "job")
	require.NoError(t, s.Reserve(r))
	edit(t, s.path(r), "job", "jab")
	require.Len(t, s.Maintain(Retention{}), 1)
	want := mustFinish(t, s, ended(r, 42, time.Now().Add(-time.Hour)))
	require.Empty(t, s.Maintain(Retention{MaxAge: time.Minute}))
	assert.Equal(t, want, mustGet(t, s, r))
}

func TestLargeLedgerIsSweptOnlyWhenDue(t *testing.T) {
	const size = 400
	s, keep := New(t.TempDir()), Retention{MaxAge: 2 * time.Hour, MaxRuns: size}
	ledgertest.Fill(t, string(s.dir), size+1)
	count := func() int { return len(list(t, s, ledger.Query{}).Records) }
	require.Empty(t, s.Maintain(keep))
	require.Equal(t, size-size/100, count())

	for range 2 * size / 100 {
		releasedAgo(t, s, "more", 0)
		require.Empty(t, New(string(s.dir)).Maintain(keep))
		require.LessOrEqual(t, count(), size)
	}

	// Only a sweep would come across the damage.
	damaged := releasedAgo(t, s, "damaged", 0)
	require.NoError(t, os.Truncate(s.path(damaged), 10))
	require.Empty(t, s.Maintain(keep))
	require.Len(t, maintainIn(s, 3*time.Hour, keep), 1)
	require.Zero(t, count())
}

func TestLeftoversOfACrashedReserveGo(t *testing.T) {
	s, r := New(t.TempDir()), newRun(t, "job")
	r.BootID, r.Name = "earlier", ""
	require.NoError(t, s.Reserve(r))
	require.NoError(t, os.Rename(s.path(r), filepath.Join(s.dir.Temp(), "123")))
	inUse, err := s.createTemp()
	require.NoError(t, err)
	defer inUse.Close()
	require.Empty(t, maintainIn(s, 99*time.Hour, Retention{}))
	assert.Equal(t, []string{inUse.Name()}, filesIn(t, string(s.dir)))
	_, err = s.Get(r)
	require.ErrorIs(t, err, fs.ErrNotExist)
}

func BenchmarkMaintain(b *testing.B) {
	s, keep := New(b.TempDir()), Retention{MaxAge: 30 * 24 * time.Hour, MaxRuns: 50_000}
	ledgertest.Fill(b, string(s.dir), keep.MaxRuns)
	require.Empty(b, s.Maintain(keep))
	b.Run("not due", func(b *testing.B) {
		for b.Loop() {
			require.Empty(b, s.Maintain(keep))
		}
	})
	b.Run("sweep", func(b *testing.B) {
		for b.Loop() {
			keep.MaxRuns++
			require.Empty(b, s.Maintain(keep))
		}
	})
}
