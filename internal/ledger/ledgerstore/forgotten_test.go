package ledgerstore

import (
	"fmt"
	"os"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sandboxshim/sandboxshim/internal/ledger/ledgerfile"
)

func TestSweepMendsTheFileOfForgottenContainers(t *testing.T) {
	h := newHistory(t)
	h.runs(3, "job-%d", 0) // An earlier version leaves only these.
	gap := func(created time.Time) error { return h.store.dir.Gap("default", "other", created) }
	sweep := func(problems int) {
		t.Helper()
		before := time.Now()
		require.Len(t, h.store.Maintain(Retention{}), problems)
		require.ErrorContains(t, gap(before), "may have lost its record")
		require.NoError(t, gap(time.Now()))
	}
	require.ErrorIs(t, gap(time.Now()), os.ErrNotExist)
	sweep(0)

	require.NoError(t, os.Truncate(h.store.dir.Forgotten(), 100))
	require.ErrorIs(t, gap(time.Now()), ledgerfile.ErrDamaged)
	sweep(1)
}

func TestAReaderTakesNoWriteOfTheFileForDamage(t *testing.T) {
	h := newHistory(t)
	h.runs(1, "job", 0)
	require.Empty(t, h.store.Maintain(Retention{}))
	whole, err := os.ReadFile(h.store.dir.Forgotten())
	require.NoError(t, err)
	require.NoError(t, os.Truncate(h.store.dir.Forgotten(), 100))
	synctest.Test(t, func(t *testing.T) {
		time.AfterFunc(time.Microsecond, func() { assert.NoError(t, overwrite(h.store.dir.Forgotten(), whole)) })
		_, err := h.store.dir.ReadForgotten()
		assert.NoError(t, err)
	})
}

// Writers begin a ledger side by side, while sweeps take every run and readers look for it.
func TestARunIsAlwaysFoundOrKnownToBeMissing(t *testing.T) {
	home := t.TempDir() + "/ledger"
	s, began := NewUnder(home, home), time.Now()
	var writers, sweepers sync.WaitGroup
	var done atomic.Bool
	for range 2 {
		sweepers.Go(func() {
			for !done.Load() {
				assert.Empty(t, New(home).Maintain(Retention{MaxAge: time.Nanosecond}))
			}
		})
	}
	for writer := range 4 {
		writers.Go(func() {
			for i := range 10 {
				r := newRun(t, fmt.Sprint("job-", writer, "-", i))
				r.CreatedUptime, r.ContainerCreatedAt = time.Since(began), r.CreatedAt
				assert.NoError(t, s.Reserve(r))
				assert.NoError(t, errorOf(s.Finish(ended(r, 42, time.Now()))))
				assert.NoError(t, errorOf(s.Get(r)), "a held run stays")
				assert.NoError(t, s.Release(r))
				assert.Eventually(t, func() bool { return errorOf(s.Get(r)) != nil }, time.Minute, 100*time.Microsecond)
				assert.ErrorContains(t, s.dir.Gap(r.Namespace, r.ID, r.CreatedAt), "may have lost its record")
			}
		})
	}
	writers.Wait()
	done.Store(true)
	sweepers.Wait()
	assert.NoError(t, s.dir.Gap("default", "waiting", began), "the first ledger vouches for older containers")
}

func errorOf[T any](_ T, err error) error { return err }
